"""From a teacher's responses to rows for SFT: which replies are kept, and why the others are not."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from tuneyard.common.schema import Json
from tuneyard.jobs.batches.requests import Request, Response
from tuneyard.jobs.distillation.completions import Completed, Said
from tuneyard.rewards.judge.judges import Judges
from tuneyard.rewards.scorer import Scorer
from tuneyard.spec.distillation import DistillationSpec, Yield

CUT_OFF = "the reply reached max_tokens"
_SCORED_AT_A_TIME = 64


class _Answered(NamedTuple):
    request: Request
    replies: list[Said]
    tokens: int
    """Of a reply, on average."""


class Sieve:
    def __init__(self, spec: DistillationSpec, teacher: str, before: Yield) -> None:
        """`before` has what was left out before the teacher was asked."""
        self._spec, self._teacher, self._left_out = spec, teacher, Counter(before.left_out)
        self._counts = Yield(prompts=before.prompts, example=before.example)
        self.best_score: float | None = None

    @property
    def counts(self) -> Yield:
        unanswered = Counter(
            {"it was stopped before the teacher answered": self._counts.prompts - self._counts.answered}
        )
        return self._counts.model_copy(update={"left_out": dict((self._left_out + unanswered).most_common())})

    def rows(self, responses: Iterator[Response], judges: Judges) -> Iterator[Json]:
        usable = filter(None, map(self._usable, responses))
        with Scorer(self._spec.rewards, judges) as scorer:
            while some := list(islice(usable, _SCORED_AT_A_TIME)):
                for request, said, score in self._best(scorer, some) if self._spec.rewards else _distinct(some):
                    self._counts.rows += 1
                    yield self._row(request, said, score)

    def _usable(self, response: Response) -> _Answered | None:
        self._counts.answered += bool(response.body or response.error)
        if response.body is None:
            if response.error:
                self._leave_out("the teacher refused the request", response.request, response.error["message"])
            return None
        completed = Completed.read(response.body)
        self._counts.input_tokens += completed.usage.prompt_tokens
        self._counts.output_tokens += completed.usage.completion_tokens
        whole = [one.message for one in completed.choices if one.is_whole]
        if replies := [said for said in whole if said.content.strip() or said.tool_calls]:
            return _Answered(response.request, replies, completed.usage.completion_tokens // len(completed.choices))
        is_cut_off = any(one.finish_reason == "length" for one in completed.choices)
        self._leave_out(CUT_OFF if is_cut_off else "the reply was empty, withheld or broken off", response.request)
        return None

    def _best(self, scorer: Scorer, some: list[_Answered]) -> Iterator[tuple[Request, Said, float | None]]:
        rows = [one.request.kept["row"] for one in some for _ in one.replies]
        scores = iter(scorer.score(rows, [said.for_rewards(one.tokens) for one in some for said in one.replies]))
        for request, replies, _ in some:
            own = list(islice(scores, len(replies)))
            if not (
                scored := [(one.total, said) for one, said in zip(own, replies, strict=True) if one.total is not None]
            ):
                self._leave_out("the rewards gave no score", request, next(iter(own[0].errors.values()), ""))
                continue
            score, said = max(scored, key=lambda pair: pair[0])
            self.best_score = score if self.best_score is None else max(score, self.best_score)
            # Weights such as 0.7, 0.2 and 0.1 may add up to a little under 1.
            if score >= self._spec.min_score - 1e-9:
                yield request, said, score
            else:
                self._leave_out("no reply reached min_score", request)

    def _leave_out(self, why: str, request: Request, error: str = "") -> None:
        self._left_out[why] += 1
        self._counts.example = self._counts.example or (error and f"Line {request.kept['line']}: {error}")

    def _row(self, request: Request, said: Said, score: float | None) -> Json:
        rest = dict(request.kept["asked"])
        # Only what the teacher wrote is trained on.
        prompt = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in rest.pop("prompt")]
        origin = {"teacher": self._teacher, "source": self._spec.dataset, "source_line": request.kept["line"]}
        return {
            "messages": [*prompt, said.as_turn()],
            **rest,
            "metadata": origin | ({} if score is None else {"score": score}),
        }


def _distinct(some: list[_Answered]) -> Iterator[tuple[Request, Said, float | None]]:
    for request, replies, _ in some:
        yield from ((request, said, None) for place, said in enumerate(replies) if said not in replies[:place])
