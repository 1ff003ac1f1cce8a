"""The server in this process: real views, database and folder storage, with each background step called by hand."""

import hashlib
import json
from dataclasses import dataclass

from asgiref.sync import async_to_sync
from django.core.files.uploadedfile import SimpleUploadedFile
from django.test import Client
from django.utils import timezone

from tests.support.rest import chat_rows, jsonl
from tuneyard.jobs.cleanup import retention
from tuneyard.jobs.datasets.validation import validate_dataset
from tuneyard.jobs.models import Region, Worker, WorkerToken, model_of
from tuneyard.jobs.scheduling.passes import schedule
from tuneyard.jobs.storage.storages import NewStorage, create_storage
from tuneyard.jobs.submit import validation
from tuneyard.platform.models import ApiKey, Membership, Role, Team, User
from tuneyard.platform.tokens import hash_token, new_token
from tuneyard.spec.manifest import content_md5, manifest_folder
from tuneyard.workers.models.folders import ModelFolders


@async_to_sync
async def streamed(response):
    return b"".join([chunk async for chunk in response.streaming_content])


class Caller:
    def __init__(self, token, prefix):
        self.token = token
        self._prefix = prefix
        self.client = Client(headers={"Authorization": f"Bearer {token}"})

    def send(self, method, path, body=None, **options):
        data = body if isinstance(body, bytes) else "" if body is None else json.dumps(body)
        return self.client.generic(method, f"{self._prefix}/{path}", data, "application/json", **options)

    def call(self, method, path, body=None, **options):
        response = self.send(method, path, body, **options)
        assert response.status_code < 300, response.content
        return response.json() if response.content else None

    def refusal(self, method, path, body=None, status=400, **options):
        response = self.send(method, path, body, **options)
        assert response.status_code == status, response.content
        return response.json()["error"]


class Member(Caller):
    """The owner of a new team that has a storage in `local`."""

    def __init__(self, name):
        self.user = User.objects.create_user(name, password="correct horse battery")
        self.team = Team.objects.create(name=f"{name}'s team")
        self.membership = Membership.objects.create(user=self.user, team=self.team, role=Role.OWNER)
        self.storage = create_storage(self.team, NewStorage(name="default", region="local"))
        super().__init__(ApiKey.issue(self.membership, "tests")[1], "/api/v1")

    def browser(self):
        client = Client()
        client.force_login(self.user)
        return client

    def post_file(self, content, **fields):
        response = self.client.post("/api/v1/datasets", {"file": SimpleUploadedFile("rows.jsonl", content), **fields})
        assert response.status_code == 201, response.content
        return response.json()["id"]

    def read(self, dataset_id):
        validate_dataset(dataset_id)
        return self.call("GET", f"datasets/{dataset_id}")

    def upload(self, rows=None, **fields):
        content = rows if isinstance(rows, bytes) else jsonl(rows or chat_rows())
        return self.read(self.post_file(content, **fields))["id"]

    def spec(self, **settings):
        return {"model": "tiny", "datasets": settings.pop("datasets", None) or [self.upload()], **settings}

    def validated_job(self, **settings):
        job_id = self.call("POST", "jobs", self.spec(**settings))["id"]
        validation.validate_job(job_id)
        return job_id

    def job(self, job_id):
        return self.call("GET", f"jobs/{job_id}")

    def checkpoints(self, job_id):
        """Their ids by step, after tidying."""
        retention.tidy(job_id)
        return {item["step"]: item["id"] for item in self.call("GET", f"jobs/{job_id}/checkpoints")["results"]}


class Machine(Caller):
    """Speaks a worker's side of the protocol, and trains nothing."""

    def __init__(
        self, models, name="machine", region="local", product="NVIDIA H100 80GB HBM3", count=2, memory=79.6, **more
    ):
        super().__init__(new_token("tyw"), "/api/worker/v1")
        self.row = WorkerToken.objects.create(name=name, token_hash=hash_token(self.token))
        folders = ModelFolders(models).scan()
        devices = [{"index": index, "product": product, "memory_gib": memory, **more} for index in range(count)]
        self.state = {"instance": "first", "devices": devices, "models": [item.ref.model_dump() for item in folders]}
        self.state |= {"ram_gib": 512, "free_ram_gib": 500}
        self.id = self.call("POST", "workers", self.state | {"name": name, "region": region})["worker_id"]
        for item in folders:
            query = item.ref.model_dump() | {"parameters": item.parameters}
            self.call("PUT", "models", item.description(), query_params=query)
        self.beat()

    def beat(self, **changes):
        return self.call("POST", f"workers/{self.id}/heartbeat", self.state | changes)

    def take(self, work_id):
        """Schedule the job or export, accept it and send a first report."""
        work = model_of(work_id).objects.get(pk=work_id)
        work.row.update(not_before=None)
        # On a slow machine it would have gone offline since its last heartbeat.
        Worker.objects.filter(pk=self.id).exclude(last_seen_at=None).update(last_seen_at=timezone.now())
        schedule(timezone.now())
        attempt_id = work.attempts.get(ended_at=None).id
        run = Run(self.call("POST", f"workers/{self.id}/attempts/{attempt_id}/accept"))
        run.report()
        return run

    def complete(self, job_id, *checkpoint_steps):
        run = self.take(job_id)
        for step in checkpoint_steps:
            run.commit("checkpoint", step)
        run.commit("result", 10)
        run.finish("succeeded")
        return job_id


@dataclass
class Run(Caller):
    """Speaks a supervisor's side of the protocol."""

    assignment: dict
    sent: int = 0

    def __post_init__(self):
        super().__init__(self.assignment["token"], "/api/worker/v1/attempt")

    def report(self, *bodies, **fields):
        events = [{"number": number, "body": body} for number, body in enumerate(bodies, self.sent + 1)]
        self.sent += len(events)
        return self.call("POST", "report", {"events": events, **fields})

    def train(self, first, last):
        steps = [
            {"type": "step", "step": step, "metrics": {"loss": 1 / step, "seconds": 2}}
            for step in range(first, last + 1)
        ]
        self.report({"type": "plan", "first_step": first, "total_steps": 10}, *steps)

    def store(self, kind, step, contents=None, **fields):
        """Upload the files, and return the manifest that would commit them. `contents` are by name."""
        names = ["adapter.safetensors", "optimizer.pt"] if kind == "checkpoint" else ["adapter.safetensors"]
        files = []
        for name, content in (contents or dict.fromkeys(names, f"step {step:02}".encode())).items():
            start = {"path": f"{manifest_folder(kind, step)}/{name}", "size": len(content)}
            upload = start | self.call("POST", "start-upload", start)
            url = self.call("POST", "sign-part", upload | {"number": 1, "md5": content_md5(content)})["url"]
            self.call("POST", "finish-upload", upload | {"etags": [Client().put(url, content)["ETag"]]})
            files.append({"name": name, "size": len(content), "sha256": hashlib.sha256(content).hexdigest()})
        return {"manifest": {"kind": kind, "step": step, "files": files, **fields}}

    def commit(self, kind, step, **fields):
        self.call("POST", "commit", self.store(kind, step, **fields))

    def weights(self, files=None):
        """The assigned files but the token files, each fetched with its ticket."""
        return {
            file["name"]: streamed(Client().get(self.call("POST", "sign-download", file)["url"])).decode()
            for file in files or self.assignment["files"]
            if not file["name"].startswith("data/")
        }

    def finish(self, outcome, **failure):
        details = {"code": "broke", "message": "It broke.", **failure} if outcome == "failed" else None
        self.call("POST", "finish", {"outcome": outcome, "failure": details})


def add_region(name):
    return Region.objects.create(name=name, bucket=Region.objects.get(name="local").bucket)
