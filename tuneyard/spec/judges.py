"""What a trainer needs to reach the judges that its rewards name."""

from pathlib import Path
from typing import Final

from tuneyard.common.schema import Message
from tuneyard.spec.job import Tuning
from tuneyard.spec.template_options import TemplateOptions

KEYS_VARIABLE: Final = "JUDGE_KEYS"
"""It holds a JSON object with a key for each URL that has one."""


class LocalJudge(Message):
    """A model that the trainer loads on its own device. Folders are relative to the work folder."""

    model_path: Path = Path()
    """Filled in by the worker."""
    base_weights: str | None = None
    adapter: str | None = None
    tuning: Tuning | None = None
    template_options: TemplateOptions | None = None
