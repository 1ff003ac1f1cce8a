"""The judges that some work names: pinning them, giving them to an attempt, and asking them from the server."""

import json
from collections.abc import Iterable, Mapping
from copy import copy
from functools import partial
from typing import Any, NamedTuple

from django.conf import settings
from django.db.models import Q

from tuneyard.common.errors import FieldError, UserError
from tuneyard.data.chat.judging import ModelJudge
from tuneyard.data.memory import GIB
from tuneyard.data.memory.host import least_host_bytes
from tuneyard.jobs.attempts import credentials
from tuneyard.jobs.chat.completions import PromptFormat, drawn_now
from tuneyard.jobs.chat.names import find_model
from tuneyard.jobs.fleet import registry
from tuneyard.jobs.interactive.weights import Weights
from tuneyard.jobs.models import Checkpoint, Generation, Job, Judge
from tuneyard.jobs.storage import sources
from tuneyard.platform.auth import members
from tuneyard.platform.encryption import decrypt, encrypt
from tuneyard.platform.models import Membership
from tuneyard.platform.outside_urls import read_base_url
from tuneyard.rewards.judge.judges import Judges
from tuneyard.spec.judges import KEYS_VARIABLE, LocalJudge
from tuneyard.spec.rewards import JudgeReward, Reward
from tuneyard.spec.worker import Assignment, OtherModel

EXAMPLE_URL = "https://api.example.com/v1"


class Place(NamedTuple):
    """Of the worker that will have to load a judge."""

    region: str
    gpu_type: str


def draft(actor: Membership, rewards: Mapping[str, list[Reward] | Reward], place: Place | None = None) -> list[Judge]:
    """`rewards` is by their settings' paths."""
    found: dict[str, Judge] = {}
    for path, reward in _by_path(rewards):
        if not reward.url:
            found[reward.model] = _local(actor, reward, f"{path}.model", place)
            continue
        read_base_url(reward.url, EXAMPLE_URL, f"{path}.url")
        judge = found.setdefault(reward.url, Judge(created_by=actor.user, name=reward.url))
        if reward.api_key:
            key = reward.api_key.get_secret_value()
            if judge.encrypted_api_key and decrypt(judge.encrypted_api_key) != key:
                raise FieldError(f"{path}.api_key", "Another judge has another key for this url. Give both the same.")
            judge.encrypted_api_key = encrypt(key)
    in_the_team = Q(job__team=actor.team) | Q(generation__team=actor.team) | Q(dataset__team=actor.team)
    for judge in found.values():
        if judge.model is None and not judge.encrypted_api_key:
            earlier = actor.user.judges.filter(in_the_team, name=judge.name).exclude(encrypted_api_key="")
            judge.encrypted_api_key = earlier.order_by("pk").values_list("encrypted_api_key", flat=True).last() or ""
    return list(found.values())


def save(judges: Iterable[Judge], **owner: Any) -> None:
    """Stores copies, inside the transaction that saves their owner."""
    copies = list(map(copy, judges))
    sources.lock_checkpoints(list({judge.weights for judge in copies if judge.weights}), "model")
    for judge in copies:
        for name, value in (owner | {"pk": None}).items():
            setattr(judge, name, value)
    Judge.objects.bulk_create(copies)


def gib_on_a_device(judges: Iterable[Judge], *, cpu: bool) -> float:
    return sum(least_host_bytes(judge.model.parameters, cpu) for judge in judges if judge.model) / GIB


def for_task(assignment: Assignment, work: Job | Generation) -> dict[str, Any]:
    """Adds their files and keys to the assignment, and returns the task's fields."""
    local, judges = {}, list(work.judges.all())
    for place, (judge, model) in enumerate((judge, judge.model) for judge in judges if judge.model):
        token, weights = model.hub_token(work.created_by), _weights(judge)
        assignment.judges[judge.name] = OtherModel(model=model.ref, is_restricted=model.restricted, hub_token=token)
        local[judge.name] = LocalJudge()
        if weights.job:
            ids = {"adapter": weights.adapter_id, "base_weights": weights.base_weights_id}
            folders = {
                name: credentials.add_weights(assignment, Checkpoint.objects.get(pk=id), f"judges/{place}/{name}")
                for name, id in ids.items()
                if id
            }
            spec = weights.job.spec
            local[judge.name] = LocalJudge(
                **folders, tuning=spec.tuning, template_options=spec.training.template_options
            )
    if keys := _keys(judges):
        if not members.belongs(work.created_by, work.team_id):
            raise UserError(f"{work.created_by} has left the team, so their judge's key is not used. Give your own.")
        assignment.secrets[KEYS_VARIABLE] = json.dumps(keys)
    return {"judges": local, "policy": settings.ADDRESS_POLICY}


def on_the_server(actor: Membership, judges: Iterable[Judge], patience_seconds: float) -> Judges:
    """A model here then answers on a host, as in a chat."""
    named = {judge.name: judge for judge in judges}

    def local(reward: JudgeReward) -> ModelJudge:
        weights = _weights(named[reward.model])
        return ModelJudge(reward, *PromptFormat.of(actor, weights), partial(drawn_now, actor, weights))

    return Judges(settings.ADDRESS_POLICY, _keys(named.values()), local, patience_seconds)


def _by_path(rewards: Mapping[str, list[Reward] | Reward]) -> list[tuple[str, JudgeReward]]:
    listed = [
        (f"{path}.{place}" if isinstance(given, list) else path, reward)
        for path, given in rewards.items()
        for place, reward in enumerate(given if isinstance(given, list) else [given])
    ]
    return [(path, reward) for path, reward in listed if isinstance(reward, JudgeReward)]


def _local(actor: Membership, reward: JudgeReward, field: str, place: Place | None) -> Judge:
    try:
        weights = find_model(actor, reward.model)
    except UserError as error:
        fix = "For a judge on another server, give its url too."
        raise FieldError(field, f"{error.message} {fix}", code=error.code) from None
    judge = Judge(created_by=actor.user, name=reward.model, model=weights.model, is_tuned=bool(weights.job))
    if place and weights.model.source == "folder":
        # The scheduler looks only at the work's own model.
        for worker in registry.known_workers().filter(region=place.region):
            if place.gpu_type in registry.by_type(worker.devices) and weights.model.ref.key not in worker.model_keys:
                cause = f"This may run on {worker.name}, which lacks the judge's model folder {weights.model.name}."
                raise FieldError(field, f"{cause} Ask the operator to put it there, or choose another judge.")
    if weights.job:
        source = sources.find_source(actor.team, weights.checkpoint_id or "", field)
        sources.require_model(source, actor.user, field)
        if place and place.region != source.job.region_id:
            cause = f"The judge's weights are stored in {source.job.region_id}, and this is to run in {place.region}."
            raise FieldError(field, f"{cause} Run it there, or choose another judge.")
        judge.weights = source.checkpoint
    return judge


def _weights(judge: Judge) -> Weights:
    assert judge.model is not None
    if judge.is_tuned and judge.weights is None:
        raise UserError(f"The weights of the judge {judge.name} have been deleted. Start again with another judge.")
    return Weights(judge.model, judge.weights.job if judge.weights else None, judge.weights_id)


def _keys(judges: Iterable[Judge]) -> dict[str, str]:
    return {judge.name: decrypt(judge.encrypted_api_key) for judge in judges if judge.encrypted_api_key}
