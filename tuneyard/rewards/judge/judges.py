"""How one process reaches judges, and what it has already asked them."""

import hashlib
import json
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tuneyard.common.addresses import AddressPolicy
from tuneyard.rewards.base import Explained
from tuneyard.rewards.judge.questions import Question
from tuneyard.rewards.process import ScoreError
from tuneyard.spec.rewards import JudgeReward

_CACHED = 20_000


class Answerer(Protocol):
    def start(self) -> None:
        """Raises if it could answer nothing."""

    def answer(self, questions: Sequence[Question], *, strictly: bool) -> Sequence[str | ScoreError]:
        """`strictly` asks for the questions' schemas to be enforced, which not every server can do."""


def _none_here(settings: JudgeReward) -> Answerer:
    raise ScoreError(f"The judge {settings.model} is not loaded here.")


@dataclass
class Judges:
    """One serves all scorers of a job, so that they share its limit on calls."""

    policy: AddressPolicy = field(default_factory=AddressPolicy)
    keys: Mapping[str, str] = field(default_factory=dict, repr=False)
    """By URL."""
    local: Callable[[JudgeReward], Answerer] = _none_here
    patience_seconds: float = 900
    """How long a question waits for a server that is down or busy."""
    calls: Counter[str] = field(default_factory=Counter)
    """By `name_of`."""
    _answerers: dict[str, Answerer] = field(default_factory=dict)
    _cache: OrderedDict[bytes, Explained] = field(default_factory=OrderedDict)

    @staticmethod
    def name_of(settings: JudgeReward) -> str:
        return hashlib.sha256(settings.model_dump_json(exclude={"name", "weight"}).encode()).hexdigest()[:16]

    def answerer(self, settings: JudgeReward) -> Answerer:
        if (name := self.name_of(settings)) not in self._answerers:
            if settings.url:
                # Imported here, since a machine that only trains may have no HTTP client.
                from tuneyard.rewards.judge.server import ServerJudge

                key = self.keys.get(settings.url, "")
                self._answerers[name] = ServerJudge(settings, key, self.policy, self.patience_seconds)
            else:
                self._answerers[name] = self.local(settings)
        return self._answerers[name]

    def ask(self, settings: JudgeReward, questions: Sequence[Question]) -> list[Explained | ScoreError]:
        name = self.name_of(settings)
        keys = [hashlib.sha256(json.dumps([name, question]).encode()).digest() for question in questions]
        found: dict[bytes, Explained | ScoreError] = {key: self._cache[key] for key in keys if key in self._cache}
        unread = {key: question for key, question in zip(keys, questions, strict=True) if key not in found}
        limit = ScoreError(f"The judge has had its {settings.max_calls:,} calls. Raise max_calls.")
        # A judge here is always held to the schema, so asking it again would change nothing.
        for strictly in (False, True) if settings.url else (True,):
            asked, unread = dict(list(unread.items())[: max(0, settings.max_calls - self.calls[name])]), {}
            self.calls[name] += len(asked)
            answers = self.answerer(settings).answer(list(asked.values()), strictly=strictly) if asked else []
            for (key, question), answer in zip(asked.items(), answers, strict=True):
                if isinstance(answer, ScoreError):
                    found.setdefault(key, answer)
                    continue
                try:
                    found[key] = self._cache[key] = question.read(answer)
                except ScoreError as error:
                    found[key], unread[key] = error, question
        while len(self._cache) > _CACHED:
            self._cache.popitem(last=False)
        return [found.get(key, limit) for key in keys]
