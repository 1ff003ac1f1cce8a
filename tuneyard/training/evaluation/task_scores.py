"""Turns the models' scored replies into the task's figures, and into rows for a person to read."""

from collections.abc import Iterator

import numpy as np

from tuneyard.spec.verdict import Change, PredictedReply, Prediction, Side, TaskScore
from tuneyard.training.evaluation.exam import Exam
from tuneyard.training.evaluation.scoring import Tally, as_stored, shortened
from tuneyard.training.evaluation.verdict import ROUNDING, against_the_stronger

Replies = dict[Side, list[PredictedReply]]

MOST_PREDICTIONS = 5000


def score_task(exam: Exam, replies: Replies, prompt_hashes: np.ndarray) -> TaskScore:
    tally = Tally.of(exam.task, [question.row for question in exam.questions], replies)
    baselines = [found for side, found in tally.scores.items() if side != "tuned"]
    prompts = prompt_hashes[[exam.questions[place].index for place in tally.counted]]
    return TaskScore.model_validate(
        {side: found.mean() for side, found in tally.scores.items()}
        | {
            "kind": exam.task.kind,
            "metric": exam.task.metric,
            "rows": len(tally.counted),
            "is_right_or_wrong": tally.is_right_or_wrong and not exam.task.pairwise_judge,
            "interval": against_the_stronger(baselines, tally.scores["tuned"], prompts).interval,
            "others": tally.others,
            "baseline_prompt": exam.baseline and exam.baseline.instruction,
            "baseline_examples": exam.baseline.examples if exam.baseline else 0,
        }
    )


def predictions(exam: Exam, replies: Replies, task: TaskScore) -> Iterator[Prediction]:
    for place, question in enumerate(exam.questions[:MOST_PREDICTIONS]):
        own = {side: found[place] for side, found in replies.items()}
        expected = question.row["answer"] if task.kind == "labels" else question.prompt.expected
        yield Prediction(
            number=place + 1,
            line=question.line,
            prompt=shortened(question.prompt.text),
            images=question.prompt.images,
            reference=expected and shortened(expected),
            change=_change(own[task.stronger].score, own["tuned"].score),
            **{side: as_stored(reply) for side, reply in own.items()},
        )


def _change(before: float | None, after: float | None) -> Change:
    if before is None or after is None or abs(after - before) < ROUNDING:
        return "same"
    return "fixed" if after > before else "broken"
