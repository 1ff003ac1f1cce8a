"""Compares the primitive's shortcuts with the model's plain output, on the job's own device, before step 1."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from peft.tuners.lora import LoraLayer
from torch.distributed.fsdp import FSDPModule

from tuneyard.data.memory import WIDEST_FLASH_HEAD
from tuneyard.data.model.config import ModelConfig
from tuneyard.data.rendering.render import TokenSequence
from tuneyard.training.checkpoints.weights import evaluating, gradients_dropped, own_slice, put_away
from tuneyard.training.logprobs import attention_check
from tuneyard.training.logprobs.attention_check import Shape, attention_shapes, kernel_error, reaches_are_right
from tuneyard.training.logprobs.primitive import KERNEL_NAMES, TREE_KERNELS, LogProbs, Packing
from tuneyard.training.logprobs.query_scaling import scales_by_place
from tuneyard.training.model.patching import checkpointed
from tuneyard.training.runtime.failures import is_out_of_memory
from tuneyard.training.runtime.hardware import Hardware

# Ordinary text: on random tokens, a real model's rounding errors are too large to tell from a fault.
PROBE_TEXT = (
    "The ferry left the harbour at seven, and by noon the island was in sight. "
    "To make bread, mix flour, water and salt, then let the dough rest overnight. "
    "Seventeen is a prime number, because nothing but one and itself divides it."
)
PROBE_TOKENS = 12
# More than two of linear attention's chunks of 64.
LONG_PROBE_TOKENS = 160
# Numbers compared of each weight's gradient.
_SAMPLE = 2**16

# Mean differences in nats. Passes of one shape run the same kernels, so they must agree more closely.
ROUNDING = {torch.float32: 1e-3, torch.bfloat16: 0.15}
SAME_SHAPE_ROUNDING = {torch.float32: 1e-5, torch.bfloat16: 0.01}
GRADIENT_ROUNDING = {torch.float32: 1e-3, torch.bfloat16: 0.15}
# Such an adapter adds about a tenth of its input's size.
_TRIAL_ADAPTER = 0.16


def checked(
    log_probs: LogProbs,
    model: Any,
    tokenizer: Any,
    longest: int,
    warn: Callable[[str], None],
    *,
    try_compiling: bool = False,
) -> LogProbs:
    """`log_probs` with every shortcut that leaves this model's results as they are, on rows up to `longest`."""
    model.eval()
    way = _without_kernels(log_probs, model, _probes(tokenizer, PROBE_TOKENS), longest)
    trials = Trials(way, model, tokenizer, longest)

    def passes(candidate: LogProbs, name: str) -> bool:
        if fault := next(filter(None, way.hardware.gather(trials.fault_of(candidate))), None):
            warn(f"The job does without {name}, which {fault}. The result is the same, but slower.")
        return not fault

    if way.packing is Packing.TREE_BY_BRANCH and has_gpu_kernels(way.hardware):
        candidates = (replace(way, packing=packing) for packing in trials.suitable_packings)
        way = next((candidate for candidate in candidates if passes(candidate, KERNEL_NAMES[candidate.packing])), way)
    if model.parts.recurrent.mixers and has_gpu_kernels(way.hardware) and find_spec("fla"):
        way = candidate if passes(candidate := replace(way, flash_linear=True), "flash-linear-attention") else way
    if try_compiling and way.packing in TREE_KERNELS:
        way = candidate if passes(candidate := replace(way, compiled=True), "compiled layers") else way
        model.parts.compiler.is_proven = way.compiled
    config = ModelConfig.of(model.config.to_dict(), {})
    # By branch, a GPU repeats the keys for each query head.
    if config.heads and config.key_value_heads and (way.hardware.cpu or way.packing in KERNEL_NAMES):
        way = replace(way, key_share=config.key_value_heads / config.heads)
    # Sampling runs outside any pass.
    model.parts.recurrent.use_packages(way.flash_linear)
    return way


def checked_for_scoring(log_probs: LogProbs, model: Any, tokenizer: Any, longest: int) -> LogProbs:
    """For a model that trains nothing. It does without the GPU's kernels, whose trials compare gradients."""
    model.parts.recurrent.use_packages(False)
    return _without_kernels(log_probs, model, _probes(tokenizer, PROBE_TOKENS), longest)


def has_gpu_kernels(hardware: Hardware) -> bool:
    return hardware.device.type == "cuda"


@torch.no_grad()
def _without_kernels(log_probs: LogProbs, model: Any, probes: list[TokenSequence], longest: int) -> LogProbs:
    """The quickest way that runs on any device."""
    plain = replace(log_probs, chunked_head=False, pad_tokens=0)(model, probes[-1:])
    tree = replace(log_probs, packing=Packing.TREE_BY_BRANCH, has_recurrence=bool(model.parts.recurrent.mixers))
    # Most models pass with both shortcuts at once, which spares a pass.
    if not log_probs.pad_tokens and _tree_is_exact(tree, model, probes, plain, longest):
        return tree
    if not _head_agrees(replace(log_probs, pad_tokens=0), model, probes[-1], plain):
        log_probs, tree = replace(log_probs, chunked_head=False), replace(tree, chunked_head=False)
        if not log_probs.pad_tokens and _tree_is_exact(tree, model, probes, plain, longest):
            return tree
    unshared = replace(log_probs, packing=Packing.UNSHARED)
    can_pack = not log_probs.pad_tokens and not any(map(scales_by_place, model.modules()))
    return unshared if can_pack and _keeps_apart(unshared, model, probes, plain) else log_probs


def _probes(tokenizer: Any, length: int) -> list[TokenSequence]:
    """Three sequences that part at the same token. In a tree, the last one comes after either of the others."""
    tokens, shared = np.resize(tokenizer.encode(PROBE_TEXT, add_special_tokens=False), (3, length)), length // 4
    tokens[:, : shared + 1] = tokens[0, : shared + 1]
    tokens[:, shared] = np.unique(tokens)[:3]
    return [TokenSequence(row, np.ones(length, dtype=bool)) for row in tokens]


def _head_agrees(log_probs: LogProbs, model: Any, probe: TokenSequence, plain: torch.Tensor) -> bool:
    try:
        return _distance(log_probs(model, [probe]), plain) <= ROUNDING[log_probs.hardware.dtype]
    except AttributeError:
        # The model is not a backbone followed by one linear layer.
        _recover(model)
        return False


def _tree_is_exact(tree: LogProbs, model: Any, probes: list[TokenSequence], plain: torch.Tensor, longest: int) -> bool:
    # In training mode, so that dropout shows as a difference: sequences that share a node would share its noise.
    model.train()
    try:
        return _keeps_apart(tree, model, probes, plain) and reaches_are_right(model, tree.hardware, longest)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        # A model that applies the mask by itself fails on our placeholder, each in a way of its own.
        _recover(model)
        return False
    finally:
        model.eval()


def _keeps_apart(log_probs: LogProbs, model: Any, probes: list[TokenSequence], plain: torch.Tensor) -> bool:
    """A model that ignores position_ids, or carries state along its row, lets a sequence see the one before it."""
    dtype = log_probs.hardware.dtype
    first, second = (log_probs(model, [before, probes[-1]])[-len(plain) :] for before in probes[:2])
    return _distance(first, second) <= SAME_SHAPE_ROUNDING[dtype] and _distance(first, plain) <= ROUNDING[dtype]


@dataclass
class Trials:
    """Holds a way's scores and gradients against those of a row for each sequence, with the model's own attention."""

    exact: LogProbs
    model: Any
    tokenizer: Any
    longest: int

    @cached_property
    def suitable_packings(self) -> list[Packing]:
        """The GPU's kernels that are meant for this model, the quickest first."""
        takes_varlen = self.exact.hardware.mixed_precision and all(
            not shape.has_sinks and shape.query[1] == shape.value[1] <= WIDEST_FLASH_HEAD for shape in self._shapes
        )
        return [Packing.TREE_BY_VARLEN] * takes_varlen + [Packing.TREE_BY_BLOCK]

    def fault_of(self, way: LogProbs) -> str | None:
        """Returns a clause that says what went wrong, if anything did."""
        dtype, (expected, expected_samples) = way.hardware.dtype, self._expected
        try:
            if way.packing in KERNEL_NAMES and not (way.flash_linear or way.compiled):
                error = np.max(
                    [0, *(kernel_error(TREE_KERNELS[way.packing], item, way.hardware) for item in self._shapes)]
                )
                if not error <= attention_check.ROUNDING[dtype]:
                    return f"disagreed with plain attention on this device (error {error:.1e})"
            scores, samples = self._run(way)
        except Exception as failure:
            _recover(self.model)
            return f"failed on this device ({type(failure).__name__}: {' '.join(str(failure).split())[:200]})"
        expected_gradient = torch.cat(list(expected_samples.values()))
        gradient = torch.cat([samples.get(name, 0 * sample) for name, sample in expected_samples.items()])
        error = ((gradient - expected_gradient).norm() / expected_gradient.norm()).item()
        distance = np.max(list(map(_distance, scores, expected)))
        if distance <= ROUNDING[dtype] and error <= GRADIENT_ROUNDING[dtype]:
            return None
        return f"disagreed with the plain model on this device ({distance:.1e} nats, gradient error {error:.1e})"

    @cached_property
    def _shapes(self) -> list[Shape]:
        return attention_shapes(self.model, self.exact.hardware, self.longest)

    @cached_property
    def _expected(self) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        return self._run(replace(self.exact, packing=Packing.ROW_EACH, pad_tokens=0))

    def _run(self, way: LogProbs) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        probes = _probes(self.tokenizer, max(PROBE_TOKENS, min(self.longest, LONG_PROBE_TOKENS)))
        samples: dict[str, torch.Tensor] = {}
        # The job's layout is not chosen yet, and may be one that has no room for every layer's activations.
        with (
            evaluating(self.model),
            _adapters_at_work(self.model),
            checkpointed(self.model.parts.layers),
            gradients_dropped(self.model, lambda name, whole: samples.update({name: _sample_of(whole)})),
        ):
            # Compiled code has other graphs for training, and those are the ones to try.
            self.model.train(way.packing in TREE_KERNELS and not way.has_dropout)
            (scores := way(self.model, probes)).sum().backward()
            with torch.no_grad():
                unrecorded = way(self.model.eval(), probes)
        return torch.stack([scores.detach(), unrecorded]), samples


@contextmanager
def _adapters_at_work(model: Any) -> Iterator[None]:
    """A new adapter adds nothing, and half of it gets no gradient, so a fault in it could not show."""
    put_away(model)
    layers: list[Any] = [layer for layer in model.modules() if isinstance(layer, LoraLayer)]
    ups = [
        (own_slice(matrix.weight.detach()), _TRIAL_ADAPTER / (layer.scaling[name] * layer.r[name] ** 0.5))
        for layer in layers
        for name, matrix in layer.lora_B.items()
    ]
    new = [(up, spread) for up, spread in ups if not up.any()]
    random = torch.Generator().manual_seed(0)
    for up, spread in new:
        up.copy_(torch.randn(up.shape, generator=random) * spread)
    try:
        yield
    finally:
        put_away(model)
        for up, _ in new:
            up.zero_()


def _sample_of(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.flatten()[:_SAMPLE].to(torch.float32, copy=True)


def _recover(model: Any) -> None:
    """Cleans up after a pass that raised halfway."""
    if isinstance(model, FSDPModule):
        model.reset_iter_state()
    model.zero_grad()


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    return (first - second).abs().mean().item()
