"""A YAML file and the command line's `key=value` overrides, as one dict."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator
from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import ReaderError

from tuneyard.common.errors import UserError


def _at_home(path: str | Path) -> Path:
    """`Path.expanduser` raises for a user that it does not know."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


Folder = Annotated[Path, AfterValidator(_at_home)]


class _Constructor(SafeConstructor):
    """Keeps dates as text: no setting takes a date, but a name may look like one."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def _documents(source: bytes | str) -> list[Any]:
    # YAML 1.2, in which 1e-5 is a number and `no` is a word.
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    return [document for document in yaml.load_all(source) if document is not None]


def read_settings(path: Path, overrides: list[str] | None = None) -> dict[str, Any]:
    try:
        documents = _documents(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except ReaderError as error:
        raise UserError(f"{path} is not text that YAML allows ({error.reason}). Save it as UTF-8.") from None
    except MarkedYAMLError as error:
        raise UserError(_explain(path, error)) from None
    except (YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None
    if len(documents) > 1:
        raise UserError(f"{path} holds {len(documents)} documents, parted by ---. Give each a file of its own.")
    if not documents or not isinstance(documents[0], dict):
        raise UserError(f"{path} holds no settings. Write one on each line, as `name: value`.")
    return overridden({str(key): value for key, value in documents[0].items()}, overrides)


def overridden(settings: dict[str, Any], overrides: list[str] | None) -> dict[str, Any]:
    for override in overrides or []:
        _override(settings, override)
    return settings


def _explain(path: Path, error: MarkedYAMLError) -> str:
    where = f"{path}, line {error.problem_mark.line + 1}" if error.problem_mark else str(path)
    problem = str(error.problem)
    if isinstance(error, DuplicateKeyError):
        # Not its values, which may be a tracker's key.
        return f"{where}: {problem.partition(' with value')[0]}. Keep one of the two."
    if "\N{NO-BREAK SPACE}".encode() in path.read_bytes():
        return f"{where} is not valid YAML. The file has no-break spaces, as text from a web page does. Use plain ones."
    if "'\\t'" in problem:
        return f"{where}: YAML does not allow a tab there. Use spaces."
    if "'`'" in problem:
        return f"{where}: YAML does not allow a ` there. Remove Markdown's ``` lines, or put the text in quotes."
    return f"{where} is not valid YAML: {problem}. Check its indentation, and put text that holds : or {{ in quotes."


def _override(settings: dict[str, Any], override: str) -> None:
    key, has_value, text = override.partition("=")
    if not has_value or not all(parts := key.split(".")):
        raise UserError(f"'{override}' is not a setting. Write it as key=value, such as training.epochs=2.")
    try:
        [value] = _documents(text) or [None]
    except (YAMLError, ValueError):
        value = text
    # On a command line, `name=Run #2: wider` is text.
    if not text.startswith(("[", "{", '"', "'")) and isinstance(value, str | dict | list):
        value = text
    holder: Any = settings
    try:
        for part in parts[:-1]:
            if isinstance(holder, dict) and holder.get(part) is None:
                holder[part] = {}
            holder = holder[int(part) if isinstance(holder, list) else part]
        holder[int(parts[-1]) if isinstance(holder, list) else parts[-1]] = value
    except (TypeError, ValueError, IndexError):
        raise UserError(f"{key} cannot be set, as the file has no such group of settings or list entry.") from None


def locate(name: str, file: Path) -> Path | None:
    """What `name` in `file` stands for on this machine: beside the file, or from where the command is run."""
    path = _at_home(name)
    try:
        found = {place.resolve() for place in (file.parent / path, path) if place.exists()}
    except (OSError, ValueError):
        return None
    if len(found) > 1:
        raise UserError(f"'{name}' could be {' or '.join(sorted(map(str, found)))}. Give its whole path.")
    return found.pop() if found else None


def looks_like_a_path(name: str) -> bool:
    return name.startswith(("/", "./", "../", "~"))
