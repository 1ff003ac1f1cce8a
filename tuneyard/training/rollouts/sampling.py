"""A job's replies to its rows, or its episodes: drawn at random for training, and the likeliest for a verdict."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tuneyard.data.rendering.render import TokenSequence
from tuneyard.data.rendering.rows import episode_seed
from tuneyard.data.tokens import TokenRow
from tuneyard.rewards.base import Row
from tuneyard.rewards.reply import Reply
from tuneyard.training.loop.session import Session
from tuneyard.training.rollouts.episodes import Opening, Rollout
from tuneyard.training.sampling.requests import Drawn, Request
from tuneyard.training.sampling.vllm_sampler import greedy_replies, writing_turns


def sampled(session: Session, rows: Sequence[TokenRow], seeds: Sequence[tuple[int, ...]]) -> list[Rollout]:
    """All ranks call this together. The seeds of a group differ only in their last number."""
    grpo, prompts = session.grpo, [row.sequences[0].tokens.tolist() for row in rows]
    if session.player:
        openings = [
            Opening(row.row or {}, prompt, _task_seed(seed), grpo.temperature, seed)
            for row, prompt, seed in zip(rows, prompts, seeds, strict=True)
        ]
        return played(session, session.model, openings, session.heartbeat.advance)
    settings = grpo.max_completion_tokens, grpo.temperature
    requests = [Request(prompt, *settings, seed) for prompt, seed in zip(prompts, seeds, strict=True)]
    drawn = session.vllm.generate(session.model, requests, session.heartbeat.advance) if session.vllm else None
    if drawn is None:
        drawn = [Drawn(tokens, []) for tokens in session.sampler.sample(prompts, seeds, *settings)]
    each = zip(rows, prompts, drawn, strict=True)
    return [_single_turn(session, row.row or {}, prompt, one) for row, prompt, one in each]


def likeliest(session: Session, model: Any, rows: Sequence[TokenRow], pause: Callable[[], None]) -> list[Reply]:
    asked = [
        Opening(row.row or {}, row.sequences[0].tokens.tolist(), episode_seed(row.row or {}, row.line)) for row in rows
    ]
    if session.player:
        return [rollout.reply for rollout in played(session, model, asked, pause)]
    prompts, longest = [one.prompt for one in asked], session.grpo.max_completion_tokens
    written = greedy_replies(session.sampler, session.vllm, model, prompts, longest, pause)
    return [
        session.read_reply(one.prompt, tokens, one.row.get("tools")) for one, tokens in zip(asked, written, strict=True)
    ]


def played(session: Session, model: Any, openings: list[Opening], pause: Callable[[], None]) -> list[Rollout]:
    assert session.player is not None

    def waiting() -> None:
        # A call has a time limit of its own.
        session.heartbeat.advance()
        pause()

    with writing_turns(session.sampler, session.vllm, model, pause) as write:
        options = session.spec.training.template_options
        return session.player.play(openings, session.grpo.max_completion_tokens, options, write, waiting)


def _single_turn(session: Session, row: Row, prompt: list[int], drawn: Drawn) -> Rollout:
    tokens = np.array(prompt + drawn.tokens)
    reply = session.read_reply(prompt, drawn.tokens, row.get("tools"))
    return Rollout(TokenSequence(tokens, np.arange(len(tokens)) >= len(prompt)), reply, drawn.log_probs)


def _task_seed(seed: tuple[int, ...]) -> int:
    return int(np.random.SeedSequence(seed[:-1]).generate_state(1)[0] >> 1)
