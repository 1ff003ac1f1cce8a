"""A flat file's dataset names: files, entries of LLaMA-Factory's `dataset_info.json`, or what the server knows."""

import json
import re
from pathlib import Path
from typing import Any

from tuneyard.cli.files.flat_job_keys import FlatJob
from tuneyard.cli.files.job_file import Data, DataSource, find_data
from tuneyard.cli.files.reading import locate
from tuneyard.common.errors import UserError
from tuneyard.spec.dataset import ReadOptions

_INDEX = "dataset_info.json"
# The reader finds these by itself, and joins a prompt with its input and its history.
_USUAL_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output", "history": "history"}
_PARTS = {"prompt": "prompt", "query": "input", "response": "completion", "kto_tag": "label"} | {
    name: name for name in ("system", "messages", "tools", "chosen", "rejected", "images")
}
_USUAL_TAGS = {
    "role_tag": ("from", "role"),
    "content_tag": ("value", "content"),
    "user_tag": ("human", "user"),
    "assistant_tag": ("gpt", "assistant"),
    "system_tag": ("system",),
    "observation_tag": ("observation", "tool"),
    "function_tag": ("function_call",),
}
_FILE_ENDINGS = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".parquet", ".arrow", ".xlsx", ".md", ".zip", ".gz")
_HARMLESS = {"file_name", "hf_hub_url", "ms_hub_url", "om_hub_url", "subset", "split", "formatting", "ranking", "tags"}


def find_flat_data(name: str, flat: FlatJob, file: Path) -> Data:
    dataset_dir, is_text = flat.dataset_dir, flat.stage == "pt"
    index = locate(f"{dataset_dir}/{_INDEX}", file)
    entry = read_json(index).get(name) if index else None
    if index and isinstance(entry, dict):
        data = find_data(_from_entry(name, entry, index, is_text), file, f"dataset {name}")
    elif not locate(name, file) and (inside := locate(f"{dataset_dir}/{name}", file)):
        data = find_data({"path": str(inside)}, file, "dataset")
    elif re.fullmatch(r"\w[^/]*/[^/]+", name) and not name.endswith(_FILE_ENDINGS) and not locate(name, file):
        data = DataSource(hub=name)
    else:
        data = find_data(name, file, "dataset")
    if is_text and isinstance(data, DataSource) and str(data.path).lower().endswith((".txt", ".txt.gz")):
        # As LLaMA-Factory reads it, whatever the lines look like.
        data.options = ReadOptions(sample_by="line")
    if flat.max_samples is None and not flat.skip_bad_rows:
        return data
    if isinstance(data, str) and data.startswith("data_"):
        raise UserError(f"max_samples and skip_bad_rows cannot apply to {data}. Set them on that dataset's page.")
    source = DataSource(hub=data) if isinstance(data, str) else data
    source.options = source.options.model_copy(update={"max_rows": flat.max_samples})
    source.skip_bad_rows = flat.skip_bad_rows
    return source


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} as JSON: {error}.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return content


def _from_entry(name: str, entry: dict[str, Any], index: Path, is_text: bool) -> dict[str, Any]:
    columns, tags = entry.get("columns") or {}, entry.get("tags") or {}
    if not (isinstance(columns, dict) and isinstance(tags, dict)):
        raise UserError(f"The columns and the tags of {name} in {index} must be JSON objects.")
    if unusual := [f"{tag}: {value}" for tag, value in tags.items() if value not in _USUAL_TAGS.get(tag, ())]:
        fix = "Rename them in the data to role, content, user, assistant, system and tool."
        raise UserError(f"{name} in {index} has tags that Tuneyard does not know ({', '.join(unusual)}). {fix}")
    lacking = (entry.keys() - _HARMLESS - {"columns", "file_sha1"}) | (columns.keys() - {*_PARTS, *_USUAL_COLUMNS})
    if lacking:
        raise UserError(f"{name} in {index} has {', '.join(sorted(lacking))}, which Tuneyard does not have.")
    options = _options(name, columns, is_text)
    if entry.get("hf_hub_url"):
        return {"hub": entry["hf_hub_url"], "config": entry.get("subset"), "split": entry.get("split")} | options
    if not entry.get("file_name"):
        raise UserError(f"{name} in {index} has neither a file_name nor an hf_hub_url. Give it one.")
    return {"path": str(index.parent / entry["file_name"])} | options


def _options(name: str, columns: dict[str, str], is_text: bool) -> dict[str, Any]:
    if is_text:
        return {"options": {"columns": {"text": columns.get("prompt") or _USUAL_COLUMNS["prompt"]}}}
    # Usual names too: they settle the reader's questions about the file's other columns.
    columns = {part: column for part, column in columns.items() if column}
    are_usual = all(
        column in (_USUAL_COLUMNS.get(part, part), "conversations", "label") for part, column in columns.items()
    )
    if columns.pop("history", None) and not are_usual:
        fix = "Rename its columns to instruction, input, output and history."
        raise UserError(f"{name} has a history beside columns of unusual names. {fix}")
    return {"options": {"columns": {_PARTS[part]: column for part, column in columns.items()}}}
