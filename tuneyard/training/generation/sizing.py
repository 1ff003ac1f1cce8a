"""Fitting a generation's sampling into the memory that its loaded model leaves."""

from typing import Any

from tuneyard.data.memory import GIB, MOST_REPACKED_BYTES, SAMPLING_BATCH, sampling
from tuneyard.data.memory.passes import Passes
from tuneyard.spec.job import Tuning
from tuneyard.training.loop.sizing import CPU_SHARE, NoRoomError, free_bytes, size_of
from tuneyard.training.runtime.hardware import Hardware
from tuneyard.training.sampling.vllm_choice import MOST_REPLIES

# For an adapter, and for the passes that check vLLM's replies.
_BESIDE_VLLM_BYTES = 2 * GIB


def builtin_batch(model: Any, hardware: Hardware, prompt: int, longest: int) -> int:
    """A GPU raises an error when it is full, and the sampler then takes fewer. On a CPU the kernel would kill it."""
    replies, passes = SAMPLING_BATCH, _passes(model, hardware)
    room = CPU_SHARE * free_bytes(hardware) - min(MOST_REPACKED_BYTES, passes.number * passes.model.parameters)
    while hardware.cpu and replies > 1 and sampling.sampling_bytes(passes, replies, prompt, longest) > room:
        replies //= 2
    return replies


def vllm_bytes(model: Any, hardware: Hardware, longest: int, free: int) -> int:
    passes, spare = _passes(model, hardware), free - _BESIDE_VLLM_BYTES
    if spare < (least := sampling.vllm_bytes(passes, sampling.VLLM_FEWEST_REPLIES, longest)):
        raise NoRoomError.for_vllm(least, spare)
    return min(spare, sampling.vllm_bytes(passes, MOST_REPLIES, longest))


def _passes(model: Any, hardware: Hardware) -> Passes:
    return Passes(size_of(model), Tuning(), hardware.dtype.itemsize, hardware.dtype.itemsize, hardware.cpu)
