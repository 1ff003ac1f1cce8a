"""Choosing a model that answers prompts, as parts/model_choice.html draws it."""

from typing import Any

from tuneyard.common.errors import FieldError
from tuneyard.frontend.weights import weights_of
from tuneyard.jobs.storage.sources import Source
from tuneyard.jobs.submit.base_models import folder_models
from tuneyard.jobs.submit.model_templates import TEMPLATES
from tuneyard.platform.models import Membership

_JOBS_WITH_OFFERED_WEIGHTS = 100
# The choice that stands for an id typed beside it.
_OTHER = "other"


def model_choices(actor: Membership, chosen: list[str]) -> dict[str, dict[str, str]]:
    """By group, each one's label by what the spec calls it."""
    newest = actor.team.jobs.order_by("-created_at").values_list("pk", flat=True)[:_JOBS_WITH_OFFERED_WEIGHTS]
    jobs = actor.team.jobs.filter(pk__in=list(newest))
    weights = [*weights_of(actor.team.jobs.filter(pk__in=chosen)), *weights_of(jobs)]
    sources = [Source(item.job, item) for item in weights if item.job]
    tuned = {
        item.job.id if item.is_result else item.checkpoint.id: f"{item.job.name} ({item.job.id[-4:]})"
        + ("" if item.is_result else f", step {item.checkpoint.step:,}")
        for item in sources
    }
    bases = [*(version.name for version in folder_models()), *(template.hub_id for template in TEMPLATES)]
    others = [name for name in chosen if name not in tuned and name not in bases]
    return {"Tuned by your team": tuned, "Base models": {name: name for name in (*others, *bases)}}


def take_typed_model(item: dict[str, Any], path: str) -> None:
    """Puts an id that was typed in place of the choice that stands for it. `item` has the controls under `path`."""
    typed = item.pop(_OTHER, None)
    if item.get("model") == _OTHER:
        if not typed:
            raise FieldError(f"{path}.{_OTHER}", "Type the model's Hugging Face id.")
        item["model"] = typed
