"""/v1/models: what a team can chat with."""

from django.http import HttpResponse, JsonResponse
from rest_framework.request import Request

from tuneyard.api.authentication import Caller
from tuneyard.api.openai.base import OpenAIView, listing, seconds
from tuneyard.api.training import paths
from tuneyard.common.errors import ConflictError, NotFoundError, UserError
from tuneyard.common.schema import Json
from tuneyard.jobs import kinds
from tuneyard.jobs.chat.names import (
    ListedModel,
    describe_model,
    endpoint_weights,
    find_model,
    listed_endpoints,
    listed_models,
)
from tuneyard.jobs.interactive.weights import Weights
from tuneyard.jobs.models import Checkpoint


def weights_named(caller: Caller, name: str) -> Weights:
    """The training API's clients know what they have saved only by its path."""
    actor = caller.membership
    if caller.endpoints_only:
        if weights := endpoint_weights(actor.team, name):
            return weights
        message = "There is no such endpoint, and this API key can call nothing else. GET /v1/models lists them."
        raise NotFoundError(message, code="model_not_found", fields={"model": message})
    try:
        return paths.find_weights(actor, name)[0] if "://" in name else find_model(actor, name)
    except UserError as error:
        message = f"{error.message} GET /v1/models lists the models that you can chat with."
        raise NotFoundError(message, code="model_not_found", fields={"model": message}) from None


def _model(model: ListedModel) -> Json:
    created = seconds(model.created_at) if model.created_at else 0
    return {
        "id": model.name,
        "object": "model",
        "created": created,
        "owned_by": model.team.name if model.team else "system",
    }


class Models(OpenAIView):
    endpoint_methods = ["GET"]

    def get(self, request: Request) -> HttpResponse:
        listed = listed_endpoints if self.caller.endpoints_only else listed_models
        return listing(map(_model, listed(self.actor.team)))


class OneModel(OpenAIView):
    endpoint_methods = ["GET"]

    def get(self, request: Request, name: str) -> HttpResponse:
        return JsonResponse(_model(describe_model(name, weights_named(self.caller, name))))

    def delete(self, request: Request, name: str) -> HttpResponse:
        """As at OpenAI, the job stays."""
        weights = weights_named(self.caller, name)
        if weights.job is None:
            raise UserError(f"{name} is a base model, and only a model that your team has tuned can be deleted.")
        if (checkpoint := Checkpoint.objects.filter(pk=weights.checkpoint_id or "").first()) is None:
            raise ConflictError(f"{name} is still being saved. Try again in a moment.")
        kinds.of(weights.job).delete_model(self.actor, checkpoint)
        return JsonResponse({"id": name, "object": "model", "deleted": True})
