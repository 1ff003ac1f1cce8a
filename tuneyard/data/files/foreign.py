"""Files that get uploaded by mistake, each refused by name."""

import re

from tuneyard.data.reading.problems import FileError

NEEDS_SEEKING = re.compile(rb"(?P<parquet>PAR1[\x00-\x1f])|(?P<arrow>ARROW1\0|\xff{4})|(?P<zip>PK\x03\x04|PK\x05\x06)")

_UNPACK = "Unpack it, and upload the data file inside"
_CONVERT = "Save the rows as JSONL, CSV, Parquet or xlsx, or a document as plain text"

_FOREIGN = [
    (rb"\xd0\xcf\x11\xe0", "an old Office file, or one with a password", "Save it as xlsx or CSV, with no password"),
    (rb"PK\x03\x04|PK\x05\x06", "a zip archive or a workbook inside gzip", _UNPACK),
    (rb"PAR1[\x00-\x1f]", "Parquet inside gzip", _UNPACK),
    (rb"\x1f\x8b", "gzip inside gzip", _UNPACK),
    (rb"BZh\d1AY", "compressed with bzip2", _UNPACK),
    (rb"\xfd7zXZ", "compressed with xz", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "compressed with Zstandard", _UNPACK),
    (rb"7z\xbc\xaf|Rar!\x1a|(?s:.{257})ustar[\x00 ]", "a tar, 7z or RAR archive", f"{_UNPACK}, or pack it as a zip"),
    (rb"%PDF-", "a PDF document", _CONVERT),
    (rb"\{\\rtf", "an RTF document", "Save it as plain text"),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a", "an image", "Pack your images into a zip, with a CSV that names them"),
    (rb"ARROW1|\xff\xff\xff\xff", "Arrow inside gzip", _UNPACK),
    (rb"SQLite format 3", "a SQLite database", _CONVERT),
    (rb"\x80[\x02-\x05]", "a Python pickle", _CONVERT),
    (rb"version https://git-lfs", "a Git LFS pointer, not the data", "Run `git lfs pull`, and upload the real file"),
    (rb"\s*(?i:<!doctype html|<html)", "a web page", "Download the raw file, not the page that shows it"),
    (rb"\s*<\?xml", "XML", _CONVERT),
]
_CONTROL_BYTES = bytes(byte for byte in range(32) if byte not in b"\t\n\r\x0c\x1b\x1f")


def refuse_foreign(start: bytes) -> None:
    for pattern, what, fix in _FOREIGN:
        if re.match(pattern, start):
            raise FileError(f"The file is {what}. {fix}.")


def looks_like_utf8_by_chance(start: bytes) -> str | None:
    """The cause and the fix, for bytes that a UTF-8 decoder might let through although they are no such text."""
    if re.search(rb"\x1b\$(?:[@B]|\)[AC])", start):
        return "it has the escape codes of ISO 2022. Set `encoding`, such as to iso2022_jp, or save it as UTF-8."
    start = start[:8192]
    controls = len(start) - len(start.translate(None, _CONTROL_BYTES))
    if 0 in start[:2] or (0 in start and controls > 4 + len(start) / 20 and not start.startswith((b'{"', b"[{"))):
        return (
            "it has zero bytes, as in binary data or in UTF-16 with no byte-order mark. "
            "If it is text, set `encoding`, such as to utf-16-le, or save it as UTF-8."
        )
    return None
