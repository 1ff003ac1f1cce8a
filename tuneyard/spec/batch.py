"""A batch: what was asked for, and what has come of it."""

from datetime import timedelta
from typing import Literal

from tuneyard.common.schema import Message

Route = Literal["/v1/chat/completions", "/v1/completions"]

MOST_REQUESTS = 50_000
MOST_BYTES = 200 * 2**20
REPLY_TOKENS = 8192
"""For a request that sets no limit. A whole context for each reply would leave room for few at a time."""


class BatchSpec(Message):
    endpoint: Route = "/v1/chat/completions"
    input_file_id: str
    metadata: dict[str, str] | None = None
    output_lifetime: timedelta | None = None


class LineError(Message):
    code: str
    line: int | None = None
    message: str
    param: str | None = None


class BatchOutcome(Message):
    total: int = 0
    completed: int = 0
    failed: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    errors: list[LineError] = []
    """Why the file was refused."""
    output_file_id: str | None = None
    error_file_id: str | None = None
    is_written: bool = False
    """Whether those files, and the counts, are final."""
