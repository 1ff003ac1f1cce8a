"""Writes an export's weights and tokenizer into a folder, and checks them."""

import gc
from pathlib import Path

import torch

from tuneyard.common.errors import UserError
from tuneyard.data.rendering.render import Renderer
from tuneyard.spec.load_commands import ROUNDING_LOSES, SERVE_THE_ADAPTER
from tuneyard.training.exports.adapters import attach, write_adapter
from tuneyard.training.exports.capacity import GIB, require_room
from tuneyard.training.exports.chat_files import write_chat_files
from tuneyard.training.exports.check import (
    Built,
    Comparison,
    Probe,
    distance,
    mismatch,
    require_numbers,
)
from tuneyard.training.exports.gguf.build import build_gguf
from tuneyard.training.exports.loading import load_whole, stored_dtype
from tuneyard.training.exports.merging import WholeModel
from tuneyard.training.exports.request import OnProgress, Request, within

_PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


@torch.no_grad()
def build(request: Request, folder: Path, progress: OnProgress) -> Built:
    """`folder` is empty. If this raises, what it leaves there must not be used."""
    request.require_possible()
    if request.format == "gguf":
        return build_gguf(request, folder, progress)
    dtype = _dtype(request)
    require_room(request, dtype, folder)
    renderer = Renderer.load(request.model_path)
    probe = Probe(renderer, request.template_options)

    progress(0, "Running the base model")
    untuned = probe.outputs(load_whole(request.start))

    adapted: list[str] = []

    def write_and_check(dtype: torch.dtype, progress: OnProgress) -> Comparison:
        nonlocal adapted
        _free_last_model()
        expected, adapted = _write_weights(request, folder, dtype, probe, within(progress, 0, 0.75))
        write_chat_files(folder, renderer, request)
        _free_last_model()
        progress(0.75, "Loading the export again to check it")
        actual = probe.outputs_of_export(folder, request)
        return Comparison(distance(expected, actual), change=distance(expected, untuned))

    warning = None
    comparison = write_and_check(dtype, within(progress, 0.1, 0.8))
    if dtype != torch.float32 and not comparison.keeps_change:
        loss = (
            f"{ROUNDING_LOSES} {_PRECISIONS[dtype]} loses too much of what was learned: it moves a token's "
            f"log-probability by {comparison.difference:.2g}, and training moved it by {comparison.change:.2g}."
        )
        if request.precision != "auto":
            fix = "Export an adapter, or set" if request.could_be_adapter else "Set"
            raise UserError(f"{loss} {fix} precision to fp32.", code="export_rounded_away")
        instead = f" {SERVE_THE_ADAPTER}" if request.could_be_adapter else ""
        warning = f"{loss}{instead} This model is in fp32, and must be run so: vLLM needs --dtype float32."
        dtype = torch.float32
        for path in folder.iterdir():
            path.unlink()
        _free_last_model()
        require_room(request, dtype, folder)
        comparison = write_and_check(dtype, within(progress, 0.8, 1))
    if dtype == torch.float32 and not comparison.is_exact:
        raise mismatch(f"a token's log-probability differs from its sources' by {comparison.difference:.2g}")
    return Built(comparison, _PRECISIONS[dtype] if request.format == "merged" else None, adapted, warning)


def _dtype(request: Request) -> torch.dtype:
    if request.format == "adapter" or request.precision == "fp32":
        return torch.float32
    return torch.bfloat16 if request.precision == "bf16" else stored_dtype(request.model_path)


def _write_weights(
    request: Request, folder: Path, dtype: torch.dtype, probe: Probe, progress: OnProgress
) -> tuple[torch.Tensor, list[str]]:
    """Returns the outputs of the sources as they are, with nothing merged, and the weights that adapters change."""
    progress(0, "Running the tuned model")
    model = load_whole(request.weights)
    whole = WholeModel(model)
    tuned, layers = attach(model, request.adapters) if request.adapters else (model, {})
    expected = probe.outputs(tuned)
    require_numbers(expected)
    if request.format == "merged":
        whole.write(folder, layers, dtype, int(request.shard_gib * GIB), within(progress, 0.3, 1))
    else:
        progress(0.9, "Writing the adapter")
        write_adapter(folder, request, model, layers)
    return expected, list(layers)


def _free_last_model() -> None:
    """A model refers to itself, so it would stay in memory while the next one loads."""
    gc.collect()
