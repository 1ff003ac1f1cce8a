"""An evaluation's `validating` state: choose its rows and its task."""

from pathlib import Path

from tuneyard.common.errors import UserError
from tuneyard.data.evaluation.questions import AnswerKey
from tuneyard.data.evaluation.selection import Candidate, select
from tuneyard.data.images.store import images_of
from tuneyard.data.seen_prompts import parse_seen
from tuneyard.jobs.datasets import readings
from tuneyard.jobs.generations import inputs
from tuneyard.jobs.history import events
from tuneyard.jobs.models import Answerer, Generation
from tuneyard.jobs.submit import environments
from tuneyard.jobs.submit.start_from import stored_prompts
from tuneyard.jobs.validation_queue.claims import Claim, within
from tuneyard.rewards.scorer import needs_answer

ANSWER_KEY = "answer-key.json"


def validate(claim: Claim, work: Generation) -> None:
    assert work.dataset is not None, "A dataset is kept while an evaluation needs it"
    answerers, metrics = list(work.answerers.all()), work.spec.metrics or []
    candidates = list(map(_candidate, answerers))
    reading = inputs.reading_for(
        work.dataset,
        work.options,
        metrics,
        within(claim.progress, 0, 0.3),
        skip_bad_rows=work.skip_bad_rows,
        needs_replies=not metrics or needs_answer(metrics),
    )
    with readings.scratch_folder() as scratch:
        stored = inputs.stored_rows(reading, Path(scratch))
        tools = environments.tools_of(environment := work.spec.environment, "environment")
        selection = select(stored, work.spec, candidates, within(claim.progress, 0.3, 1), tools)
        shown = [image for prompt in selection.prompts for image in images_of(prompt.given or prompt.asked or {})]
        if environment and shown:
            raise UserError("An environment's episodes cannot show images. Remove it, or the rows' images.")
        images = inputs.store_images(reading, shown, Path(scratch), lambda: claim.progress(1))
        first = selection.questions[0]
        for renderer in {candidate.renderer for candidate in candidates}:
            if environment and (why := environments.why_unplayable(environment, first.row, renderer)):
                raise UserError(f"Line {first.line}: {why}")
        if skipped := reading.report.rows - reading.report.valid:
            selection.notes.append(f"Bad rows are skipped: {skipped:,}. See the dataset's page.")
        for item, max_tokens in zip(answerers, selection.max_tokens, strict=True):
            item.max_tokens = max_tokens

        prompts, key = Path(scratch, inputs.PROMPTS), Path(scratch, ANSWER_KEY)
        with prompts.open("w", encoding="utf-8") as file:
            file.writelines(f"{prompt.model_dump_json()}\n" for prompt in selection.prompts)
        key.write_text(AnswerKey(task=selection.task, questions=selection.questions).model_dump_json(), "utf-8")
        inputs.queue(claim, answerers, [prompts, key, *images], [], notes=events.storable(selection.notes))


def _candidate(item: Answerer) -> Candidate:
    records = [stored_prompts(weights) for weights in item.weights]
    return Candidate(
        name=item.name,
        renderer=inputs.renderer_of(item),
        system_prompt=item.system_prompt or None,
        options=item.template_options,
        is_tuned=bool(records),
        seen=parse_seen(b"".join(records)),
        has_record=all(records),
    )
