"""Starts a process for a user's or a model's Python, inside bubblewrap."""

import os
import shutil
import site
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import tuneyard
from tuneyard.common.errors import UserError
from tuneyard.rewards.process import Child, spawn
from tuneyard.rewards.python.syscalls import write_filter
from tuneyard.spec.rewards import UNSANDBOXED_VARIABLE

SCRATCH_BYTES = 64 * 2**20

_PACKAGE = Path(tuneyard.__file__).resolve().parent
_SYSTEM_LIBRARIES = ["/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache", "/usr/share/zoneinfo"]
_ONE_THREAD = ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"]
_PROBE_SECONDS = 60


class NoSandboxError(UserError):
    code = "no_sandbox"


def launch_python(module: str = "tuneyard.rewards.python.child", *words: str, **options: Any) -> Child:
    """The operator's consent is a fallback: a sandbox that works is always used."""
    arguments = ["-m", module, *words]
    try:
        bwrap = _working_bwrap(shutil.which("bwrap"))
    except OSError as error:
        if os.environ.get(UNSANDBOXED_VARIABLE) == "1":
            return spawn(_python(arguments), env=_environment(), cwd="/", stderr=subprocess.DEVNULL, **options)
        raise NoSandboxError(
            f"Python rewards need a sandbox, and this machine has none that works: {str(error).rstrip('.')}. "
            "Use a built-in reward, or ask the operator to install bubblewrap and allow it user namespaces "
            f"(docs/deployment.md). An operator who trusts every user can set {UNSANDBOXED_VARIABLE}=1."
        ) from error
    return _sandboxed(bwrap, arguments, stderr=subprocess.DEVNULL, **options)


@cache
def _working_bwrap(bwrap: str | None) -> str:
    """Only success is remembered, so that mending the machine needs no restart."""
    if bwrap is None:
        raise OSError("bubblewrap is not installed")
    with _sandboxed(bwrap, ["-c", "import tuneyard.rewards.python.child"], stderr=subprocess.PIPE) as probe:
        try:
            complaint = probe.communicate(timeout=_PROBE_SECONDS)[1].decode(errors="replace").strip()
        except subprocess.TimeoutExpired:
            probe.kill()
            raise OSError(f"bubblewrap did not start in {_PROBE_SECONDS} s") from None
    if probe.returncode:
        raise OSError(complaint[-300:] or f"bubblewrap ended with status {probe.returncode}")
    return bwrap


def _sandboxed(bwrap: str, arguments: list[str], pass_fds: Sequence[int] = (), **options: Any) -> Child:
    # Not whole prefixes: data may lie in a project folder that is also a virtual environment, or under /usr/local.
    libraries = [str(Path(sys.base_prefix, name)) for name in {"lib", sys.platlibdir}]
    visible = [*_SYSTEM_LIBRARIES, *libraries, *site.getsitepackages(), str(_PACKAGE), _python([])[0]]
    with tempfile.TemporaryFile() as syscall_filter:
        write_filter(syscall_filter)
        syscall_filter.seek(0)
        command = [
            *(bwrap, "--unshare-all", "--unshare-user", "--die-with-parent", "--hostname", "sandbox"),
            *("--uid", "65534", "--gid", "65534", "--cap-drop", "ALL", "--seccomp", str(syscall_filter.fileno())),
            *(*_scratch(bwrap), "--chdir", "/tmp"),
            *(word for path in dict.fromkeys(visible) for word in ("--ro-bind-try", path, path)),
            # There is no /proc: it tells of the host, and Docker would have to unmask its own to allow one.
            *("--dev", "/dev", "--remount-ro", "/dev", "--remount-ro", "/"),
            *_python(arguments),
        ]
        return spawn(command, env=_environment(), pass_fds=[syscall_filter.fileno(), *pass_fds], **options)


@cache
def _scratch(bwrap: str) -> tuple[str, ...]:
    """Before version 0.7, as on Ubuntu 22.04, a tmpfs has no limit but the memory. There /tmp stays read-only."""
    can_limit = b"--size" in subprocess.run([bwrap, "--help"], capture_output=True).stdout
    return ("--size", str(SCRATCH_BYTES), "--tmpfs", "/tmp") if can_limit else ("--dir", "/tmp")


def _python(arguments: list[str]) -> list[str]:
    """Without `site`, since .pth files name folders that are not in the sandbox."""
    return [str(Path(sys.executable).resolve()), "-S", "-P", "-B", *arguments]


def _environment() -> dict[str, str]:
    return dict.fromkeys(_ONE_THREAD, "1") | {
        "PYTHONHOME": sys.base_prefix,
        "PYTHONPATH": os.pathsep.join([str(_PACKAGE.parent), *site.getsitepackages()]),
        "PYTHONHASHSEED": "0",
        "PYTHONUTF8": "1",
        "HOME": "/tmp",
    }
