"""What quantising cost: the job's task, put to the file in f16 and to the quantised one, both in llama.cpp."""

import random
import time
from dataclasses import replace
from pathlib import Path

from tuneyard.data.evaluation.references import read_with_calls
from tuneyard.data.rendering.render import Renderer
from tuneyard.rewards.reply import Reply
from tuneyard.rewards.scorer import Scorer
from tuneyard.spec.gguf import QuantizedScore
from tuneyard.spec.rewards import judges_in
from tuneyard.spec.verdict import PredictedReply
from tuneyard.spec.workfolder import TrainerTask, WorkFolder
from tuneyard.training.evaluation.exam import Exam, Question
from tuneyard.training.evaluation.metrics import MeasuringError
from tuneyard.training.evaluation.scoring import Tally, scored_replies
from tuneyard.training.exports.gguf import llama_cpp
from tuneyard.training.exports.request import OnProgress, within
from tuneyard.training.loop.session import JobData
from tuneyard.training.methods import trainer_for

# A large model is slow on a CPU. Once the f16 file has had this long it gets no more rows, and nor does the other.
MOST_SECONDS = 600
_ROWS_AT_A_TIME = 8


def score_files(
    task: TrainerTask, folder: WorkFolder, renderer: Renderer, files: list[Path], progress: OnProgress
) -> tuple[QuantizedScore, list[str]]:
    """`files` has the f16 file, and then any quantised one. Returns the score, and notes on it."""
    data = JobData.read(task, folder, renderer, trainer_for(task.spec).held_out_metric)
    if (exam := Exam.without_baseline(data)) is None:
        raise MeasuringError("Its job has no held-out rows, or no metric for their replies.")
    if task.spec.environment or judges_in(exam.task.rewards):
        raise MeasuringError("Its job is scored by an environment or a judge, and an export has neither.")
    # Files are often sorted by label, and time may run out.
    exam = replace(exam, questions=random.Random(0).sample(exam.questions, len(exam.questions)))
    held_out = len(exam.questions)
    with Scorer(exam.task.rewards) as scorer:
        before, misread = _answer(files[0], exam, data, scorer, within(progress, 0, 1 / len(files)), MOST_SECONDS)
        exam, after = replace(exam, questions=exam.questions[: len(before)]), before
        if len(files) > 1:
            after, _ = _answer(files[1], exam, data, scorer, within(progress, 0.5, 1), float("inf"))
    tally = Tally.of(exam.task, [question.row for question in exam.questions], {"before": before, "after": after})
    score = QuantizedScore(
        metric=exam.task.metric,
        rows=len(tally.counted),
        is_right_or_wrong=tally.is_right_or_wrong,
        before=tally.scores["before"].mean(),
        after=tally.scores["after"].mean(),
        changed=sum(before[place].text != after[place].text for place in tally.counted),
    )
    notes = []
    if len(before) < held_out:
        notes.append(f"There was time to score {len(before):,} of the {held_out:,} held-out rows, chosen at random.")
    if misread:
        notes.append(f"llama.cpp split {misread:,} of {len(before):,} prompts into other tokens than training did.")
    return score, notes


def _answer(
    file: Path, exam: Exam, data: JobData, scorer: Scorer, progress: OnProgress, seconds: float
) -> tuple[list[PredictedReply], int]:
    """Returns the replies that there was time for, and how many of their prompts llama.cpp split otherwise."""
    replies: list[PredictedReply] = []
    longest = max(len(question.prompt.tokens) for question in exam.questions) + exam.max_tokens
    misread, deadline = 0, time.monotonic() + seconds

    def waiting() -> None:
        progress(len(replies) / len(exam.questions), f"Scoring {file.name} on the held-out rows")

    with llama_cpp.serving(file, min(longest, data.renderer.context_tokens or longest), waiting) as server:
        while (some := exam.questions[len(replies) :][:_ROWS_AT_A_TIME]) and (
            not replies or time.monotonic() < deadline
        ):
            waiting()
            # As llama.cpp splits the text, since that is what the file's users will get.
            prompts = [server.tokenize(_text(question, data.renderer)) for question in some]
            misread += sum(prompt != question.prompt.tokens for prompt, question in zip(prompts, some, strict=True))
            written = server.complete(prompts, exam.max_tokens)
            read = [_read(reply["tokens"], question, exam, data) for question, reply in zip(some, written, strict=True)]
            replies += scored_replies(exam.task, scorer, [question.row for question in some], read)
    return replies, misread


def _read(tokens: list[int], question: Question, exam: Exam, data: JobData) -> Reply:
    if not tokens:
        return Reply("")
    return read_with_calls(
        data.renderer, question.prompt.tokens, tokens, question.row.get("tools"), exam.task.asks_for_calls
    )


def _text(question: Question, renderer: Renderer) -> str:
    return str(renderer.tokenizer.decode(question.prompt.tokens, clean_up_tokenization_spaces=False))
