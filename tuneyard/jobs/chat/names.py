"""What a chat calls a model. Users put these names in their code, so every form here has to keep working."""

import re
from dataclasses import dataclass
from datetime import datetime

from django.utils import timezone
from django.utils.text import slugify

from tuneyard.jobs.interactive.weights import Weights, base_model, trained
from tuneyard.jobs.models import Checkpoint, Job
from tuneyard.jobs.storage.checkpoints import USABLE
from tuneyard.jobs.submit.base_models import folder_models
from tuneyard.jobs.submit.model_templates import TEMPLATES
from tuneyard.platform.models import Membership, Team
from tuneyard.spec import endpoint

_ID = re.compile(r"(job|ckpt)_[a-z0-9]{16}")
_MAX_TRAINED = 1000


@dataclass(frozen=True)
class ListedModel:
    name: str
    created_at: datetime | None = None
    team: Team | None = None
    """None for a base model."""


def tuned_name(job: Job, checkpoint: Checkpoint | None = None) -> str:
    """In OpenAI's form. Only the id at its end is looked up, so it outlives a renaming of the team or the job."""
    id = checkpoint.id if checkpoint and checkpoint.kind != "result" else job.id
    team, suffix = (slugify(name.replace(".", " "))[:64] for name in (job.team.name, job.name))
    return f"ft:{job.model.name}:{team}:{suffix}:{id}"


def trained_id(name: str) -> str | None:
    """Of the job or the checkpoint that is named. None for a base model."""
    return name.rpartition(":")[2] if name.startswith("ft:") or _ID.fullmatch(name) else None


def find_model(actor: Membership, name: str) -> Weights:
    if (id := trained_id(name)) is not None:
        return trained(actor, id)
    return endpoint_weights(actor.team, name) or base_model(actor, name)


def endpoint_weights(team: Team, name: str) -> Weights | None:
    if not endpoint.NAME.fullmatch(name):
        return None
    served = Checkpoint.objects.filter(endpoints__team=team, endpoints__name=name).select_related("job__model")
    found = served.defer("stored_manifest").first()
    return Weights(found.job.model, found.job, found.id) if found and found.job else None


def listed_endpoints(team: Team) -> list[ListedModel]:
    return [ListedModel(item.name, item.created_at, team) for item in team.endpoints.order_by("name")]


def describe_model(name: str, weights: Weights) -> ListedModel:
    if weights.job is None:
        return ListedModel(name)
    stored = Checkpoint.objects.filter(pk=weights.checkpoint_id or "").values_list("created_at", flat=True)
    # A run's save has a name from the moment that it is queued.
    return ListedModel(name, stored.first() or timezone.now(), weights.job.team)


def listed_models(team: Team) -> list[ListedModel]:
    """The team's endpoints and newest weights, then base models. Any other on the Hugging Face Hub can be named too."""
    stored = Checkpoint.objects.filter(USABLE, job__team=team).exclude(expires_at__lte=timezone.now())
    stored = stored.select_related("job__team", "job__model")
    stored = stored.only("kind", "created_at", "job__name", "job__team__name", "job__model__name")
    tuned = [
        ListedModel(tuned_name(item.job, item), item.created_at, team)
        for item in stored.order_by("-created_at")[:_MAX_TRAINED]
        if item.job
    ]
    used = (
        team.jobs.filter(model__source="hub").values_list("model__name", flat=True).distinct().order_by("model__name")
    )
    bases = [*(version.name for version in folder_models()), *(template.hub_id for template in TEMPLATES), *used]
    # An attempt that was lost after its last upload leaves a job with two results, which have one name.
    models = [*listed_endpoints(team), *tuned, *map(ListedModel, bases)]
    return list({model.name: model for model in models}.values())
