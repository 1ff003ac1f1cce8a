"""`submit_export`: refuse what no worker could do, and queue the rest."""

from django.db import transaction
from django.db.models import Max

from tuneyard.common.errors import FieldError
from tuneyard.data.memory import GIB, RUNTIME_BYTES
from tuneyard.data.memory.export import ExportMemory
from tuneyard.data.memory.passes import BF16, FP32, Passes
from tuneyard.data.memory.size import ModelSize
from tuneyard.data.model.config import ModelConfig
from tuneyard.jobs.fleet import registry
from tuneyard.jobs.history import events
from tuneyard.jobs.models import Export, ExportSource, Job
from tuneyard.jobs.quotas import limits
from tuneyard.jobs.storage.sources import Source, find_source, lock_checkpoints, require_model
from tuneyard.jobs.submit import idempotency
from tuneyard.jobs.submit.base_models import description_folder
from tuneyard.platform import audit
from tuneyard.platform.models import Membership, Secret, User
from tuneyard.spec.export import ExportSpec, label
from tuneyard.spec.gguf import why_not_gguf


def submit_export(actor: Membership, spec: ExportSpec, idempotency_key: str = "") -> Export:
    def start(request_sha256: str) -> Export:
        sources = [find_source(actor.team, item.id, f"sources.{place}.id") for place, item in enumerate(spec.sources)]
        export = _draft(actor, spec, sources)
        export.idempotency_key, export.request_sha256 = idempotency_key, request_sha256
        _save(export, sources)
        audit.record(actor, "export.submit", export)
        return export

    return idempotency.once(actor.team.exports.all(), idempotency_key, spec, start)


def hub_push_token(user: User) -> str:
    if token := user.secret(Secret.Kind.HUB):
        return token
    raise FieldError("hub", "A push needs a Hugging Face token with write access. Save one on your account page.")


def _draft(actor: Membership, spec: ExportSpec, sources: list[Source]) -> Export:
    first = sources[0]
    _check_mix(sources)
    _check_settings(spec, first)
    if spec.hub:
        hub_push_token(actor.user)
    job = first.job
    require_model(first, actor.user, "sources")
    if spec.format == "gguf":
        _check_gguf(job, actor.user)
    limits.require_storage_space(job.storage)
    names = [item.job.name if item.is_result else f"{item.job.name} at step {item.step}" for item in sources]
    return Export(
        team=actor.team,
        created_by=actor.user,
        name=f"{' + '.join(names)[:180]} ({label(spec.format, spec.quantization)})",
        stored_spec=spec.model_dump(mode="json"),
        model=job.model,
        base_weights=job.base_weights if first.is_adapter else None,
        region_id=job.region_id,
        storage=job.storage,
        status=Export.Status.QUEUED,
        ram_gib=_ram_gib(spec, sources, actor.user),
    )


def _check_mix(sources: list[Source]) -> None:
    for place, source in enumerate(sources):
        if len(sources) > 1 and (why := _why_not_combinable(source, sources[:place])):
            raise FieldError(f"sources.{place}.id", why)


def _why_not_combinable(source: Source, earlier: list[Source]) -> str | None:
    if not source.is_adapter:
        return f"Only adapters can be added up, and {source} is a fully tuned model. Export it alone."
    if source in earlier:
        return f"The sources have {source} twice. Give it once, with the sum of the weights."
    if not earlier:
        return None
    ours, theirs = source.job, earlier[0].job
    if ours.region_id != theirs.region_id:
        difference = f"are stored in different regions, {theirs.region_id} and {ours.region_id}"
    elif ours.model.name != theirs.model.name:
        difference = f"were trained on different models, {theirs.model.name} and {ours.model.name}"
    elif ours.model_id != theirs.model_id:
        revisions = f"{theirs.model.revision[:12]} and {ours.model.revision[:12]}"
        difference = f"were trained on different revisions of {ours.model.name}, {revisions}"
    elif ours.base_weights_id != theirs.base_weights_id:
        difference = "were trained on different weights, as one began from a fully tuned model that the other did not"
    else:
        return None
    return f"The adapters from {earlier[0]} and {source} {difference}. Export them separately."


def _check_settings(spec: ExportSpec, first: Source) -> None:
    if not first.is_adapter and spec.format == "adapter":
        raise FieldError("format", f"There is no adapter in {first}, which is a fully tuned model. Choose merged.")
    if spec.format == "adapter" and first.job.base_weights_id:
        cause = f"The adapter from {first} was trained on a fully tuned model, and would be wrong on the original one."
        raise FieldError("format", f"{cause} Choose merged.")
    if not first.is_adapter and spec.sources[0].weight != 1:
        cause = f"A weight scales an adapter, and {first} is a fully tuned model."
        raise FieldError("sources.0.weight", f"{cause} Leave the weight out.")
    if not any(item.weight for item in spec.sources):
        raise FieldError("sources.0.weight", "With every weight 0, nothing of the training is left. Give another.")


def _check_gguf(job: Job, user: User) -> None:
    if why := why_not_gguf(ModelConfig.read(description_folder(job.model, user)).model_type):
        raise FieldError("format", why)
    if job.spec.training.image_size:
        cause = "The job was trained on images, and a GGUF file here holds only the language model."
        raise FieldError("format", f"{cause} Export it merged, and give that to llama.cpp's convert_hf_to_gguf.py.")


def _ram_gib(spec: ExportSpec, sources: list[Source], user: User) -> float:
    """An estimate for the scheduler. The export itself knows the files' sizes, and checks again before it starts."""
    job = sources[0].job
    model, region = ModelSize.described(description_folder(job.model, user)), job.region_id
    adapters = [Passes(model, item.job.spec.tuning, BF16, BF16, cpu=True) for item in sources]
    # GGUF is summed in fp32, and written a weight at a time.
    is_gguf = spec.format == "gguf"
    memory = ExportMemory(
        model,
        adapters=sum(FP32 * passes.adapter for passes in adapters),
        adapts_head=any(passes.adapts_head for passes in adapters),
        merged=0 if spec.format == "adapter" else FP32 if is_gguf or spec.precision == "fp32" else BF16,
        in_memory=BF16 * (model.has_split_experts or model.config.quantisation is not None),
    )
    needed, least = ((memory.peak_bytes(gib) + RUNTIME_BYTES) / GIB for gib in (0 if is_gguf else spec.shard_gib, 0))
    most = registry.known_workers().filter(region=region).aggregate(most=Max("ram_gib"))["most"]
    if most and most < needed:
        cause = f"This takes about {needed:.0f} GiB of RAM, and the largest worker in {region} has {most:.0f}."
        if least < most:
            raise FieldError("shard_gib", f"{cause} Lower shard_gib.")
        raise FieldError("sources", f"{cause} Add a larger worker, which needs no GPU.")
    return needed


@transaction.atomic
def _save(export: Export, sources: list[Source]) -> None:
    lock_checkpoints([source.checkpoint for source in sources], "sources")
    export.save()
    ExportSource.objects.bulk_create(
        ExportSource(
            export=export,
            job=source.job,
            checkpoint=source.checkpoint,
            step=source.step,
            is_result=source.is_result,
            weight=asked.weight,
        )
        for source, asked in zip(sources, export.spec.sources, strict=True)
    )
    events.status(export.id, export.status)
