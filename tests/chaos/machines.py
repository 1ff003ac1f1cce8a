"""A job on two machines under faults. Each worker has a network namespace and a disk that no other can see."""

import contextlib
import hashlib
import signal

import httpx
import psutil

from tests.support.networks import HUB, private_networks
from tests.support.platforms import TUNEYARD, Embedded
from tests.support.processes import Program, clean_environment, find_program, is_alive, wait_for
from tests.support.rest import chat_rows

# As by default, a lease outlasts the time for which a silent worker counts as online.
LEASE_SECONDS, STALL_SECONDS = 16, 8
STEPS = 40
SPEC = {
    "tuning": {"type": "full"},
    "training": {"max_steps": STEPS, "save_steps": 5, "batch_size": 6, "learning_rate": 1e-3, "precision": "fp32"},
    "evaluation": {"fraction": 0.2, "sample_tokens": 4, "metrics": []},
}
ON_TWO = {"machines": 2, "strategy": "fsdp2"}


class Site:
    """A server, and workers that are started as the manual says."""

    def __init__(self, folder, networks, platform, models):
        self.networks, self.platform, self.rest, self.workers = networks, platform, platform.rest, {}
        self._folder, self._models = folder, models
        (folder / "disk").mkdir()
        self._dataset = self.rest.upload(chat_rows(40))

    def start_worker(self, name):
        if name not in self.networks.hosts:
            self.networks.add_host(name)
        disk, port = self._folder / "disk", httpx.URL(self.platform.url).port
        own_disk = [find_program("unshare"), "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', disk]
        command = [TUNEYARD, "worker", "--server", f"http://{HUB}:{port}", "--name", name, "--devices", "cpu"]
        command += ["--home", disk / "home", "--models", self._models, "--network", "rack", "--interface", "fast"]
        token = (self.platform.home / "worker_token").read_text().strip()
        environment = clean_environment(TUNEYARD_WORKER_TOKEN=token, NO_PROXY=HUB, no_proxy=HUB)
        log = self._folder / f"{name}.log"
        self.workers[name] = Program([*self.networks.on(name), *own_disk, *command], log, environment)

    def submit(self, resources):
        return self.rest.submit(self._dataset, resources=resources, **SPEC)

    def attempts(self, job_id):
        return self.rest.all(f"jobs/{job_id}/attempts")

    def losses(self, job_id):
        return [entry["loss"] for entry in self.rest.all(f"jobs/{job_id}/metrics")]

    def weights(self, job_id):
        files = (file for file in self.rest.all(f"jobs/{job_id}/artifacts") if file["name"].endswith(".safetensors"))
        return {
            file["name"]: hashlib.sha256(httpx.get(file["url"], trust_env=False).content).digest() for file in files
        }

    @contextlib.contextmanager
    def struck(self, job_id, machine):
        """Yields that member's worker and its trainer, frozen once the live attempt has saved. Then awaits its end."""

        def live():
            found = [item for item in self.attempts(job_id) if not item["ended_at"] and item["machine"] == machine]
            return found and found[0]

        def ranks():
            return [rank for rank in worker.running("tuneyard.training") if "RANK" in rank.environ()]

        def has_saved():
            return '"checkpoint_saved"' in events.read_text()

        attempt = wait_for(live, "an attempt")
        worker, stored = self.workers[attempt["worker"]], self.rest.all(f"jobs/{job_id}/checkpoints")
        [rank] = worker.wait_until(ranks, "its trainer")
        events = self._folder / f"/proc/{rank.pid}/root{rank.cmdline()[-1]}/events.jsonl"
        wait_for(has_saved, "a checkpoint", poll_seconds=0.01)
        # Held still, or so small a job would finish before the blow has landed.
        rank.suspend()
        wait_for(lambda: self.rest.all(f"jobs/{job_id}/checkpoints") != stored, "every member's upload")
        yield attempt["worker"], rank
        wait_for(
            lambda: next(item for item in self.attempts(job_id) if item["id"] == attempt["id"])["ended_at"], "its end"
        )

    def kill_machine(self, job_id, machine=2):
        """Another takes its place."""
        with self.struck(job_id, machine) as (name, _):
            self.workers.pop(name).kill()
            self.start_worker(f"m{len(self.networks.hosts) + 1}")

    def kill_trainer(self, job_id, machine=2):
        with self.struck(job_id, machine) as (_, rank):
            rank.kill()

    def freeze_trainer(self, job_id, machine=2):
        with self.struck(job_id, machine) as (_, rank):
            wait_for(lambda: not is_alive(rank), "the platform to end a frozen trainer")

    def stop_worker(self, job_id, machine=2):
        with self.struck(job_id, machine) as (name, rank):
            self.workers[name].process.send_signal(signal.SIGTERM)
            stop = self._folder / f"/proc/{rank.pid}/root{rank.cmdline()[-1]}/stop"
            wait_for(stop.exists, "the request to stop")
            rank.resume()
            self.workers[name].process.wait(120)
            self.start_worker(name)

    def partition(self, job_id, machine=2):
        """Both still reach the server. It lasts until the next attempt's test of its links has named it."""
        with self.struck(job_id, machine) as (name, rank), self.networks.cut_off(name, "fast"):
            rank.resume()
            wait_for(lambda: "cannot reach" in self.rest.log(job_id), "the partition to be named", poll_seconds=1)

    def isolate(self, job_id, machine=2):
        """It reaches nobody until its lease has run out."""
        with self.struck(job_id, machine) as (name, rank), self.networks.cut_off(name, "fast"):
            with self.networks.cut_off(name, "office"), contextlib.suppress(psutil.Error):
                rank.resume()
                wait_for(lambda: self.attempts(job_id)[machine - 1]["ended_at"], "its lease to run out")
            wait_for(lambda: not is_alive(rank), "the stale trainer to be ended")


FAULTS = [Site.kill_machine, Site.kill_trainer, Site.freeze_trainer, Site.stop_worker, Site.partition, Site.isolate]


@contextlib.contextmanager
def two_workers(folder, models):
    timing = {"TUNEYARD_LEASE_SECONDS": LEASE_SECONDS, "TUNEYARD_STALL_SECONDS": STALL_SECONDS}
    with private_networks() as networks, networks.inside("hub"), contextlib.ExitStack() as stack:
        # Its own worker names no network, and so takes only jobs on one machine.
        platform = Embedded(folder, models, **timing)
        platform.command += ["--host", "0.0.0.0"]
        stack.callback(lambda: platform.program.kill())
        site = Site(folder, networks, platform.start(), models)
        stack.callback(lambda: [worker.kill() for worker in site.workers.values()])
        site.start_worker("m1")
        site.start_worker("m2")
        yield site


def problems_on_two_machines(folder, model, say):
    """Every fault on each of the two members, one job each. Returns those that changed a job's weights or losses."""
    problems = []
    with two_workers(folder, model.parent) as site:
        site.rest.succeeded(twin := site.submit(ON_TWO))
        for fault in FAULTS:
            for machine in (1, 2):
                fault(site, job_id := site.submit(ON_TWO), machine)
                site.rest.succeeded(job_id)
                ends = [item["end_reason"] for item in site.attempts(job_id)]
                say(name := f"{fault.__name__} on machine {machine}: {', '.join(ends)}")
                if (site.weights(job_id), site.losses(job_id)) != (site.weights(twin), site.losses(twin)):
                    problems.append(f"The job differs from its twin after {name}")
    return problems
