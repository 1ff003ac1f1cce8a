"""An optimizer's state through `torch.distributed.checkpoint`, so that any number of ranks can read it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.tensor import DTensor

from tuneyard.spec.manifest import OPTIMIZER_SLICES

_MOMENTS = ("exp_avg", "exp_avg_sq")
# The step counts and the groups. Among the slices, every rank would need the file of the one that wrote them.
_SETTINGS = "settings.pt"


def save(state: dict[str, Any], checkpoint: Path, ranks: Any) -> None:
    """All of the process group `ranks` call this together. Each writes its own slices, in a file of its own."""
    folder, entries = checkpoint / OPTIMIZER_SLICES, state["state"]
    slices = {f"{index}.{name}": entry[name] for index, entry in entries.items() for name in _MOMENTS}
    with _plain_errors():
        # Copying ahead is for tensors on a GPU, and would start CUDA on this thread's default device.
        dcp.save(slices, storage_writer=dcp.FileSystemWriter(folder, per_thread_copy_ahead=0), process_group=ranks)
    if ranks.rank() == 0:
        steps = {index: {"step": entry["step"]} for index, entry in entries.items()}
        torch.save(state | {"state": steps}, folder / _SETTINGS)


def load(optimizer: torch.optim.Optimizer, checkpoint: Path) -> None:
    folder = checkpoint / OPTIMIZER_SLICES
    state = torch.load(folder / _SETTINGS, map_location="cpu", weights_only=True)
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    slices = {}
    for index, entry in state["state"].items():
        for name in _MOMENTS:
            slices[f"{index}.{name}"] = entry[name] = torch.zeros_like(weights[index])
    with _plain_errors():
        dcp.load(slices, storage_reader=dcp.FileSystemReader(folder), no_dist=not isinstance(weights[0], DTensor))
    optimizer.load_state_dict(state)


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Its own error is no `Exception`, and hides whether a disk was full or a file was damaged."""
    try:
        yield
    except CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None
