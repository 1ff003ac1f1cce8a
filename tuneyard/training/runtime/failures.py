"""Turns an exception into a Failure that says what happened and what to do."""

import errno
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from tuneyard.common.errors import TuneyardError, UnavailableError
from tuneyard.spec.events import DISK_FULL, Failure, PassLayout
from tuneyard.spec.members import MEMBER_LOST
from tuneyard.training.runtime.process import machine_count

# Libraries written in C++ or Rust report these faults as general errors, with only their text to go by.
MEMORY_TEXTS = ("out of memory", "can't allocate memory", "cannot allocate memory", "std::bad_alloc", "alloc_failed")
DISK_TEXTS = ("no space left on device", "disk quota exceeded", "file write failed", "unexpected pos ")
LOST_RANK_TEXTS = ("connection closed by peer", "connection reset by peer", "remote process exited")
DEVICE_TEXTS = ("cuda error", "cublas_status_", "cudnn_status_", "nccl error")
# Of a mount that is away for a moment, or a machine that is short of something.
MACHINE_ERRNOS = {errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.EMFILE, errno.ENFILE, errno.EAGAIN}
MACHINE_TEXTS = (*(os.strerror(number).lower() for number in MACHINE_ERRNOS), "can't start new thread")
# By name, so that a failure to import torch can be explained too.
DEVICE_ERRORS = {"AcceleratorError", "DistError"}
# What this worker lacks, another may have.
WORKER_LACKS = {"no_sandbox", "engine_missing", "no_gpu"}
_MACHINE_FAULTS = {MEMBER_LOST, "out_of_memory", "disk_full", "device_failed", "machine_failed"}


class RestartSmallerError(Exception):
    def __init__(self, layout: PassLayout) -> None:
        self.layout = layout


class UnusableCheckpointError(Exception):
    def __init__(self, step: int) -> None:
        self.step = step


@contextmanager
def loading_checkpoint(step: int) -> Iterator[None]:
    """A file can match its hash and still be of no use, if it was damaged before it was hashed."""
    try:
        yield
    except Exception as error:
        is_the_workers = any(isinstance(cause, ImportError | PermissionError) for cause in _causes(error))
        if is_the_workers or _diagnose(error)[0] in _MACHINE_FAULTS:
            raise
        raise UnusableCheckpointError(step) from error


def explain(error: BaseException) -> Failure:
    if isinstance(error, UnusableCheckpointError):
        cause = error.__cause__ or error
        message = _printable(f"The checkpoint of step {error.step} could not be loaded ({summary_of(cause)}).")
        unusable = {"code": "checkpoint_unusable", "message": message, "retry": True, "unusable_step": error.step}
        return explain(error.__cause__ or ValueError()).model_copy(update=unusable)
    if isinstance(error, RestartSmallerError):
        message = "One of the job's devices ran out of memory. The next attempt takes smaller passes."
        return explain(error.__cause__ or MemoryError()).model_copy(
            update={"message": message, "retry": True, "next_layout": error.layout}
        )
    code, message, retry = _diagnose(error)
    details = "".join(traceback.format_exception(error))
    return Failure(code=code, message=_printable(message), traceback=_printable(details), retry=retry)


def is_out_of_memory(error: BaseException) -> bool:
    """Also as cuBLAS, Triton and the CPU's allocator report it, and inside another error."""
    causes = list(_causes(error))
    kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    return bool(kinds & {"MemoryError", "OutOfMemoryError"}) or any(sign in _text(causes) for sign in MEMORY_TEXTS)


def _text(causes: list[BaseException]) -> str:
    return " ".join(str(cause) for cause in causes if not isinstance(cause, TuneyardError)).lower()


def _diagnose(error: BaseException) -> tuple[str, str, bool]:
    causes = list(_causes(error))
    kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    text = _text(causes)
    numbers = {cause.errno for cause in causes if isinstance(cause, OSError)}
    summary = summary_of(error)

    if is_out_of_memory(error):
        return (
            "out_of_memory",
            "The job ran out of memory. Lower training.max_tokens (for GRPO, also grpo.max_completion_tokens), "
            "or choose a smaller model or a GPU with more memory.",
            False,
        )
    if numbers & {errno.ENOSPC, errno.EDQUOT} or any(sign in text for sign in DISK_TEXTS):
        return DISK_FULL.code, DISK_FULL.message, DISK_FULL.retry
    # Before our own errors, one of which may have taken this for a fault in the model's files.
    if numbers & MACHINE_ERRNOS or any(sign in text for sign in MACHINE_TEXTS):
        fix = "If it recurs, have the worker's disks, mounts and limits checked."
        return "machine_failed", f"The worker's machine failed the trainer ({summary_of(causes[-1])}). {fix}", True
    if any(map(_is_from_tritons_compiler, causes)):
        fix = "Have the operator install a C compiler and Python's headers, such as gcc and python3-dev."
        return "no_compiler", f"Triton could not build the GPU's kernels on this worker ({summary}). {fix}", True
    if isinstance(error, TuneyardError):
        return error.code, error.message, isinstance(error, UnavailableError) or error.code in WORKER_LACKS
    if machine_count() > 1 and any(sign in text for sign in LOST_RANK_TEXTS):
        fix = "If it recurs, have the workers' memory and network checked."
        return MEMBER_LOST, f"Another of the job's processes died, or the link to it broke. {fix}", True
    if kinds & DEVICE_ERRORS or any(sign in text for sign in LOST_RANK_TEXTS + DEVICE_TEXTS):
        return (
            "device_failed",
            f"A device, or one of the job's processes, failed ({summary}). If it recurs, have the worker checked.",
            True,
        )
    return (
        "trainer_error",
        f"The trainer stopped on an unexpected error ({summary}). Report it with the traceback.",
        False,
    )


def summary_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0].rstrip(". ")[:300]


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _is_from_tritons_compiler(error: BaseException) -> bool:
    """Triton raises only general errors, for a missing compiler and for a missing header alike."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(file.endswith("triton/runtime/build.py") for file in files)


def _printable(text: str) -> str:
    """A path can hold half of a surrogate pair, which JSON cannot."""
    return text.encode(errors="backslashreplace").decode()
