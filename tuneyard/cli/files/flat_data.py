"""A flat file's dataset names: files, entries of LLaMA-Factory's `dataset_info.json`, or what the server knows."""

import json
from pathlib import Path
from typing import Any

from tuneyard.cli.files.job_file import Data, DataSource, find_data
from tuneyard.cli.files.reading import locate
from tuneyard.spec.errors import UserError

_INDEX = "dataset_info.json"
# The reader finds these by itself, and joins a prompt with its input and its history.
_USUAL_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output", "history": "history"}
_PARTS = {"prompt": "prompt", "response": "completion"} | {
    name: name for name in ("system", "messages", "tools", "chosen", "rejected")
}
_HARMLESS = {"file_name", "hf_hub_url", "ms_hub_url", "om_hub_url", "subset", "split", "formatting", "ranking", "tags"}


def find_flat_data(name: str, dataset_dir: str, file: Path, *, is_text: bool, max_rows: int | None) -> Data:
    index = locate(f"{dataset_dir}/{_INDEX}", file)
    entry = read_json(index).get(name) if index else None
    if index and isinstance(entry, dict):
        data = find_data(_from_entry(name, entry, index, is_text), file, f"dataset {name}")
    elif not locate(name, file) and (inside := locate(f"{dataset_dir}/{name}", file)):
        data = find_data({"path": str(inside)}, file, "dataset")
    elif name.count("/") == 1 and "." not in name and not locate(name, file):
        data = DataSource(hub=name)
    else:
        data = find_data(name, file, "dataset")
    if max_rows is None:
        return data
    if isinstance(data, str) and data.startswith("data_"):
        raise UserError(f"max_samples cannot cut {data}, which is on the server. Set its max_rows option there.")
    source = DataSource(hub=data) if isinstance(data, str) else data
    source.options = source.options.model_copy(update={"max_rows": max_rows})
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
    columns = entry.get("columns") or {}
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
        return {"options": {"columns": {"text": columns["prompt"]}}} if columns.get("prompt") else {}
    if all(column == _USUAL_COLUMNS.get(part, part) or column == "conversations" for part, column in columns.items()):
        return {}
    if columns.get("history"):
        fix = "Rename its columns to instruction, input, output and history."
        raise UserError(f"{name} has a history beside columns of unusual names. {fix}")
    parts = {_PARTS[part]: column for part, column in columns.items() if part in _PARTS and column}
    if not columns.get("query"):
        return {"options": {"columns": parts}}
    prompt = f"{{{parts.pop('prompt', 'instruction')}}}\n{{{columns['query']}}}"
    return {"options": {"columns": parts, "templates": {"prompt": prompt}}}
