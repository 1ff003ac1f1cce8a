"""Files that get uploaded by mistake, each refused by name."""

import re

from tuneyard.data.problems import FileError

SUPPORTED = "JSONL, JSON, CSV, Parquet or xlsx"
_UNPACK = "Unpack it, and upload the data file inside"
_CONVERT = f"Save the rows as {SUPPORTED}"

_FOREIGN = [
    (rb"\xd0\xcf\x11\xe0", "an old Office file, or one with a password", "Save it as xlsx or CSV, with no password"),
    (rb"PK\x03\x04|PK\x05\x06", "a zip archive, or a workbook inside gzip", _UNPACK),
    (rb"PAR1[\x00-\x1f]", "Parquet inside gzip", _UNPACK),
    (rb"\x1f\x8b", "gzip inside gzip", _UNPACK),
    (rb"BZh\d1AY", "compressed with bzip2", _UNPACK),
    (rb"\xfd7zXZ", "compressed with xz", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "compressed with Zstandard", _UNPACK),
    (rb"7z\xbc\xaf|Rar!\x1a|(?s:.{257})ustar[\x00 ]", "an archive", _UNPACK),
    (rb"%PDF-", "a PDF document", _CONVERT),
    (rb"\{\\rtf", "an RTF document", "Save it as plain text"),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a", "an image", _CONVERT),
    (rb"ARROW1|\xff\xff\xff\xff", "an Arrow file", _CONVERT),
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


def refuse_binary(start: bytes) -> None:
    start = start[:8192]
    controls = len(start) - len(start.translate(None, _CONTROL_BYTES))
    undecodable = start.decode(errors="replace").count("\ufffd") + start.count(0)
    if min(controls, undecodable) > 4 + len(start) / 20 and not start.lstrip().startswith((b'{"', b"[{")):
        raise FileError(f"The file holds binary data, not text. {_CONVERT}, or set `encoding` if it is text.")
