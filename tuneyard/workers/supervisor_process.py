"""A supervisor as its worker sees it. One may be started before its attempt is known, to have a trainer ready."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

from tuneyard.spec.base import Message
from tuneyard.workers.attempt import Placement
from tuneyard.workers.environment import without_credentials

_QUIET_HUB = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class SupervisorProcess:
    def __init__(self, parent_folder: Path, devices: list[int], environment: dict[str, str], home_lock: int) -> None:
        self.devices = devices
        self._work_folder = parent_folder / secrets.token_hex(8)
        parent_folder.mkdir(exist_ok=True)
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tuneyard.workers.supervisor"],
            env=without_credentials(os.environ) | _QUIET_HUB,
            stdin=subprocess.PIPE,
            pass_fds=[home_lock],
            start_new_session=True,
        )
        self.send(Placement(work_folder=self._work_folder, device_environment=environment, ranks=len(devices)))

    def send(self, message: Message) -> None:
        assert self._process.stdin is not None
        self._process.stdin.write(message.model_dump_json().encode() + b"\n")
        self._process.stdin.flush()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def hand_back(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.close()

    def kill(self) -> None:
        self._process.kill()

    def clear_away(self) -> None:
        """For one that has exited, or a spare, which exits at once."""
        self.hand_back()
        self._process.wait()
        shutil.rmtree(self._work_folder, ignore_errors=True)
