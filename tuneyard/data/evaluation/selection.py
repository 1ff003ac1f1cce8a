"""Which rows an evaluation scores and by what, with a note on whatever could mislead its reader."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tuneyard.common.errors import UserError
from tuneyard.data.evaluation.questions import Example, Question, task_for
from tuneyard.data.evaluation.tasks import INSPECTED_ROWS, JUDGED_TOKENS, Task, reply_tokens
from tuneyard.data.generation import OWN_SYSTEM, Prompt, RenderedPrompt, render_prompts
from tuneyard.data.reading.problems import quote_all
from tuneyard.data.rendering.chat_template import Options, Tools, texts_of
from tuneyard.data.rendering.render import Renderer
from tuneyard.data.rendering.rows import episode_hash, prompt_hash
from tuneyard.data.seen_prompts import Hashes
from tuneyard.data.step_plan import identity_in_episodes
from tuneyard.rewards.scorer import Scorer, needs_answer
from tuneyard.spec.evaluation import EvaluationSpec
from tuneyard.spec.methods import METHODS, Grpo, Method
from tuneyard.spec.rewards import judges_in

_FREE_TEXT_TOKENS = 256
_TRAINED_FIX = "Choose rows that no model was trained on, or set include_trained."


class StoredRows(NamedTuple):
    """A reading's files."""

    rows: Path
    offsets: Path
    lines: Path
    method: Method


@dataclass(frozen=True)
class Candidate:
    name: str
    renderer: Renderer
    system_prompt: str | None
    options: Options
    is_tuned: bool
    seen: Hashes
    has_record: bool
    """Whether `seen` has all of the prompts that it was tuned on."""


@dataclass
class Selection:
    task: Task | None
    prompts: list[Prompt]
    questions: list[Question]
    max_tokens: list[int]
    """For each candidate."""
    notes: list[str]


class _Kept(NamedTuple):
    prompt: Prompt
    question: Question
    example: Example


@dataclass
class _LeftOut:
    counts: Counter[str] = field(default_factory=Counter)
    firsts: dict[str, tuple[int, str]] = field(default_factory=dict)

    def add(self, why: str, line: int, detail: str = "") -> None:
        self.counts[why] += 1
        self.firsts[why] = min(self.firsts.get(why, (line, detail)), (line, detail))

    def notes(self) -> Iterator[str]:
        for why, count in self.counts.most_common():
            line, detail = self.firsts[why]
            rows = "1 row is" if count == 1 else f"{count:,} rows are"
            example = f" For example, line {line}: {detail}" if detail else ""
            yield f"{rows} left out for every model, since {why}.{example}"


def select(
    stored: StoredRows,
    spec: EvaluationSpec,
    candidates: list[Candidate],
    progress: Callable[[float], None],
    tools: Tools = None,
) -> Selection:
    """`tools` are those of the evaluation's environment."""
    left_out, kept, trained = _LeftOut(), list[_Kept](), Counter[str]()
    examples = in_random_order(stored, left_out.add)
    if tools is not None:
        examples = (Example(example.line, example.row | {"tools": tools}) for example in examples)
    inspected = list(islice(examples, INSPECTED_ROWS))
    task = task_for(inspected, spec.metrics, is_preferred=bool(METHODS[stored.method].replies))
    _require_scorable(task, spec, inspected)
    hashed = ([hashing(example.row) for example in inspected] for hashing in (prompt_hash, episode_hash))
    identity = identity_in_episodes(*hashed) if spec.environment else "prompt"
    system_prompts = [candidate.system_prompt for candidate in candidates]
    seen = [(candidate.name, np.sort(candidate.seen)) for candidate in candidates if len(candidate.seen)]

    rest = chain(inspected, examples)
    # Not entered, so that its process starts only if an answer is more than a plain number.
    with closing(Scorer(task.rewards if task else [])) as scorer:
        while len(kept) < spec.max_rows and (example := next(rest, None)):
            progress(len(kept) / spec.max_rows)
            hashes = example.hashes(system_prompts, identity) if seen else set()
            knowing = [name for name, known in seen if _has_any(known, hashes)]
            if knowing and not spec.include_trained:
                left_out.add(f"{knowing[0]} was trained on the same prompt", example.line)
                continue
            prompt, question = example.as_question(task, identity)
            if task and (reason := scorer.unreadable([question.row])[0]):
                left_out.add("the metric cannot check a reply", example.line, reason)
            elif refusal := _refusal(prompt, candidates):
                left_out.add(f"{refusal[0]} cannot read it", example.line, refusal[1])
            else:
                kept.append(_Kept(prompt, question, example))
                trained.update(knowing)
    if not kept:
        fix = [_TRAINED_FIX] if any("was trained on" in why for why in left_out.counts) else []
        raise UserError(" ".join(["No row is left to score.", *left_out.notes(), *fix]), code="no_rows")

    notes = list(left_out.notes())
    if next(rest, None):
        notes.append(f"The dataset has more rows than max_rows, so {len(kept):,} of them are drawn at random.")
    notes += [
        f"{name} was trained on {count:,} of the scored rows, which flatters its score."
        for name, count in trained.items()
    ]
    kept.sort(key=lambda row: row.question.line)
    if task:
        task = task.knowing([row.example.telling_reply for row in kept])
    notes += [note for candidate in candidates for note in _cautions(candidate, task, kept)]
    max_tokens = [spec.max_tokens or _max_tokens(candidate, task, kept) for candidate in candidates]
    return Selection(task, [row.prompt for row in kept], [row.question for row in kept], max_tokens, notes)


def in_random_order(stored: StoredRows, leave_out: Callable[[str, int], None]) -> Iterator[Example]:
    """A fixed one, since files are often sorted by label."""
    offsets, lines = (np.fromfile(path, "<u8") for path in (stored.offsets, stored.lines))
    with stored.rows.open("rb") as file:
        for index in np.random.RandomState(0).permutation(len(lines)):
            file.seek(int(offsets[index]))
            if example := Example.of(int(lines[index]), json.loads(file.readline()), METHODS[stored.method].replies):
                yield example
            else:
                leave_out("the reply is labelled bad", int(lines[index]))


def _has_any(ordered: Hashes, hashes: set[int]) -> bool:
    wanted = np.array(list(hashes), np.uint64)
    return bool((ordered[np.searchsorted(ordered, wanted) % len(ordered)] == wanted).any())


def _require_scorable(task: Task | None, spec: EvaluationSpec, examples: list[Example]) -> None:
    if spec.metrics and any("text" in example.row and not example.has_a_bare_answer for example in examples):
        cause = "The rows are plain text, with no prompt to reply to, so they have only a loss."
        raise UserError(f"{cause} Leave metrics out, or choose a dataset of prompts.", code="invalid_dataset")
    if spec.metrics == [] and task:
        cause = "The rows have answers to check and no replies, so they have no loss."
        raise UserError(f"{cause} Leave metrics out, or name some.", code="invalid_dataset")
    bare = [example.row for example in examples if example.has_a_bare_answer]
    if task and bare and needs_answer(task.rewards) and not any("answer" in row for row in bare):
        cause = "The rows have no answers to check replies against."
        raise UserError(f"{cause} Add them, or give metrics that need none, such as regex.", code="invalid_dataset")


def _refusal(prompt: Prompt, candidates: list[Candidate]) -> tuple[str, str] | None:
    """The name of a model that cannot take the row, and why."""
    different = {(one.renderer, one.system_prompt, json.dumps(one.options)): one for one in reversed(candidates)}
    return next(((one.name, why) for one in different.values() if (why := _rendered(one, prompt).problem)), None)


def _rendered(candidate: Candidate, prompt: Prompt) -> RenderedPrompt:
    return render_prompts(candidate.renderer, [prompt], candidate.system_prompt, candidate.options)[0]


def _cautions(candidate: Candidate, task: Task | None, kept: list[_Kept]) -> Iterator[str]:
    name, asked = candidate.name, kept[0].prompt.asked
    if not candidate.has_record:
        yield f"{name} has no record of the prompts that it was tuned on. If some are here, they flatter its score."
    if unread := [key for key in candidate.options or {} if key not in candidate.renderer.template.variables()]:
        yield f"The chat template of {name} does not read {quote_all(unread)}, so that has no effect."
    if candidate.system_prompt and not asked:
        yield "The rows are plain text, so a system prompt has no effect."
    replaces = candidate.system_prompt and not OWN_SYSTEM.search(candidate.system_prompt)
    if replaces and asked and asked["prompt"][0]["role"] == "system":
        yield f"{name} reads its system prompt in place of the rows' own system message."
    if task and task.kind in ("labels", "json") and asked and not (candidate.is_tuned or candidate.system_prompt):
        said = " ".join(text for turn in asked["prompt"] for text in texts_of(turn)).casefold()
        is_told = all(label.casefold() in said for label in task.labels.values()) if task.labels else "json" in said
        if not is_told:
            form = "labels" if task.labels else "fields"
            yield f"{name} is not told the {form}. For a fair comparison, give it a system prompt that lists them."


def _max_tokens(candidate: Candidate, task: Task | None, kept: list[_Kept]) -> int:
    first = _rendered(candidate, kept[0].prompt).tokens
    if task is None:
        return reply_tokens(candidate.renderer, first, 0, _FREE_TEXT_TOKENS)
    # A bare answer does not show how long the way to it is.
    is_bare = kept[0].example.has_a_bare_answer and task.kind in ("math", "rewards")
    least = Grpo().max_completion_tokens if is_bare else task.least_tokens or _FREE_TEXT_TOKENS
    least = max(least, JUDGED_TOKENS) if judges_in(task.rewards) else least
    longest = max((row.example.whole_reply(prefer_calls=task.asks_for_calls) for row in kept), key=len)
    return reply_tokens(candidate.renderer, first, len(candidate.renderer.encode(longest)) + 1, least)
