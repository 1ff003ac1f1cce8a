"""A trainer on this machine: a process group, an event file and some output."""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import cast

from tuneyard.spec.events import Event, Failure, Machine
from tuneyard.spec.members import Rendezvous
from tuneyard.spec.worker import SecretVariable
from tuneyard.spec.workfolder import OFFLINE_RUNS_VARIABLE, OWN_FOLDERS_VARIABLE, SUPERVISED_VARIABLE, WorkFolder
from tuneyard.workers.launchers.base import GrowingFile, Trainer
from tuneyard.workers.machine.killing import kill_tree
from tuneyard.workers.machine.links import free_port
from tuneyard.workers.machine.metrics import sampling

_POLL_SECONDS = 0.05
_LINE_BYTES = 16_384
# torch says this of every address that has no name, and goes on by the address.
_HARMLESS = "[c10d] The hostname of the client socket cannot be retrieved"


def command_on_ranks(ranks: int, module: str, *arguments: str, among: Rendezvous | None = None) -> list[str]:
    """`ranks` is how many run on this machine."""
    program = ["-m", module, *arguments]
    if among:
        first = among.members[0]
        meeting = [f"--master-addr={first.address}", f"--master-port={first.trainer_port}"]
        meeting += [f"--nnodes={len(among.members)}", f"--node-rank={among.machine}"]
    elif ranks > 1:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port('127.0.0.1')}"]
    else:
        return [sys.executable, *program]
    torchrun = [
        sys.executable,
        "-m",
        "tuneyard.training.runtime.exit_with_parent",
        "tuneyard.training.runtime.torchrun",
    ]
    return [*torchrun, f"--nproc-per-node={ranks}", *meeting, *program]


def _member_environment(rendezvous: Rendezvous) -> dict[str, str]:
    interface = rendezvous.members[rendezvous.machine].interface
    # To NCCL, a name without the equals sign is only the start of one.
    settings = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    return settings | ({} if rendezvous.shares_folder else {OWN_FOLDERS_VARIABLE: "1"})


class TrainerProcess(Trainer):
    def __init__(self, folder: WorkFolder, ranks: int, environment: dict[str, str]) -> None:
        """A one-device trainer is started at once, and imports its libraries while it waits for `start`."""
        self.folder = folder
        self._ranks = ranks
        self.device_environment = environment
        self._is_abandoned = False
        self._last_lines: deque[str] = deque(maxlen=60)
        self._process = self._spawn(["--wait"], {}) if ranks == 1 else None

    def _spawn(self, flags: list[str], secrets: Mapping[SecretVariable, str]) -> subprocess.Popen[bytes]:
        settings = {SUPERVISED_VARIABLE: "1", "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
        # Outside `attempts`, because that folder is deleted when the worker starts.
        settings[OFFLINE_RUNS_VARIABLE] = str(self.folder.root.parent.parent / "offline-runs")
        settings |= _member_environment(self.rendezvous) if self.rendezvous else {}
        return subprocess.Popen(
            command_on_ranks(self._ranks, "tuneyard.training", str(self.folder.root), *flags, among=self.rendezvous),
            cwd=self.folder.root.parent,
            env=os.environ | self.device_environment | dict(secrets.items()) | settings,
            stdin=subprocess.PIPE,  # When this pipe closes, every rank knows that we have died.
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,
        )

    def start(self, secrets: Mapping[SecretVariable, str], on_output: Callable[[str], None]) -> None:
        self.folder.events.touch()
        if self.rendezvous:
            self.kill()  # One that stands by has no place among the ranks.
        if not self._wake(secrets):
            self._process = self._spawn([], secrets)
        self._reader = threading.Thread(target=self._read_output, args=[on_output], name="output", daemon=True)
        self._reader.start()

    def sampling_metrics(self, emit: Callable[[Machine], None]) -> contextlib.AbstractContextManager[None]:
        return sampling(emit, self.device_environment)

    def prefer_for_oom_kill(self) -> None:
        """Linux otherwise kills the largest process, which may be another team's training."""
        assert self._process is not None
        with contextlib.suppress(OSError):
            Path(f"/proc/{self._process.pid}/oom_score_adj").write_text("1000")

    def _wake(self, secrets: Mapping[SecretVariable, str]) -> bool:
        if self._process is None or self._process.poll() is not None:
            return False
        assert self._process.stdin is not None
        try:
            self._process.stdin.write(json.dumps(secrets).encode() + b"\n")
        except BrokenPipeError:
            return False
        return True

    def _read_output(self, on_output: Callable[[str], None]) -> None:
        assert self._process is not None
        output = io.BufferedReader(cast(io.RawIOBase, self._process.stdout))
        while raw := output.readline(_LINE_BYTES):
            # A progress bar redraws itself after a carriage return; its last state is the line.
            if (line := raw.decode(errors="replace").rstrip().rpartition("\r")[2]) and _HARMLESS not in line:
                self._last_lines.append(line)
                on_output(line)

    def events(self) -> Iterator[Event]:
        assert self._process is not None
        written = GrowingFile(self.folder.events)
        while True:
            exited = self._is_abandoned or self._process.poll() is not None
            yield from map(Event.model_validate_json, written.new_lines())
            if exited:
                break
            time.sleep(_POLL_SECONDS)
        self.kill()
        self._reader.join(timeout=2)

    def request_stop(self) -> None:
        # This fails only if there is no work folder yet or the disk is full. In both cases nothing can be saved.
        with contextlib.suppress(OSError):
            self.folder.stop_request.touch()

    def kill(self) -> None:
        if self._process is None or self._is_abandoned:
            return
        kill_tree(self._process)
        # If the trainer has already exited, closing its input and killing its group end any children it left.
        assert self._process.stdin is not None
        self._process.stdin.close()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._is_abandoned = self._process.poll() is None

    @property
    def was_killed(self) -> bool:
        return self._process is not None and self._process.returncode == -signal.SIGKILL

    def death(self) -> Failure:
        assert self._process is not None
        code = self._process.returncode
        program = "trainer" if self._ranks else "export"
        if self._is_abandoned:
            message = (
                f"The {program} is stuck in the kernel, and cannot be killed. Check the worker's drivers and mounts."
            )
        elif self.was_killed:
            fix = "lower training.max_tokens or choose a smaller model" if self._ranks else "add a worker with more RAM"
            cause = f"The {program} was killed, most likely because the machine ran out of memory."
            message = f"{cause} If it happens again, {fix}."
        else:
            how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
            message = f"The {program} crashed with {how}. Its last output may say why; check the worker's drivers."
        return Failure(code="trainer_died", message=message, traceback="\n".join(self._last_lines) or None, retry=True)
