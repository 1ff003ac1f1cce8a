"""What a job can run on and with: regions, storages and models."""

from django.http import HttpResponse
from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request

from tuneyard.api.base import reply
from tuneyard.api.native import schemas
from tuneyard.api.native.base import TeamView, whole_list
from tuneyard.api.native.openapi import PAGING
from tuneyard.jobs import fleet
from tuneyard.jobs.base_models import folder_models
from tuneyard.jobs.model_templates import TEMPLATES
from tuneyard.jobs.models import Region
from tuneyard.jobs.storages import NewStorage, create_storage
from tuneyard.platform import audit


class Regions(TeamView):
    @extend_schema(operation_id="list_regions", responses=schemas.Page[schemas.Region])
    def get(self, request: Request) -> HttpResponse:
        """Each region, with how many GPUs of each type are online and free."""
        return whole_list(
            schemas.Region(
                name=region.name,
                has_store=region.bucket_id is not None,
                gpus=[schemas.GpuOffer.copying(offer) for offer in fleet.availability(region.name)],
            )
            for region in Region.objects.all()
        )


class Models(TeamView):
    @extend_schema(operation_id="list_models", responses=schemas.Page[schemas.BaseModelChoice])
    def get(self, request: Request) -> HttpResponse:
        """The templates and the workers' model folders. A job may also name any Hugging Face model."""
        choices = [schemas.BaseModelChoice(name=version.name, source="folder") for version in folder_models()]
        for item in TEMPLATES:
            defaults = {str(method): values for method, values in item.defaults.items()}
            choices.append(
                schemas.BaseModelChoice(name=item.hub_id, source="template", note=item.note, defaults=defaults)
            )
        return whole_list(choices)


class Storages(TeamView):
    @extend_schema(operation_id="list_storages", parameters=PAGING, responses=schemas.Page[schemas.Storage])
    def get(self, request: Request) -> HttpResponse:
        """The team's storages, oldest first."""
        return self.page(self.actor.team.storages.select_related("bucket"), schemas.Storage.of, "created_at")

    @extend_schema(operation_id="create_storage", request=NewStorage, responses={201: schemas.Storage})
    def post(self, request: Request) -> HttpResponse:
        """Create a storage. It is checked by a write, a read and a delete."""
        storage = create_storage(self.actor.team, self.body(NewStorage))
        audit.record(
            self.actor, "storage.create", storage, bucket=str(storage.bucket), endpoint=storage.bucket.endpoint
        )
        return reply(schemas.Storage.of(storage), 201)


class StorageDetail(TeamView):
    @extend_schema(operation_id="get_storage", responses=schemas.Storage)
    def get(self, request: Request, id: str) -> HttpResponse:
        """One storage. Its keys are never returned."""
        return reply(schemas.Storage.of(get_object_or_404(self.actor.team.storages, pk=id)))
