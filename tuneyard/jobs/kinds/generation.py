"""A generation: models answer a dataset's rows on one device, a base model at a time."""

from typing import Any

from django.db.models import QuerySet

from tuneyard.data.images.store import IMAGES_FILE
from tuneyard.jobs.attempts import credentials
from tuneyard.jobs.cleanup import trash
from tuneyard.jobs.evaluations import results
from tuneyard.jobs.evaluations.validation import ANSWER_KEY
from tuneyard.jobs.generations.inputs import INPUTS, PROMPTS, image_size_of
from tuneyard.jobs.history import events
from tuneyard.jobs.kinds.base import Kind
from tuneyard.jobs.lifecycle import retries, states
from tuneyard.jobs.models import Answerer, Generation, Storage
from tuneyard.jobs.submit import judges
from tuneyard.spec import events as reported
from tuneyard.spec import generation
from tuneyard.spec.manifest import Manifest
from tuneyard.spec.worker import CPU, Assignment

_PHASES = {
    "downloading_model": "Downloading the base model",
    "downloading_data": "Fetching the rows and the weights",
    "loading": "Loading the model",
    "uploading": "Saving the replies",
}
_NO_FINDINGS = reported.Failure(
    code="scores_lost",
    message="The worker's scores did not reach the server. Have the operator look for refused events in its log.",
)


class GenerationKind(Kind[Generation]):
    model = Generation
    attempt_kind = "generate"

    def add_task(self, assignment: Assignment, work: Generation) -> None:
        answerers = list(work.answerers.all())
        inputs = credentials.add_weights(assignment, stored := work.checkpoints.get(kind=INPUTS), INPUTS)
        # The chunks of this stage, and the results of those before it.
        saved = [
            credentials.add_weights(assignment, item, f"saved/{item.id}")
            for item in work.checkpoints.exclude(kind=INPUTS)
        ]
        settings = dict(
            **credentials.base_model(assignment, work),
            **judges.for_task(assignment, work),
            prompts=f"{inputs}/{PROMPTS}",
            image_files=[f"{inputs}/{file.name}" for file in stored.manifest.files if file.name == IMAGES_FILE],
            answerers=[_in_task(assignment, item) for item in answerers if item.stage == work.stage],
            model_count=len(answerers),
            saved=[f"{folder}/{generation.REPLIES}" for folder in saved],
            cpu=work.gpu_type_id == CPU,
            stall_seconds=retries.stall_seconds(work),
        )
        assignment.task = self.task(work, inputs, settings)

    def task(
        self, work: Generation, inputs: str, settings: dict[str, Any]
    ) -> generation.EvaluationTask | generation.BatchTask:
        own = work.spec.model_dump(include={"engine", "json_schema", "environment"})
        return generation.EvaluationTask(**settings, **own, answer_key=f"{inputs}/{ANSWER_KEY}")

    def apply_events(self, received: dict[Generation, list[reported.Event]]) -> None:
        for work, sent in received.items():
            for event in sent:
                match body := event.body:
                    case reported.Phase():
                        work.phase, work.doing = body.phase, _PHASES.get(body.phase, work.doing)
                    case reported.Progress():
                        work.progress, work.doing = body.share, events.storable(body.doing)
                    case reported.EvaluatedRows():
                        results.store_rows(work, body.rows)
                    case reported.Compared():
                        work.findings = results.as_stored(work, body.findings)
            work.save(update_fields=["phase", "progress", "doing", "findings"])
            kept = [event for event in sent if isinstance(event.body, reported.Phase | reported.Log)]
            events.record(work.id, [events.from_report(event) for event in kept])

    def on_commit(self, work: Generation, manifest: Manifest) -> None:
        # Only failures without progress count.
        work.row.update(failure_count=0)

    def on_success(self, work: Generation) -> None:
        if following := work.answerers.filter(stage=work.stage + 1).first():
            self._queue_stage(work, following)
        elif work.findings:
            super().on_success(work)
        else:
            states.fail(work.id, _NO_FINDINGS)

    def _queue_stage(self, work: Generation, following: Answerer) -> None:
        # The stage's result has every reply of its chunks.
        work.checkpoints.filter(kind="checkpoint").delete()
        work.row.update(stage=following.stage, model=following.model, base_weights=following.base_weights)
        events.log(work.id, f"Next is {following.name}, which has another base model.")
        states.move(work.id, Generation.Status.QUEUED)

    def forget_surplus(self, work: Generation) -> None:
        """What it has found is in the database, so no file outlives it."""
        if work.is_over:
            for inputs in work.checkpoints.filter(kind=INPUTS):
                trash.add(work.storage, inputs.prefix)
            work.checkpoints.all().delete()

    def jobs_to_tidy(self, work: Generation) -> set[str]:
        return {weights.job_id for item in work.answerers.all() for weights in item.weights}

    def kept_in(self, storage: Storage) -> QuerySet[Generation]:
        return super().kept_in(storage).exclude(pk__in=_ended_batches(storage))

    def release(self, storage: Storage) -> None:
        """OpenAI's API has no way to delete a batch."""
        _ended_batches(storage).delete()


KIND = GenerationKind()


def _ended_batches(storage: Storage) -> QuerySet[Generation]:
    ended = Generation.objects.filter(storage=storage, status__in=Generation.ENDED, checkpoints=None, is_tidy=True)
    return ended.exclude(purpose=Generation.Purpose.EVALUATION)


def _in_task(assignment: Assignment, item: Answerer) -> generation.Answerer:
    return generation.Answerer(
        place=item.place,
        name=item.name,
        adapter=item.adapter and credentials.add_weights(assignment, item.adapter, f"adapters/{item.place}"),
        tuning=item.job.spec.tuning if item.job and item.adapter else None,
        system_prompt=item.system_prompt or None,
        template_options=item.template_options,
        image_size=image_size_of(item),
        max_tokens=item.max_tokens,
    )
