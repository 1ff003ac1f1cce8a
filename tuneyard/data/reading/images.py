"""Finds the images that rows name, checks and stores each once, and puts their hashes into the rows."""

import re
from collections.abc import Callable
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

from PIL import Image

from tuneyard.common.addresses import AddressPolicy
from tuneyard.common.sizes import size_text
from tuneyard.data.files import limits
from tuneyard.data.files.archive import Archive
from tuneyard.data.files.base import Container, InputFile
from tuneyard.data.images import embedded
from tuneyard.data.images.decoding import ImageError, check_bytes, measure
from tuneyard.data.images.fetching import fetch
from tuneyard.data.images.store import ImageWriter
from tuneyard.data.reading.problems import FileError, Kind, RowError, quote, quote_all
from tuneyard.data.shapes.image_marks import replace_marks, split_into_parts, turns_of

_ADDRESS = re.compile(r"https?://", re.IGNORECASE)
_OR_IGNORE = "If the text is whole without it, add its column to the read option `ignore`."


class RowImages:
    """With no `policy` nothing is fetched, as in a preview. A grey picture stands in for what is not at hand."""

    def __init__(
        self, target: Path | None, input_file: InputFile, container: Container, policy: AddressPolicy | None
    ) -> None:
        self.writer = ImageWriter(target)
        self._input, self._policy = input_file, policy
        self._archive = container if isinstance(container, Archive) else None
        self._known: dict[object, str | ImageError] = {}
        self._loaded_bytes = 0
        self._latest = self._grey = b""

    def put_into(self, row: dict[str, Any], sources: list[str], line: int) -> None:
        hashes: dict[str, str] = {}

        def hash_of(source: str) -> str:
            if source not in hashes:
                hashes[source] = self._hash(source, line, len(hashes) + 1)
            return hashes[source]

        split_into_parts(turns_of(row), sources, lambda source: self.writer.part(hash_of(source)))
        # GRPO's rows carry the file's other columns, and must not carry megabytes of base64 in them.
        short = {source: image for source, image in hashes.items() if embedded.is_embedded(source)}
        for key in row.keys() - {"messages", "prompt", "chosen", "rejected"}:
            row[key] = _shortened(row[key], sources, short)

    def _hash(self, source: str, line: int, number: int) -> str:
        name = f"The image {quote(source if len(source) < 100 else '…' + source[-90:], 100)}"
        try:
            if embedded.is_embedded(source):
                name = f"Image {number} of the row"
                return self._add(_decoded(source))
            if not source.isprintable() or len(source) > 4000:
                name = f"Image {number} of the row"
                return self._add(source.encode(errors="replace"))
            if _ADDRESS.match(source):
                return self._once(source, partial(self._fetched, source))
            return self._from_the_archive(source, line)
        except ImageError as error:
            raise RowError(Kind.IMAGE, f"{name} {error.fault}") from None

    def _from_the_archive(self, name: str, line: int) -> str:
        if (archive := self._archive) is None:
            raise ImageError(f"is not in this file. Pack the file and its images into one zip. {_OR_IGNORE}")
        if not (found := archive.find_image(name, line)):
            raise ImageError("is not in the zip archive. Add it, correct its name, or remove the row.")
        if found[1:]:
            raise ImageError(
                f"could be any of {quote_all(sorted(file.filename for file in found), 3)}. Give its whole path."
            )

        def read() -> bytes:
            check_bytes(found[0].file_size)
            try:
                data = archive.read_image(found[0])
            except FileError as error:
                raise ImageError(f"cannot be unpacked. {error.message}") from None
            return self._stand_in() if data is None else data

        return self._once(found[0], read)

    def _fetched(self, url: str) -> bytes:
        if not self._input.options.fetch_images:
            raise ImageError(f"is at an address. To download it, set the read option `fetch_images`. {_OR_IGNORE}")
        return fetch(url, self._policy) if self._policy else self._stand_in()

    def _once(self, key: object, load: Callable[[], bytes]) -> str:
        if key not in self._known:
            try:
                self._known[key] = self._add(load())
            except ImageError as error:
                self._known[key] = ImageError(error.fault)
                self._input.progress(0)
        if isinstance(known := self._known[key], ImageError):
            raise ImageError(known.fault)
        return known

    def _add(self, data: bytes) -> str:
        self._input.progress(0)
        self._loaded_bytes += len(data)
        most = limits.MAX_FILE_BYTES if self._input.options.fetch_images else self._input.most_bytes
        if self._loaded_bytes > most:
            raise FileError(f"The images take more than {size_text(most)}, the limit for this file. Split it up.")
        image, self._latest = self.writer.add(data), data
        return image

    def _stand_in(self) -> bytes:
        """As large as the image before it, so that a sample's count of tokens stays near the truth."""
        if not self._grey:
            Image.new("L", measure(self._latest) if self._latest else (512, 512), 200).save(file := BytesIO(), "PNG")
            self._grey = file.getvalue()
        return self._grey


def _decoded(source: str) -> bytes:
    try:
        return embedded.bytes_of(source)
    except ValueError:
        raise ImageError("is not valid base64. Encode it again.") from None


def _shortened(value: Any, sources: list[str], short: dict[str, str]) -> Any:
    if type(value) is dict:
        return {key: _shortened(item, sources, short) for key, item in value.items()}
    if type(value) is list:
        return [_shortened(item, sources, short) for item in value]
    if type(value) is not str:
        return value
    return short.get(value) or replace_marks(value, sources, lambda source: short.get(source, source))
