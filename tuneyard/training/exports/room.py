"""Refusing an export that the machine's memory or disk cannot hold, before any work is done."""

import shutil
from pathlib import Path

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from tuneyard.spec.errors import UnavailableError
from tuneyard.spec.ram import usable_ram
from tuneyard.training.exports.loading import skeleton, stored_dtype
from tuneyard.training.exports.merging import by_layer
from tuneyard.training.exports.request import Request
from tuneyard.training.weights import ADAPTER_WEIGHTS

GIB = 2**30
_FP32 = torch.float32.itemsize
# For the check's activations and logits, and on disk for the tokenizer and the events.
_SPARE_MEMORY, _SPARE_DISK = GIB // 2, GIB // 8


def require_room(request: Request, dtype: torch.dtype, folder: Path) -> None:
    memory, disk = needed_bytes(request, dtype)
    merged = request.format == "merged"
    if memory > (free := usable_ram().available):
        raise UnavailableError(
            f"This export needs about {memory / GIB:.1f} GiB of memory, and the worker has {free / GIB:.1f} GiB free. "
            f"{'Lower shard_gib, or use' if merged else 'Use'} a worker with more memory.",
            code="too_little_memory",
        )
    if disk > (free := shutil.disk_usage(folder).free):
        raise UnavailableError(
            f"This export needs about {disk / GIB:.1f} GiB of disk, and the worker has {free / GIB:.1f} GiB free. "
            f"Ask its operator to free space{', or export an adapter' if merged and request.adapters else ''}.",
            code="disk_full",
        )


def needed_bytes(request: Request, dtype: torch.dtype) -> tuple[int, int]:
    """Of memory that the kernel cannot take back, and of disk."""
    model = skeleton(request.weights)
    model.tie_weights()
    sizes = {name: weight.numel() for name, weight in model.named_parameters()}
    layer = max(sum(sizes[name] for name in group) for group in by_layer(sizes))
    files = (source.folder / ADAPTER_WEIGHTS for source in request.adapters)
    adapters = sum(file.stat().st_size for file in files if file.is_file())
    # The adapters as they are read and as they are attached; a weight in fp32, its change and their rounded sum.
    memory = _SPARE_MEMORY + 3 * adapters + 3 * _FP32 * max(sizes.values())
    exported = dtype.itemsize if request.format == "merged" else 0
    # Weights that are rearranged as they load, as a mixture's experts are, no longer map their file.
    if any(isinstance(step, WeightConverter) for step in get_model_conversion_mapping(model)):
        memory += sum(sizes.values()) * max(exported, stored_dtype(request.weights).itemsize) + 2 * _FP32 * layer
    if request.format == "adapter":
        return memory + 2 * adapters, _SPARE_DISK + 2 * adapters
    whole = sum(sizes.values()) * exported
    return memory + layer * exported + min(whole, int(request.shard_gib * GIB)), _SPARE_DISK + whole
