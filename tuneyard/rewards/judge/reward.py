"""The `judge` reward, and a judge's choice between two replies."""

from collections.abc import Sequence

from tuneyard.rewards.base import Explained, Progress, RewardFunction, Row
from tuneyard.rewards.judge.judges import Judges
from tuneyard.rewards.judge.questions import comparing, grading
from tuneyard.rewards.process import ScoreError
from tuneyard.rewards.reply import Reply
from tuneyard.rewards.templates import row_paths, why_missing
from tuneyard.spec.rewards import JudgeReward


class Judge(RewardFunction):
    def __init__(self, settings: JudgeReward, judges: Judges) -> None:
        self._settings, self._judges = settings, judges
        self._graded: dict[tuple[int, Reply], Explained | ScoreError] = {}

    def start(self) -> None:
        self._judges.answerer(self._settings).start()

    def needs(self) -> list[str]:
        return row_paths(self._settings.rubric)

    def why_unreadable(self, row: Row) -> str | None:
        return why_missing(self.needs(), row)

    def begin_batch(self, pairs: Sequence[tuple[Row, Reply]], progress: Progress) -> None:
        """Asks all at once, since a judge answers many questions in the time of one."""
        questions = {
            (id(row), reply): grading(self._settings, row, reply)
            for row, reply in pairs
            if not self.why_unreadable(row)
        }
        asked = {key: question for key, question in questions.items() if question}
        self._graded = dict(zip(asked, self._judges.ask(self._settings, list(asked.values())), strict=True))

    def score(self, row: Row, reply: Reply) -> float:
        labels = self._settings.labels
        lowest = min(labels.values()) if labels else self._settings.min_score
        found = self._graded.get((id(row), reply), Explained(lowest, "The reply lacks a part that the rubric names."))
        if isinstance(found, ScoreError):
            raise found
        return found


def wins(
    settings: JudgeReward, judges: Judges, rows: Sequence[Row], own: Sequence[Reply], others: Sequence[Reply]
) -> list[Explained | ScoreError]:
    """Each of `own` against its other, from 0 to 1. A judge favours one place, so it sees both orders."""
    pairs = list(zip(rows, own, others, strict=True))
    different = [(row, one, other) for row, one, other in pairs if one.content != other.content]
    orders = [order for row, one, other in different for order in ((row, one, other), (row, other, one))]
    answers = iter(judges.ask(settings, [comparing(settings, *order) for order in orders]))

    def both(as_first: Explained | ScoreError, as_second: Explained | ScoreError) -> Explained | ScoreError:
        if isinstance(as_first, ScoreError):
            return as_first
        if isinstance(as_second, ScoreError):
            return as_second
        reason = f"With the tuned model's reply first: {as_first.reason}\nWith it second: {as_second.reason}"
        return Explained((as_first + 1 - as_second) / 2, reason)

    tie = Explained(0.5, "The replies are the same.")
    return [tie if one.content == other.content else both(next(answers), next(answers)) for _, one, other in pairs]
