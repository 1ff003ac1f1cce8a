"""The training primitive: sequences in, log-probabilities of their scored tokens out."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from trl.kernels import ChunkedLogProbFunction

from tuneyard.data.render import TokenSequence
from tuneyard.training.hardware import Hardware
from tuneyard.training.packing import Pack, fill_passes, input_length

VOCABULARY_CHUNK = 16_384


@dataclass(frozen=True)
class LogProbs:
    """Scores a model that `add_scoring` has prepared. `selfcheck.checked` decides which shortcuts the model allows."""

    hardware: Hardware
    token_budget: int
    packed: bool = True
    """Whether sequences share a pass."""
    chunked_head: bool = True
    """Whether we apply the output head ourselves: on scored positions only, a part of the vocabulary at a time."""

    def passes(self, sequences: Sequence[TokenSequence]) -> list[list[int]]:
        """The indices of the sequences to score together. Those with nothing to score are in no pass."""
        return fill_passes([input_length(sequence) for sequence in sequences], self.token_budget if self.packed else 0)

    def __call__(
        self, model: torch.nn.Module, sequences: Sequence[TokenSequence], temperature: float = 1.0
    ) -> torch.Tensor:
        """One pass: a flat fp32 tensor with an entry for each scored token, sequence by sequence."""
        pack = Pack.of(sequences, self.hardware.device)
        with self.hardware.autocast():
            # Through the outermost forward, because that is where DDP arranges to average the gradients.
            return model(
                input_ids=pack.tokens[None],
                position_ids=pack.positions[None],
                scoring=(pack.sources, pack.targets, temperature, self.chunked_head),
            )


def add_scoring(causal_lm: Any) -> None:
    """Make the model's forward return log-probabilities when it is given `scoring`, and leave it alone otherwise."""
    plain_forward = causal_lm.forward
    config = causal_lm.config.get_text_config()
    soft_cap, scale = getattr(config, "final_logit_softcapping", None), _logit_scale(config)

    def forward(self: Any, *args: Any, scoring: tuple[Any, ...] | None = None, **kwargs: Any) -> Any:
        if scoring is None:
            return plain_forward(*args, **kwargs)
        sources, targets, temperature, chunked_head = scoring
        # transformers separates packed sequences only when there is neither an attention mask nor a cache.
        row = {"input_ids": kwargs["input_ids"], "position_ids": kwargs["position_ids"], "use_cache": False}
        if not chunked_head:
            logits = plain_forward(**row).logits[0, sources].float() / temperature
            return -torch.nn.functional.cross_entropy(logits, targets, reduction="none")
        hidden = self.base_model(**row).last_hidden_state[0, sources]
        head = self.get_output_embeddings()
        log_probs, *_ = ChunkedLogProbFunction.apply(
            hidden, head.weight, head.bias, targets, temperature, VOCABULARY_CHUNK, soft_cap, scale, (), None, None
        )
        return log_probs

    # `generate` reads the signature to learn which inputs the model takes.
    forward.__wrapped__ = type(causal_lm).forward  # type: ignore[attr-defined]
    causal_lm.forward = MethodType(forward, causal_lm)


def _logit_scale(config: Any) -> float:
    """Cohere and Falcon-H1 multiply their logits, and Granite divides them. The self-check catches other ways."""
    factor = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1.0
    return factor / (getattr(config, "logits_scaling", None) or 1.0)
