"""The worker: it reports its devices and models, and starts a supervisor for each attempt that it is given."""

import contextlib
import fcntl
import logging
import secrets
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from tuneyard.client.worker import WorkerClient
from tuneyard.common import llama_cpp
from tuneyard.common.errors import TuneyardError, UnavailableError, UserError
from tuneyard.common.liveness import mark_alive
from tuneyard.common.ram import usable_ram
from tuneyard.spec.worker import Assignment, Registration, WorkerReply, WorkerState
from tuneyard.workers.celery import start_consuming
from tuneyard.workers.launchers.slurm.batch import Batch
from tuneyard.workers.launchers.slurm.cluster import Cluster
from tuneyard.workers.machine.devices import CpuSlots, Devices, cpu_only_environment
from tuneyard.workers.machine.killing import is_running
from tuneyard.workers.models.folders import ModelFolders
from tuneyard.workers.models.hub_cache import ModelCache
from tuneyard.workers.supervisor.attempt import Launch
from tuneyard.workers.supervisor.checkpoint_cache import CheckpointCache
from tuneyard.workers.supervisor.process import SupervisorProcess, clear_leftovers

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.1


@dataclass(frozen=True)
class WorkerConfig:
    server_url: str
    token: str
    name: str
    region: str | None
    home: Path
    models: Path | None
    broker_url: str | None
    stop_seconds: float
    network: str | None = None
    interface: str | None = None


class Worker:
    def __init__(self, config: WorkerConfig, devices: Devices | Cluster) -> None:
        self.stop_requests = 0
        """After one request, attempts save and are handed back. After two, they are killed."""
        self._config = config
        self._devices = devices
        self._cluster = devices if isinstance(devices, Cluster) else None
        # Holds the work folders and the caches. On a cluster, compute nodes must see it.
        self._workspace = self._cluster.folder if self._cluster else config.home
        self._server = WorkerClient(config.server_url, config.token)
        self._folders = ModelFolders(config.models)
        self._cache = ModelCache(self._workspace)
        self._checkpoint_cache = CheckpointCache(self._workspace)
        self._instance = secrets.token_hex(8)
        self._worker_id = ""
        self._heartbeat_seconds = 1.0
        # Held around each heartbeat too, so that the list of running attempts is true when the server reads it.
        self._lock = threading.RLock()
        self._running: dict[str, SupervisorProcess] = {}
        self._standby: SupervisorProcess | None = None
        self._unkillable: list[SupervisorProcess] = []
        self._started: set[str] = set()
        self._refused_models: set[str] = set()
        self._last_warning = ""
        config.home.mkdir(parents=True, exist_ok=True)
        self._home_lock = (config.home / "lock").open("w")

    def run(self) -> None:
        if not self._take_home() or not self._register():
            return
        if self._config.broker_url:
            start_consuming(self._config.broker_url, self._worker_id, self.accept)
        try:
            while not self.stop_requests:
                self._heartbeat()
                self._pause(self._heartbeat_seconds)
        finally:
            self._hand_back()

    def _pause(self, seconds: float) -> None:
        """Ends with any attempt, so that the next trainer starts its imports at once."""
        until = time.monotonic() + seconds
        while not self.stop_requests and time.monotonic() < until:
            if not all(attempt.alive for attempt in self._running.copy().values()):
                return
            time.sleep(_TICK_SECONDS)

    def _warn_once(self, message: str) -> None:
        if message != self._last_warning:
            logger.warning("%s", message)
        self._last_warning = message

    def _take_home(self) -> bool:
        """Supervisors inherit the lock, so a restarted worker waits for those of the last one to hand back."""
        while not self.stop_requests:
            try:
                fcntl.flock(self._home_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._warn_once(f"Waiting for another worker to leave {self._config.home}. To run two, give --home.")
                self._pause(0.5)
            else:
                clear_leftovers(self._workspace / "attempts")
                if self._cluster:
                    self._cluster.watch_for_leftovers(self._folders_in_use)
                return True
        return False

    def _folders_in_use(self) -> set[Path]:
        return {running.work_folder for running in self._running.copy().values()}

    def _register(self) -> bool:
        while not self.stop_requests:
            try:
                state = dict(self._state())
                names = {"name": self._config.name, "region": self._config.region, "network": self._config.network}
                reply = self._server.register(
                    Registration(**names, **state, launcher="slurm" if self._cluster else "local")
                )
                self._describe_models(reply)
            except UnavailableError as error:
                self._warn_once(f"{error.message} Trying again.")
                self._pause(0.5)
            else:
                self._worker_id = reply.worker_id
                products = ", ".join(device.product for device in state["devices"])
                logger.info("%s joined %s with: %s", self._config.name, self._server.url, products)
                for device in (device for device in state["devices"] if device.fault):
                    logger.error("GPU %s gets no job. %s Then restart this worker.", device.index, device.fault)
                return True
        return False

    def _state(self) -> WorkerState:
        self._reap()
        ours = {index for running in self._running.values() for index in running.devices}
        folder_models = [model.ref for model in self._folders.scan() if model.ref.key not in self._refused_models]
        blocked = self._blocked_devices()
        ram = self._cluster.ram if self._cluster else usable_ram()
        return WorkerState(
            instance=self._instance,
            devices=[
                device.model_copy(update={"occupied": True}) if device.index in blocked else device
                for device in self._devices.list_devices(ours)
            ],
            models=folder_models + self._cache.models(),
            ram_gib=ram.total / 2**30,
            free_ram_gib=ram.available / 2**30,
            has_llama_cpp=not llama_cpp.missing_programs(),
            running=list(self._running),
            kept=self._checkpoint_cache.job_ids(),
            stopping=self.stop_requests > 0,
        )

    def _blocked_devices(self) -> set[int]:
        """The devices that an unkillable process may still hold."""
        self._unkillable = [killed for killed in self._unkillable if any(map(is_running, killed.survivors))]
        return {index for killed in self._unkillable for index in killed.devices}

    def _heartbeat(self) -> None:
        try:
            with self._lock:
                reply = self._server.heartbeat(self._worker_id, state := self._state())
                self._kill_stale(reply)
                self._started &= {*reply.assignments, *self._running}
            self._heartbeat_seconds, self._last_warning = reply.heartbeat_seconds, ""
            mark_alive()
            self._checkpoint_cache.sweep(reply.forget)
            self._describe_models(reply)
        except UnavailableError as error:
            return self._warn_once(f"{error.message} Running jobs go on.")
        for attempt_id in reply.assignments:
            self.accept(attempt_id)
        return self._keep_standby(state)

    def _kill_stale(self, reply: WorkerReply) -> None:
        """A supervisor normally stops itself when its attempt has ended, but a frozen one must be killed."""
        for attempt_id in self._running.keys() & set(reply.stale):
            (stale := self._running[attempt_id]).kill()
            if stale.survivors:
                pids = ", ".join(str(process.pid) for process in stale.survivors)
                logger.error("Devices %s get no job until these processes have exited: %s", stale.devices, pids)
                self._unkillable.append(stale)
        self._reap()

    def _describe_models(self, reply: WorkerReply) -> None:
        with self._lock:
            wanted = [model for model in self._folders.scan() if model.ref in reply.unknown_models]
        for model in wanted:
            try:
                self._server.describe_model(model.ref, model.parameters, model.description())
            except (UserError, OSError) as error:
                logger.warning("%s is not offered as a model: %s", model.path, error)
                self._refused_models.add(model.ref.key)

    def accept(self, attempt_id: str) -> None:
        with self._lock:
            if attempt_id in self._started or self.stop_requests:
                return
            try:
                self._start(self._server.accept(self._worker_id, attempt_id))
            except (TuneyardError, OSError) as error:
                # If the attempt is still wanted, the next heartbeat lists it again.
                logger.info("Did not start %s: %s", attempt_id, error)

    def _new_supervisor(self, devices: list[int], batch: Batch | None = None) -> SupervisorProcess:
        if isinstance(self._devices, Cluster):
            environment = {}  # Slurm chooses the devices.
        else:
            environment = self._devices.environment(devices) if devices else cpu_only_environment()
        return SupervisorProcess(self._workspace / "attempts", devices, environment, self._home_lock.fileno(), batch)

    def _keep_standby(self, state: WorkerState) -> None:
        """Importing torch and TRL takes most of a start, so a trainer waits ready for the next free device."""
        if self._cluster:
            return
        with self._lock:
            ours = {index for running in self._running.values() for index in running.devices}
            free = [device.index for device in state.devices if not device.occupied and device.index not in ours]
            # On the CPU, the imports would take their time from the job that is running.
            wanted = [] if ours and isinstance(self._devices, CpuSlots) else free[:1]
            if self._standby and not (self._standby.alive and self._standby.devices == wanted):
                self._standby.clean_up()
                self._standby = None
            if wanted and self._standby is None:
                # A standby only saves time, so failing to start one must not end the running jobs.
                with contextlib.suppress(OSError):
                    self._standby = self._new_supervisor(wanted)

    def _start(self, assignment: Assignment) -> None:
        if any(set(assignment.devices) & set(running.devices) for running in self._running.values()):
            # That attempt is only uploading, or else it lost its lease and its trainer is still on the devices.
            self._kill_stale(self._server.heartbeat(self._worker_id, self._state()))
        if self._blocked_devices() & set(assignment.devices):
            raise UnavailableError("A process that could not be killed is still on its devices.")
        if self._standby and self._standby.alive and self._standby.devices == assignment.devices:
            supervisor, self._standby = self._standby, None
        else:
            supervisor = self._new_supervisor(
                assignment.devices, self._cluster.batch_for(assignment) if self._cluster else None
            )
        self._started.add(assignment.attempt_id)
        self._running[assignment.attempt_id] = supervisor
        launch = Launch(
            server_url=self._server.url,
            assignment=assignment,
            home=self._workspace,
            model_folders={model.ref.key: model.path for model in self._folders.scan()},
            stop_seconds=self._config.stop_seconds,
            worker_name=self._config.name,
            interface=self._config.interface,
        )
        supervisor.send(launch)
        logger.info("Started %s (%s) for %s", assignment.attempt_id, assignment.kind, assignment.work_id)

    def _reap(self) -> None:
        for attempt_id in [key for key, supervisor in self._running.items() if not supervisor.alive]:
            self._running.pop(attempt_id).clean_up()
            if self._cluster:
                self._cluster.expect_leftovers()

    def _hand_back(self) -> None:
        self.stop_requests = max(1, self.stop_requests)
        with self._lock:
            self._report_stopping()
            if self._standby:
                self._standby.clean_up()
            if self._running:
                logger.warning("Saving checkpoints and handing jobs back. Interrupt again to stop at once.")
            for running in self._running.values():
                running.hand_back()
            while self._running:
                if self.stop_requests > 1:
                    for running in self._running.values():
                        running.kill()
                time.sleep(_TICK_SECONDS)
                self._reap()
            self._report_stopping()
            if self._cluster:
                self._cluster.cancel_leftovers(self._folders_in_use)

    def _report_stopping(self) -> None:
        """Tells the server, so that it sends no more work here and need not wait for leases to expire."""
        with contextlib.suppress(TuneyardError):
            self._server.heartbeat(self._worker_id, self._state())
