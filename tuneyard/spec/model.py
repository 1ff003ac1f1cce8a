"""What the server and the workers must agree on about a base model's files."""

import json
import math
import struct
from fnmatch import fnmatch
from pathlib import Path

# Enough to render and count tokens. Pickles and Python files are in neither list, so they are never fetched.
DESCRIPTION_PATTERNS = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]
WEIGHT_PATTERNS = ["model*.safetensors"]

Shapes = dict[str, list[int]]
"""Of a model's tensors, by name."""
SHAPES_FILE = "tuneyard-shapes.json"
"""Stands in for the weights in the server's copy of a model's description."""


def is_description_file(name: str) -> bool:
    return "/" not in name and any(fnmatch(name, pattern) for pattern in DESCRIPTION_PATTERNS)


def is_weight_file(name: str) -> bool:
    return "/" not in name and any(fnmatch(name, pattern) for pattern in WEIGHT_PATTERNS)


def weight_file_names(folder: Path) -> list[str]:
    """The safetensors files that the model consists of, whether or not they are in the folder."""
    index = folder / "model.safetensors.index.json"
    names = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    return sorted(names)


def weight_files(folder: Path) -> list[Path]:
    """The folder's safetensors files, or nothing unless all of them are there."""
    files = [folder / name for name in weight_file_names(folder)]
    return files if all(file.is_file() for file in files) else []


def read_shapes(folder: Path) -> Shapes:
    """From the safetensors headers, without loading a weight."""
    shapes: Shapes = {}
    for path in weight_files(folder):
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(min(length, 100_000_000)))
        shapes |= {name: tensor["shape"] for name, tensor in header.items() if name != "__metadata__"}
    return shapes


def count_parameters(folder: Path) -> int:
    return sum(map(math.prod, read_shapes(folder).values()))
