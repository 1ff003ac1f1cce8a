"""The trainer's own check, on the first free device that a worker would use."""

import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from tuneyard.cli.commands.doctor.checks import Finding
from tuneyard.cli.commands.doctor.gpus import why_not_here

# Past the check's own longest limit, so that it names the part that hung.
SECONDS = 930
FIX = "Run `python -m tuneyard.training.check` with the part's name, which shows the whole error, and report that."


def check(wanted: str) -> Iterator[Finding]:
    if reason := why_not_here("training"):
        yield Finding("skipped", reason)
        return
    from tuneyard.workers.environment import without_credentials
    from tuneyard.workers.machine.devices import CpuSlots, find_devices

    devices = find_devices(wanted)
    if not (free := [device.index for device in devices.list_devices(set()) if not device.occupied]):
        yield Finding("failed", "No device is free and sound.", "Drain the worker, and see `tuneyard doctor gpus`.")
        return
    command = [sys.executable, "-m", "tuneyard.training.runtime.exit_with_parent", "tuneyard.training.check"]
    command += ["--cpu"] * isinstance(devices, CpuSlots)
    environment = without_credentials(os.environ) | devices.environment(free[:1])
    has_failed = False
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, errors="replace") as process:
        for line in process.stdout or []:
            words: list[Any] = line.split(maxsplit=2)
            status, part, message = words
            has_failed |= status == "failed"
            yield Finding(status, f"{part}: {message.strip()}", FIX if status == "failed" else None)
    if process.returncode and not has_failed:
        yield Finding("failed", f"The check ended with exit code {process.returncode}.", FIX)
