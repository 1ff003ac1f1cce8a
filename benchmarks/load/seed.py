"""What is stored. The first of each kind of row is made by Django, and the database copies it."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from django.conf import settings
from django.db import connection, transaction
from django.db.models import Model
from django.test import Client

from tuneyard.jobs import models
from tuneyard.jobs.attempts import credentials, leases
from tuneyard.jobs.history import events, series
from tuneyard.platform.models import Membership, Role, Team, User
from tuneyard.platform.tokens import hash_token, new_token
from tuneyard.spec.job import JobSpec
from tuneyard.spec.preflight import LengthBin, Preflight

METRICS = (
    *("loss", "learning_rate", "grad_norm", "epoch", "seconds"),
    *("tokens", "tokens_per_second", "samples_per_second", "saved_share", "data_wait_share"),
)
SPIKE = 99
RARE_NAME = "needle"
MACHINE_SAMPLE = {
    "host": {"cpu_percent": 31.5, "ram_gib": 48.2, "disk_read_mib_s": 1.5, "network_out_mib_s": 0.4},
    "gpus": [{"utilization_percent": 97.0, "memory_gib": 61.3, "power_watts": 612.0, "temperature_celsius": 71.0}],
}
DEVICES = [{"index": index, "product": "NVIDIA H100 80GB HBM3", "memory_gib": 79.6} for index in range(8)]
_STEPS_AT_ONCE = 50_000
_SAMPLES_OF_A_LIVE_JOB = 740
_SHA256 = "0" * 64


@dataclass(frozen=True)
class LiveJob:
    id: str
    attempt_id: str
    attempt_token: str
    worker_id: str
    step: int
    last_event: int


class Estate:
    """One team, which has every job: the worst case for its list."""

    def __init__(self) -> None:
        self.worker_token = new_token("tyw")
        self._token = models.WorkerToken.objects.create(name="fleet", token_hash=hash_token(self.worker_token))
        user, team = User.objects.create(username="ada"), Team.objects.create(name="Everyone")
        self.actor = Membership.objects.create(user=user, team=team, role=Role.OWNER)
        bucket = models.Bucket.objects.create(kind="folder", name="storage")
        region = models.Region.objects.create(name="local", bucket=bucket)
        storage = models.Storage.objects.create(team=team, region=region, name="default", bucket=bucket, prefix="all")
        self.model = models.ModelVersion.objects.create(source="hub", name="acme/base", revision="1", parameters=10**9)
        owned = {"team": team, "created_by": user, "storage": storage}
        self._dataset = models.Dataset.objects.create(name="chats.jsonl", status="ready", size=1, **owned)
        self._reading = self._dataset.readings.create(options={}, stored_report={}, sha256=_SHA256)
        resources = {"gpu_type": "H100", "region": region.name, "storage": storage.id}
        asked = {"method": "sft", "model": self.model.name, "datasets": [self._dataset.id], "resources": resources}
        self._job_fields: dict[str, Any] = owned | {
            "stored_spec": JobSpec.model_validate(asked).model_dump(mode="json"),
            "preflight": Preflight(lengths=[LengthBin(up_to=64 * n, rows=n) for n in range(20)]).model_dump(),
            "model": self.model,
            "region": region,
            "gpu_type_id": "H100",
            "gpus": 1,
            "method": "sft",
            "started_at": datetime.now(UTC),
        }
        self._retired = self._worker("retired")
        browser = Client()
        browser.force_login(user)
        self.session = browser.cookies[settings.SESSION_COOKIE_NAME].value
        self._original = self.ended_job("tutor", 1000)

    def _worker(self, name: str) -> models.Worker:
        devices = [device | {"gpu_type": "H100", "occupied": False, "per_node": None} for device in DEVICES]
        return models.Worker.objects.create(
            name=name, instance=name, token=self._token, region_id="local", devices=devices
        )

    def _job(self, worker: models.Worker, **fields: Any) -> tuple[models.Job, models.Attempt]:
        job = models.Job.objects.create(**self._job_fields, **fields)
        job.inputs.create(dataset=self._dataset, reading=self._reading, options={}, skip_bad_rows=False)
        times = dict.fromkeys(["accepted_at", "started_at", "reported_at"], job.started_at)
        ending = {"ended_at": job.ended_at, "outcome": "succeeded", "end_reason": "succeeded"} if job.has_ended else {}
        return job, job.attempts.create(
            kind="train", worker=worker, devices=[0], lease_expires_at=leases.new_lease(), **times, **ending
        )

    def new_job(self) -> models.Job:
        """Not stored."""
        return models.Job(**self._job_fields | {"model": models.ModelVersion(name="acme/new", parameters=10**11)})

    def ended_job(self, name: str, steps: int) -> models.Job:
        now, statuses = datetime.now(UTC), ["validating", "queued", "running", "succeeded"]
        verdict = {"metric": "loss", "verdict": "better", "rows": 40, "base": 2, "tuned": 1, "interval": [-1.2, -0.8]}
        progress = {"step": steps, "total_steps": steps, "latest_metrics": dict.fromkeys(METRICS, 0.5)}
        progress["seconds_per_step"] = 1
        ending = {"status": "succeeded", "ended_at": now, "is_tidy": True, "evaluation": verdict}
        job, attempt = self._job(self._retired, name=name, last_event=len(statuses), **progress, **ending)
        files = [{"name": "adapter_model.safetensors", "size": 2**20, "sha256": _SHA256}]
        manifest = {"kind": "result", "step": steps, "files": files}
        job.checkpoints.create(attempt=attempt, kind="result", step=steps, stored_manifest=manifest, size=2**20)
        for number, status in enumerate(statuses, 1):
            job.events.create(number=number, type="status", data={"status": status})
        charged = {"team": job.team, "user": job.created_by, "gpu_type_id": "H100", "gpu_hours": 1}
        models.Charge.objects.create(attempt_id=attempt.id, day=now.date(), **charged)
        return job

    def add_history(self, first: int, last: int) -> None:
        """Ended jobs with these numbers, five minutes apart, going back from now. Only the first 100 have rarities."""
        job = self._original
        attempt, numbers = job.attempts.get(), range(first, last + 1)
        job_id, attempt_id = "'job_' || left(md5(n::text), 16)", "'attempt_' || left(md5(n::text), 16)"
        # The first hundred are the oldest, so that a search for them cannot end early.
        created_at = "now() - interval '5 minutes' * CASE WHEN n <= 100 THEN 1000000 + n ELSE n END"
        name = f"CASE WHEN n IN (7, 8, 9) THEN '{RARE_NAME}' ELSE 'tutor' END || '-' || left(md5(n::text), 6)"
        status = "CASE WHEN n IN (4, 5, 6) THEN 'cancelled' ELSE status END"
        _copy(job, numbers, id=job_id, name=name, status=status, created_at=created_at)
        _copy(attempt, numbers, id=attempt_id, job_id=job_id)
        _copy(job.checkpoints.get(), numbers, id="'ckpt_' || n", job_id=job_id, attempt_id=attempt_id)
        _copy(models.Charge.objects.get(attempt_id=attempt.id), numbers, attempt_id=attempt_id, day=created_at)
        for row in (job.inputs.get(), *job.events.all()):
            _copy(row, numbers, job_id=job_id)

    def charted_job(self, steps: int) -> tuple[models.Job, int]:
        """With the step of its one spike. Its summaries are made as a report's are."""
        job, spike_step = self.ended_job("tutor", steps), steps * 7 // 11
        _add_steps(job, steps, spike_step)
        analyse()
        for step in (*range(_STEPS_AT_ONCE, steps, _STEPS_AT_ONCE), steps):
            series.summarise(job, step)
        return job, spike_step

    def live_job(self, number: int) -> LiveJob:
        """Running on a worker of its own, with an hour of machine samples. Each is at another step."""
        worker = self._worker(f"gpu-{number}")
        job, attempt = self._job(worker, name=f"live-{number}", status="running", phase="training", total_steps=10**5)
        events.log(job.id, "Running.")
        job.refresh_from_db()
        _add_steps(job, 1 + number * 37 % 250)
        sample = job.machine_samples.create(number=1, time=datetime.now(UTC) - timedelta(hours=1), data=MACHINE_SAMPLE)
        _copy(sample, range(2, _SAMPLES_OF_A_LIVE_JOB + 1), number="n", time="time + n * interval '5 seconds'")
        return LiveJob(job.id, attempt.id, credentials.token_of(attempt), worker.id, job.step, job.last_event)


def _add_steps(job: models.Job, steps: int, spike_step: int = 0) -> None:
    values = dict.fromkeys(METRICS, "random()")
    values["loss"] = f"CASE WHEN n = {spike_step} THEN {SPIKE} ELSE 2 - n::float / {steps} + random() / 4 END"
    metrics = ", ".join(f"'{name}', {value}" for name, value in values.items())
    data = f"jsonb_build_object('step', n, 'seconds_per_step', 1, 'metrics', jsonb_build_object({metrics}))"
    number = f"n + {job.last_event}"
    _copy(job.events.get(number=1), range(1, steps + 1), number=number, type="'step'", step="n", data=data)
    job.last_event, job.step = job.last_event + steps, steps
    job.save()


def _copy(row: Model, numbers: range, **changes: str) -> None:
    """`changes` are SQL by column, in which `n` is each of the numbers."""
    fields = [field for field in row._meta.concrete_fields if not field.db_returning]
    columns, table = [str(field.column) for field in fields], row._meta.db_table
    names, values = ", ".join(f'"{name}"' for name in columns), (changes.get(name, f'"{name}"') for name in columns)
    with transaction.atomic(), connection.cursor() as cursor:
        # Checking each foreign key would take longer than all the rest.
        cursor.execute("SET LOCAL session_replication_role = replica")
        cursor.execute(
            f"INSERT INTO {table} ({names}) SELECT {', '.join(values)} "
            f"FROM {table}, generate_series({numbers.start}, {numbers.stop - 1}) AS n WHERE id = %s",
            [row.pk],
        )


def analyse(*, vacuum: bool = False) -> None:
    """What a running database does by itself, within a minute or so."""
    with connection.cursor() as cursor:
        cursor.execute("VACUUM ANALYZE" if vacuum else "ANALYZE")


def copy_database(name: str) -> None:
    connection.close()
    connection.close_pool()  # type: ignore[attr-defined]
    with connection._nodb_cursor() as cursor:  # type: ignore[attr-defined]
        cursor.execute(f"CREATE DATABASE {name} TEMPLATE {connection.settings_dict['NAME']}")
