"""The `math` reward: 1 for a reply whose final answer equals the row's, else 0."""

import json
import selectors
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from tuneyard.rewards.answers import final_part, marked_answer, plain_number
from tuneyard.spec.errors import UnavailableError

CPU_SECONDS = 5.0
# The process ends itself by CPU time, so that a busy machine changes no score. This catches one that is stuck idle.
_WAIT_SECONDS = 120.0


class MathReward:
    def __init__(self, cpu_seconds: float = CPU_SECONDS) -> None:
        self._cpu_seconds = cpu_seconds
        self._process: subprocess.Popen[bytes] | None = None
        self._ready = False
        self._lock = threading.RLock()

    def start(self) -> None:
        """Returns at once, so that importing sympy overlaps whatever the caller loads next."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self.close()
                command = [sys.executable, "-m", "tuneyard.rewards.math_process", str(self._cpu_seconds)]
                self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def close(self) -> None:
        with self._lock:
            process, self._process, self._ready = self._process, None, False
            if process is not None:
                with suppress(BrokenPipeError), process:
                    process.kill()

    def can_read(self, row: dict[str, Any]) -> bool:
        gold = _gold(row)
        return bool(gold) and (plain_number(gold) is not None or self._judge(gold, None) is True)

    def score(self, row: dict[str, Any], reply: str) -> float | None:
        gold, reply = _gold(row), final_part(reply)
        if not gold:
            return None
        expected, given = plain_number(gold), plain_number(marked_answer(reply) or reply)
        # Decimals that differ are left to math-verify, which allows for rounding.
        if expected is not None and given is not None and (expected == given or abs(expected - given) >= 1):
            return float(expected == given)
        verdict = self._judge(gold, reply)
        return None if verdict is None else float(verdict)

    def _judge(self, gold: str, reply: str | None) -> bool | None:
        with self._lock:
            self.start()
            if not self._ready and not self._exchange(b""):
                raise UnavailableError(
                    "The math reward's process did not start. Check that math-verify is installed: "
                    "pip install 'tuneyard[data]'."
                )
            self._ready = True
            verdict = self._exchange(json.dumps([gold, reply]).encode() + b"\n")
            return json.loads(verdict) if verdict else None

    def _exchange(self, request: bytes) -> bytes:
        """The process's next line. Without one it is closed, so that a late line cannot answer the next request."""
        process = self._process
        assert process is not None
        assert process.stdin is not None
        assert process.stdout is not None
        line = b""
        try:
            with suppress(BrokenPipeError), selectors.DefaultSelector() as selector:
                process.stdin.write(request)
                process.stdin.flush()
                selector.register(process.stdout, selectors.EVENT_READ)
                if selector.select(_WAIT_SECONDS):
                    line = process.stdout.readline()
        finally:
            if not line:
                self.close()
        return line


def _gold(row: dict[str, Any]) -> str:
    text = "" if row.get("answer") is None else final_part(str(row["answer"]))
    return marked_answer(text) or text
