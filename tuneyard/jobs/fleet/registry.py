"""Workers joining, and what the fleet has to offer."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from django.db import transaction
from django.db.models import QuerySet

from tuneyard.common.errors import ConflictError, FieldError
from tuneyard.jobs.models import Attempt, GpuType, Region, Worker, WorkerToken
from tuneyard.jobs.models.fleet import online_since
from tuneyard.jobs.storage.storages import find_region
from tuneyard.spec.worker import CPU, Device, Registration

# Drivers report somewhat less than a card's nominal memory.
_SAME_CARD_MEMORY_SHARE = 0.85


def gpu_type_of(device: Device) -> str:
    """The type that a card belongs to. A card that no type describes gets a new one."""
    if device.product == CPU:
        return CPU
    product = re.sub(r"^(NVIDIA|Tesla)\s+", "", device.product)
    named = [
        gpu_type
        for gpu_type in GpuType.objects.exclude(name=CPU)
        if re.search(rf"(?<![a-z0-9]){re.escape(gpu_type.name)}(?![a-z0-9])", product, re.IGNORECASE)
    ]
    if fitting := [item for item in named if device.memory_gib >= item.memory_gib * _SAME_CARD_MEMORY_SHARE]:
        return max(fitting, key=lambda item: len(item.name)).name
    # A 40 GB A100 must not take jobs that were checked against 80 GB.
    name = f"{named[0].name}-{round(device.memory_gib)}GB" if named else product[:100]
    return GpuType.objects.get_or_create(name=name, defaults={"memory_gib": round(device.memory_gib)})[0].name


def register(token: WorkerToken, registration: Registration) -> Worker:
    if registration.region:
        region = find_region(registration.region, "region")
    elif len(regions := list(Region.objects.all())) == 1:
        region = regions[0]
    else:
        raise FieldError("region", f"Give --region. The regions are: {', '.join(map(str, regions))}.")
    with transaction.atomic():
        worker = Worker.objects.select_for_update().filter(name=registration.name).first()
        if worker is not None and worker.token != token and not (worker.token.revoked or worker.forgotten):
            fix = "Give another --name, or have a site admin forget that worker on the fleet page."
            raise ConflictError(f"The name {worker.name} belongs to a worker with another token. {fix}")
        worker = worker or Worker(name=registration.name)
        # A drain outlasts a restart, but is not inherited with the name.
        worker.draining &= worker.token_id == token.pk
        worker.token, worker.region, worker.instance = token, region, registration.instance
        worker.launcher, worker.forgotten = registration.launcher, False
        worker.network = registration.network or ""
        worker.devices = [device.model_dump() | {"gpu_type": gpu_type_of(device)} for device in registration.devices]
        # It counts as online from its first heartbeat, which it sends once it has described its models.
        worker.last_seen_at = None
        worker.save()
    return worker


def known_workers() -> QuerySet[Worker]:
    """Those that are online, or may be again."""
    return Worker.objects.filter(token__revoked=False, forgotten=False)


def online_workers() -> QuerySet[Worker]:
    return known_workers().filter(last_seen_at__gt=online_since())


def held_devices() -> dict[str, set[int]]:
    """By worker id, the devices that live attempts hold."""
    held: dict[str, set[int]] = defaultdict(set)
    holding = Attempt.objects.filter(ended_at=None, devices_released_at=None)
    for worker_id, devices in holding.values_list("worker_id", "devices"):
        held[worker_id].update(devices)
    return held


def is_free(device: dict[str, Any], held: set[int]) -> bool:
    return not device["occupied"] and device["index"] not in held


def by_type(devices: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    """Without those that no job can use, so that nobody is offered them or waits for them."""
    types = defaultdict(list)
    for device in (device for device in devices if not device.get("fault")):
        types[device["gpu_type"]].append(device)
    return types


def most_for_one_attempt(devices: list[dict[str, Any]]) -> int:
    """The most of these devices, all of one worker and type, that a single attempt can have."""
    return min([len(devices), *(device["per_node"] for device in devices if device.get("per_node"))])


@dataclass
class Availability:
    """One GPU type in one region."""

    gpu_type: str
    memory_gib: float
    online: int = 0
    free: int = 0
    largest_machine: int = 0
    """The most devices that one job can have, on a worker that is online or not."""
    most_machines: int = 0
    """The most of those that one job can have: the size of the largest network, or of a cluster."""
    can_host: bool = False
    """Some of them are not a cluster's, which takes no interactive work."""


def availability(region_name: str) -> list[Availability]:
    offers = {item.name: Availability(item.name, item.memory_gib) for item in GpuType.objects.all()}
    held, networks = held_devices(), Counter[tuple[str, str]]()
    for worker in known_workers().filter(region_id=region_name).select_related("token"):
        for name, devices in by_type(worker.devices).items():
            # An admin may have deleted the type since the worker joined.
            if (offer := offers.get(name)) is None:
                continue
            offer.largest_machine = max(offer.largest_machine, most_for_one_attempt(devices))
            networks[name, worker.network] += bool(worker.network)
            offer.most_machines = max(offer.most_machines, networks[name, worker.network], devices[0].get("nodes", 1))
            offer.can_host |= not worker.is_cluster
            if name == CPU:
                offer.memory_gib = max(offer.memory_gib, devices[0]["memory_gib"])
            if worker.online and not worker.draining:
                offer.online += len(devices)
                offer.free += sum(is_free(device, held[worker.id]) for device in devices)
    return list(offers.values())


def best_offer(offers: list[Availability]) -> Availability | None:
    """Online before offline, a GPU before the CPU, then the most memory."""
    known = [offer for offer in offers if offer.largest_machine]
    return max(known, key=lambda offer: (offer.online > 0, offer.gpu_type != CPU, offer.memory_gib), default=None)
