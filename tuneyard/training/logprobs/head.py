"""The output head on scored positions only, a chunk at a time, so that a row's logits never exist at once."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch.utils.checkpoint import checkpoint
from trl.kernels import ChunkedLogProbFunction

from tuneyard.data.memory import VOCABULARY_CHUNK
from tuneyard.training.model.lora import has_adapter

_LOGITS_AT_A_TIME = 2**23
# With fewer, a GPU would spend its time reading the head's weight.
_LOGITS_AT_A_TIME_ON_GPU = 2**27


class Ranked(NamedTuple):
    """For each scored token: its log-probability, and those of the likeliest tokens in its place."""

    chosen: torch.Tensor
    top: torch.Tensor
    top_tokens: torch.Tensor

    @classmethod
    def of(cls, rows: torch.Tensor) -> Self:
        """From what `chosen_log_probs` gives. A flat tensor has none of the likeliest."""
        rows = rows if rows.ndim > 1 else rows[:, None]
        top, tokens = rows[:, 1:].tensor_split(2, dim=1)
        return cls(rows[:, 0], top, tokens.long())


def target_log_probs(
    causal_lm: Any, hidden: torch.Tensor, targets: torch.Tensor, temperature: float, likeliest: int = 0
) -> torch.Tensor:
    """`targets` has a token, or a row of tokens, for each row of `hidden`. The result is `chosen_log_probs`'s."""
    config, head = causal_lm.config.get_text_config(), causal_lm.get_output_embeddings()
    soft_cap, scale = getattr(config, "final_logit_softcapping", None), _logit_scale(config)
    if has_adapter(head) or targets.ndim > 1 or likeliest:
        choose = partial(chosen_log_probs, likeliest=likeliest)
        return _through_the_layer(head, hidden, targets, choose, scale, soft_cap, temperature)
    is_plain = soft_cap is None and head.bias is None and not head.weight.requires_grad
    # A reference's tied head is fp32 under autocast too, and `_FrozenHead` would cast all of it for each chunk.
    is_cast = head.weight.dtype == torch.float32 and torch.is_autocast_enabled("cpu")
    if is_plain and hidden.is_cpu and not is_cast:
        return _FrozenHead.apply(hidden.to(head.weight.dtype), head.weight, targets, scale / temperature)
    log_probs, *_ = ChunkedLogProbFunction.apply(
        hidden, head.weight, head.bias, targets, temperature, VOCABULARY_CHUNK, soft_cap, scale, (), None, None
    )
    return log_probs


def chosen_log_probs(logits: torch.Tensor, targets: torch.Tensor, likeliest: int = 0) -> torch.Tensor:
    """In the shape of `targets`. With `likeliest`, a row for each target, which `Ranked.of` takes apart."""
    if likeliest:
        log_probs = logits.log_softmax(dim=1)
        top = log_probs.topk(min(likeliest, logits.shape[1]))
        # A pass gives one tensor, and fp32 holds every id below 16 million exactly.
        return torch.cat([log_probs.gather(1, targets[:, None]), top.values, top.indices.float()], dim=1)
    if targets.ndim > 1:
        return logits.log_softmax(dim=1).gather(1, targets)
    return -torch.nn.functional.cross_entropy(logits, targets, reduction="none")


def _through_the_layer(
    head: Any,
    hidden: torch.Tensor,
    targets: torch.Tensor,
    choose: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    scale: float,
    soft_cap: float | None,
    temperature: float,
) -> torch.Tensor:
    """The kernels read the head's weight, and so miss an adapter. This makes each chunk's logits again to go back."""

    def score(chunk: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        logits = head(chunk).float()
        if soft_cap:
            return choose((logits * (scale / soft_cap)).tanh() * (soft_cap / temperature), wanted)
        return choose(logits if scale == temperature else logits * (scale / temperature), wanted)

    rows = max(64, (_LOGITS_AT_A_TIME if hidden.is_cpu else _LOGITS_AT_A_TIME_ON_GPU) // head.out_features)
    if len(hidden) <= rows:
        return score(hidden, targets)
    chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
    return torch.cat([checkpoint(score, chunk, wanted, use_reentrant=False) for chunk, wanted in chunks])


def _logit_scale(config: Any) -> float:
    """Cohere and Falcon-H1 multiply their logits, and Granite divides them. The self-check catches other ways."""
    factor = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1.0
    return factor / (getattr(config, "logits_scaling", None) or 1.0)


class _FrozenHead(torch.autograd.Function):
    """Two matrix products where TRL's kernel takes three, which is what counts on the CPU.

    A token's gradient has the same direction whatever the loss does with its log-probability. So it is taken while
    the logits are at hand, and the backward pass only scales it.
    """

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, scale: float) -> Any:
        log_probs, directions, ctx.scale = [], [], scale
        rows = max(64, _LOGITS_AT_A_TIME // len(weight))
        wide = hidden.new_empty(min(rows, len(hidden)), len(weight), dtype=torch.float32)
        narrow = wide if weight.dtype == wide.dtype else torch.empty_like(wide, dtype=weight.dtype)
        for chunk, wanted in zip(hidden.split(rows), targets[:, None].split(rows), strict=True):
            rounded = torch.mm(chunk, weight.T, out=narrow[: len(chunk)])
            logits = wide[: len(chunk)].copy_(rounded)
            torch.log_softmax(logits if scale == 1 else logits.mul_(scale), dim=1, out=logits)
            chosen = logits.gather(1, wanted)
            log_probs.append(chosen[:, 0])
            if ctx.needs_input_grad[0]:
                # The floor keeps out denormal numbers, which slow a CPU's matrix product many times over.
                logits.clamp_(min=-60).exp_().scatter_(1, wanted, chosen.expm1())
                directions.append(rounded.copy_(logits) @ weight)
        if directions:
            ctx.save_for_backward(torch.cat(directions))
        return torch.cat(log_probs)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return ctx.saved_tensors[0] * (-ctx.scale * gradient[:, None]), None, None, None
