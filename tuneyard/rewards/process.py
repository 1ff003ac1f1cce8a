"""The outside of a reward's process: starts it, bounds each wait for it, and replaces it when it is lost."""

import json
import os
import selectors
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, Any, cast

from tuneyard.common.errors import UnavailableError
from tuneyard.rewards.serving import MEMORY_BYTES, OUT_OF_MEMORY_STATUS

Child = subprocess.Popen[bytes]

_EXIT_SECONDS = 5.0


class ScoreError(Exception):
    """A reward gave no score, which is not the same as a wrong answer."""


class ZeroScoreError(ScoreError):
    """A fault that is put down to the reply, which scores 0. The message is kept."""


class WrongReplyError(ZeroScoreError):
    """No fault at all: the reward has worked, and says why the reply scores 0."""


class ProcessLostError(ScoreError):
    pass


class TimedOutError(ProcessLostError):
    pass


def spawn(command: Sequence[str], **options: Any) -> Child:
    """The child gets its own session, so that it can be ended whole, and Ctrl-C lets its parent finish the step."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, bufsize=0, start_new_session=True, **pipes | options)


class RewardProcess:
    """`setup` is the first request of each process. Any thread may call."""

    RESPONSE_BYTES = 2**16
    ANSWER = "score"

    def __init__(
        self, launch: Callable[[], Child], setup: Sequence[Any], *, cpu_seconds: float, load_seconds: float
    ) -> None:
        self._launch, self._setup = launch, setup
        self._cpu_seconds, self._load_seconds = cpu_seconds, load_seconds
        self._child: Child | None = None
        self._is_loaded = False
        self._number = 0
        self._unsent = memoryview(b"")
        self._lock = threading.RLock()

    def start(self) -> None:
        """Returns at once, so that its imports overlap whatever the caller does next."""
        with self._lock:
            if self._child is None:
                self._child = self._launch()
                os.set_blocking(self._pipes()[0], False)
                self._send(self._setup, self._load_seconds)

    def wait_until_loaded(self) -> None:
        with self._lock:
            self.start()
            if not self._is_loaded:
                try:
                    self._receive(self._load_seconds)
                except ScoreError:
                    self.close()
                    raise
                self._is_loaded = True

    def call(self, *arguments: Any, replies: int = 1) -> Any:
        """The time limit grows with the number of `replies`."""
        with self._lock:
            try:
                return self._call(arguments, replies * self._cpu_seconds)
            except TimedOutError:
                raise
            except ProcessLostError:
                # Something else may have killed it, or earlier replies have used up its memory.
                return self._call(arguments, replies * self._cpu_seconds)

    def close(self) -> None:
        with self._lock:
            child, self._child, self._is_loaded = self._child, None, False
            if child is not None:
                with child, suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)

    def _wait_seconds(self, cpu_seconds: float) -> float:
        """The limit is on CPU time, so that a busy machine changes no score. This catches a process that idles."""
        return 4 * cpu_seconds + 2

    def _lost(self, status: int | None) -> Exception:
        how = "It closed its output" if status is None else f"Its process ended with status {status}"
        return ProcessLostError(f"{how} before it gave a {self.ANSWER}.")

    def _call(self, arguments: Sequence[Any], cpu_seconds: float) -> Any:
        self.wait_until_loaded()
        self._send(arguments, cpu_seconds)
        return self._receive(cpu_seconds)

    def _pipes(self) -> tuple[int, int]:
        child = cast(Child, self._child)
        return cast(IO[bytes], child.stdin).fileno(), cast(IO[bytes], child.stdout).fileno()

    def _send(self, arguments: Sequence[Any], cpu_seconds: float) -> None:
        self._number += 1
        self._unsent = memoryview(json.dumps([self._number, cpu_seconds, arguments]).encode() + b"\n")
        self._write_some()

    def _write_some(self) -> None:
        try:
            self._unsent = self._unsent[os.write(self._pipes()[0], self._unsent) :]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            self._unsent = memoryview(b"")

    def _receive(self, cpu_seconds: float) -> Any:
        try:
            value, error = self._parse(self._read_line(cpu_seconds))
        except BaseException:
            # A late response must not answer the next request.
            self.close()
            raise
        if error is not None:
            raise ScoreError(error)
        return value

    def _parse(self, line: bytes) -> tuple[Any, str | None]:
        with suppress(ValueError, RecursionError):
            match json.loads(line):
                case [self._number, value, str() | None as error]:
                    return value, error
        raise ProcessLostError("It wrote to a file descriptor that is not its own.")

    def _read_line(self, cpu_seconds: float) -> bytes:
        requests, responses = self._pipes()
        wait_seconds = self._wait_seconds(cpu_seconds)
        deadline, line = time.monotonic() + wait_seconds, b""
        while b"\n" not in line and len(line) < self.RESPONSE_BYTES:
            with selectors.DefaultSelector() as selector:
                selector.register(responses, selectors.EVENT_READ)
                if self._unsent:
                    selector.register(requests, selectors.EVENT_WRITE)
                ready = [key.fd for key, _ in selector.select(deadline - time.monotonic())]
            if not ready:
                raise TimedOutError(f"It gave no {self.ANSWER} in {wait_seconds:g} s, and was stopped.")
            if requests in ready:
                self._write_some()
            if responses in ready:
                if not (received := os.read(responses, self.RESPONSE_BYTES)):
                    raise self._why_it_ended(cpu_seconds)
                line += received
        return line

    def _why_it_ended(self, cpu_seconds: float) -> Exception:
        child = cast(Child, self._child)
        with suppress(subprocess.TimeoutExpired):
            child.wait(_EXIT_SECONDS)
        # bubblewrap reports a signal as a shell does.
        if child.returncode in (-signal.SIGPROF, 128 + signal.SIGPROF):
            return TimedOutError(f"It used up its {cpu_seconds:g} s of CPU time, and was stopped.")
        if child.returncode == OUT_OF_MEMORY_STATUS:
            return ProcessLostError(f"It needed more than its {MEMORY_BYTES // 2**30} GiB of memory.")
        return self._lost(child.returncode)


class BuiltInProcess(RewardProcess):
    """Runs one of our own modules, which never idles and has no reason to exit."""

    def __init__(self, module: str, *setup: Any, cpu_seconds: float, load_seconds: float) -> None:
        command = [sys.executable, "-m", f"tuneyard.rewards.{module}"]
        super().__init__(lambda: spawn(command), setup, cpu_seconds=cpu_seconds, load_seconds=load_seconds)

    def _wait_seconds(self, cpu_seconds: float) -> float:
        return 120

    def _lost(self, status: int | None) -> Exception:
        if status is None or status < 0 or self._is_loaded:
            return super()._lost(status)
        return UnavailableError(
            "A reward's process does not start. Check that math-verify is installed, as the [data] extra does."
        )
