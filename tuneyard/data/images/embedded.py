"""Image files written into text, as `data:` URLs or bare base64. Pillow is not needed for that."""

import base64
import binascii
import re

_STARTS = re.compile(
    rb"(?P<jpeg>\xff\xd8\xff)|(?P<png>\x89PNG)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)|(?P<bmp>BM....\0\0\0\0)"
    rb"|(?P<tiff>II\*\0|MM\0\*)|(?P<avif>....ftypavi[fs])",
    re.DOTALL,
)
_DATA_URL = re.compile(r"\s*data:[\w/+.;= -]{0,100},", re.IGNORECASE)
_BASE64 = re.compile(r"[\w+/-]{40}", re.ASCII)


def kind_of(data: bytes) -> str | None:
    """Such as `png`, which is both the file's extension and its media type."""
    return start.lastgroup if (start := _STARTS.match(data)) else None


def as_text(data: bytes) -> str:
    """An image becomes a URL. Other bytes become the text that they spell."""
    if kind := kind_of(data):
        return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    return data.decode(errors="surrogateescape")


def is_embedded(source: str) -> bool:
    if start := _DATA_URL.match(source):
        return not any(other in start[0] for other in ("audio/", "video/", "text/"))
    return bool((start := _BASE64.match(source)) and kind_of(base64.urlsafe_b64decode(start[0])))


def bytes_of(source: str) -> bytes:
    """Raises ValueError. Line breaks, the URL-safe alphabet and a lack of padding are all met in the wild."""
    start = _DATA_URL.match(source)
    text = source[start.end() if start else 0 :].encode("ascii").translate(bytes.maketrans(b"-_", b"+/"), b"\r\n\t =")
    return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
