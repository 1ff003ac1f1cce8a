"""The training primitive: sequences in, log-probabilities of their scored tokens out."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from types import MethodType
from typing import Any

import torch

from tuneyard.data.render import TokenSequence
from tuneyard.training import attention
from tuneyard.training.hardware import Hardware
from tuneyard.training.head import target_log_probs
from tuneyard.training.packing import Pack, fill_passes, fill_trees, input_length, node_count


class Packing(Enum):
    """How a pass holds its sequences, from the quickest way to the plainest."""

    TREE_BY_BLOCK = auto()
    TREE_BY_BRANCH = auto()
    UNSHARED = auto()
    ONE_AT_A_TIME = auto()


_TREE_KERNELS = {Packing.TREE_BY_BLOCK: attention.by_block, Packing.TREE_BY_BRANCH: attention.by_branch}


@dataclass(frozen=True)
class LogProbs:
    """Scores a model that `add_scoring` has prepared. `selfcheck.checked` decides which shortcuts the model allows."""

    hardware: Hardware
    token_budget: int
    packing: Packing = Packing.ONE_AT_A_TIME
    chunked_head: bool = True
    """Whether we apply the output head ourselves: on scored positions only, a chunk at a time."""

    @property
    def shares_prefixes(self) -> bool:
        return self.packing in _TREE_KERNELS

    def passes(self, sequences: Sequence[TokenSequence]) -> list[list[int]]:
        """The indices of the sequences to score together. Those with nothing to score are in no pass."""
        if self.shares_prefixes:
            return fill_trees(sequences, self.token_budget)
        budget = self.token_budget if self.packing is Packing.UNSHARED else 0
        return fill_passes([input_length(sequence) for sequence in sequences], budget)

    def tokens_read(self, sequences: Sequence[TokenSequence]) -> int:
        return node_count(sequences, share=self.shares_prefixes)

    def __call__(
        self, model: torch.nn.Module, sequences: Sequence[TokenSequence], temperature: float = 1.0
    ) -> torch.Tensor:
        """One pass: a flat fp32 tensor with an entry for each scored token, sequence by sequence."""
        pack, device = Pack.of(sequences, share=self.shares_prefixes), self.hardware.device
        tokens, positions, sources, targets = (
            torch.from_numpy(column).to(device) for column in (pack.tokens, pack.positions, pack.sources, pack.targets)
        )
        # With no mask, transformers starts a new attention block wherever a position is 0.
        kernel = _TREE_KERNELS.get(self.packing)
        mask = attention.carrying(kernel(pack, device), device) if kernel else None
        row = {"input_ids": tokens[None], "position_ids": positions[None], "attention_mask": mask, "use_cache": False}
        with self.hardware.autocast():
            # Through the outermost forward, because that is where DDP arranges to average the gradients.
            return model(scoring=_Scoring(row, sources, targets, temperature, self.chunked_head))


@dataclass(frozen=True)
class _Scoring:
    row: dict[str, Any]
    sources: torch.Tensor
    targets: torch.Tensor
    temperature: float
    chunked_head: bool


def add_scoring(causal_lm: Any) -> None:
    """Make the model's forward return log-probabilities when it is given `scoring`, and leave it alone otherwise."""
    plain_forward = causal_lm.forward

    def forward(self: Any, *args: Any, scoring: _Scoring | None = None, **kwargs: Any) -> Any:
        if scoring is None:
            return plain_forward(*args, **kwargs)
        if not scoring.chunked_head:
            logits = plain_forward(**scoring.row).logits[0, scoring.sources].float() / scoring.temperature
            return -torch.nn.functional.cross_entropy(logits, scoring.targets, reduction="none")
        # Not by indexing, whose backward pass adds a repeated node's gradients in no fixed order on the CPU.
        hidden = self.base_model(**scoring.row).last_hidden_state[0].index_select(0, scoring.sources)
        return target_log_probs(self, hidden, scoring.targets, scoring.temperature)

    # `generate` reads the signature to learn which inputs the model takes.
    forward.__wrapped__ = type(causal_lm).forward  # type: ignore[attr-defined]
    causal_lm.forward = MethodType(forward, causal_lm)
