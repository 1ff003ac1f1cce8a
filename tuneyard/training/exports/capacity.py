"""Refusing an export that the machine's memory or disk cannot hold, before any work is done."""

import shutil
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from tuneyard.common.errors import UnavailableError
from tuneyard.common.ram import usable_ram
from tuneyard.data.memory import GIB
from tuneyard.data.memory.export import ExportMemory
from tuneyard.data.model.config import ModelConfig
from tuneyard.spec.gguf import DISK_BYTES
from tuneyard.training.checkpoints.weights import ADAPTER_WEIGHTS
from tuneyard.training.exports.loading import skeleton, stored_dtype
from tuneyard.training.exports.request import Request
from tuneyard.training.loop.sizing import size_of

# For the tokenizers and the allocator, and on disk for the tokenizer and the events.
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
    """Returns the bytes of memory that the kernel cannot reclaim, and the bytes of disk."""
    model = skeleton(request.weights)
    model.tie_weights()
    size = size_of(model)
    files = [file for source in request.adapters if (file := source.folder / ADAPTER_WEIGHTS).is_file()]
    adapters = sum(file.stat().st_size for file in files)
    adapts_head = any(_has_rows(file, size.vocabulary) for file in files)
    merged = 0 if request.format == "adapter" else dtype.itemsize
    is_rearranged = any(isinstance(step, WeightConverter) for step in get_model_conversion_mapping(model))
    is_converted = is_rearranged or ModelConfig.read(request.weights).quantisation is not None
    in_memory = stored_dtype(request.weights).itemsize * is_converted
    memory = ExportMemory(size, adapters, adapts_head, merged, in_memory)
    if request.format == "gguf":
        disk = size.parameters * DISK_BYTES[request.quantization]
        return _SPARE_MEMORY + int(memory.peak_bytes(0)), _SPARE_DISK + int(disk)
    disk = size.parameters * merged or 2 * adapters
    return _SPARE_MEMORY + int(memory.peak_bytes(request.shard_gib)), _SPARE_DISK + disk


def _has_rows(file: Path, rows: int) -> bool:
    # A damaged file is reported when it is read.
    with suppress(SafetensorError), safe_open(file, "pt") as tensors:
        return any(rows in tensors.get_slice(name).get_shape() for name in tensors.keys())  # noqa: SIM118
    return False
