"""Plays episodes side by side: the model's turns in batches, and each one's calls on a thread of its own."""

import json
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tuneyard.common.addresses import AddressPolicy
from tuneyard.common.errors import FieldError
from tuneyard.data.chat.prompts import prompt_tokens
from tuneyard.data.chat.reader import ReplyReader
from tuneyard.data.chat.reply_format import reply_format
from tuneyard.data.chat.tool_results import after_calls
from tuneyard.data.rendering.chat_template import Options
from tuneyard.data.rendering.findings import UnusableRowError
from tuneyard.data.rendering.render import Renderer, TokenSequence
from tuneyard.rewards.base import Row, storable
from tuneyard.rewards.environments.base import BusyError, Ending, Instance, with_observation
from tuneyard.rewards.environments.instances import new_instance, once_free
from tuneyard.rewards.process import ScoreError
from tuneyard.rewards.reply import Episode, Reply
from tuneyard.spec.environment import Environment, Turn
from tuneyard.training.sampling.requests import Drawn, Past, Request, Write

# A full batch is worth a short wait: at least this long, or this share of the time that the last one took.
_WAIT_SECONDS, _WAIT_SHARE = 1.0, 0.25
_BUSY_SECONDS = 600
_POLL_SECONDS = 0.2


class Rollout(NamedTuple):
    """A reply or an episode, as it is trained and as it is scored."""

    sequence: TokenSequence
    reply: Reply
    log_probs: list[float]
    """Of the sampled tokens, where another copy of the model drew them."""


class Opening(NamedTuple):
    row: Row
    prompt: list[int]
    """The row's own, before the environment adds to it."""
    task_seed: int
    """For the environment. Episodes that are compared with each other have the same."""
    temperature: float = 0
    seed: Sequence[int] = ()


Script = Generator[Request | Callable[[], Any], Any, Rollout]
"""One episode. It yields what to sample or to run on a thread, and is sent the outcome."""


@dataclass
class _Path:
    """An episode so far."""

    tokens: list[int]
    sampled: list[int] = field(default_factory=list)
    """Places in `tokens`."""
    log_probs: list[float] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)
    is_cut_off: bool = False

    def add(self, drawn: Drawn, reply: Reply) -> None:
        self.sampled += range(len(self.tokens), len(self.tokens) + len(drawn.tokens))
        self.tokens = self.tokens + drawn.tokens
        self.log_probs += drawn.log_probs
        self.turns.append(Turn("assistant", reply.whole))
        self.replies.append(reply)
        self.is_cut_off = reply.cut_off

    def ended(self, ending: Ending, fault: str | None = None) -> Rollout:
        trained = np.zeros(len(self.tokens), np.bool_)
        trained[self.sampled] = True
        episode = Episode(tuple(self.turns), tuple(self.replies), *ending, fault)
        own = tuple(self.tokens[place] for place in self.sampled)
        last = self.replies[-1] if self.replies else Reply("")
        reply = replace(last, tokens=len(own), token_ids=own, cut_off=self.is_cut_off, episode=episode)
        return Rollout(TokenSequence(np.array(self.tokens), trained), reply, self.log_probs)


class Player:
    """Its instances and threads last from one `play` to the next. A sandbox ends with the thread that started it."""

    def __init__(self, settings: Environment, policy: AddressPolicy, renderer: Renderer) -> None:
        self._settings, self._policy, self._renderer = settings, policy, renderer
        self._threads = ThreadPoolExecutor(settings.concurrency, thread_name_prefix="environment")
        self._instances: list[Instance] = []
        self._in_line, self._busy_until = threading.Lock(), 0.0

    def play(
        self, openings: Sequence[Opening], max_tokens: int, options: Options, write: Write, pause: Callable[[], None]
    ) -> list[Rollout]:
        """`max_tokens` is for all that follows a row's prompt. `pause` may raise to give up."""
        count = min(len(openings), self._settings.concurrency)
        self._instances += [new_instance(self._settings, self._policy) for _ in range(count - len(self._instances))]
        free, waiting = self._instances[:count], deque(enumerate(openings))
        scripts: dict[int, tuple[Script, Instance]] = {}
        calls: dict[Future[Any], int] = {}
        requests: dict[int, Request] = {}
        played: dict[int, Rollout] = {}

        def go_on(place: int, outcome: Any) -> None:
            script, instance = scripts[place]
            try:
                wanted = script.throw(outcome) if isinstance(outcome, BaseException) else script.send(outcome)
            except StopIteration as ended:
                played[place] = ended.value
                free.append(instance)
                return
            if isinstance(wanted, Request):
                requests[place] = wanted
            else:
                calls[self._threads.submit(wanted)] = place

        slow: set[Future[Any]] = set()
        seconds, ready_at, self._busy_until = 0.0, math.inf, time.monotonic() + _BUSY_SECONDS
        try:
            while len(played) < len(openings):
                while waiting and free:
                    (place, opening), instance = waiting.popleft(), free.pop()
                    scripts[place] = self._episode(instance, opening, max_tokens, options), instance
                    go_on(place, None)
                ready_at = min(ready_at, time.monotonic()) if requests else math.inf
                has_waited = time.monotonic() >= ready_at + max(_WAIT_SECONDS, _WAIT_SHARE * seconds)
                if requests and (has_waited or calls.keys() <= slow):
                    batch, slow = dict(sorted(requests.items())), set(calls)
                    requests.clear()
                    began, self._busy_until = time.monotonic(), math.inf
                    for place, drawn in zip(batch, write(list(batch.values())), strict=True):
                        go_on(place, drawn)
                    seconds, ready_at = time.monotonic() - began, math.inf
                    self._busy_until = time.monotonic() + _BUSY_SECONDS
                for done in wait(calls, _POLL_SECONDS, FIRST_COMPLETED).done:
                    go_on(calls.pop(done), done.exception() or done.result())
                pause()
        except BaseException:
            # Their calls are still under way, so no later episode may have them.
            self._instances, self._busy_until = [], 0
            raise
        return [played[place] for place in range(len(openings))]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for instance in self._instances:
            instance.close()

    def _episode(self, instance: Instance, opening: Opening, max_tokens: int, options: Options) -> Script:
        path, doing = _Path(opening.prompt), "reset"
        row, renderer, past = opening.row, self._renderer, Past()
        options = (options or {}) | (row.get("chat_template_kwargs") or {})
        limit = min(len(opening.prompt) + max_tokens, renderer.context_tokens or math.inf)
        try:
            if seen := (yield partial(self._reset, instance, opening)):
                path.turns.append(Turn("environment", seen.strip()))
                path.tokens = self._observed(opening, seen, options, limit)
            for turn in range(self._settings.max_turns):
                room, seed = int(limit - len(path.tokens)), (*opening.seed, turn)
                drawn = yield Request(path.tokens, room, opening.temperature, seed, past=past)
                reader = ReplyReader(reply_format(renderer), path.tokens, tools=row.get("tools"))
                path.add(drawn, reply := reader.for_rewards(drawn.tokens))
                if not reply.calls:
                    break
                doing = f"the call of {' or '.join(dict.fromkeys(name[:100] for name, _ in reply.calls))}"
                calls = [(name, json.loads(arguments)) for name, arguments in reply.calls]
                results, is_done = yield partial(instance.call_all, calls)
                path.turns += [Turn("tool", text, storable(name)) for name, text in results]
                if is_done or turn + 1 == self._settings.max_turns:
                    break
                following = after_calls(renderer, results, row.get("tools"), options)
                if max(following, default=0) >= renderer.vocabulary:
                    raise ScoreError("Its result spells a token that the model has no embedding for.")
                if len(path.tokens) + len(following) >= limit:
                    path.is_cut_off = True
                    break
                path.tokens = path.tokens + following
            past.forget()
            doing = "get_reward"
            return path.ended((yield instance.finish))
        except (ScoreError, UnusableRowError, FieldError) as error:
            fault = storable(f"The episode ended in {doing}. {error}")
        yield instance.close
        return path.ended(Ending(None), fault)

    def _reset(self, instance: Instance, opening: Opening) -> str:
        reset = partial(instance.reset, opening.row, opening.task_seed)
        with suppress(BusyError):
            return reset()
        # One at a time asks again, for as long as other episodes go on, or a server may take to restart.
        with self._in_line:
            return once_free(reset, lambda: self._busy_until)

    def _observed(self, opening: Opening, seen: str, options: Options, limit: float) -> list[int]:
        messages = with_observation(opening.row["prompt"], self._renderer.as_text(seen))
        if len(tokens := prompt_tokens(self._renderer, messages, opening.row.get("tools"), options)) >= limit:
            added = len(tokens) - len(opening.prompt)
            raise ScoreError(f"Its text takes {added:,} tokens, and leaves none for the model. Allow a longer reply.")
        return tokens
