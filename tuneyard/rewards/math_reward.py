"""The `math` reward: 1 for a reply whose final answer equals the row's, else 0."""

import json
import selectors
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO, Any, cast

from tuneyard.rewards.answers import (
    asserted,
    final_part,
    gold_answer,
    marked_answer,
    plain_number,
    plain_words,
    stated_answer,
)
from tuneyard.spec.errors import UnavailableError

CPU_SECONDS = 5.0
# The process ends itself by CPU time, so that a busy machine changes no score. This catches one that is stuck idle.
_WAIT_SECONDS = 120.0
_EXIT_SECONDS = 10.0


class MathReward:
    def __init__(self, cpu_seconds: float = CPU_SECONDS) -> None:
        self._cpu_seconds = cpu_seconds
        self._process: subprocess.Popen[bytes] | None = None
        self._ready = False
        self._lock = threading.RLock()

    def start(self) -> None:
        """Returns at once, so that importing sympy overlaps whatever the caller loads next."""
        with self._lock:
            self._running_process()

    def close(self) -> None:
        with self._lock:
            process, self._process, self._ready = self._process, None, False
            if process is not None:
                process.kill()
                process.communicate()

    def can_read(self, row: dict[str, Any]) -> bool:
        gold = gold_answer(row.get("answer"))
        if plain_number(gold) is not None or plain_words(gold):
            return True
        return bool(gold) and self._judge(gold, None) is True

    def score(self, row: dict[str, Any], reply: str) -> float | None:
        gold, reply = gold_answer(row.get("answer")), final_part(reply)
        if not gold:
            return None
        if expected_words := plain_words(gold):
            return float(expected_words == plain_words(_answer_in(reply).rpartition("\n")[2]))
        reply = asserted(reply)
        if (expected := plain_number(gold)) is not None:
            given = plain_number(_answer_in(reply))
            # Numbers that differ only after the point are left to math-verify, which allows for rounding.
            if given is not None and (given == expected or abs(given - expected) >= 1):
                return float(given == expected)
            gold = f"{expected:f}"
        verdict = self._judge(gold, reply)
        return None if verdict is None else float(verdict)

    def _judge(self, gold: str, reply: str | None) -> bool | None:
        request = json.dumps([gold, reply]).encode() + b"\n"
        with self._lock:
            # A process that something else killed says nothing about this reply, so it gets a second try.
            for _ in range(2):
                process = self._running_process()
                self._ready = self._ready or bool(self._exchange(process, b""))
                if verdict := self._ready and self._exchange(process, request):
                    return json.loads(verdict)
                if process.returncode == -signal.SIGPROF:
                    break
            if process.returncode > 0:
                raise UnavailableError(
                    "The math reward's process does not start. Check that math-verify is installed: "
                    "pip install 'tuneyard[data]'."
                )
        return None

    def _running_process(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self.close()
            command = [sys.executable, "-m", "tuneyard.rewards.math_process", str(self._cpu_seconds)]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        return self._process

    def _exchange(self, process: subprocess.Popen[bytes], request: bytes) -> bytes:
        """The process's next line. Without one it is closed, so that a late line cannot answer the next request."""
        requests, verdicts = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)
        line = b""
        try:
            with suppress(BrokenPipeError), selectors.DefaultSelector() as selector:
                requests.write(request)
                requests.flush()
                selector.register(verdicts, selectors.EVENT_READ)
                if selector.select(_WAIT_SECONDS):
                    line = verdicts.readline()
            if not line:
                # Its own exit status says why it ended, and a kill would replace that.
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_EXIT_SECONDS)
        finally:
            if not line:
                self.close()
        return line


def _answer_in(reply: str) -> str:
    return marked_answer(reply) or stated_answer(reply) or reply
