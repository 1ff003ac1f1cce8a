"""From a job file to a request: its data is uploaded, and what depends on the fleet or on the rows is worked out."""

import copy
import math
from typing import Any

from tuneyard.cli.files.job_file import Data, JobFile
from tuneyard.cli.output import describe_problem, echo_err
from tuneyard.client import Client
from tuneyard.common.errors import UserError
from tuneyard.spec.api import Dataset, Storage
from tuneyard.spec.preflight import Preflight

_LISTED_PROBLEMS = 10


def prepare(client: Client, job: JobFile) -> tuple[dict[str, Any], Preflight]:
    spec = copy.deepcopy(job.settings)
    _require_model(client, job)
    resources, training = spec.setdefault("resources", {}), spec.setdefault("training", {})
    storage = _storage(client, job, resources)
    resources["storage"] = storage.id
    method = job.method
    spec["datasets"] = [_upload(client, data, storage, method) for data in job.datasets]
    if job.evaluation_data:
        spec.setdefault("evaluation", {})["dataset"] = _upload(client, job.evaluation_data, storage, method)
    if job.is_text and any(client.dataset(dataset).format != "text" for dataset in spec["datasets"]):
        raise UserError("stage is pt, and the rows are not plain text. Give each a `text` column, or set stage to sft.")
    if job.rows_per_card:
        _spread_over_cards(client, resources, storage.region, spec["tuning"]["type"])
        training["batch_size"] = job.rows_per_card * _cards(resources)
    if job.held_out_rows:
        if (rows := sum(client.dataset(dataset).valid for dataset in spec["datasets"])) < 2 * job.held_out_rows:
            raise UserError(f"val_size is over half of the {rows:,} rows that are usable. Lower it.")
        spec["evaluation"]["fraction"] = job.held_out_rows / rows
    report = client.preflight(spec)
    for (section, name), share in job.step_shares.items():
        spec[section][name] = max(1, math.ceil(share * report.steps))
    return spec, report


def _require_model(client: Client, job: JobFile) -> None:
    folders = (model.name for model in client.models() if model.source == "folder")
    if job.model_folder and job.settings["model"] not in folders:
        raise UserError(
            f"No worker of {client.url} offers the model folder {job.settings['model']}. A model is not uploaded: "
            "put the folder among a worker's --models, or name the model by its Hugging Face id."
        )


def _storage(client: Client, job: JobFile, resources: dict[str, Any]) -> Storage:
    """Defaults to the storage of any dataset that is already on the server, since all must be in one region."""
    if not (resources.get("storage") or resources.get("region")):
        for data in (*job.datasets, job.evaluation_data):
            if isinstance(data, str) and data.startswith("data_"):
                return client.storage(client.dataset(data).storage)
    return client.storage(resources.get("storage"), region=resources.get("region"))


def _upload(client: Client, data: Data, storage: Storage, method: str | None) -> str:
    if isinstance(data, str):
        is_id = data.startswith("data_")
        return data if is_id else _usable(client.fetch(data, storage=storage.id))
    # The method decides which rows are valid: a file with no replies is bad for SFT, and good for GRPO.
    options = data.options.model_copy(update={"method": data.options.method or method})
    read: dict[str, Any] = {"storage": storage.id, "options": options, "skip_bad_rows": data.skip_bad_rows}
    if data.path:
        return _usable(client.upload(data.path, **read))
    return _usable(client.fetch(data.hub or "", config=data.config, split=data.split, **read))


def _usable(dataset: Dataset) -> str:
    if dataset.status == "ready" or dataset.method == "grpo":
        # Whether GRPO's rows need answers depends on the rewards, which the preflight knows.
        return dataset.id
    echo_err(*map(describe_problem, dataset.problems[:_LISTED_PROBLEMS]))
    can_skip = dataset.valid and dataset.complete
    fix = (
        " To go on with the good rows, set skip_bad_rows: beside its `path`, or anywhere in a flat file."
        if can_skip
        else ""
    )
    raise UserError(f"{dataset.name} cannot be trained on as it is. `tuneyard data check` lists the problems.{fix}")


def _cards(resources: dict[str, Any]) -> int:
    return int(resources["gpus"]) * int(resources.get("machines", 1))


def _spread_over_cards(client: Client, resources: dict[str, Any], region_name: str, tuning: str) -> None:
    region = next(region for region in client.regions() if region.name == region_name)
    wanted = (resources.get("gpu_type") or region.default_gpu_type or "").lower()
    offer = next((offer for offer in region.gpus if offer.gpu_type.lower() == wanted), None)
    if resources["gpus"] == "all":
        if offer is None or not offer.largest_machine:
            raise UserError(
                f"The batch depends on the cards of one machine, and no such worker has joined {region.name}. "
                "Start one, or give resources.gpu_type and resources.gpus."
            )
        resources |= {"gpu_type": offer.gpu_type, "gpus": offer.largest_machine}
    resources["gpus"] = int(resources["gpus"])
    if resources.get("strategy") and (
        _cards(resources) == 1 or (tuning == "qlora" and resources["strategy"] != "fsdp2")
    ):
        echo_err(f"warning: deepspeed has no effect here, {'under QLoRA' if tuning == 'qlora' else 'on one card'}.")
        resources |= {"strategy": None, "offload": False}
