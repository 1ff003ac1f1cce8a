"""A hub dataset's rows as JSONL. `datasets` finds the files, but would guess types: 7.0 for 007, a time for a date."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, BinaryIO

import orjson
from datasets import ClassLabel, DatasetBuilder, DownloadConfig, StreamingDownloadManager
from datasets.packaged_modules.csv.csv import Csv
from datasets.packaged_modules.imagefolder.imagefolder import ImageFolder
from datasets.packaged_modules.json.json import Json
from datasets.utils.file_utils import xopen

from tuneyard.data.files import limits
from tuneyard.data.files.base import InputFile
from tuneyard.data.files.detect import open_container
from tuneyard.data.files.json_values import EXACT, Number
from tuneyard.data.images.embedded import as_text
from tuneyard.data.reading.problems import ProblemLog, RowError
from tuneyard.jobs.datasets.create import check_size
from tuneyard.spec.dataset import ReadOptions

_AS_A_LINE = orjson.OPT_APPEND_NEWLINE | orjson.OPT_PASSTHROUGH_DATACLASS


def lines_of(builder: DatasetBuilder, split: str, scratch: Path, keep_alive: Callable[[], None]) -> Iterator[bytes]:
    if isinstance(builder, Csv):
        rows = (row for file in _files(builder, split) for row in _csv_rows(file, builder.config))
    elif isinstance(builder, Json):
        files = _files(builder, split)
        rows = (row for file in files for row in _json_rows(file, builder.config.field, scratch, keep_alive))
    else:
        typed = builder.as_streaming_dataset(split)
        rows = typed.decode(False) if typed.features else typed
        if isinstance(builder, ImageFolder):
            own = {str(file) for files in builder.config.data_files.values() for file in files}
            access = _access(builder)
            rows = (_with_images(row, own, access) for row in rows)
    labelled = {name: kind for name, kind in (builder.info.features or {}).items() if _has_labels(kind)}
    for row in rows:
        if labelled:
            if isinstance(row, bytes):
                # A broken line goes on as it is, and is reported as an upload's would be.
                with suppress(ValueError):
                    row = EXACT.decode(row.decode("utf-8-sig"))
            row = _named(row, labelled)
        yield row if isinstance(row, bytes) else orjson.dumps(row, _as_written, _AS_A_LINE)


def _as_written(value: Any) -> Any:
    if isinstance(value, bytes):
        return as_text(value).encode(errors="replace").decode()
    return orjson.Fragment(value.text) if isinstance(value, Number) else str(value)


def _with_images(value: Any, files: set[str], access: DownloadConfig) -> Any:
    """With each image's bytes. Only the dataset's own files are opened, since its metadata may name any path."""
    if isinstance(value, list):
        return [_with_images(item, files, access) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() != {"bytes", "path"} or not isinstance(path := value["path"], str):
        return {name: _with_images(item, files, access) for name, item in value.items()}
    if re.sub(r"\Azip://[^:]*::", "", path) in files:
        with suppress(FileNotFoundError), xopen(path, "rb", download_config=access) as file:
            # A longer one makes its row too large in any case.
            value = value | {"bytes": file.read(limits.MAX_ROW_BYTES)}
    return value | {"path": Path(path.partition("::")[0]).name}


def _access(builder: DatasetBuilder) -> DownloadConfig:
    return DownloadConfig(token=builder.token, storage_options=builder.storage_options)


def _files(builder: DatasetBuilder, split: str) -> Iterator[BinaryIO]:
    """Unpacked, in the order in which `datasets` reads them."""
    splits = builder.config.data_files
    names = [name.strip() for name in split.split("+")] if split != "all" or split in splits else list(splits)
    if not set(names) <= splits.keys():
        raise ValueError(f"It has no split {split}. Its splits: {', '.join(map(str, splits))}.")
    access = _access(builder)
    manager = StreamingDownloadManager(download_config=access)
    for name in names:
        for url in manager.iter_files(manager.download_and_extract(list(splits[name]))):
            with xopen(url, "rb", download_config=access) as file:
                yield file


def _csv_rows(file: BinaryIO, config: Any) -> Iterator[Any]:
    import pandas

    # The card may set the delimiter, the header and the like.
    for table in pandas.read_csv(file, dtype=str, **config.pd_read_csv_kwargs | {"na_filter": False}):
        yield from table.rename(columns=str).to_dict("records")


def _json_rows(file: BinaryIO, field: str | None, scratch: Path, keep_alive: Callable[[], None]) -> Iterator[Any]:
    """Values, or the bytes of a file that is JSONL already."""
    with NamedTemporaryFile(dir=scratch) as temporary, Path(temporary.name).open("r+b") as copy:
        while chunk := file.read(8 * 2**20):
            copy.write(chunk)
            check_size(copy.tell(), "hub")
            keep_alive()
        copy.seek(0)
        if field:
            yield from EXACT.decode(copy.read().decode("utf-8-sig"))[field]
            return
        container = open_container(copy, InputFile(Path(copy.name), ReadOptions(), ProblemLog(), lambda share: None))
        if container.name == "jsonl":
            copy.seek(0)
            while line := copy.readline(limits.MAX_ROW_BYTES):
                yield line if line.endswith(b"\n") or copy.peek(1) else line + b"\n"
            return
        for number, value, _ in container.records():
            if isinstance(value, RowError):
                raise ValueError(f"Line {number} of one of its files is broken. {value.message}")
            yield value


def _has_labels(kind: Any) -> bool:
    if isinstance(kind, dict):
        return any(map(_has_labels, kind.values()))
    return isinstance(kind, ClassLabel) or (hasattr(kind, "feature") and _has_labels(kind.feature))


def _named(value: Any, kind: Any) -> Any:
    """With each class's name for its number. -1 stands for no class."""
    if isinstance(kind, ClassLabel):
        number = str(value)
        if value in kind.names:
            return value
        if number.isdecimal() and int(number) < len(kind.names):
            return kind.names[int(number)]
        return None if number == "-1" else value
    if isinstance(kind, dict) and isinstance(value, dict):
        return {name: _named(item, kind.get(name)) for name, item in value.items()}
    if hasattr(kind, "feature") and isinstance(value, list):
        return [_named(item, kind.feature) for item in value]
    return value
