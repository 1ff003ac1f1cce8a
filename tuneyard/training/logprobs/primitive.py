"""The training primitive: sequences in, log-probabilities of their scored tokens out."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from enum import Enum, auto
from types import MethodType
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from tuneyard.data.rendering.render import TokenSequence
from tuneyard.training.logprobs import attention
from tuneyard.training.logprobs.attention_kernels import Kernel, by_block, by_branch, by_varlen
from tuneyard.training.logprobs.head import Ranked, chosen_log_probs, target_log_probs
from tuneyard.training.logprobs.packing import (
    Pack,
    fill_passes,
    fill_trees,
    fill_with_groups,
    input_length,
    node_count,
    scored_positions,
)
from tuneyard.training.logprobs.recurrent import Paths, RecurrentLayers
from tuneyard.training.model.compiling import CompiledLayers
from tuneyard.training.model.router_loss import balance_recorded
from tuneyard.training.runtime.hardware import Hardware
from tuneyard.training.vision.inputs import vision_of


class Packing(Enum):
    """How a pass holds its sequences, from the quickest way to the plainest."""

    TREE_BY_VARLEN = auto()
    TREE_BY_BLOCK = auto()
    TREE_BY_BRANCH = auto()
    UNSHARED = auto()
    ROW_EACH = auto()
    """Padded on the right, which no causal model can see."""


TREE_KERNELS: dict[Packing, Kernel] = {
    Packing.TREE_BY_VARLEN: by_varlen,
    Packing.TREE_BY_BLOCK: by_block,
    Packing.TREE_BY_BRANCH: by_branch,
}
# Keys and values as wide as the queries are, with their gradients, about this share of what a layer keeps of a token.
_KEYS_OF_ACTIVATIONS = 1 / 8
KERNEL_NAMES = {Packing.TREE_BY_VARLEN: "variable-length FlashAttention", Packing.TREE_BY_BLOCK: "FlexAttention"}


@dataclass(frozen=True)
class LogProbs:
    """Scores a model that `add_scoring` has prepared. `selfcheck.checked` decides which shortcuts the model allows."""

    hardware: Hardware
    token_budget: int
    packing: Packing = Packing.ROW_EACH
    chunked_head: bool = True
    """Whether we apply the output head ourselves: on scored positions only, a chunk at a time."""
    pad_tokens: int = 0
    """The width of every row, with `ROW_EACH`. Without it, a pass holds one sequence, so that nothing is padded."""
    has_dropout: bool = False
    """Sequences that shared a node would share its noise, so each is a tree of its own."""
    has_recurrence: bool = False
    """Recurrent layers run on every sequence from its start, so the budget counts a shared prefix for each."""
    key_share: float = 1
    """The keys' width as a share of the queries'. Attention by branch copies the keys for each branch."""
    flash_linear: bool = False
    """Whether recurrent layers use flash-linear-attention's kernels."""
    compiled: bool = False
    likeliest: int = 0
    """Only `ranked` sets this, since it changes the shape of a pass's result."""

    @property
    def shares_prefixes(self) -> bool:
        return self.packing in TREE_KERNELS and not self.has_dropout

    @property
    def description(self) -> str:
        if self.pad_tokens:
            return f"Every row is padded to {self.pad_tokens:,} tokens."
        if self.packing is Packing.ROW_EACH:
            return "This model cannot keep packed sequences apart, so each has its own row. That is slower."
        if not self.shares_prefixes:
            cause = "dropout" if self.has_dropout else "this model's dropout or its own attention code"
            return f"Prefixes are not shared: that would not be exact with {cause}. That is slower."
        return "Shared prefixes are computed once."

    @property
    def kernels(self) -> list[str]:
        """The names of the GPU kernels that the self-check has allowed."""
        names = KERNEL_NAMES.get(self.packing), self.flash_linear and "flash-linear-attention"
        return [name for name in (*names, self.compiled and "compiled layers") if name]

    def passes(self, sequences: Sequence[TokenSequence], together: int = 1) -> list[list[int]]:
        """The indices of the sequences to score together. Those with nothing to score are in no pass.

        No pass splits a run of `together` sequences, such as a DPO pair.
        """
        runs = [range(start, start + together) for start in range(0, len(sequences), together)]
        copy_cost = 1 if self.has_recurrence else self.key_share * _KEYS_OF_ACTIVATIONS
        if self.packing is Packing.ROW_EACH:
            sizes = [together * (self.pad_tokens or 1) * (input_length(sequences[run[0]]) > 0) for run in runs]
            passes = fill_passes(sizes, self.token_budget if self.pad_tokens else 0)
        elif together > 1:
            groups = [[sequences[index] for index in run] for run in runs]
            passes = fill_with_groups(groups, self.token_budget, share=self.shares_prefixes, copy_cost=copy_cost)
        elif self.shares_prefixes:
            passes = fill_trees(sequences, self.token_budget, copy_cost)
        else:
            passes = fill_passes([input_length(sequence) for sequence in sequences], self.token_budget)
        return [[index for run in members for index in runs[run]] for members in passes]

    def tokens_read(self, sequences: Sequence[TokenSequence]) -> int:
        if self.packing is Packing.ROW_EACH:
            return len(sequences) * max(self.pad_tokens, *map(input_length, sequences))
        return node_count(sequences, share=self.shares_prefixes)

    def __call__(
        self, model: torch.nn.Module, sequences: Sequence[TokenSequence], temperature: float = 1.0
    ) -> torch.Tensor:
        """One pass: a flat fp32 tensor with an entry for each scored token, sequence by sequence."""
        return self._score(model, Pack.of(sequences, share=self.shares_prefixes), temperature)

    def of_targets(
        self, model: torch.nn.Module, sequences: Sequence[TokenSequence], targets: np.ndarray
    ) -> torch.Tensor:
        """One pass that scores, in the place of each scored token, a token or a row of tokens from `targets`."""
        pack = Pack.of(sequences, share=self.shares_prefixes)
        if targets.ndim > 1:
            return self._score(model, replace(pack, targets=targets), 1.0)
        # Where every position is scored, a shared prefix would otherwise go through the head once for each sequence.
        _, first, places = np.unique(pack.sources << 32 | targets, return_index=True, return_inverse=True)
        distinct = self._score(model, replace(pack, sources=pack.sources[first], targets=targets[first]), 1.0)
        return distinct.index_select(0, self.hardware.upload(places))

    def _score(self, model: torch.nn.Module, pack: Pack, temperature: float) -> torch.Tensor:
        columns = pack.tokens[None], pack.positions[None], pack.sources, pack.uses
        if self.packing is Packing.ROW_EACH:
            columns = pack.as_rows(self.pad_tokens)
        tokens, positions, sources, targets = map(self.hardware.upload, (*columns[:3], pack.targets))
        # With no mask, transformers starts a new attention block wherever a position is 0.
        kernel = TREE_KERNELS.get(self.packing)
        mask = attention.carrying(kernel(pack, self.hardware), positions[0]) if kernel else None
        row = {"input_ids": tokens, "position_ids": positions, "attention_mask": mask, "use_cache": False}
        # Through the outermost forward, because that is where an engine arranges to average the gradients.
        return model(scoring=_Scoring(self, pack, row, sources, targets, columns[3], temperature))

    @torch.no_grad()
    def each(
        self,
        model: torch.nn.Module,
        sequences: Sequence[TokenSequence],
        temperature: float = 1.0,
        between_passes: Callable[[], None] = lambda: None,
    ) -> list[torch.Tensor]:
        """A tensor for each sequence, in as many passes as that takes, and with no gradient."""
        found = [torch.empty(0, device=self.hardware.device)] * len(sequences)
        for group in self.passes(sequences):
            between_passes()
            members = [sequences[index] for index in group]
            parts = self(model, members, temperature).split([len(scored_positions(member)) for member in members])
            for index, part in zip(group, parts, strict=True):
                found[index] = part
        return found

    def ranked(self, model: torch.nn.Module, sequences: Sequence[TokenSequence], likeliest: int) -> list[Ranked]:
        """As `each`, with that many of the likeliest tokens. One softmax gives both, so that they compare exactly."""
        return [Ranked.of(rows) for rows in replace(self, likeliest=likeliest).each(model, sequences)]


class Parts:
    """What a pass needs of a model: the language model below its head, and the layers that shortcuts change."""

    def __init__(self, causal_lm: Any) -> None:
        embeddings = causal_lm.get_input_embeddings()
        models = [module for module in causal_lm.modules() if isinstance(module, PreTrainedModel)]
        self.backbone: Any = [model for model in models if embeddings in model.modules()][-1]
        self.layers = [module for module in self.backbone.modules() if isinstance(module, GradientCheckpointingLayer)]
        attention.prepare_layers(self.backbone, self.layers)
        self.recurrent = RecurrentLayers(self.layers)
        self.compiler = CompiledLayers(self.layers)
        self.balance: list[torch.Tensor] | None = None
        """While this is a list, each pass adds its routers' balancing loss to it."""

    def switch(self, paths: Paths | None = None, *, compiled: bool = False) -> None:
        """The choice holds until the model's next call, since checkpointing reruns the layers in the backward pass."""
        self.recurrent.paths = paths
        self.compiler.switch(compiled)


# Not a dataclass, which an engine would take apart and rebuild in its search for tensors.
class _Scoring:
    def __init__(
        self,
        way: LogProbs,
        pack: Pack,
        row: dict[str, Any],
        sources: torch.Tensor,
        targets: torch.Tensor,
        uses: np.ndarray,
        temperature: float,
    ) -> None:
        self._way, self._pack, self._row, self._temperature = way, pack, row, temperature
        self._sources, self._targets, self._uses = sources, targets, uses

    def run(self, causal_lm: Any, plain_forward: Callable[..., Any]) -> torch.Tensor:
        way, parts = self._way, causal_lm.parts
        paths = Paths.of(self._pack, way.hardware) if parts.recurrent.mixers and way.packing in TREE_KERNELS else None

        def switch(*_: object) -> None:
            parts.recurrent.use_packages(way.flash_linear)
            # A row of one token would get graphs of its own.
            parts.switch(paths, compiled=way.compiled and len(self._pack.tokens) > 1)

        switch()
        recording: AbstractContextManager[None] = nullcontext()
        if parts.balance is not None:
            recording = balance_recorded(parts.backbone, way.hardware.upload(self._uses), parts.balance)
        # In here, since DeepSpeed turns off an autocast that it finds around it.
        with way.hardware.autocast(), vision_of(causal_lm).in_pass(self._row, self._pack) as row, recording:
            if way.chunked_head:
                hidden = self._scored(parts.backbone(**row).last_hidden_state)
                scores = target_log_probs(causal_lm, hidden, self._targets, self._temperature, way.likeliest)
            else:
                logits = self._scored(plain_forward(**row).logits).float() / self._temperature
                scores = chosen_log_probs(logits, self._targets, way.likeliest)
        if scores.requires_grad:
            # The model may be called again before this pass goes backward.
            scores.register_hook(switch)
        return scores

    def _scored(self, outputs: torch.Tensor) -> torch.Tensor:
        # Not by indexing, whose backward pass adds a repeated node's gradients in no fixed order on the CPU.
        return outputs.flatten(0, 1).index_select(0, self._sources)


def add_scoring(causal_lm: Any) -> None:
    """Make the model's forward return log-probabilities when it is given `scoring`, and leave it alone otherwise."""
    plain_forward = causal_lm.forward
    causal_lm.parts = Parts(causal_lm)

    def forward(self: Any, *args: Any, scoring: _Scoring | None = None, **kwargs: Any) -> Any:
        if scoring:
            return scoring.run(self, plain_forward)
        self.parts.switch()
        return plain_forward(*args, **kwargs)

    # `generate` reads the signature to learn which inputs the model takes.
    forward.__wrapped__ = type(causal_lm).forward  # type: ignore[attr-defined]
    causal_lm.forward = MethodType(forward, causal_lm)
