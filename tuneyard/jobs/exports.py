"""`submit_export`: refuse what no worker could do, and queue the rest."""

from django.db import transaction
from django.db.models import Max

from tuneyard.data.layers import read_layers
from tuneyard.jobs import events, fleet, idempotency, quotas
from tuneyard.jobs.base_models import description_folder
from tuneyard.jobs.models import Event, Export, ExportSource, ModelVersion
from tuneyard.jobs.sources import Source, find_source, hold, require_model
from tuneyard.platform import audit
from tuneyard.platform.models import Membership, Secret, User
from tuneyard.spec.errors import FieldError
from tuneyard.spec.export import ExportSpec

_FP32_BYTES, _BF16_BYTES = 4, 2
_PROGRAM_GIB = 1
# The largest tensor, the embedding, is held three times in fp32. It is a smaller share of a larger model.
_WORKING_BYTES_A_PARAMETER = 1.5
_MOST_WORKING_GIB = 16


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
    quotas.require_room(job.storage)
    names = [item.job.name if item.is_result else f"{item.job.name} at step {item.step}" for item in sources]
    return Export(
        team=actor.team,
        created_by=actor.user,
        name=f"{' + '.join(names)[:180]} ({spec.format})",
        stored_spec=spec.model_dump(mode="json"),
        model=job.model,
        base_weights=job.base_weights if first.is_adapter else None,
        region_id=job.region_id,
        storage=job.storage,
        status=Export.Status.QUEUED,
        ram_gib=_ram_gib(spec, job.model, job.region_id, actor.user),
    )


def _check_mix(sources: list[Source]) -> None:
    for place, source in enumerate(sources):
        if len(sources) > 1 and (why := _objection(source, sources[:place])):
            raise FieldError(f"sources.{place}.id", why)


def _objection(source: Source, earlier: list[Source]) -> str | None:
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


def _ram_gib(spec: ExportSpec, model: ModelVersion, region: str, user: User) -> float:
    """For placing it: a few tensors and one output file at a time. The program counts exactly before it starts."""
    working = min(model.parameters * _WORKING_BYTES_A_PARAMETER / 2**30, _MOST_WORKING_GIB)
    if any(layer.is_expert for layer in read_layers(description_folder(model, user))):
        # A mixture's experts are rearranged as they load, so its weights do not stay on disk.
        is_widened = spec.format == "merged" and spec.precision == "fp32"
        working += model.parameters * (_FP32_BYTES if is_widened else _BF16_BYTES) / 2**30
    file = min(model.parameters * _FP32_BYTES / 2**30, spec.shard_gib) if spec.format == "merged" else 0
    needed = _PROGRAM_GIB + working + file
    most = fleet.known_workers().filter(region=region).aggregate(most=Max("ram_gib"))["most"]
    if most and most < needed:
        cause = f"This takes about {needed:.0f} GiB of RAM, and the largest worker in {region} has {most:.0f}."
        if needed - file < most:
            raise FieldError("shard_gib", f"{cause} Lower shard_gib.")
        raise FieldError("sources", f"{cause} Add a larger worker, which needs no GPU.")
    return needed


@transaction.atomic
def _save(export: Export, sources: list[Source]) -> None:
    hold([source.checkpoint for source in sources], "sources")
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
    events.record(export.id, [Event(type="status", data={"status": export.status})])
