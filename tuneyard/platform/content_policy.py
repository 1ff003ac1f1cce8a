"""The content security policy of every page: only our own files, and nothing inline but plotly's two styles."""

import base64
import hashlib
from pathlib import Path


def _plotly_styles(script: Path) -> list[str]:
    """One is empty, and filled through the CSS object model. The other is for maps, and changes between versions."""
    maps = script.read_bytes().partition(b"textContent=`")[2].partition(b"`")[0]
    return [f"'sha256-{base64.b64encode(hashlib.sha256(style).digest()).decode()}'" for style in (b"", maps)]


def directives(plotly_folder: Path | None) -> dict[str, list[str]]:
    return {
        "default-src": ["'none'"],
        "script-src": ["'self'"],
        "style-src": ["'self'", *(_plotly_styles(plotly_folder / "plotly.min.js") if plotly_folder else [])],
        "img-src": ["'self'", "data:"],
        "connect-src": ["'self'"],
        "form-action": ["'self'"],
        "base-uri": ["'none'"],
        "frame-ancestors": ["'none'"],
    }
