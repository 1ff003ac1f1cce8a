"""The trainer as a process: its rank, requests to stop, and its supervisor's death. Needs no torch."""

import ctypes
import os
import signal
import sys
import threading
from types import FrameType

from tuneyard.spec.workfolder import OWN_FOLDERS_VARIABLE, WorkFolder

_PR_SET_PDEATHSIG = 1


def prepare_environment() -> None:
    """Call this before importing the libraries, which read the environment as they load."""
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", WANDB_ERROR_REPORTING="false")
    # Passes differ in length, which would leave the allocator's fixed segments full of gaps.
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def rank_index() -> int:
    return int(os.environ.get("RANK", "0"))


def rank_count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def machine_index() -> int:
    return int(os.environ.get("GROUP_RANK", "0"))


def machine_count() -> int:
    return int(os.environ.get("GROUP_WORLD_SIZE", "1"))


def has_own_folder() -> bool:
    """The job's other machines cannot see this one's files."""
    return OWN_FOLDERS_VARIABLE in os.environ


def keeps_folder() -> bool:
    """This rank is the first of those that use its work folder. It writes the events there, and names the folders."""
    return int(os.environ["LOCAL_RANK"]) == 0 if has_own_folder() else rank_index() == 0


class StopRequestedError(Exception):
    """Ends work that has nothing to save, such as loading or the final evaluation."""


class StopSwitch:
    """This rank's view of a request to stop. Ranks see it at different moments, so they compare before acting."""

    def __init__(self, folder: WorkFolder) -> None:
        self._folder = folder
        self._signalled = False

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        self._signalled = True

    @property
    def requested(self) -> bool:
        return self._signalled or self._folder.stop_request.exists()

    def raise_if_requested(self) -> None:
        if self.requested:
            raise StopRequestedError


def die_with_parent() -> None:
    """Have the kernel kill this process when the thread that started it ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def die_with_supervisor() -> None:
    """Kill this process group when standard input ends, which it does however the supervisor died."""
    # A frozen or stuck process would never run the thread below, and would keep its GPU.
    die_with_parent()
    # The pipe moves to a descriptor that children do not inherit, so that none of them reads from it or waits on it.
    lifeline = os.dup(0)
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)

    def watch() -> None:
        try:
            # Not sys.stdin: a thread blocked there holds a lock that the interpreter needs in order to exit.
            while os.read(lifeline, 4096):
                pass
        finally:
            os.killpg(os.getpgrp(), signal.SIGKILL)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()
