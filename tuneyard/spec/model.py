"""What the server and the workers must agree on about a base model's files."""

import json
import math
import struct
from fnmatch import fnmatch
from pathlib import Path

# Enough to render and count tokens. Pickles and Python files are in neither list, so they are never fetched.
DESCRIPTION_PATTERNS = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]
WEIGHT_PATTERNS = ["model*.safetensors"]


def is_description_file(name: str) -> bool:
    return "/" not in name and any(fnmatch(name, pattern) for pattern in DESCRIPTION_PATTERNS)


def is_weight_file(name: str) -> bool:
    return "/" not in name and any(fnmatch(name, pattern) for pattern in WEIGHT_PATTERNS)


def weight_files(folder: Path) -> list[Path]:
    """The folder's safetensors files, or nothing unless all of them are there."""
    index = folder / "model.safetensors.index.json"
    names = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    files = [folder / name for name in sorted(names)]
    return files if all(file.is_file() for file in files) else []


def count_parameters(folder: Path) -> int:
    """Read from the safetensors headers, without loading a weight."""
    count = 0
    for path in weight_files(folder):
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(min(length, 100_000_000)))
        count += sum(math.prod(tensor["shape"]) for name, tensor in header.items() if name != "__metadata__")
    return count
