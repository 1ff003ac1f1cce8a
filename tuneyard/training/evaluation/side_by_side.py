"""An evaluation task: generation, and once every model has answered, the scores and the differences between them."""

from collections.abc import Callable, Iterator
from itertools import combinations, islice
from math import comb

import numpy as np

from tuneyard.data.evaluation.questions import AnswerKey, Question
from tuneyard.data.evaluation.tasks import Task
from tuneyard.data.generation import Generated
from tuneyard.rewards.reply import Reply
from tuneyard.rewards.scorer import Scorer
from tuneyard.spec.evaluation import Difference, EvaluatedRow, Findings, ModelScores
from tuneyard.spec.events import Compared, EvaluatedRows, Progress
from tuneyard.spec.generation import EvaluationTask
from tuneyard.spec.methods import Metric
from tuneyard.spec.verdict import PredictedReply
from tuneyard.spec.workfolder import WorkFolder
from tuneyard.training.evaluation.scoring import Tally, as_stored, first_error, scored_replies, shortened
from tuneyard.training.evaluation.verdict import TAIL, Comparison, against_the_stronger
from tuneyard.training.generation.task import generate, pausing
from tuneyard.training.rollouts.judges import load_judges
from tuneyard.training.runtime.eventlog import EventLog
from tuneyard.training.runtime.heartbeat import HeartbeatRecorder
from tuneyard.training.runtime.process import StopSwitch

Scored = dict[int, list[PredictedReply]]
"""By the models' places."""

# At their longest, these still fit in one report.
_TEXTS_AN_EVENT = 50
_SCORED_AT_A_TIME = 256


def evaluate(
    task: EvaluationTask, folder: WorkFolder, events: EventLog, stop: StopSwitch, heartbeat: HeartbeatRecorder
) -> None:
    pause = pausing(stop, heartbeat)
    key = AnswerKey.model_validate_json((folder.root / task.answer_key).read_bytes())
    questions = key.questions
    # Entered first, so that a metric that cannot run here fails the work before any reply is paid for.
    with Scorer(key.task.rewards if key.task else [], load_judges(task, folder, events)) as scorer:
        replies = generate(task, folder, events, pause).by_key
        if len(replies) < task.model_count * len(questions):
            return
        events.emit(Progress(share=1, doing="Scoring the replies"))
        generated = [[replies[place, index] for index in range(len(questions))] for place in range(task.model_count)]
        if key.task:
            with heartbeat.untimed():
                scored = dict(enumerate(_scored(key.task, scorer, questions, some, pause) for some in generated))
            findings = _by_task(key.task, questions, scored)
        else:
            findings, scored = _by_loss(questions, generated)
    rows = _rows(questions, scored)
    while some := list(islice(rows, _TEXTS_AN_EVENT // (task.model_count + 2))):
        events.emit(EvaluatedRows(rows=some))
    events.emit(Compared(findings=findings))


def _scored(
    task: Task, scorer: Scorer, questions: list[Question], generated: list[Generated], pause: Callable[[], None]
) -> list[PredictedReply]:
    scored: list[PredictedReply] = []
    for start in range(0, len(questions), _SCORED_AT_A_TIME):
        pause()
        part = slice(start, start + _SCORED_AT_A_TIME)
        replies = [one.reply or Reply("") for one in generated[part]]
        scored += scored_replies(task, scorer, [question.row for question in questions[part]], replies)
    return scored


def _by_task(task: Task, questions: list[Question], scored: Scored) -> Findings:
    tally = Tally.of(task, [question.row for question in questions], scored)
    groups = np.array([questions[place].group for place in tally.counted], np.uint64)
    models = [
        ModelScores(
            scores={task.metric: scores.mean()} | {name: means[place] for name, means in tally.others.items()},
            cut_off=sum(scored[place][row].cut_off for row in tally.counted),
        )
        for place, scores in tally.scores.items()
    ]

    def compare(first: int, second: int, tail: float) -> Comparison:
        return against_the_stronger([tally.scores[first]], tally.scores[second], groups, tail)

    return Findings(
        kind=task.kind,
        metric=task.metric,
        rows=len(tally.counted),
        unscored=len(questions) - len(tally.counted),
        error=first_error(scored),
        is_right_or_wrong=tally.is_right_or_wrong,
        models=models,
        differences=list(differences(len(models), compare, "reward")),
    )


def _by_loss(questions: list[Question], generated: list[list[Generated]]) -> tuple[Findings, Scored]:
    losses = np.array([[one.loss for one in some] for some in generated])
    tokens = np.array([[one.loss_tokens for one in some] for some in generated])
    characters = np.array([question.characters for question in questions])
    groups = np.array([question.group for question in questions], np.uint64)
    # A model that splits a text into more tokens has a lower loss for each of them.
    metric, sizes = ("loss", tokens[0]) if (tokens == tokens[0]).all() else ("loss_per_character", characters)

    def compare(first: int, second: int, tail: float) -> Comparison:
        return Comparison.of(losses[first], losses[second], sizes, groups, (tail, tail))

    models, scored = [], {}
    for place, some in enumerate(generated):
        replies = [one.reply or Reply("") for one in some]
        scored[place] = [
            PredictedReply(text=reply.whole, cut_off=reply.cut_off, score=score, scores={metric: score})
            for reply, score in zip(replies, (losses[place] / sizes).tolist(), strict=True)
        ]
        total = losses[place].sum()
        scores = {metric: total / sizes.sum(), "loss": total / tokens[place].sum()}
        models.append(ModelScores(scores=scores, cut_off=sum(reply.cut_off for reply in replies)))
    found = list(differences(len(models), compare, "loss"))
    return Findings(kind=None, metric=metric, rows=len(questions), models=models, differences=found), scored


def differences(count: int, compare: Callable[[int, int, float], Comparison], metric: Metric) -> Iterator[Difference]:
    """Each pair is one more chance to differ by luck, so the pairs share the tails."""
    for first, second in combinations(range(count), 2):
        found = compare(first, second, TAIL / comb(count, 2))
        change, verdict = found.tuned - found.base, found.verdict(metric)
        yield Difference(first=first, second=second, change=change, interval=found.interval, verdict=verdict)


def _rows(questions: list[Question], scored: Scored) -> Iterator[EvaluatedRow]:
    for place, question in enumerate(questions):
        yield EvaluatedRow(
            number=place + 1,
            line=question.line,
            prompt=shortened(question.prompt),
            images=question.images,
            reference=question.reference and shortened(question.reference),
            replies=[as_stored(replies[place]) for replies in scored.values()],
        )
