"""A text file as chunks of UTF-8, however it was compressed and encoded."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tuneyard.data import limits
from tuneyard.data.containers.base import Reading
from tuneyard.data.containers.encoding import is_mostly_utf8, legacy_encoding, marked_encoding, wide_encoding
from tuneyard.data.containers.foreign import refuse_binary, refuse_foreign
from tuneyard.data.problems import FileError, ProblemLog, quote
from tuneyard.spec.sizes import size_text

CHUNK_BYTES = 2**18
GZIP_MAGIC = b"\x1f\x8b"

# A byte that cannot be decoded stays invalid in the UTF-8, so that the row it is in gets the blame.
_MARK_DAMAGE = "tuneyard.mark_damage"
codecs.register_error(_MARK_DAMAGE, lambda error: ("\udcff", getattr(error, "end", 0)))


class Text:
    def __init__(self, file: BinaryIO, reading: Reading) -> None:
        self.reading = reading
        self.encoding = "utf-8"
        self._file = file
        self._mark = b""
        self._head = b""
        self._failure: FileError | None = None
        self._rest = self._as_utf8(self._unpacked())

    @property
    def ascii_width(self) -> int:
        """The bytes that an ASCII character takes in the file."""
        return len("a".encode(self.encoding))

    def head(self, size: int = CHUNK_BYTES) -> bytes:
        """At least the first `size` bytes, where there are that many. `chunks` gives them again."""
        pieces, length = [self._head], len(self._head)
        try:
            while length < size and (chunk := next(self._rest, None)) is not None:
                pieces.append(chunk)
                length += len(chunk)
        except FileError as error:
            if not length:
                raise
            self._failure = error
        self._head = b"".join(pieces)
        return self._head

    def chunks(self) -> Iterator[bytes]:
        for start in range(0, len(self._head), CHUNK_BYTES):
            yield self._head[start : start + CHUNK_BYTES]
        self._head = b""
        yield from self._rest
        if self._failure:
            raise self._failure

    def strings(self) -> Iterator[str]:
        return codecs.iterdecode(self.chunks(), "utf-8", "surrogateescape")

    def write_start(self, target: Path, *, lines: int | None = None, characters: int = 0, ending: str = "") -> None:
        """Write the first lines or characters in the file's own encoding, so that every option still applies."""
        with self.reading.path.open("rb") as file:
            again = Text(file, Reading(self.reading.path, self.reading.options, ProblemLog(), self.reading.progress))
            pieces, length, line_ends = [], 0, 0
            try:
                for piece in again.strings():
                    pieces.append(piece)
                    length += len(piece)
                    line_ends += max(piece.count("\n"), piece.count("\r"))
                    if length > 8 * limits.MAX_ROW_BYTES or (length >= characters and line_ends > (lines or -1)):
                        break
            except FileError:
                pass  # Damage past the start is for the full check to report.
        text = "".join(pieces)
        if lines is not None:
            ends = (match.end() for count, match in enumerate(re.finditer(r"\r\n?|\n", text), 1) if count == lines)
            characters = next(ends, len(text))
        errors = "surrogatepass" if again.encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
        target.write_bytes(again._mark + (text[:characters] + ending).encode(again.encoding, errors))

    def _unpacked(self) -> Iterator[bytes]:
        size = max(1, self.reading.path.stat().st_size)
        packed = self._file.read(2) == GZIP_MAGIC
        self._file.seek(0)
        chunks = _gunzip(self._file, size) if packed else iter(lambda: self._file.read(CHUNK_BYTES), b"")
        for chunk in chunks:
            self.reading.progress(self._file.tell() / size)
            yield chunk

    def _as_utf8(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        first = next(chunks, b"")
        refuse_foreign(first)
        encoding, mark_length = marked_encoding(first)
        self._mark, first = first[:mark_length], first[mark_length:]
        given = self.reading.options.encoding
        if given in ("utf-16", "utf-32"):
            given = wide_encoding(first) or f"{given}-le"
        encoding = encoding or ("utf-8" if given == "utf-8-sig" else given) or wide_encoding(first)
        if encoding is None:
            refuse_binary(first)
        chunks = chain([first], chunks)
        if encoding is None:
            line = 1
            # ASCII reads the same in every candidate, so the choice waits for the first other byte.
            for chunk in chunks:
                if not chunk.isascii():
                    break
                line += int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("\n")))
                yield chunk
            else:
                return
            following = b""
            try:
                following = next(chunks, b"")
            except FileError as error:
                self._failure = error
            # At the end of the file, a last odd byte is not the start of a character that goes on.
            encoding, chunks = self._guess(chunk + (following or b"\n"), line), chain([chunk, following], chunks)
        self.encoding = encoding
        if encoding == "utf-8":
            yield from filter(None, chunks)
            return
        try:
            for text in codecs.iterdecode(chunks, encoding, _MARK_DAMAGE):
                yield text.encode(errors="surrogateescape")
        except UnicodeError:
            # Stateful encodings can fail without asking the error handler.
            raise FileError(f"The file is not valid {encoding}. Set another `encoding`, or save it as UTF-8.") from None

    def _guess(self, data: bytes, first_line: int) -> str:
        if is_mostly_utf8(data):
            return "utf-8"
        start = int(np.argmax(np.frombuffer(data, np.uint8) > 127))
        line_start = data.rfind(b"\n", 0, start) + 1
        if encoding := legacy_encoding(data):
            shown = data[max(line_start, start - 15) : start + 120].decode(encoding, "ignore").partition("\n")[0]
            guess = f"It was read as {encoding}, which gives {quote(shown.strip(), 45)}. If that looks wrong, set"
        else:
            guess = "Its encoding is unclear, so set"
        message = f"The file is not UTF-8. {guess} `encoding`, or save the file as UTF-8."
        self.reading.log.about_file("warning", message, first_line + data.count(b"\n", 0, start))
        return encoding or "utf-8"


def _gunzip(file: BinaryIO, size: int) -> Iterator[bytes]:
    most, total = limits.max_expanded_bytes(size), 0
    pending = bytearray()
    with gzip.GzipFile(fileobj=file, mode="rb") as unpacked:
        while True:
            try:
                # `read` would lose what it had unpacked before it met the damage.
                piece = unpacked.read1(CHUNK_BYTES)
            except (EOFError, gzip.BadGzipFile, zlib.error):
                if pending:
                    yield bytes(pending)
                raise FileError("The gzip file is cut short or damaged. Compress and upload it again.") from None
            total += len(piece)
            if total > most:
                raise FileError(
                    f"The gzip file expands to more than {size_text(most)}, the limit for one of its size. "
                    f"Upload it uncompressed, in files of up to {size_text(limits.MAX_FILE_BYTES)}."
                )
            pending += piece
            if pending and (len(pending) >= CHUNK_BYTES or not piece):
                yield bytes(pending)
                pending.clear()
            if not piece:
                return
