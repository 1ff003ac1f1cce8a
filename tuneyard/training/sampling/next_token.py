"""Choosing the next token of replies that are in one batch, each by the settings of its own sample."""

import math

import torch

from tuneyard.common.errors import UserError
from tuneyard.spec.interactive import Refused, Sample
from tuneyard.training.sampling.decoding import draw
from tuneyard.training.sampling.drawing import SampleReply

DIVERGED = Refused(
    message="These weights give outputs that are not numbers. Sample an earlier checkpoint, "
    "and lower the learning rate."
)
# Sorting a whole vocabulary takes longer than the model does, and this many tokens nearly always hold top_p.
_USUAL_NUCLEUS = 1024


def choose(logits: torch.Tensor, replies: list[SampleReply]) -> torch.Tensor:
    """Also notes each choice's log-probability on its reply, once nothing can fail any more."""
    tokens = torch.empty(len(replies), dtype=torch.long, device=logits.device)
    alike: dict[tuple[float, int | None, float], list[int]] = {}
    for row, reply in enumerate(replies):
        settings = reply.drawing.settings
        alike.setdefault((settings.temperature, settings.top_k, settings.top_p), []).append(row)
    for (temperature, top_k, top_p), rows in alike.items():
        members, scores = [replies[row] for row in rows], logits[rows].double()
        for index, member in enumerate(members):
            _adjust(scores, index, member.drawing.settings, member.tokens)
            _constrain(scores[index], member)
        if temperature == 0:
            tokens[rows] = scores.argmax(dim=-1)
        else:
            # From the largest, so that no temperature is low enough to overflow.
            scores.sub_(scores.amax(dim=-1, keepdim=True)).div_(max(temperature, 1e-30))
            tokens[rows] = draw(_truncated(scores, top_k, top_p), members)
    _note(logits.float().log_softmax(dim=-1), tokens, replies)
    return tokens


def _adjust(scores: torch.Tensor, row: int, settings: Sample, drawn: list[int]) -> None:
    if settings.logit_bias:
        scores[row, list(settings.logit_bias)] += scores.new_tensor(list(settings.logit_bias.values()))
    if drawn and (settings.presence_penalty or settings.frequency_penalty):
        tokens, counts = torch.tensor(drawn, device=scores.device).unique(return_counts=True)
        scores[row, tokens] -= settings.presence_penalty + settings.frequency_penalty * counts


def _constrain(scores: torch.Tensor, reply: SampleReply) -> None:
    if reply.matcher is None or not reply.is_growing:
        return
    try:
        forbidden = reply.matcher.forbidden_after(reply.tokens)
    except UserError as error:
        # Raising would fail the other samples of the batch too.
        reply.drawing.end(Refused(message=error.message))
    else:
        scores.masked_fill_(forbidden.to(scores.device), -math.inf)


def _truncated(scores: torch.Tensor, top_k: int | None, top_p: float) -> torch.Tensor:
    """A token that ties with the last one that is kept is kept too."""
    vocabulary = scores.shape[-1]
    if top_k and top_k < vocabulary:
        scores.masked_fill_(scores < scores.topk(top_k).values[:, -1:], -math.inf)
    if top_p < 1:
        shares = scores.softmax(dim=-1)
        likeliest = shares.topk(min(_USUAL_NUCLEUS, vocabulary)).values
        if (likeliest.sum(dim=-1) < top_p).any():
            likeliest = shares.sort(descending=True).values
        last = (likeliest.cumsum(dim=-1)[:, :-1] < top_p).sum(dim=-1, keepdim=True)
        scores.masked_fill_(shares < likeliest.gather(1, last), -math.inf)
    return scores


def _note(log_probs: torch.Tensor, tokens: torch.Tensor, replies: list[SampleReply]) -> None:
    chosen = log_probs.gather(1, tokens[:, None])[:, 0].tolist()
    top = log_probs.topk(min(max(reply.drawing.settings.top_logprobs for reply in replies), log_probs.shape[-1]))
    for reply, log_prob, *likeliest in zip(replies, chosen, top.indices.tolist(), top.values.tolist(), strict=True):
        if not math.isfinite(log_prob):
            reply.drawing.end(DIVERGED)
        reply.logprobs.append(log_prob)
        if count := reply.drawing.settings.top_logprobs:
            reply.top_logprobs.append(possible(*likeliest)[:count])


def possible(tokens: list[int], log_probs: list[float]) -> list[tuple[int, float]]:
    """Pairs them, without the tokens that the model rules out, since JSON has no minus infinity."""
    return [pair for pair in zip(tokens, log_probs, strict=True) if pair[1] > -math.inf]
