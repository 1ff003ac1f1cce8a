"""Whether a fully tuned model may be stored in bf16, which keeps under three digits of a weight."""

from typing import Any

import torch

from tuneyard.training.runtime.hardware import Hardware

MOST_LOST_SHARE = 0.25
"""Of the change that training made, in a result's weights or in an export's outputs."""
_SAMPLE = 4096


def remember_start(model: Any) -> None:
    """Keeps a sample of each trained weight. Call it while they are whole, and before a checkpoint is read."""
    model.start_sample = {name: _sample(weight) for name, weight in model.named_parameters() if weight.requires_grad}


def lost_share(model: Any, tensors: dict[str, torch.Tensor], dtype: torch.dtype, hardware: Hardware) -> float:
    """The size of the error from rounding to `dtype`, over that of the change since `remember_start`.

    All ranks call this together, each with the `tensors` that it is to write.
    """
    error = change = 0.0
    for name in sorted(model.start_sample.keys() & tensors.keys()):
        start = model.start_sample[name]
        now, stands_for = _sample(tensors[name]), tensors[name].numel() / len(start)
        error += stands_for * (now - now.to(dtype).double()).square().sum().item()
        change += stands_for * (now - start).square().sum().item()
    error, change = map(sum, zip(*hardware.gather((error, change)), strict=True))
    return (error / change) ** 0.5 if change else 0.0


def narrow_result(model: Any, tensors: dict[str, torch.Tensor], hardware: Hardware) -> str | None:
    """Rounds the weights among `tensors` to the job's precision in place, or else returns why they stay as trained."""
    if (share := lost_share(model, tensors, hardware.dtype, hardware)) > MOST_LOST_SHARE:
        return (
            f"The result is in fp32, since the error from rounding it to bf16 would be {share:.0%} of the change that "
            "training made. Load it in fp32, with the commands on the job's page."
        )
    for name in dict(model.named_parameters()).keys() & tensors.keys():
        tensors[name] = tensors[name].to(hardware.dtype)
    return None


def _sample(weight: torch.Tensor) -> torch.Tensor:
    """Takes values at random places, the same for the same size. A fixed stride could follow one column."""
    flat = weight.detach().flatten()
    if len(flat) > _SAMPLE:
        flat = flat[torch.randint(len(flat), (_SAMPLE,), generator=torch.Generator().manual_seed(0)).to(flat.device)]
    return flat.to("cpu", torch.float64, copy=True)
