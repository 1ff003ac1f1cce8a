"""What the server and the workers must agree on about a base model's files."""

import json
import math
import struct
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

from tuneyard.common.errors import FieldError

# Enough to render and count tokens. Pickles and Python files are in neither list, so they are never fetched.
DESCRIPTION_PATTERNS = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]
WEIGHT_PATTERNS = ["model*.safetensors"]

Shapes = dict[str, list[int]]
"""Of a model's tensors, by name."""
SHAPES_FILE = "tuneyard-shapes.json"
"""Stands in for the weights in the server's copy of a model's description."""

DEQUANTISED = ("mxfp4", "fp8")
"""Weights that are stored quantised by these methods are widened as they load, and are then like any others."""
IMAGE_TEXT_MODELS = (
    *("idefics3", "smolvlm", "llama4", "mistral3"),
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
)
"""Model types that `AutoModelForCausalLM` refuses, or loads without their tower and under other names."""

_PATH_SETTINGS = (
    *("weight_map", "transformers_weights", "configuration_files"),
    *("fast_tokenizer_files", "vocab", "merges", "init_inputs", "gguf_file"),
)


def _is_in_folder(name: str) -> bool:
    return name.isprintable() and not {"/", "\\"} & set(name)


def is_description_file(name: str) -> bool:
    return _is_in_folder(name) and any(fnmatch(name, pattern) for pattern in DESCRIPTION_PATTERNS)


def is_weight_file(name: str) -> bool:
    return _is_in_folder(name) and any(fnmatch(name, pattern) for pattern in WEIGHT_PATTERNS)


def weight_file_names(folder: Path) -> list[str]:
    """The safetensors files that the model consists of, whether or not they are in the folder."""
    index = folder / "model.safetensors.index.json"
    names = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    _require_in_folder(index, names)
    return sorted(names)


def require_self_contained(folder: Path) -> None:
    """Anyone can publish a model, and transformers opens the paths in its settings, wherever they lead."""
    for file in folder.glob("*.json"):
        if file.name.endswith(("config.json", ".index.json")):
            try:
                settings = json.loads(file.read_bytes())
            except (ValueError, RecursionError):
                continue  # Whatever needs the file will say that it is damaged.
            if isinstance(settings, dict):
                _require_in_folder(file, texts_in([settings.get(key) for key in _PATH_SETTINGS]))


def texts_in(value: object) -> list[str]:
    if isinstance(value, dict | list):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in texts_in(item)]
    return [value] if isinstance(value, str) else []


def _require_in_folder(file: Path, names: Iterable[str]) -> None:
    if stray := next((name for name in names if not _is_in_folder(name)), None):
        fix = "Choose a model whose files all lie in one folder."
        raise FieldError("model", f"The model's {file.name} names {stray[:200]!r}, which is not beside it. {fix}")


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
    return dequantised_shapes(shapes)


def read_described_shapes(description_folder: Path) -> Shapes:
    return dequantised_shapes(json.loads((description_folder / SHAPES_FILE).read_bytes()))


def dequantised_shapes(stored: Shapes) -> Shapes:
    """MXFP4 and FP8 weights as they are once loaded: unpacked, and without their scales."""
    scales = "_scale_inv", ".weight_scale", ".activation_scale", ".input_scale"
    shapes = {name: shape for name, shape in stored.items() if not name.endswith(scales)}
    for name, shape in stored.items():
        weight = name.removesuffix("_blocks")
        if name != weight and len(shape) == 4 and f"{weight}_scales" in shapes:
            del shapes[f"{weight}_scales"]
            experts, outputs, blocks, block_bytes = shapes.pop(name)
            shapes[weight] = [experts, 2 * blocks * block_bytes, outputs]
    return shapes


def count_parameters(folder: Path) -> int:
    return sum(map(math.prod, read_shapes(folder).values()))
