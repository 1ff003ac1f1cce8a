"""A job's task, put to the base model, the prompted base model and the tuned one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from tuneyard.data.evaluation.references import read_with_calls, telling_reply
from tuneyard.data.evaluation.tasks import INSPECTED_ROWS, JUDGED_TOKENS, Task, label_key, reply_tokens, task_of
from tuneyard.data.rendering.rows import episode_seed
from tuneyard.data.step_plan import MOST_HELD_OUT
from tuneyard.rewards.judge.questions import CONVERSATION
from tuneyard.rewards.reply import Reply
from tuneyard.rewards.scorer import Scorer
from tuneyard.spec.job import Evaluation
from tuneyard.spec.rewards import judges_in
from tuneyard.spec.verdict import PredictedReply, Side
from tuneyard.training.evaluation.measures import Measured, Result, opened, shared_out
from tuneyard.training.evaluation.prompting import MOST_EXAMPLES, MOST_SHORT_EXAMPLES, BaselinePrompt
from tuneyard.training.evaluation.samples import EvalPrompt, reference_of
from tuneyard.training.evaluation.scoring import scored_replies
from tuneyard.training.evaluation.win_rate import Outcomes, compared, with_win_rates
from tuneyard.training.loop.session import JobData, Session
from tuneyard.training.loop.sizing import sampling_batch
from tuneyard.training.rollouts.episodes import Opening
from tuneyard.training.rollouts.sampling import played


@dataclass(frozen=True)
class Question:
    index: int
    """Among the rows of the verdict."""
    line: int
    prompt: EvalPrompt
    row: dict[str, Any]
    """What the rewards read."""


@dataclass(frozen=True)
class Exam:
    task: Task
    questions: list[Question]
    max_tokens: int
    examples: list[EvalPrompt]
    """Training rows that the base model may be shown."""
    baseline: BaselinePrompt | None = None

    @classmethod
    def without_baseline(cls, session: JobData) -> Self | None:
        """None where nothing scores the replies. It is the same on every rank."""
        settings, grpo = session.spec.evaluation, session.spec.grpo
        task, examples = (Task("rewards", settings.metrics or grpo.rewards), []) if grpo else _from_training(session)
        if task is None or not (questions := _questions(session, task)):
            return None
        references = [question.prompt.reference for question in questions if question.prompt.reference]
        task, prompts = task.knowing(references), [question.prompt for question in questions]
        max_tokens = grpo.max_completion_tokens if grpo else _reply_tokens(session, task, prompts)
        return cls(task, questions, max_tokens, examples)

    @classmethod
    def of(cls, session: Session) -> Self | None:
        if (exam := cls.without_baseline(session)) is None:
            return None
        task, max_tokens, examples, settings = exam.task, exam.max_tokens, exam.examples, session.spec.evaluation
        prompts = [question.prompt for question in exam.questions]
        spare = session.sampler.context_tokens - max(len(prompt.tokens) for prompt in prompts)
        room = spare - min(max_tokens, spare // 2)
        instruction, examples = (given, []) if (given := settings.baseline_prompt) else (task.instruction, examples)
        baseline = BaselinePrompt.of(session, instruction, examples, prompts, room)
        if baseline is None and (instruction or examples):
            cause = "it does not fit the model's context beside the longest row, or the rows are not conversations"
            session.events.warning(f"The base model is not tried with a prompt, since {cause}.")
        return replace(exam, baseline=baseline)

    def replies(
        self, session: Session, scorer: Scorer, known: dict[Side, Measured]
    ) -> dict[Side, list[PredictedReply]]:
        """All ranks call this together. `known` has the sides that GRPO's own metric has already had answer."""
        own = [question.prompt.tokens for question in self.questions]
        asked: dict[Side, list[list[int]]] = {"base": own, "tuned": own}
        if self.baseline:
            asked["prompted_base"] = self.baseline.prompts
        replies = {
            side: self.replies_of(session, scorer, side, prompts, known.get(side)) for side, prompts in asked.items()
        }
        if (judge := self.task.pairwise_judge) is None:
            return replies

        def against(baseline: list[PredictedReply], places: range) -> Outcomes:
            rows = [self.questions[place].row for place in places]
            tuned, other = ([side[place] for place in places] for side in (replies["tuned"], baseline))
            return compared(judge, session.judges, rows, tuned, other)

        outcomes: dict[Side, Outcomes] = {
            side: _on_all_ranks(session, len(own), partial(against, some))
            for side, some in replies.items()
            if side != "tuned"
        }
        return with_win_rates(replies, outcomes)

    def replies_of(
        self, session: Session, scorer: Scorer, side: Side, prompts: list[list[int]], known: Measured | None
    ) -> list[PredictedReply]:
        answers = [known.answers[question.index] for question in self.questions] if known else []
        if answers and scorer is session.scorer:
            return [answer.scored for answer in answers if answer.scored]
        fitting = sampling_batch(session.spec, session.model, session.engine, max(map(len, prompts)) + self.max_tokens)
        sampler = replace(session.sampler, batch_size=min(fitting, session.sampler.batch_size))

        def written(places: range, rows: list[dict[str, Any]]) -> list[Reply]:
            mine, pause = [prompts[place] for place in places], session.stop.raise_if_requested
            if answers and session.player:
                return [answers[place].reply for place in places]
            if answers:
                drawn = [list(answers[place].reply.token_ids) for place in places]
            else:
                with opened(session, base=side != "tuned") as model:
                    if session.player:
                        instruction = self.baseline.instruction if self.baseline and side == "prompted_base" else ""
                        openings = [_opening(self.questions[place], prompts[place], instruction) for place in places]
                        return [one.reply for one in played(replace(session, sampler=sampler), model, openings, pause)]
                    drawn = sampler.greedy(mine, self.max_tokens, pause, model)
            return [
                read_with_calls(session.renderer, prompt, tokens, row.get("tools"), self.task.asks_for_calls)
                for prompt, tokens, row in zip(mine, drawn, rows, strict=True)
            ]

        def work(places: range) -> list[PredictedReply]:
            read = written(places, rows := [self.questions[place].row for place in places])
            with session.heartbeat.untimed():
                return scored_replies(self.task, scorer, rows, read)

        return _on_all_ranks(session, len(prompts), work)


def _on_all_ranks(session: Session, count: int, work: Callable[[range], Sequence[Result]]) -> list[Result]:
    shares = shared_out(session, count, lambda places: dict(zip(places, work(places), strict=True)))
    found = {place: result for share in shares for place, result in share.items()}
    return [found[place] for place in range(count)]


def _opening(question: Question, prompt: list[int], instruction: str) -> Opening:
    """With the instruction where a `BaselinePrompt` has it."""
    row, messages = question.row, list(question.row["prompt"])
    first = next(place for place, message in enumerate(messages) if message["role"] == "user")
    messages[first] = messages[first] | {"content": f"{instruction}\n\n{messages[first]['content']}"}
    return Opening(row | {"prompt": messages} if instruction else row, prompt, episode_seed(row, question.line))


def _from_training(session: JobData) -> tuple[Task | None, list[EvalPrompt]]:
    """The task, and the rows to show the base model."""
    metrics, train = session.spec.evaluation.metrics, session.split.train
    # A preferred reply is not the only right one, so the other methods keep their own metric unless the user asks.
    if metrics == [] or (metrics is None and session.metric != "loss"):
        return None, []
    references, telling = {}, []
    for index in train.some(INSPECTED_ROWS):
        if reference := reference_of(row := train[index], session, prefer_calls=True):
            references[index] = reference
        telling.append(telling_reply(reference, row))
    if (task := task_of(telling, metrics)) is None:
        return None, []
    # Another row's calls are to tools that this one may lack, and the tools' own schemas already show the form.
    if task.asks_for_calls:
        return task, []
    different = {label_key(reply.content): index for index, reply in references.items() if not reply.calls}
    chosen = list(different.values())[: MOST_SHORT_EXAMPLES if task.labels or task.kind == "json" else MOST_EXAMPLES]
    return task, [EvalPrompt.of(train[index], session) for index in chosen]


def _questions(session: JobData, task: Task) -> list[Question]:
    rows, questions = session.split.test, []
    for index in range(len(rows)) if session.spec.grpo else sorted(rows.some(MOST_HELD_OUT)):
        row = rows[index]
        prompt = EvalPrompt.of(row, session, prefer_calls=task.asks_for_calls)
        if session.spec.grpo:
            questions.append(Question(index, row.line, prompt, row.row or {}))
        elif prompt.reference:
            read = {"prompt": [{"role": "user", "content": prompt.text}], "answer": task.answer(prompt.reference)}
            if judges_in(task.rewards):
                # Only its tokens are kept, so the template's marks are what shows who said what.
                read[CONVERSATION] = session.readable(prompt.tokens)
            questions.append(Question(index, row.line, prompt, read))
    return questions


def _reply_tokens(session: JobData, task: Task, prompts: list[EvalPrompt]) -> int:
    longest = max(len(prompt.reference.token_ids) for prompt in prompts if prompt.reference)
    own = session.spec.evaluation.sample_tokens
    least = task.least_tokens or own
    if judges_in(task.rewards) and own == Evaluation().sample_tokens:
        least = JUDGED_TOKENS
    return reply_tokens(session.renderer, prompts[0].tokens, longest, least)
