"""What would go wrong with a job, worked out from its token files before it takes a GPU."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tuneyard.common.errors import FieldError
from tuneyard.common.hub import download_description, explained_hub_errors
from tuneyard.common.schema import parse
from tuneyard.data.memory.size import ModelSize
from tuneyard.data.model.config import ModelConfig
from tuneyard.data.preflight.images import check_images, image_size_for
from tuneyard.data.preflight.lengths import check_lengths, least_limit
from tuneyard.data.preflight.memory_fit import Hardware, MemoryCheck, check_memory, limit_that_fits
from tuneyard.data.preflight.settings_checks import (
    check_settings,
    check_template_options,
    longest_sequence,
    quantisation_obstacle,
)
from tuneyard.data.rendering.findings import KINDS
from tuneyard.data.rendering.render import Renderer
from tuneyard.data.seen_prompts import NONE_SEEN, Hashes
from tuneyard.data.shapes.methods import ROW_BUILDERS
from tuneyard.data.step_plan import VERDICT_ROWS, Rows, Split, StepPlan, held_out_rows, sample_scale
from tuneyard.data.tokens import TokenFile, write_token_file
from tuneyard.spec.dataset import Level, by_level
from tuneyard.spec.job import LONGEST_ROW, JobSpec
from tuneyard.spec.methods import Method
from tuneyard.spec.preflight import LengthBin, Preflight, PreflightProblem
from tuneyard.spec.rewards import FormatReward, Reward

LISTED_LINES = 20
_MOST_BINS = 20

NamedFile = tuple[str, TokenFile]

_IDENTITY_NOTES = {
    "row": "The rows share a few prompts, so each different row counts as a task of its own. If a column such as an id "
    "differs between rows with the same task, remove it, or the held-out tasks will be trained on.",
    "line": "The rows are all equal, so the environment is taken to draw a new task in each episode.",
}


def preflight(
    spec: JobSpec,
    model_folder: Path,
    train: list[NamedFile],
    evaluation: NamedFile | None,
    hardware: Hardware | None,
    *,
    total_rows: int | None = None,
    list_duplicates: bool = True,
    seen: Hashes = NONE_SEEN,
) -> Preflight:
    """With `total_rows`, the training files are a sample of that many rows, and the figures are scaled to match.

    `seen` is of the weights that the job starts from.
    """
    config = ModelConfig.read(model_folder)
    files = [file for _, file in train]
    split = Split.of(files, evaluation[1] if evaluation else None, spec, seen)
    report = _measure(spec, files, evaluation[1] if evaluation else None, split, total_rows, seen)

    # A sample says nothing certain about the rest of the file.
    partly_read = sample_scale(files, total_rows) > 1
    problems = list(
        check_images(spec, model_folder, files, hardware.gpus if hardware else 1, bool(hardware and hardware.cpu))
    )
    if any(problem.level == "error" for problem in problems):
        return report.model_copy(update={"problems": problems})
    problems += check_lengths(spec, config, files, partly_read=partly_read)
    if not any(problem.level == "error" for problem in problems):
        problems += _missing_rows(train, evaluation, report, partly_read)
    if report.train_rows and (objection := ROW_BUILDERS[spec.method or "sft"].objection(split.train)):
        problems.append(PreflightProblem(level="warning" if partly_read else "error", message=objection))
    problems += _thinking(spec, files, report)
    if spec.training.template_options:
        problems += check_template_options(spec, Renderer.load(model_folder))
    if evaluation:
        report.overlapping_rows, listed = _overlap(evaluation, split)
        problems += listed
    if report.train_rows and (not evaluation or len(evaluation[1])):
        problems += _too_few_to_evaluate(spec, report, None if partly_read and not evaluation else split, seen)
    problems += check_settings(spec, config, report)
    if hardware is not None and report.train_rows and not quantisation_obstacle(spec, config):
        memory = memory_check(spec, model_folder, hardware, report.longest_row, least_limit(files))
        report.memory_gib = memory.gib
        report.strategy = memory.strategy if hardware.gpus * spec.resources.machines > 1 else None
        report.optimizer = memory.optimizer
        problems += memory.problems
    for name, file in dict.fromkeys([*train, evaluation] if evaluation else train):
        problems += _row_findings(name, file)

    if note := _IDENTITY_NOTES.get(split.train.identity):
        problems.append(PreflightProblem(level="notice", message=note))
    duplicates, listed = (0, []) if split.train.identity == "line" else _duplicates(train)
    report.duplicate_rows = round(duplicates * sample_scale(files, total_rows))
    problems += listed if list_duplicates else []
    report.problems = sorted(problems, key=by_level)
    return report


def memory_check(spec: JobSpec, model_folder: Path, hardware: Hardware, longest: int, least: int = 0) -> MemoryCheck:
    config = ModelConfig.read(model_folder)
    row_tokens = spec.training.pad_tokens or longest_sequence(spec, config, longest)
    return check_memory(spec, ModelSize.of(config, hardware.shapes), hardware, row_tokens, least)


def memory_limit(
    spec: JobSpec, model_folder: Path, train: list[TokenFile], evaluation: list[TokenFile], hardware: Hardware
) -> int | None:
    """For a job that sets no length limit: the one to tokenise again with, if its longest rows do not fit."""
    config = ModelConfig.read(model_folder)
    if spec.training.own_max_tokens or quantisation_obstacle(spec, config) or not any(map(len, train)):
        return None
    row_tokens = longest_sequence(spec, config, Rows([*train, *evaluation]).longest_row)
    return limit_that_fits(spec, ModelSize.of(config, hardware.shapes), hardware, row_tokens, least_limit(train))


def check_file(
    rows: Path,
    lines: Path,
    method: Method,
    model: str,
    max_tokens: int | None,
    *,
    needs_answers: bool = True,
    options: str | None = None,
) -> Preflight:
    """The preflight of a job that trains on all of this one file. `model` is a folder or a Hugging Face id.

    `options` are the template's, as JSON.
    """
    training = {"max_tokens": LONGEST_ROW if max_tokens is None else max_tokens, "template_options": options}
    training["image_size"] = size = image_size_for([rows], without_images=None)
    job = {"model": "checked", "datasets": ["checked"], "training": training, "evaluation": {"fraction": 0}}
    spec = parse(JobSpec, job).resolved(method)
    folder = _model_folder(model)
    # The default reward would leave out each row whose answer it cannot read.
    rewards: list[Reward] | None = None if needs_answers else [FormatReward(type="format")]
    with tempfile.TemporaryDirectory(prefix="tuneyard-check-") as scratch:
        target = Path(scratch) / "tokens.arrow"
        given = spec.training.template_options
        write_token_file(rows, lines, target, folder, method, max_tokens, None, rewards, given, image_size=size)
        # Reading the file has already listed its duplicates.
        report = preflight(spec, folder, [("", TokenFile(target))], None, None, list_duplicates=False)
    for problem in report.problems:
        problem.dataset = None
    return report


def _model_folder(model: str) -> Path:
    from huggingface_hub import get_token

    if (folder := Path(model).expanduser()).is_dir():
        return folder
    if model.count("/") > 1 or model.startswith(("/", ".", "~")):
        raise FieldError("model", f"'{model}' is neither a folder nor a Hugging Face id. Check the name.")
    # This runs on the user's own machine, so the machine's token is theirs.
    token = get_token()
    with explained_hub_errors(model, token, "set HF_TOKEN to your token"):
        return download_description(model, None, token)


def _measure(
    spec: JobSpec,
    files: list[TokenFile],
    evaluation: TokenFile | None,
    split: Split,
    total_rows: int | None,
    seen: Hashes,
) -> Preflight:
    scale = sample_scale(files, total_rows)
    everything = Rows.of(files, spec)
    rows = round(sum(file.source_rows for file in files) * scale)
    usable = round(len(everything) * scale)
    if evaluation is not None:
        held_out = 0
    elif scale > 1:
        unseen = np.count_nonzero(~np.isin(everything.column("whole_prompt_hash"), seen))
        held_out = min(held_out_rows(usable, spec, everything), round(unseen * scale))
    else:
        held_out = len(split.evaluation)

    def total(column: str) -> int:
        return round(int(split.train.column(column).sum()) * (usable - held_out) / max(len(split.train), 1))

    report = Preflight(
        sampled=total_rows is not None,
        rows=rows,
        train_rows=usable - held_out,
        evaluation_rows=held_out,
        left_out_rows=rows - usable,
        max_tokens=files[0].limit,
        tokens=total("token_count"),
        trained_tokens=total("trained_count"),
        image_tokens=total("image_token_count"),
        longest_row=max(split.train.longest_row, split.evaluation.longest_row),
        lengths=_histogram(np.concatenate([file.source_column("length") for file in files]), scale),
        steps=StepPlan(usable - held_out, spec).total_steps if usable else 0,
    )
    if evaluation is not None:
        report.rows += evaluation.source_rows
        report.evaluation_rows = len(split.evaluation)
        report.left_out_rows += evaluation.source_rows - len(split.evaluation)
    return report


def _histogram(lengths: NDArray[Any], scale: float) -> list[LengthBin]:
    """Bins of one width, a power of two, from the shortest row's to the longest's."""
    lengths = lengths[lengths > 0].astype(np.int64)
    if not len(lengths):
        return []
    width = 1 << (int(lengths.max() - 1) // _MOST_BINS).bit_length()
    counts = np.bincount((lengths - 1) // width)
    first = int(lengths.min() - 1) // width
    return [LengthBin(up_to=(n + 1) * width, rows=round(counts[n] * scale)) for n in range(first, len(counts))]


def _thinking(spec: JobSpec, files: list[TokenFile], report: Preflight) -> Iterator[PreflightProblem]:
    """A model that was trained only with thinking on must be prompted so. Sets `report.template_options`."""
    report.template_options = spec.training.template_options
    found = [entry for file in files if (entry := file.findings(1).get("thinking_on"))]
    if not found:
        return
    _, [(_, (_, switch))] = found[0]
    if sum(count for count, _ in found) == len(Rows(files)):
        report.template_options = (report.template_options or {}) | {switch: True}
    else:
        message = f"Only some rows have reasoning, so the result thinks only when it is asked to with {switch}."
        fix = f'To have it think by default, set training.template_options to {{"{switch}": true}}.'
        yield PreflightProblem(level="warning", message=f"{message} {fix}")


def _missing_rows(
    train: list[NamedFile], evaluation: NamedFile | None, report: Preflight, partly_read: bool
) -> Iterator[PreflightProblem]:
    if not report.train_rows:
        reason = next(filter(None, (_main_reason(file) for _, file in train)), "The data has no rows.")
        if partly_read:
            yield PreflightProblem(level="warning", message=f"No row of the sample can be trained on. {reason}")
        else:
            yield PreflightProblem(level="error", message=f"No row is left to train on. {reason}")
        return
    for name, file in train:
        if not len(file):
            message = f"No row of this dataset is trained on. {_main_reason(file)}".strip()
            yield PreflightProblem(level="warning", dataset=name, message=message)
    if evaluation and not len(evaluation[1]):
        message = f"No row of the evaluation data can be used. {_main_reason(evaluation[1])}".strip()
        yield PreflightProblem(level="warning" if partly_read else "error", dataset=evaluation[0], message=message)


def _too_few_to_evaluate(
    spec: JobSpec, report: Preflight, split: Split | None, seen: Hashes
) -> Iterator[PreflightProblem]:
    """Without the `split` of all the rows, their prompts are taken to be different."""
    if split is None:
        watched = report.evaluation_rows // 2 if spec.evaluation.steps or spec.evaluation.validation_rows else 0
        judged = report.evaluation_rows - watched
    else:
        watched, judged = (len(np.unique(rows.column("prompt_hash"))) for rows in (split.validation, split.test))
    fix = "Raise evaluation.fraction, or name an evaluation dataset"
    if spec.evaluation.dataset:
        fix = "Add rows to the evaluation dataset"
    if spec.evaluation.steps and not watched:
        yield PreflightProblem(
            level="error",
            message="evaluation.steps needs at least 2 evaluation rows with different prompts, one to watch and one "
            f"for the verdict, and the job has {judged}. {fix}, or remove evaluation.steps.",
        )
    elif not judged and spec.evaluation.fraction != 0:
        level: Level = "notice"
        if not (report.overlapping_rows or held_out_rows(report.train_rows, spec)):
            cause = "there are too few rows"
        elif report.overlapping_rows or len(seen):
            cause, level = "every prompt is trained on, here or in the starting weights", "warning"
            fix = "Name an evaluation dataset with new prompts"
        else:
            cause = "prompts repeat too often"
        message = f"Nothing is held out, because {cause}, so the tuned model is not compared with the base."
        yield PreflightProblem(level=level, message=f"{message} {fix}.")
    elif 0 < judged < VERDICT_ROWS:
        shared = f", as {watched} more are watched during training" if watched else ""
        message = (
            f"A verdict needs {VERDICT_ROWS} different evaluation prompts, and the job has {judged} for it{shared}."
        )
        yield PreflightProblem(level="notice", message=f"{message} {fix}.")
    elif judged and split and (why := ROW_BUILDERS[spec.method or "sft"].why_no_verdict(split.test)):
        yield PreflightProblem(level="notice", message=f"{why} {fix}.")


def _main_reason(file: TokenFile) -> str:
    """Why most rows were left out, for a file with no usable row."""
    if not (found := file.findings(1)):
        return ""
    _, [(line, finding)] = max(found.values(), key=lambda entry: entry[0])
    return f"For example, line {line}: {finding.message().removeprefix('Left out: ')}"


def _row_findings(name: str, file: TokenFile) -> Iterator[PreflightProblem]:
    for kind, (count, first) in file.findings(LISTED_LINES).items():
        if KINDS[kind].level == "notice":
            line, finding = first[0]
            rows = f"line {line}" if count == 1 else f"{count:,} rows, from line {line}"
            yield PreflightProblem(level="notice", dataset=name, message=finding.message(rows))
        else:
            for line, finding in first:
                yield PreflightProblem(level="warning", dataset=name, line=line, message=finding.message())
            yield from _summary(count, KINDS[kind].summary, name)


def _duplicates(train: list[NamedFile]) -> tuple[int, list[PreflightProblem]]:
    rows = Rows([file for _, file in train])
    _, firsts, groups = np.unique(rows.column("row_hash"), return_index=True, return_inverse=True)
    repeats = np.flatnonzero(firsts[groups] != np.arange(len(rows)))
    problems = []
    for index in repeats[:LISTED_LINES]:
        original = firsts[groups[index]]
        number, original_number = rows.locate(index)[0], rows.locate(original)[0]
        place = f"line {rows[original].line}" + (
            f" of {train[original_number][0]}" if number != original_number else ""
        )
        message = f"A duplicate of {place}. It is kept, so it counts twice; remove it unless that is meant."
        problems.append(
            PreflightProblem(level="warning", dataset=train[number][0], line=rows[index].line, message=message)
        )
    return len(repeats), [*problems, *_summary(len(repeats), "duplicates of earlier ones", None)]


def _overlap(evaluation: NamedFile, split: Split) -> tuple[int, list[PreflightProblem]]:
    name, file = evaluation
    tasks = Rows([file], identity=split.train.identity).column("whole_prompt_hash")
    shared = np.flatnonzero(np.isin(tasks, split.seen))
    message = "Left out of the evaluation: this prompt is trained on, here or in the starting weights."
    problems = [
        PreflightProblem(level="warning", dataset=name, line=file[index].line, message=message)
        for index in shared[:LISTED_LINES]
    ]
    return len(shared), [
        *problems,
        *_summary(len(shared), "left out of the evaluation, as their prompts are trained on", name),
    ]


def _summary(count: int, what: str, dataset: str | None) -> list[PreflightProblem]:
    if count <= LISTED_LINES:
        return []
    message = f"{count:,} rows are {what}. The first {LISTED_LINES} are listed."
    return [PreflightProblem(level="warning", dataset=dataset, message=message)]
