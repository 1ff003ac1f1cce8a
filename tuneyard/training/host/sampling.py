"""All of a host's samples. Those on the same weights share a batch, which new ones join while it runs."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from tuneyard.data.memory import SAMPLING_BATCH, token_budget
from tuneyard.data.rendering.render import TokenSequence
from tuneyard.spec.interactive import Refused, Reply, Sample
from tuneyard.training.host.errors import refusal
from tuneyard.training.host.lora_weights import LoraWeights
from tuneyard.training.host.saved import Saved
from tuneyard.training.host.serving import Serving
from tuneyard.training.host.shared_model import SharedModel
from tuneyard.training.loop.sizing import release_memory
from tuneyard.training.model.patching import replaced
from tuneyard.training.runtime.eventlog import EventLog
from tuneyard.training.runtime.failures import is_out_of_memory
from tuneyard.training.sampling.decoding import Decoding
from tuneyard.training.sampling.drawing import Drawing, SampleReply
from tuneyard.training.sampling.next_token import DIVERGED, choose, possible
from tuneyard.training.sampling.vllm_choice import doing_without
from tuneyard.training.sampling.vllm_sampler import reason_for

MOST_LANES = 8
_MOST_REPLIES_ON_GPU = 256
# For a model whose batches cannot be joined.
_MOST_BATCHES = 4


@dataclass(eq=False)
class _Lane:
    """The samples on one set of weights."""

    folder: str | None
    weights: LoraWeights | None = None
    waiting: list[SampleReply] = field(default_factory=list)
    started: list[SampleReply] = field(default_factory=list)
    batches: list[Decoding[SampleReply]] = field(default_factory=list)

    def report(self) -> None:
        for drawing in dict.fromkeys(reply.drawing for reply in self.started):
            drawing.report()

    def tidy(self) -> None:
        self.waiting = [reply for reply in self.waiting if reply.is_growing]
        self.started = [reply for reply in self.started if reply.is_growing]
        self.batches = [batch for batch in self.batches if any(reply.is_growing for reply in batch.replies)]

    def free_caches(self) -> None:
        """Its replies keep their tokens, and read them again when they go on."""
        self.waiting, self.started, self.batches = self.started + self.waiting, [], []


class Sampling:
    def __init__(self, base: SharedModel, saved: Saved, events: EventLog, send: Callable[[Reply], None]) -> None:
        self._base, self._saved, self._events, self._send = base, saved, events, send
        self._lanes: list[_Lane] = []
        self._most_in_a_lane = SAMPLING_BATCH if base.hardware.cpu else _MOST_REPLIES_ON_GPU
        self._most_in_all = math.inf
        """Lowered when memory runs out, until all samples are done."""
        self._can_join = True
        self._serving: Serving | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._lanes or self._served)

    def serve(self) -> None:
        try:
            self._serving = Serving(self._base, self._saved, self._enqueue, self._events.warning)
        except Exception as error:
            self._events.warning(doing_without(reason_for(error)))
        else:
            self._base.room.claim(self._serving, self._serving.size)
            self._events.info(f"vLLM answers the chats, in {self._serving.size / 2**30:.1f} GiB.")

    def begin(self, id: str, settings: Sample) -> None:
        try:
            drawing = Drawing(id, settings, self._base, self._send)
        except Exception as error:
            self._send(Reply(id=id, outcome=refusal(error, self._events)))
            return
        if not self._through_vllm(lambda serving: serving.begin(drawing)):
            for reply in drawing.replies:
                self._enqueue(reply)

    def abandon(self, id: str) -> None:
        replies = (*self._served, *(reply for lane in self._lanes for reply in (*lane.started, *lane.waiting)))
        if drawing := next((reply.drawing for reply in replies if reply.drawing.id == id), None):
            drawing.finish()
            self._through_vllm(Serving.tidy)
            self._tidy()

    def give_up_vllm(self, reason: str = "the host needs its memory") -> bool:
        """Returns whether it was in use."""
        serving, self._serving = self._serving, None
        if serving:
            self._events.warning(doing_without(reason))
            self._base.room.claim(serving, 0)
            serving.close()
        return bool(serving)

    def free_caches(self) -> bool:
        """Frees the key-value caches, and returns whether there were any."""
        had_any = any(lane.batches for lane in self._lanes)
        for lane in self._lanes:
            lane.free_caches()
        return had_any

    def take_turn(self) -> None:
        """A token for every reply that has started, so that samples on different weights advance together."""
        if self._served:
            self._through_vllm(Serving.take_turn)
        for lane in self._lanes[:MOST_LANES]:
            if self._ran_out_of_memory_in(lane):
                self._make_do_with_less(lane)
        self._tidy()

    @property
    def _served(self) -> list[SampleReply]:
        return self._serving.replies if self._serving else []

    def _through_vllm(self, call: Callable[[Serving], bool | None]) -> bool:
        try:
            return bool(self._serving and call(self._serving))
        except Exception as error:
            reason = reason_for(error)
        self.give_up_vllm(reason)
        return False

    def _enqueue(self, reply: SampleReply) -> None:
        settings = reply.drawing.settings
        # While other weights wait for a place, a running lane takes no more, or it might never end.
        open_lanes = self._lanes if settings.watched else self._lanes[MOST_LANES:] or self._lanes
        lane = next((lane for lane in open_lanes if lane.folder == settings.folder), None)
        if lane is None:
            self._lanes.append(lane := _Lane(settings.folder))
        lane.waiting.append(reply)

    def _ran_out_of_memory_in(self, lane: _Lane) -> bool:
        try:
            self._advance(lane)
        except Exception as error:
            if is_out_of_memory(error):
                return True
            outcome = refusal(error, self._events)
            for reply in (*lane.started, *lane.waiting):
                reply.drawing.end(outcome)
        finally:
            lane.report()
            lane.tidy()
        return False

    def _make_do_with_less(self, lane: _Lane) -> None:
        count = self._count_started()
        if count > 1:
            self._most_in_all = count // 2
            self._events.warning(f"Sampling ran out of memory, and now takes {count // 2} replies at a time.")
        elif not (self._saved.forget() or self.give_up_vllm()) and (alone := [*lane.started, *lane.waiting][:1]):
            message = (
                f"The device ran out of memory for a sample of {len(alone[0]):,} tokens. Shorten the prompt, lower "
                "max_tokens, or close the runs that you no longer need."
            )
            alone[0].drawing.end(Refused(message=message))
            self._most_in_all = math.inf
        self.free_caches()
        self._tidy()
        release_memory(self._base.hardware)

    @torch.no_grad()
    def _advance(self, lane: _Lane) -> None:
        base, new = self._base, self._start_some(lane)
        if not lane.started:
            return
        if lane.folder is not None and lane.weights is None:
            lane.weights = self._saved.for_sampling(lane.folder)
        base.room.require_cache(sum(len(each.started) * max(map(len, each.started), default=0) for each in self._lanes))
        # In this order, so that the adapter adds to what the repacked layers give.
        with replaced(base.sampling_forwards), lane.weights.applied() if lane.weights else nullcontext():
            self._score_prompts([reply.drawing for reply in new])
            with base.hardware.autocast():
                if new:
                    self._add_batch(lane, Decoding(base.model, new, base.hardware.device))
                for batch in lane.batches:
                    batch.step(choose, lane.report)

    def _start_some(self, lane: _Lane) -> list[SampleReply]:
        """Starts as many waiting replies as fit in memory and in one pass."""
        most, room_in_all = self._most_in_a_lane, self._most_in_all - self._count_started()
        if len(lane.batches) >= _MOST_BATCHES or not lane.waiting:
            return []
        room, spare = most - len(lane.started), most // 8
        candidates = [reply for reply in lane.waiting if reply.drawing.settings.watched][: room + spare]
        # Reading prompts holds the whole batch up, so the others wait until there is room for several.
        if not candidates and room >= min(len(lane.waiting), spare):
            candidates = lane.waiting[:room]
        budget = token_budget(0, self._base.hardware.cpu) if self._can_join else math.inf
        new: list[SampleReply] = []
        texts, width = set(), 0
        for reply in candidates:
            texts.add((*reply.prompt, *reply.tokens))
            width = max(width, len(reply))
            if len(new) >= room_in_all or (len(texts) > 1 and len(texts) * width > budget):
                break
            new.append(reply)
        taken = set(new)
        lane.waiting, lane.started = [reply for reply in lane.waiting if reply not in taken], lane.started + new
        return new

    def _add_batch(self, lane: _Lane, batch: Decoding[SampleReply]) -> None:
        self._can_join = batch.can_join
        if lane.batches and self._can_join and lane.batches[-1].can_join:
            lane.batches[-1].join(batch)
        else:
            lane.batches.append(batch)

    def _score_prompts(self, drawings: list[Drawing]) -> None:
        wanted = [one for one in dict.fromkeys(drawings) if one.settings.prompt_logprobs and not one.prompt_logprobs]
        if not wanted:
            return
        prompts = [np.array(drawing.settings.prompt) for drawing in wanted]
        longest = max(map(len, prompts))
        scoring = replace(self._base.scoring, token_budget=token_budget(longest, self._base.hardware.cpu))
        sequences = [TokenSequence(prompt, np.ones(len(prompt), dtype=bool)) for prompt in prompts]
        most = max(drawing.settings.top_prompt_logprobs for drawing in wanted)
        for drawing, ranked in zip(wanted, scoring.ranked(self._base.model, sequences, most), strict=True):
            if not ranked.chosen.isfinite().all():
                drawing.end(DIVERGED)
            drawing.prompt_logprobs = [None, *ranked.chosen.tolist()]
            if count := drawing.settings.top_prompt_logprobs:
                rows = zip(ranked.top_tokens.tolist(), ranked.top.tolist(), strict=True)
                drawing.top_prompt_logprobs = [[], *(possible(*row)[:count] for row in rows)]

    def _count_started(self) -> int:
        return sum(len(lane.started) for lane in self._lanes)

    def _tidy(self) -> None:
        for lane in self._lanes:
            lane.tidy()
        self._lanes = [lane for lane in self._lanes if lane.started or lane.waiting]
        if not self._lanes:
            self._most_in_all = math.inf
