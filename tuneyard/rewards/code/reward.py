"""The `code` reward. Every reply, and every run of a whole program, has a sandbox of its own."""

import json
import math
import os
import re
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile
from typing import IO, Any, cast

from tuneyard.rewards.base import RewardFunction, Row
from tuneyard.rewards.code.row_tests import Asserts, Calls, Runs, tests_of
from tuneyard.rewards.process import Child, ScoreError, WrongReplyError
from tuneyard.rewards.python.sandbox import launch_python
from tuneyard.rewards.reply import Reply
from tuneyard.spec.rewards import CodeReward

_BLOCK = re.compile(r"^[ \t]*```[ \t]*(\w*)[^\n]*\n(.*?)(?:```|\Z)", re.DOTALL | re.MULTILINE)
_DECIMAL = re.compile(r"-?\d+\.\d+")
_MOST_AT_A_TIME = 16


class Code(RewardFunction):
    def __init__(self, settings: CodeReward) -> None:
        self._seconds = settings.seconds
        # The limit is on CPU time, so that a busy machine changes no score. This one catches code that idles.
        self._wait_seconds = 4 * settings.seconds + 5
        self.at_a_time = min(_MOST_AT_A_TIME, os.cpu_count() or 1)

    def needs(self) -> list[str]:
        return ["row.tests"]

    def why_unreadable(self, row: Row) -> str | None:
        try:
            tests_of(row)
        except ValueError as reason:
            return f"{reason}."
        return None

    def start(self) -> None:
        """Without this, a sandbox that cannot run Python would give every reply 0."""
        try:
            self._test("def one(): return 1", Asserts("assert one() == 1"), "")
        except WrongReplyError as error:
            raise ScoreError(f"Code that is right fails in this machine's sandbox. {error}") from None

    def score(self, row: Row, reply: Reply) -> float:
        tests = tests_of(row)
        code = _code_in(reply, is_program=isinstance(tests, Runs))
        if isinstance(tests, Runs):
            for number, (given, wanted) in enumerate(tests.cases, 1):
                if not _is_same(printed := self._printed(code, given, number), wanted):
                    raise WrongReplyError(
                        f"Test {number} wants {wanted!r:.100}, and the code printed {printed!r:.100}."
                    )
        else:
            stub = _stub_in(row, tests.entry_point) if isinstance(tests, Asserts) else ""
            self._test(f"{stub}\n{code}" if stub else code, tests, stub)
        return 1.0

    def _printed(self, code: str, given: str, number: int) -> str:
        # Files, since contest code often asks for the size of its input.
        with _file_of(given.encode(errors="replace")) as stdin, TemporaryFile() as stdout:
            with self._running("candidate", {"code": code, "is_program": True}, stdin=stdin, stdout=stdout) as child:
                if status := self._waited_for(child):
                    raise WrongReplyError(f"In test {number}, the code {self._how_it_ended(status)}.")
            stdout.seek(0)
            return stdout.read().decode(errors="replace")

    def _test(self, code: str, tests: Asserts | Calls, stub: str) -> None:
        if isinstance(tests, Asserts):
            task: dict[str, Any] = {"source": tests.source, "entry_point": tests.entry_point, "cases": []}
        else:
            task = {"source": "", "entry_point": tests.function, "cases": tests.cases}
        with self._running("candidate", {"code": code, "is_program": False}) as candidate:
            pipes = {
                "to": cast(IO[bytes], candidate.stdin).fileno(),
                "from": cast(IO[bytes], candidate.stdout).fileno(),
            }
            with self._running("tester", task | pipes | {"stub": stub}, pass_fds=list(pipes.values())) as tester:
                status = self._waited_for(tester)
                said = cast(IO[bytes], tester.stdout).read(2**14)
            match json.loads(said or "null"):
                case "passed", _:
                    return
                case "broken", reason:
                    raise ScoreError(reason)
                case "failed", reason:
                    raise WrongReplyError(reason)
                case "ended", _:
                    with suppress(subprocess.TimeoutExpired):
                        status = candidate.wait(1)
            raise WrongReplyError(f"The code {self._how_it_ended(status)} before the tests' end.")

    @contextmanager
    def _running(self, module: str, task: dict[str, Any], **options: Any) -> Iterator[Child]:
        with _file_of(json.dumps(task | {"seconds": self._seconds}).encode()) as file:
            options["pass_fds"] = [*options.get("pass_fds", ()), file.fileno()]
            child = launch_python(f"tuneyard.rewards.code.{module}", str(file.fileno()), **options)
        with child:
            try:
                yield child
            finally:
                if child.poll() is None:
                    os.killpg(child.pid, signal.SIGKILL)

    def _waited_for(self, child: Child) -> int:
        try:
            return child.wait(self._wait_seconds)
        except subprocess.TimeoutExpired:
            raise WrongReplyError(f"The code had not finished after {self._wait_seconds} s.") from None

    def _how_it_ended(self, status: int) -> str:
        # bubblewrap reports a signal as a shell does.
        if status in (-signal.SIGKILL, 128 + signal.SIGKILL, -signal.SIGXCPU, 128 + signal.SIGXCPU):
            return f"used up its {self._seconds} s of CPU time"
        return "crashed" if status else "exited"


def _code_in(reply: Reply, *, is_program: bool) -> str:
    """The last block of Python, but not an example of its use that follows a function."""
    blocks = [
        code for language, code in _BLOCK.findall(reply.content) if language.lower() in ("", "py", "python", "python3")
    ]
    marks = ("input", "stdin", "open(0") if is_program else ("def ", "class ")
    telling = [code for code in blocks if any(mark in code for mark in marks)]
    return str((telling or blocks or [reply.final if "<answer>" in reply.text else reply.content])[-1])


def _stub_in(row: Row, entry_point: str) -> str:
    """HumanEval's prompt: imports, helpers and the function's head, which a reply may go on from."""
    prompt = row.get("prompt")
    text = str(prompt[-1]["content"] if isinstance(prompt, list) and prompt else prompt)
    is_python = re.match(r"\s*(?:from|import|def) ", text) and text.rstrip().endswith(('"""', "'''"))
    return text if is_python and f"def {entry_point}(" in text else ""


def _is_same(printed: str, wanted: str) -> bool:
    ours, theirs = ([line.split() for line in text.splitlines() if line.strip()] for text in (printed, wanted))
    return list(map(len, ours)) == list(map(len, theirs)) and all(map(_is_same_word, printed.split(), wanted.split()))


def _is_same_word(printed: str, wanted: str) -> bool:
    with suppress(ValueError):
        if _DECIMAL.fullmatch(wanted):
            return math.isclose(float(printed), float(wanted), rel_tol=1e-6, abs_tol=1e-6)
    return printed == wanted


@contextmanager
def _file_of(content: bytes) -> Iterator[IO[bytes]]:
    with TemporaryFile() as file:
        file.write(content)
        file.seek(0)
        yield file
