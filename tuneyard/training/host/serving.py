"""A warm host's chats, drawn by vLLM. Whatever it cannot do, or fails at, goes on in the built-in sampler."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from itertools import count
from typing import Any

import numpy as np
import torch

from tuneyard.data.rendering.render import TokenSequence
from tuneyard.spec.interactive import Sample
from tuneyard.spec.vllm import COLDEST, HOTTEST
from tuneyard.training.generation.sizing import vllm_bytes
from tuneyard.training.host.lora_weights import LoraWeights, count_numbers
from tuneyard.training.host.saved import Saved
from tuneyard.training.host.shared_model import SharedModel
from tuneyard.training.logprobs.selfcheck import PROBE_TEXT
from tuneyard.training.loop.sizing import free_bytes, release_memory
from tuneyard.training.sampling.drawing import Drawing, SampleReply
from tuneyard.training.sampling.next_token import DIVERGED, possible
from tuneyard.training.sampling.vllm_choice import MOST_REPLIES, require_installed, share_of_device
from tuneyard.training.sampling.vllm_engine import AdapterShape, VllmError
from tuneyard.training.sampling.vllm_sampler import PROBE_REPLIES, PROBE_TOKENS, require_agreeing
from tuneyard.training.sampling.vllm_serving import Gained, ServingEngine
from tuneyard.training.sampling.vllm_weights import language_layers

HIGHEST_RANK = 64
LONGEST = 16_384
MOST_ADAPTERS = 16
_MOST_TOP_LOGPROBS = 20
# The rest is for the built-in sampler, and for the team's own training loops.
_SHARE_OF_FREE_MEMORY = 0.75


class Serving:
    def __init__(
        self, base: SharedModel, saved: Saved, hand_over: Callable[[SampleReply], None], warn: Callable[[str], None]
    ) -> None:
        """`hand_over` takes a reply that the built-in sampler is to finish."""
        require_installed()
        self._warn = warn
        self._base, self._saved, self._hand_over, hardware = base, saved, hand_over, base.hardware
        self._longest, self._numbers = min(LONGEST, base.context_tokens), count(1)
        self._replies: dict[str, SampleReply] = {}
        self._adapters: dict[str | None, Any] = {}
        """By folder, with the one that was used last at the end."""
        self._unsuited: set[str | None] = set()
        adaptable = set(base.targets.select("all").values())
        self._names = {layer: name for name, layer in language_layers(base.model).items() if layer in adaptable}
        slots = 2 * ServingEngine.ADAPTERS_AT_A_TIME * count_numbers(base.targets.select("all"), HIGHEST_RANK)
        free = int(_SHARE_OF_FREE_MEMORY * free_bytes(hardware))
        self.size = slots + vllm_bytes(base.model, hardware, self._longest, free - slots)
        self._engine = ServingEngine(
            base.model,
            hardware,
            (),
            longest=self._longest,
            replies=MOST_REPLIES,
            memory_share=share_of_device(self.size, hardware),
            adapters=[AdapterShape(HIGHEST_RANK, self._names.values())],
        )
        try:
            self._engine.wake(base.model)
            self._probe(None, None)
        except Exception:
            self._engine.close()
            raise

    @property
    def replies(self) -> list[SampleReply]:
        return list(self._replies.values())

    def begin(self, drawing: Drawing) -> bool:
        """Returns whether it has taken the sample."""
        sample = drawing.settings
        if not self._suits(sample) or not self._has_weights(sample.folder):
            return False
        self._begin(drawing, self._adapters.get(sample.folder))
        return True

    def take_turn(self) -> None:
        gained = [(one, self._replies[one.id]) for one in self._engine.step() if one.id in self._replies]
        for one, reply in gained:
            _extend(reply, one)
            if one.is_last and self._replies.pop(one.id).is_growing:
                self._hand_over(reply)
        for drawing in dict.fromkeys(reply.drawing for _, reply in gained):
            drawing.report()
        self.tidy()

    def tidy(self) -> None:
        if ended := [id for id, reply in self._replies.items() if not reply.is_growing]:
            self._replies = {id: reply for id, reply in self._replies.items() if reply.is_growing}
            self._engine.abort(ended)

    def close(self) -> None:
        """Its replies keep their tokens."""
        for reply in self._replies.values():
            self._hand_over(reply)
        self._replies = {}
        self._engine.close()
        release_memory(self._base.hardware)

    @property
    def _in_use(self) -> set[str | None]:
        return {reply.drawing.settings.folder for reply in self._replies.values()}

    def _suits(self, sample: Sample) -> bool:
        """A training loop's samples are not watched. Their log-probabilities have to be its own passes'."""
        has_room = len(sample.prompt) < self._longest and sample.top_logprobs <= _MOST_TOP_LOGPROBS
        takes_temperature = sample.temperature == 0 or COLDEST <= sample.temperature <= HOTTEST
        is_plain = not (sample.grammar or sample.prompt_logprobs or sample.images)
        return sample.watched and has_room and takes_temperature and is_plain

    def _has_weights(self, folder: str | None) -> bool:
        if folder is None or folder in self._unsuited:
            return folder is None
        if folder not in self._adapters:
            # Its probe would wait for other replies to end, and all new requests with it.
            if (
                len(self._in_use) >= ServingEngine.ADAPTERS_AT_A_TIME
                or len(self._replies) + PROBE_REPLIES > MOST_REPLIES
            ):
                return False
            try:
                weights = self._saved.for_sampling(folder)
            except Exception:
                return False  # The built-in sampler meets the same fault, and explains it.
            if weights.adapter.rank > HIGHEST_RANK or weights.scaled().keys() - self._names.keys():
                self._unsuited.add(folder)
                return False
            try:
                self._load(folder, weights)
            except VllmError as reason:
                self._warn(f"The built-in sampler answers for {folder}, and not vLLM, since {reason}.")
                self._unsuited.add(folder)
                return False
        self._adapters[folder] = self._adapters.pop(folder)
        return True

    def _load(self, folder: str, weights: LoraWeights) -> None:
        in_use = self._in_use
        for idle in [one for one in self._adapters if one not in in_use][
            : max(0, len(self._adapters) + 1 - MOST_ADAPTERS)
        ]:
            self._engine.remove_adapter(self._adapters.pop(idle))
        matrices = {
            f"{self._names[layer]}.lora_{letter}.weight": matrix.to("cpu", torch.bfloat16, copy=True)
            for layer, pair in weights.scaled().items()
            for letter, matrix in zip("AB", pair, strict=True)
        }
        self._adapters[folder] = self._engine.load_adapter(next(self._numbers), matrices, weights.adapter.rank)
        self._probe(folder, weights)

    def _begin(self, drawing: Drawing, adapter: Any) -> None:
        # Only once all are in, so that after a fault no reply is both handed over and begun again.
        begun = {str(next(self._numbers)): reply for reply in drawing.replies}
        for id, reply in begun.items():
            self._engine.begin(id, drawing.settings, reply.seed, adapter)
        self._replies |= begun

    @torch.no_grad()
    def _probe(self, folder: str | None, weights: LoraWeights | None) -> None:
        """vLLM has its own code for each architecture, and takes weights by name. Either could go wrong silently."""
        base = self._base
        prompt = base.renderer.encode(PROBE_TEXT)[:PROBE_TOKENS]
        sample = Sample(
            prompt=prompt, folder=folder, count=PROBE_REPLIES, max_tokens=PROBE_TOKENS, seed=0, stop_tokens=[]
        )
        probe = Drawing("probe", sample, base, lambda _: None)
        self._begin(probe, self._adapters.get(folder))
        while any(reply.drawing is probe for reply in self._replies.values()):
            self.take_turn()
        if not all(reply.stop_reason for reply in probe.replies):
            raise VllmError("it gave a log-probability that is not a number")
        rows = [np.array(prompt + reply.tokens) for reply in probe.replies]
        with weights.applied() if weights else nullcontext():
            ours = base.scoring.each(
                base.model, [TokenSequence(row, np.arange(len(row)) >= len(prompt)) for row in rows]
            )
        require_agreeing(torch.cat(ours).cpu().numpy(), np.concatenate([reply.logprobs for reply in probe.replies]))


def _extend(reply: SampleReply, gained: Gained) -> None:
    for token, log_probs in zip(gained.tokens, gained.log_probs, strict=True):
        if not math.isfinite(log_probs[token]):
            reply.drawing.end(DIVERGED)
        if not reply.is_growing:
            break
        reply.logprobs.append(log_probs[token])
        if most := reply.drawing.settings.top_logprobs:
            likeliest = sorted(log_probs, key=log_probs.__getitem__, reverse=True)[:most]
            reply.top_logprobs.append(possible(likeliest, [log_probs[one] for one in likeliest]))
        reply.add(token)
