"""Rewards, environments and data, as a command line gives them."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tuneyard.common.errors import UserError

if TYPE_CHECKING:
    from tuneyard.client import Client

DATA_HELP = "A file, a dataset's id, a built-in name or a Hugging Face id."
SPLIT_HELP = "Of a built-in or Hugging Face dataset, such as test."
# A Hugging Face id can have a dot too.
_FILE_ENDINGS = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".txt", ".zip", ".gz")


def given_rewards(texts: list[str], flag: str) -> list[Any]:
    """Each is a reward's type or its JSON."""
    try:
        return [json.loads(text) if text.lstrip().startswith("{") else {"type": text} for text in texts]
    except ValueError as error:
        example = '{"type": "regex", "pattern": "^yes"}'
        raise UserError(f"A {flag} is not valid JSON ({error}). Write it as '{example}'.") from None


def given_environment(text: str) -> Any:
    if text.startswith(("http://", "https://")):
        return {"url": text}
    try:
        return json.loads(text) if text.lstrip().startswith("{") else {"source": Path(text).read_text("utf-8-sig")}
    except (OSError, ValueError) as error:
        raise UserError(f"--environment cannot be read ({error}). Give a UTF-8 Python file, a URL or JSON.") from None


def given_data(client: "Client", name: str, split: str | None, models: list[str]) -> Any:
    """A dataset's id, or where it is on the Hub. A file is uploaded to where the first job among `models` is."""
    path = Path(name)
    if split and (path.is_file() or name.startswith("data_")):
        raise UserError("--split is for a built-in or Hugging Face dataset. Leave it out.")
    if path.is_file():
        return client.upload(path, storage=storage_beside(client, models)).id
    if name.startswith(("/", ".", "~")) or path.suffix.lower() in _FILE_ENDINGS:
        raise UserError(f"There is no file {name}. Check its path.")
    return name if name.startswith("data_") else {"hub": name, "split": split}


def storage_beside(client: "Client", models: list[str]) -> str | None:
    """The rows and the weights must be in one region."""
    job = next((model for model in models if model.startswith("job_")), None)
    return client.job(job).spec["resources"]["storage"] if job else None
