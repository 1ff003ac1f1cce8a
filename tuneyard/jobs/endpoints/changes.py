"""Making, switching, rolling back and deleting an endpoint. A reply keeps the weights that it began with."""

from typing import Any

from django.db import IntegrityError, transaction

from tuneyard.common.errors import ConflictError, FieldError, NotFoundError
from tuneyard.jobs.chat.names import trained_id
from tuneyard.jobs.endpoints import warm
from tuneyard.jobs.models import Checkpoint, Endpoint, EndpointVersion
from tuneyard.jobs.storage import sources
from tuneyard.jobs.submit.base_models import folder_models
from tuneyard.jobs.submit.model_templates import find_template
from tuneyard.platform import audit
from tuneyard.platform.models import Membership
from tuneyard.spec import verdict_text
from tuneyard.spec.endpoint import EndpointChange, EndpointSpec


def create(actor: Membership, spec: EndpointSpec) -> Endpoint:
    """Asking again for what is there already changes nothing, so a request may be repeated."""
    name, source = spec.name, _servable(actor, spec.model)
    if trained_id(name) or find_template(name) or name in (version.name for version in folder_models()):
        raise FieldError("name", f"'{name}' already names a model under /v1. Choose another name.")
    asked = {"name": name, "weights": source.checkpoint, "keep_warm": spec.keep_warm}
    try:
        with transaction.atomic():
            sources.lock_checkpoints([source.checkpoint], "model")
            endpoint = Endpoint.objects.create(team=actor.team, changed_by=actor.user, **asked)
            _add_version(actor, endpoint, "create", source.checkpoint, number=1, about=_about(source))
    except IntegrityError:
        if same := actor.team.endpoints.filter(**asked).first():
            return same
        raise ConflictError(f"Your team has an endpoint named '{name}'. Switch that, or choose another name.") from None
    warm.hold(endpoint.pk)
    return endpoint


def change(actor: Membership, name: str, asked: EndpointChange) -> None:
    source = _servable(actor, asked.model) if asked.model else None
    checked = None
    if asked.keep_warm and not source and not (found := _find(actor, name)[0]).keep_warm:
        _require_servable(actor, _source_of(checked := found.weights), "keep_warm")
    with transaction.atomic():
        endpoint, current = _lock(actor, name)
        if asked.keep_warm not in (None, endpoint.keep_warm):
            if asked.keep_warm and not source and endpoint.weights != checked:
                raise _changed_meanwhile(name)
            changes = {"keep_warm": asked.keep_warm, "why_not_warm": "", "changed_by": actor.user}
            Endpoint.objects.filter(pk=endpoint.pk).update(**changes)
            audit.record(actor, "endpoint.keep_warm", endpoint, keep_warm=asked.keep_warm)
        if source and endpoint.weights_id != source.checkpoint.id:
            sources.lock_checkpoints([source.checkpoint], "model")
            number, about = current.number, _about(source)
            _add_version(actor, endpoint, "switch", source.checkpoint, number=number + 1, about=about, before=number)
    warm.hold(endpoint.pk)


def roll_back(actor: Membership, name: str, from_version: int | None = None) -> None:
    """Each rollback goes one switch further back, and is a new version itself."""
    endpoint, current = _find(actor, name)
    if from_version not in (None, current.number):
        if current.undoes == from_version:
            return
        raise ConflictError(f"'{name}' is at version {current.number}, not {from_version}. Look at its history first.")
    if current.before is None:
        raise ConflictError(f"'{name}' has no earlier version to go back to. Switch it to the model that you want.")
    earlier = endpoint.versions.get(number=current.before)
    if earlier.weights is None or earlier.is_deleted:
        cause = f"The weights of version {earlier.number}, {earlier.about['description']}, have been deleted."
        raise ConflictError(f"{cause} Switch '{name}' to the model that you want.")
    _require_servable(actor, _source_of(earlier.weights), "model")
    with transaction.atomic():
        if (newest := _lock(actor, name)[1]) != current:
            if newest.undoes == current.number:
                return
            raise _changed_meanwhile(name)
        sources.lock_checkpoints([earlier.weights], "model")
        version = {"number": current.number + 1, "undoes": current.number, "before": earlier.before}
        _add_version(actor, endpoint, "rollback", earlier.weights, about=earlier.about, **version)


@transaction.atomic
def delete(actor: Membership, name: str) -> None:
    endpoint, _ = _lock(actor, name)
    audit.record(actor, "endpoint.delete", endpoint)
    endpoint.delete()


def _servable(actor: Membership, model: str) -> sources.Source:
    if (id := trained_id(model)) is None:
        raise FieldError(
            "model", f"'{model}' is not a result or a checkpoint. Give the id of a job or of a checkpoint."
        )
    source = sources.find_source(actor.team, id, "model")
    _require_servable(actor, source, "model")
    return source


def _require_servable(actor: Membership, source: sources.Source, field: str) -> None:
    """It may wait for the Hub, and so comes before the endpoint's lock, which the scheduler may want."""
    if source.checkpoint.kind == "temporary" or source.checkpoint.expires_at:
        raise FieldError(field, "These weights are set to expire. Give a result, or a save that has a name and no TTL.")
    sources.require_model(source, actor.user, field)


def _source_of(weights: Checkpoint) -> sources.Source:
    assert weights.job is not None
    return sources.Source(weights.job, weights)


def _changed_meanwhile(name: str) -> ConflictError:
    return ConflictError(f"Someone has just changed '{name}'. Look at its history, and try again.")


def _about(source: sources.Source) -> dict[str, Any]:
    found = source.evaluation
    return {
        "model": source.job.id if source.is_result else source.checkpoint.id,
        "description": str(source),
        "verdict": found and found.verdict,
        "summary": found and verdict_text.summary(found),
    }


def _lock(actor: Membership, name: str) -> tuple[Endpoint, EndpointVersion]:
    list(actor.team.endpoints.select_for_update().filter(name=name).only("pk"))
    return _find(actor, name)


def _find(actor: Membership, name: str) -> tuple[Endpoint, EndpointVersion]:
    versions = EndpointVersion.objects.filter(endpoint__team=actor.team, endpoint__name=name)
    if (current := versions.select_related("endpoint").first()) is None:
        raise NotFoundError("Your team has no such endpoint. GET /api/v1/endpoints lists them.")
    return current.endpoint, current


def _add_version(actor: Membership, endpoint: Endpoint, action: str, weights: Checkpoint, **version: Any) -> None:
    made = endpoint.versions.create(weights=weights, created_by=actor.user, **version)
    Endpoint.objects.filter(pk=endpoint.pk).update(weights=weights, changed_by=actor.user)
    audit.record(actor, f"endpoint.{action}", endpoint, version=made.number, model=made.about["model"])
