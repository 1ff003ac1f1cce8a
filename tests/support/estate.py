"""A team that owns one of everything, and the requests that name those things. Add a new kind of thing here."""

from django.utils.html import escape

from tests.data.reading.helpers import zipped
from tests.support.batches import CHAT, batch_file, request
from tests.support.evaluations import pretend_evaluation
from tests.support.hosts import HostSide
from tests.support.pictures import picture
from tests.support.rest import jsonl
from tests.support.server import Caller, Member
from tuneyard.data.images.store import hash_of
from tuneyard.jobs.models import Dataset, Generation, Host, Job, JobInput, Storage
from tuneyard.platform.models import ApiKey, Invitation, Membership, Team, User

TRAINING = "/finetunesdk/api/v1"
MARKUP = "\"'><x-markup>"
GRADER = {"type": "string_check", "operation": "eq", "input": "{{ sample.output_text }}", "reference": "2"}
IMAGE = picture("red")
PROMPT = {"chunks": [{"tokens": [5, 6]}]}
BATCH = {
    "loss_fn": "cross_entropy",
    "data": [
        {"model_input": PROMPT, "loss_fn_inputs": {"target_tokens": {"data": [6, 7]}, "weights": {"data": [1, 1]}}}
    ],
}


class Estate:
    """Every text that its users could choose is `text`, which is private, and is markup unless it is escaped."""

    def __init__(self, name, machine):
        self.owner = owner = Member(name)
        self.private = f"{name}-private"
        self.text = text = f"={self.private}{MARKUP}é"
        self.team, self.storage = owner.team.id, owner.storage.id
        Team.objects.filter(pk=self.team).update(name=text)
        Storage.objects.filter(pk=self.storage).update(name=text)
        self.colleague = self.join(text, "member").pk
        self.key = ApiKey.issue(owner.membership, text)[0].pk
        self.invitation, self.invitation_token = Invitation.issue(owner.membership, "viewer")
        self._add_webhook()
        self._add_data()
        self._add_jobs(machine)
        self._add_image(machine)
        self._add_sweep()
        self._add_generated()
        self._add_endpoint()
        self._add_run(machine)
        self.running = owner.validated_job(name=text, datasets=[self.dataset])
        self.attempt = machine.take(self.running)
        self.attempt.report({"type": "log", "level": "warning", "message": text})
        self.ids = [self.team, self.storage, self.dataset, self.upload, self.trained, self.checkpoint, self.failed]
        self.ids += [self.export, self.running, self.session, self.run, self.run_job, self.operation, self.key]
        self.ids += [self.webhook, self.delivery, self.hub_dataset, self.sweep, self.evaluation]
        self.ids += [self.batch, self.batch_file, self.taught, self.failed_taught]

    def join(self, username, role):
        return Membership.objects.create(user=User.objects.create(username=username), team_id=self.team, role=role)

    def _add_webhook(self):
        """Nothing dispatches its deliveries."""
        self.webhook = self.owner.call("POST", "webhooks", {"url": "https://receiver.invalid", "name": self.text})["id"]
        self.delivery = self.owner.call("POST", f"webhooks/{self.webhook}/test")["id"]

    def _add_data(self):
        owner, text = self.owner, self.text
        row = {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": text}]}
        self.dataset = owner.upload(jsonl([row, {text: text}]), name=text, skip_bad_rows=True)
        self.spare_dataset = owner.upload(jsonl([row]))
        self.hub_dataset = owner.upload(jsonl([row, row]))
        Dataset.objects.filter(pk=self.hub_dataset).update(hub={"hub": "acme/fetched", "split": "train"})
        self.upload = owner.call("POST", "uploads", {"name": text, "size": 1})["id"]
        openai_upload = {"filename": text, "bytes": 1, "purpose": "fine-tune"}
        self.openai_upload = Caller(owner.token, "/v1").call("POST", "uploads", openai_upload)["id"]

    def _add_jobs(self, machine):
        owner, text = self.owner, self.text
        held_out = {"dataset": owner.upload()}
        self.trained = machine.complete(owner.validated_job(name=text, datasets=[self.dataset], evaluation=held_out), 5)
        self.checkpoint = owner.checkpoints(self.trained)[5]
        self.served = machine.complete(owner.validated_job(name=text, datasets=[self.dataset]), 5)
        self.served_checkpoint = owner.checkpoints(self.served)[5]
        self.export = owner.call("POST", "exports", {"sources": [{"id": self.trained}]})["id"]
        exporting = machine.take(self.export)
        exporting.commit("result", 0)
        exporting.finish("succeeded")
        self.evaluation = pretend_evaluation(owner, machine, text, models=["tiny", self.trained], dataset=self.dataset)
        self.failed = owner.validated_job(name=text, datasets=[self.dataset])
        machine.take(self.failed).finish("failed", message=text, traceback=text)

    def _add_image(self, machine):
        """The tiny model reads none, so a job and an evaluation are given the dataset once they have ended."""
        dataset = Dataset.objects.get(pk=self.owner.upload(zipped({"red/1.png": IMAGE, "blue/1.png": picture("blue")})))
        inputs = {"dataset": dataset, "reading": dataset.reading, "options": {}, "skip_bad_rows": False}
        JobInput.objects.create(job_id=self.served, **inputs)
        evaluation = pretend_evaluation(self.owner, machine, self.text, models=["tiny"], dataset=self.dataset)
        Generation.objects.filter(pk=evaluation).update(dataset=dataset)
        self.with_image = {"datasets": [dataset.pk], "jobs": [self.served], "evaluations": [evaluation]}

    def _add_sweep(self):
        """It stays `validating`, and so takes no device."""
        job = {"name": self.text, "model": "tiny", "datasets": [self.dataset]}
        self.sweep = self.owner.call("POST", "sweeps", {"job": job})["id"]
        self.ended_sweep = self.owner.call("POST", "sweeps", {"job": job})["id"]
        self.owner.call("POST", f"sweeps/{self.ended_sweep}/cancel")

    def _add_generated(self):
        """These stay `validating` too, and no teacher is asked."""
        self.batch_file = batch_file(self.owner, [request(self.text, self.text)], self.text)
        batch = {"input_file_id": self.batch_file, "endpoint": CHAT, "metadata": {"note": self.text}}
        self.batch = Caller(self.owner.token, "/v1").call("POST", "batches", batch)["id"]
        spec = {
            "dataset": self.dataset,
            "model": self.text,
            "url": "https://teacher.invalid",
            "system_prompt": self.text,
        }
        self.taught, self.failed_taught = (
            self.owner.call("POST", "datasets", {"generate": spec})["id"] for _ in range(2)
        )
        Dataset.objects.filter(pk=self.failed_taught).update(status="invalid", failure=self.text)

    def _add_endpoint(self):
        """With a switch to roll back, and on a job of its own, so that the other jobs can be deleted."""
        self.endpoint = self.private
        self.owner.call("POST", "endpoints", {"name": self.endpoint, "model": self.served_checkpoint})
        self.owner.call("PATCH", f"endpoints/{self.endpoint}", {"model": self.served})

    def _add_run(self, machine):
        client = Caller(f"tml-{self.owner.token}", TRAINING)
        self.session = client.call("POST", "create_session", {"display_name": self.text})["session_id"]
        client.call("POST", "create_model", {"session_id": self.session, "base_model": "tiny"})
        self.run = f"{self.session}:train:0"
        self.run_job = Job.objects.get(run__alias=self.run).pk
        self.operation = client.call("POST", "save_weights", {"model_id": self.run, "path": "saved"})["request_id"]
        self.host = HostSide(machine, Host.objects.get(team=self.team))
        self.host.work()
        # Or a chat would wait for this host to answer it.
        self.host.host.row.update(is_loaded=False)
        self.saved = f"tinker://{self.run}/weights/saved"
        sampler = {"session_id": self.session, "sampling_session_seq_id": 0, "model_path": self.saved}
        self.sampler = client.call("POST", "create_sampling_session", sampler)["sampling_session_id"]

    def leaks(self, said, asked):
        """What a response says of this team, beyond what the request said."""
        return [word for word in (self.private, *self.ids) if word in said and word not in asked]

    def is_shown_in(self, page):
        return escape(self.text) in page


def paths_to(route, method, estate, machine):
    """The first is one that the rightful caller may send; the others need only be refused to everybody else."""
    steered = route.text.endswith(("/cancel", "/pause", "/resume"))
    jobs = [estate.running] if steered else [estate.trained, estate.running, estate.failed, estate.run_job]
    special = {"refresh": estate.hub_dataset, "stop": estate.taught, "resume": estate.failed_taught}
    dataset = special.get(route.text.rpartition("/")[2], estate.dataset)
    ids = {
        "jobs": jobs,
        "datasets": [estate.spare_dataset if method == "DELETE" else dataset, estate.taught, estate.batch_file],
        "batches": [estate.batch],
        "evaluations": [estate.evaluation],
        "exports": [estate.export],
        "sweeps": [estate.ended_sweep if method == "DELETE" else estate.sweep],
        "storages": [estate.storage],
        "uploads": [estate.openai_upload if route.text.startswith("/v1/") else estate.upload],
        "files": [estate.spare_dataset if method == "DELETE" else estate.dataset, f"results_{estate.trained}"],
        "webhooks": [estate.webhook],
        "keys": [estate.key],
        "invitations": [estate.invitation.pk],
        "members": [estate.colleague],
        "workers": [machine.id],
        "tokens": [machine.row.id],
        "teams": [estate.team],
        "team": [estate.team],
        "user": [estate.owner.user.pk],
        "r": [1],
        "region": ["local"],
        "gputype": ["H100"],
        "bucket": [estate.owner.storage.bucket_id],
    }
    if "image" in route.parameters:
        ids = estate.with_image
    names = {"exports": "adapter.safetensors", "examples": "arithmetic.jsonl", "models": estate.trained}
    values = {
        "name": estate.endpoint if route.noun == "endpoints" else names.get(route.noun),
        "checkpoint_id": estate.checkpoint if route.noun == "jobs" else "weights/saved",
        "delivery_id": estate.delivery,
        "run_id": estate.run,
        "session_id": estate.session,
        "sampler_id": estate.sampler,
        "worker_id": machine.id,
        "attempt_id": estate.attempt.assignment["attempt_id"],
        "token": estate.invitation_token,
        "number": 1,
        "image": hash_of(IMAGE),
        "kind": "hub",
        "app_label": "jobs",
        "content_type_id": 1,
        **dict.fromkeys(["url", "route", "signed"], "nothing"),
    }
    paths = [route.path_with(values | {"id": id, "object_id": id}) for id in ids.get(route.noun, [None])]
    assert all(paths), f"Say in {__name__} what to put into {route.text}"
    return list(dict.fromkeys(paths))


def bodies(ours, theirs):
    """By route. Each names one thing of `theirs` at most, and is otherwise a request that `ours` could make."""
    spec = {"model": "tiny", "datasets": [ours.dataset]}
    specs = [
        spec | {"datasets": [theirs.dataset]},
        spec | {"evaluation": {"dataset": theirs.spare_dataset}},
        spec | {"resources": {"storage": theirs.storage}},
        spec | {"start_from": theirs.trained},
        spec | {"start_from": theirs.checkpoint},
    ]
    form = {"model": "tiny", "method": "sft", "datasets": ours.dataset}
    forms = [
        form | {"datasets": theirs.dataset},
        form | {"resources.storage": theirs.storage},
        form | {"start_from": theirs.trained},
    ]
    taught = [
        {"generate": {"dataset": theirs.dataset, "model": "tiny"}},
        {"generate": {"dataset": ours.dataset, "model": theirs.trained}},
    ]
    run, new_run = {"model_id": theirs.run}, {"session_id": ours.session, "model_seq_id": 1}
    sampler = {"session_id": ours.session, "sampling_session_seq_id": 1}
    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    training = {
        "session_heartbeat": [{"session_id": theirs.session}],
        "sessions/{session_id}/finish": [{"reason": {"type": "success"}}],
        "create_model": [new_run | {"session_id": theirs.session, "base_model": "tiny"}],
        "load_weights": [
            new_run | {"path": theirs.saved},
            new_run | {"path": f"tinker://{theirs.checkpoint}"},
            {"model_id": ours.run, "path": theirs.saved},
            run | {"path": ours.saved},
        ],
        **{name: [run] for name in ("get_info", "optim_step", "unload_model")},
        **{name: [run | {f"{name}_input": BATCH}] for name in ("forward", "forward_backward")},
        **{f"save_weights{kind}": [run | {"path": "again"}] for kind in ("", "_for_sampler", "_external")},
        "create_sampling_session": [
            sampler | {"model_path": theirs.saved},
            sampler | {"session_id": theirs.session, "base_model": "tiny"},
        ],
        "asample": [
            {"prompt": PROMPT, "sampling_session_id": theirs.sampler},
            {"prompt": PROMPT, "sampling_session_id": theirs.checkpoint},
            {"prompt": PROMPT, "model_path": theirs.saved},
        ],
        "retrieve_future": [{"request_id": theirs.operation}],
        "weights_info": [{"tinker_path": theirs.saved}],
        "training_runs/{run_id}/checkpoints/{checkpoint_id}/ttl": [{"ttl_seconds": 3600}],
    }
    return {f"{TRAINING}/{route}": each for route, each in training.items()} | {
        "/api/v1/jobs": specs,
        "/api/v1/jobs/preflight": specs,
        "/api/v1/sweeps": [{"job": job} for job in (*specs, theirs.trained)],
        "/api/v1/evaluations": [
            {"models": ["tiny"], "dataset": theirs.dataset},
            *({"models": ["tiny", id], "dataset": ours.dataset} for id in (theirs.trained, theirs.checkpoint)),
        ],
        "/evaluations/new": [
            {"models.0.model": "tiny", "dataset": theirs.dataset},
            {"models.0.model": theirs.trained, "dataset": ours.dataset},
        ],
        **{f"/datasets/{{id}}/teacher{part}": [{"here.model": theirs.trained}] for part in ("", "/cost")},
        "/api/v1/endpoints": [{"name": "new", "model": id} for id in (theirs.trained, theirs.checkpoint)],
        "/api/v1/endpoints/{name}": [{"model": theirs.checkpoint}],
        "/endpoints": [{"name": "new", "model": theirs.checkpoint}],
        "/endpoints/{name}": [{"model": theirs.checkpoint}],
        "/api/v1/exports": [{"sources": [{"id": id}]} for id in (theirs.trained, theirs.checkpoint)],
        "/api/v1/storages": [{"name": "second", "region": "local"}],
        "/api/v1/storages/{id}/keys": [{"access_key_id": "key", "secret_access_key": "secret"}],
        "/api/v1/datasets": [
            {"hub": "acme/rows", "storage": theirs.storage},
            {"url": "https://files.invalid/a", "storage": theirs.storage},
            *taught,
        ],
        "/api/v1/datasets/estimate": taught,
        "/v1/batches": [{"input_file_id": theirs.batch_file, "endpoint": CHAT}],
        "/api/v1/datasets/{id}/copy": [{"storage": theirs.storage}],
        "/api/v1/uploads": [{"name": "rows", "size": 1, "storage": theirs.storage}],
        "/api/v1/uploads/{id}/parts/{number}": [b"x"],
        "/api/v1/rewards/test": [{"reward": {"type": "format"}, "row": {"prompt": "1+1"}, "completion": "2"}],
        "/api/v1/environments/test": [{"environment": {"source": "class Empty:\n    def reset(self): pass"}}],
        "/v1/chat/completions": [
            chat | {"model": name} for name in (theirs.trained, f"ft:tiny:::{theirs.checkpoint}", theirs.endpoint)
        ],
        "/v1/completions": [{"prompt": "Hi", "model": name} for name in (theirs.trained, theirs.checkpoint)],
        "/v1/uploads": [{"filename": "rows", "bytes": 1, "purpose": "fine-tune", "storage": theirs.storage}],
        "/v1/fine_tuning/jobs": [
            {"model": "tiny", "training_file": ours.dataset} | each
            for each in (
                {"training_file": theirs.dataset},
                {"validation_file": theirs.spare_dataset},
                {"model": f"ft:tiny:::{theirs.checkpoint}"},
                {"resources": {"storage": theirs.storage}},
            )
        ],
        "/api/v1/me/notifications": [{"events": []}],
        "/api/v1/webhooks": [{"url": "https://receiver.invalid"}],
        "/v1/fine_tuning/alpha/graders/validate": [{"grader": GRADER}],
        "/v1/fine_tuning/alpha/graders/run": [{"grader": GRADER, "model_sample": "2"}],
        "/api/worker/v1/workers/{worker_id}/heartbeat": [{"instance": "first", "devices": [], "models": []}],
        "/team/switch": [{"team": theirs.team}],
        **{f"/jobs/new{part}": forms for part in ("", "/preflight", "/code", "/resources", "/data", "/trial/row")},
        "/jobs/{id}/exports/new": [{"sources.0.id": theirs.checkpoint}],
        "/jobs/{id}/playground": [{"side": "tuned", "weights": theirs.checkpoint, "prompt": "Hello"}],
    }


def queries(theirs):
    """The same, for a GET."""
    return {
        "/api/v1/datasets/{id}/tokens": {"model": "tiny"},
        "/datasets/{id}/tokens": {"model": "tiny"},
        "/api/v1/evaluations": {"job": theirs.trained},
        "/evaluations/new": {"job": theirs.trained, "clone": theirs.evaluation},
        "/endpoints": {"model": theirs.checkpoint},
        "/api/v1/exports": {"job": theirs.trained},
        "/api/v1/jobs/progress": {"id": theirs.trained},
        "/api/v1/jobs/{id}/download": {"checkpoint": theirs.checkpoint},
        "/jobs/new": {"start_from": theirs.trained, "datasets": theirs.dataset},
        "/jobs": {"q": theirs.trained},
        "/jobs/compare": {"job": theirs.trained},
        "/jobs/new/defaults": {"start_from": theirs.trained},
    }
