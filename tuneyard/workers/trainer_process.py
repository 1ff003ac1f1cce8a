"""The trainer as its supervisor sees it: a process group, an event file and some output."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from tuneyard.spec.events import Event, Failure
from tuneyard.spec.workfolder import SUPERVISED_VARIABLE, WorkFolder

_POLL_SECONDS = 0.05
_LINE_BYTES = 16_384


def _command(folder: WorkFolder, ranks: int) -> list[str]:
    program = ["-m", "tuneyard.training", str(folder.root)]
    if ranks == 1:
        return [sys.executable, *program]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    rendezvous = ["--master-addr", "127.0.0.1", "--master-port", str(port)]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks), *rendezvous, *program]


class TrainerProcess:
    def __init__(
        self, folder: WorkFolder, ranks: int, environment: dict[str, str], on_output: Callable[[str], None]
    ) -> None:
        self._folder = folder
        self._last_lines: deque[str] = deque(maxlen=60)
        folder.events.touch()
        self._process = subprocess.Popen(
            _command(folder, ranks),
            cwd=folder.root,
            env=os.environ
            | environment
            | {SUPERVISED_VARIABLE: "1", "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"},
            stdin=subprocess.PIPE,  # Never written to: its end tells every rank that we have died.
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read_output, args=[on_output], name="output", daemon=True)
        self._reader.start()

    def _read_output(self, on_output: Callable[[str], None]) -> None:
        assert self._process.stdout is not None
        while raw := self._process.stdout.readline(_LINE_BYTES):
            # A progress bar redraws itself after a carriage return; its last state is the line.
            if line := raw.decode(errors="replace").rstrip().rpartition("\r")[2]:
                self._last_lines.append(line)
                on_output(line)

    def events(self) -> Iterator[Event]:
        """Each event as it is written, until the trainer has exited."""
        with self._folder.events.open("rb") as file:
            while True:
                exited = self._process.poll() is not None
                while (line := file.readline()).endswith(b"\n"):
                    yield Event.model_validate_json(line)
                file.seek(-len(line), os.SEEK_CUR)
                if exited:
                    break
                time.sleep(_POLL_SECONDS)
        self.kill()
        self._reader.join(timeout=2)

    def request_stop(self) -> None:
        self._folder.stop_request.touch()

    def kill(self) -> None:
        # torchrun gives each rank a group of its own; those end when the pipe does.
        assert self._process.stdin is not None
        self._process.stdin.close()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def death(self) -> Failure:
        """For a trainer that exited without saying why."""
        code = self._process.returncode
        if code == -signal.SIGKILL:
            message = (
                "The trainer was killed, most likely because the machine ran out of memory. "
                "If it happens again, lower training.max_tokens or choose a smaller model."
            )
        else:
            how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
            message = f"The trainer crashed with {how}. Its last output may say why; check the worker's drivers."
        return Failure(code="trainer_died", message=message, traceback="\n".join(self._last_lines) or None, retry=True)
