"""The images of a zip archive: finding the one that a row names, and rows from a folder for each label."""

import posixpath
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, takewhile
from urllib.parse import unquote
from zipfile import ZipInfo

from tuneyard.data.files.archive_files import IMAGE_NAME
from tuneyard.data.reading.problems import FileError, Kind, RowError, quote, quote_all

_UTF8_NAME = 0x800
_ALIKE_NAMES = 50
_ROOT = "//"


def encoding_of_names(files: list[ZipInfo], given: str | None) -> str | None:
    """macOS writes UTF-8 without saying so, and Windows the code page of its language."""
    try:
        "/".join(file.filename for file in files if not file.flag_bits & _UTF8_NAME).encode("cp437").decode()
    except UnicodeError:
        return given
    return "utf-8"


def path_of(file: ZipInfo, encoding: str | None) -> str:
    """As its maker saw it."""
    if encoding and not (file.flag_bits & _UTF8_NAME or file.filename.isascii()):
        with suppress(UnicodeError):
            return _tidy(file.filename.encode("cp437").decode(encoding))
    return _tidy(file.filename)


class ImageFinder:
    """People name images from their data file's folder, from the zip's top, by a path on their machine, or bare."""

    def __init__(self, images: list[ZipInfo], encoding: str | None) -> None:
        self._encoding = encoding
        # Backwards, so that the paths with one ending stand together.
        keys = ((_key(_ROOT + IMAGE_NAME.sub("", path_of(file, encoding))), index) for index, file in enumerate(images))
        self._keys, self._images = sorted(keys), images
        self._folders = {posixpath.dirname(path_of(file, encoding)) for file in images}
        self._scopes: dict[str, str] = {}
        self._shortened: dict[ZipInfo, str] = {}

    def find(self, name: str, data_file: str) -> list[ZipInfo]:
        """Several if the name is ambiguous."""
        name = name.removeprefix("file://")
        return self._find(_tidy(name), data_file) or (
            self._find(_tidy(unquote(name)), data_file) if "%" in name else []
        )

    def _find(self, name: str, data_file: str) -> list[ZipInfo]:
        folder, steps = posixpath.dirname(data_file), data_file.split("/")[:-1]
        bases = ["/".join(steps[:length]) for length in range(len(steps), -1, -1)]
        for base in bases:
            if found := self._ending_in(_ROOT + posixpath.normpath(posixpath.join(base, name))):
                return found
        scope = self._scope(data_file)
        found = self._ending_in(f"/{name}")
        if found := [file for file in found if path_of(file, self._encoding).startswith(scope)]:
            return found
        steps = name.split("/")[-20:]
        for start in range(1, len(steps)):
            for base in dict.fromkeys((scope, folder, *bases)):
                if found := self._ending_in(_ROOT + posixpath.join(base, *steps[start:])):
                    # cats/1.jpg and dogs/1.jpg cannot both be the zip's 1.jpg.
                    return found if self._shortened.setdefault(found[0], name.casefold()) == name.casefold() else []
        return []

    def _scope(self, data_file: str) -> str:
        """Where `train.csv` has its images, so that a missing one is not taken from `test/` instead."""
        if data_file not in self._scopes:
            folders = (f"{posixpath.splitext(data_file)[0]}/", f"{posixpath.dirname(data_file)}/")
            holding = (one for one in folders if any(f"{folder}/".startswith(one) for folder in self._folders))
            self._scopes[data_file] = next(holding, "")
        return self._scopes[data_file]

    def _ending_in(self, ending: str) -> list[ZipInfo]:
        key = _key(stem := IMAGE_NAME.sub("", ending))
        start = bisect_left(self._keys, (key,))
        alike = takewhile(lambda entry: entry[0].startswith(key), self._keys[start : start + _ALIKE_NAMES])
        paths = {self._images[index]: _ROOT + path_of(self._images[index], self._encoding) for _, index in alike}
        if stem == ending:
            return list(paths)
        exact = [file for file, path in paths.items() if path.endswith(ending)]
        return exact or [file for file, path in paths.items() if path.casefold().endswith(ending.casefold())]


def in_turns(images: list[ZipInfo], encoding: str | None) -> list[ZipInfo]:
    """One from each folder in turn, so that the first rows show every label."""
    by_folder: dict[str, list[ZipInfo]] = {}
    for file in images:
        by_folder.setdefault(posixpath.dirname(path_of(file, encoding)), []).append(file)
    turns = {file: turn for files in by_folder.values() for turn, file in enumerate(files)}
    return sorted(images, key=turns.__getitem__)


def labelled(images: list[ZipInfo], encoding: str | None) -> Iterator[dict[str, str] | RowError]:
    """A row for each image, with its folder's name as the label."""
    paths = [path_of(file, encoding) for file in in_turns(images, encoding)]
    folders = set(map(posixpath.dirname, paths))
    parents = {"", *map(posixpath.dirname, folders)}
    if len(set(map(posixpath.basename, folders - parents))) < 2:
        raise FileError(
            "The zip archive has images, and nothing that says what to learn from them. Put them in a folder for "
            "each label, or add a CSV or JSONL file with the columns image, question and answer."
        )
    for file in () if encoding else images:
        folder = posixpath.dirname(path_of(file, None))
        if not (file.flag_bits & _UTF8_NAME or posixpath.basename(folder).isascii()):
            raise FileError(
                f"The zip archive does not say how the name of its folder {quote(folder)} is encoded. Set `encoding` "
                "to that of the Windows that packed it, such as cp850, cp866, gb18030 or shift_jis."
            )
    for path in paths:
        if (folder := posixpath.dirname(path)) in parents:
            yield RowError(Kind.MISSING, f"{quote(path, 100)} is not in a label's folder. Move it into one.")
        else:
            yield {"image": path, "label": posixpath.basename(folder)}


def splits_of(images: list[ZipInfo], encoding: str | None) -> dict[str, list[ZipInfo]]:
    """The images by the folder that holds their label's folder, such as `train` and `test`."""
    splits: dict[str, list[ZipInfo]] = {}
    for file in images:
        splits.setdefault("/".join(path_of(file, encoding).split("/")[:-2]), []).append(file)
    return splits


def require_one_split(images: list[ZipInfo], encoding: str | None) -> None:
    splits = splits_of(images, encoding)
    # A stray image above the labels' folders is one row's fault.
    names = [name for name in splits if not any(other.startswith(f"{name}/") for other in islice(splits, 100))]
    if len(names := [name for name in names if name]) > 1:
        example = next((name for name in names if "train" in name.lower()), names[0])
        raise FileError(
            f"The zip archive has folders of labels in several places: {quote_all(names)}. Set `files` to the one "
            f"to read, such as {quote(example, 100)}, or to '*' for all of them."
        )


def _tidy(name: str) -> str:
    return re.sub(r"\A(?:\.?/)+", "", unicodedata.normalize("NFC", name).replace("\\", "/"))


def _key(path: str) -> str:
    return path.casefold()[::-1]
