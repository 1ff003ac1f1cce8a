"""Choosing the region and the GPU type for a host, or saying why no worker could be one."""

from dataclasses import dataclass

from tuneyard.jobs import fleet
from tuneyard.jobs.models import Host, ModelVersion, Storage, Worker
from tuneyard.jobs.storages import default_storage
from tuneyard.platform.models import Team
from tuneyard.spec.errors import UserError
from tuneyard.spec.worker import CPU

# With a little room to compute in.
_BYTES_A_PARAMETER_ON_GPU, _BYTES_A_PARAMETER_ON_CPU = 2.2, 4.4


@dataclass(frozen=True)
class _Offer:
    worker: Worker
    gpu_type: str
    memory_gib: float
    is_free: bool


def choose_storage(team: Team, model: ModelVersion) -> Storage:
    """For a base model, which is stored in no region: where the team has it loaded, or else where it is best off."""
    hosts = team.hosts.filter(model=model, base_weights=None).exclude(status__in=Host.ENDED)
    if host := hosts.select_related("storage__bucket").order_by("-is_loaded").first():
        return host.storage
    default_storage(team, None, "model")  # For its refusal.
    regions = sorted(set(team.storages.values_list("region", flat=True)))
    return default_storage(team, _best_offer(model, regions).worker.region, "model")


def choose_gpu_type(model: ModelVersion, region: str) -> str:
    return _best_offer(model, [region]).gpu_type


def _best_offer(model: ModelVersion, regions: list[str]) -> _Offer:
    where = " or ".join(regions)
    joined = Worker.objects.filter(region__in=regions, token__revoked=False, forgotten=False).select_related("token")
    if not joined:
        raise _refusal(f"No worker has joined {where}, where your team's storage is. Ask the operator to start one.")
    if not (workers := [worker for worker in joined if worker.launcher == "local"]):
        cause = f"The workers in {where} are on Slurm, which runs jobs but not interactive runs or chats."
        raise _refusal(f"{cause} Ask the operator for a worker with a GPU of its own.")
    if model.source == "folder" and not (workers := [item for item in workers if model.ref.key in item.model_keys]):
        cause = f"No worker in {where} that takes interactive runs has this version of the model folder {model.name}."
        raise _refusal(f"{cause} Ask the operator to put it on one.")
    held = fleet.held_devices()
    offers = [
        _Offer(worker, device["gpu_type"], device["memory_gib"], fleet.is_free(device, held[worker.id]))
        for worker in workers
        for device in worker.devices
    ]
    if not (fitting := [offer for offer in offers if offer.memory_gib >= _gib(model, offer.gpu_type)]):
        size = f"{model.name} takes at least {_gib(model, ''):,.0f} GiB on one GPU"
        raise _refusal(f"{size}, and twice that on a CPU. No device in {where} has enough. Choose a smaller model.")
    return max(fitting, key=_merit)


def _merit(offer: _Offer) -> tuple[bool, bool, bool, float]:
    return offer.worker.online and not offer.worker.draining, offer.gpu_type != CPU, offer.is_free, offer.memory_gib


def _gib(model: ModelVersion, gpu_type: str) -> float:
    return model.parameters * (_BYTES_A_PARAMETER_ON_CPU if gpu_type == CPU else _BYTES_A_PARAMETER_ON_GPU) / 2**30


def _refusal(message: str) -> UserError:
    return UserError(message, code="no_host")
