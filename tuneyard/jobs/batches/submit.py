"""`submit_batch`: pin the model that the file's first line names."""

import io

from tuneyard.common.errors import FieldError, UserError
from tuneyard.jobs.batches.input_file import BadFileError, requests_in
from tuneyard.jobs.chat.names import find_model
from tuneyard.jobs.generations import create
from tuneyard.jobs.models import Answerer, Dataset, Generation
from tuneyard.jobs.storage.sources import find_source, require_model
from tuneyard.jobs.storage.stores import open_store
from tuneyard.jobs.submit import drafts, idempotency
from tuneyard.jobs.submit.base_models import resolve_model
from tuneyard.platform import audit
from tuneyard.platform.models import Membership
from tuneyard.platform.tokens import new_id
from tuneyard.spec.batch import BatchOutcome, BatchSpec
from tuneyard.spec.job import Resources

_FIRST_LINE_BYTES = 4 * 2**20


def submit_batch(actor: Membership, spec: BatchSpec, idempotency_key: str = "") -> Generation:
    def start(request_sha256: str) -> Generation:
        file = actor.team.datasets.filter(pk=spec.input_file_id, purpose=Dataset.Purpose.BATCH).first()
        if file is None:
            fix = 'Upload the requests with purpose="batch", and give that id.'
            raise FieldError("input_file_id", f"Your team has no batch file with this id. {fix}")
        work, answerer = draft(actor, file, _model_in(file, spec), spec, Generation.Purpose.BATCH)
        work.idempotency_key, work.request_sha256 = idempotency_key, request_sha256
        create.save(work, [answerer])
        audit.record(actor, "batch.submit", work)
        return work

    return idempotency.once(actor.team.generations.all(), idempotency_key, spec, start)


def draft(
    actor: Membership, data: Dataset, model: str, spec: BatchSpec, purpose: str, gpu_type: str | None = None
) -> tuple[Generation, Answerer]:
    """As a chat does, it runs where its weights are stored."""
    answerer = _answerer(actor, model)
    storage = answerer.job.storage if answerer.job else data.storage
    gpu_type, _ = drafts.choose_gpus(Resources(gpu_type=gpu_type), storage.region_id)
    create.require_room(answerer, storage.region_id, gpu_type, "model", "Choose a smaller model.")
    work = Generation(id=new_id("batch"), purpose=purpose, team=actor.team, created_by=actor.user)
    work.name, work.stored_spec = f"{answerer.name[:100]} on {data.name}"[:200], spec.model_dump(mode="json")
    work.findings = BatchOutcome().model_dump()
    create.place(work, data, answerer, storage, gpu_type)
    return work, answerer


def _answerer(actor: Membership, name: str) -> Answerer:
    """An endpoint's model is the one that it has now."""
    item = Answerer(place=0, stage=0, given=name[:200])
    try:
        if checkpoint_id := find_model(actor, name).checkpoint_id:
            require_model(source := find_source(actor.team, checkpoint_id, "model"), actor.user, "model")
            create.take_weights(item, source)
        else:
            item.model = resolve_model(name, actor.user)
            item.name = item.model.name.rpartition("/")[2]
    except UserError as error:
        raise FieldError("model", (error.fields or {}).get("model", error.message), code="model_not_found") from None
    return item


def _model_in(file: Dataset, spec: BatchSpec) -> str:
    length = min(file.size or 0, _FIRST_LINE_BYTES)
    start = open_store(file.storage.bucket).read(file.key("original"), 0, length) if length else b""
    try:
        model: str = next(requests_in(io.BytesIO(start), spec.endpoint, most_errors=1)).body["model"]
    except BadFileError as error:
        is_cut = length == _FIRST_LINE_BYTES and b"\n" not in start.strip()
        message = "The first line has over 4 MiB. Write one request on each line." if is_cut else error.message
        raise FieldError("input_file_id", message, code=error.code) from None
    if len(model) > 500 or not model.isprintable():
        raise FieldError("model", "There is no such model. GET /v1/models lists them.", code="model_not_found")
    return model
