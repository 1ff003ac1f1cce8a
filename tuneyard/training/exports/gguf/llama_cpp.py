"""Running llama.cpp's programs, always on the CPU."""

import json
import os
import socket
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, Any

import torch

from tuneyard.common.errors import TuneyardError
from tuneyard.training.runtime.process import die_with_parent

Waiting = Callable[[], None]
"""Called every few seconds while a program works. It may raise, to stop it."""

_MOST_SLOTS = 4
# Each slot has its own keys and values, so long prompts get fewer.
_CACHED_TOKENS = 8192
_WAIT_SECONDS = 5
# Waiting counts as progress, so this is what ends an export whose server hangs.
_SILENCE_SECONDS = 3600


class LlamaCppError(TuneyardError):
    def __init__(self, program: str, said: str) -> None:
        super().__init__(
            f"{program} failed on the GGUF file: {said} If the worker's llama.cpp is older than this model, update it. "
            "Otherwise export the model merged.",
            code="llama_cpp_failed",
        )


def tokenize(vocabulary: Path, text: str) -> list[int] | None:
    """None if this llama.cpp cannot read the file, as when it does not know the pre-tokenizer's name."""
    command = ["llama-tokenize", "--model", str(vocabulary), "--stdin", "--ids", "--no-bos", "--no-escape"]
    done = subprocess.run(command, input=text.encode(), capture_output=True, env=_environment())
    return None if done.returncode else json.loads(done.stdout)


def quantize(source: Path, target: Path, quantization: str, waiting: Waiting) -> None:
    with _started(["llama-quantize", source, target, quantization.upper(), torch.get_num_threads()]) as (process, log):
        while process.poll() is None:
            waiting()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_WAIT_SECONDS)
        if process.returncode:
            raise _failure(process, log)


class Server:
    """A llama-server with one model."""

    def __init__(self, address: str, waiting: Waiting) -> None:
        self._address, self._waiting = address, waiting

    def tokenize(self, text: str, *, add_bos: bool = False) -> list[int]:
        return self.ask("/tokenize", {"content": text, "add_special": add_bos})["tokens"]

    def chat_prompt(self, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None = None) -> list[int]:
        """The ids that /v1/chat/completions would sample after."""
        text = self.ask("/apply-template", {"messages": messages} | ({"tools": tools} if tools else {}))["prompt"]
        return self.tokenize(text, add_bos=True)

    def complete(self, prompts: list[list[int]], most_tokens: int, **settings: Any) -> list[dict[str, Any]]:
        """The likeliest continuations."""
        # With the cache, a reply would depend a little on the prompts before it, and Qwen3.5 can crash on a repeat.
        settings |= {"n_predict": most_tokens, "temperature": 0, "return_tokens": True, "cache_prompt": False}
        # Not `with`, which would wait for the replies after a request to stop. They end with the server.
        threads = ThreadPoolExecutor(_MOST_SLOTS)
        try:
            asked = [threads.submit(self._complete, settings | {"prompt": prompt}) for prompt in prompts]
            while wait(asked, _WAIT_SECONDS).not_done:
                self._waiting()
            return [reply.result() for reply in asked]
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _complete(self, settings: dict[str, Any]) -> dict[str, Any]:
        try:
            return self.ask("/completion", settings)
        except LlamaCppError as error:
            # It answers with this error where the model writes bytes that are no text, so that counts as no reply.
            if "Failed to parse input" not in error.message:
                raise
            return {"tokens": [], "stop_type": "none"}

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        connection = HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.settimeout(_SILENCE_SECONDS)
            connection.sock.connect(self._address)
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
            with connection.getresponse() as response:
                # A reply may end in the middle of a character.
                reply = json.loads(response.read().decode(errors="replace"))
        if "error" in reply:
            raise LlamaCppError("llama-server", f"{' '.join(reply['error']['message'].split())[:300].rstrip('.')}.")
        return reply

    def is_ready(self) -> bool:
        with suppress(OSError, LlamaCppError):
            return bool(self.ask("/health"))
        return False


@contextmanager
def serving(model: Path, context_tokens: int, waiting: Waiting) -> Iterator[Server]:
    slots = min(_MOST_SLOTS, max(1, _CACHED_TOKENS // context_tokens))
    # A socket in a private folder, since the machine's other users could reach a port.
    with TemporaryDirectory() as private:
        address = f"{private}/llama.sock"
        command = ["llama-server", "--model", model, "--host", address, "--offline", "--jinja", "--no-warmup"]
        command += ["--parallel", slots, "--ctx-size", slots * context_tokens, "--threads", torch.get_num_threads()]
        # The GPUs belong to jobs. Repacked weights and cached prompts would take memory that was not planned for.
        command += ["--device", "none", "--fit", "off", "--no-repack", "--cache-ram", 0]
        with _started(command) as (process, log):
            server = Server(address, waiting)
            polls = 0
            while not server.is_ready():
                if (polls := polls + 1) % (20 * _WAIT_SECONDS) == 0:
                    waiting()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.05)
                    raise _failure(process, log)
            try:
                yield server
            except TimeoutError:
                raise LlamaCppError("llama-server", "it wrote no whole reply in an hour.") from None
            except ConnectionError:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_WAIT_SECONDS)
                raise _failure(process, log) from None


@contextmanager
def _started(command: list[Any]) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
    with TemporaryFile() as log:
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=_environment(),
            preexec_fn=die_with_parent,
        )
        try:
            yield process, log
        finally:
            process.kill()
            process.wait()


def _failure(process: subprocess.Popen[bytes], log: IO[bytes]) -> LlamaCppError:
    log.seek(0)
    lines = log.read().decode(errors="replace").splitlines()
    cause = next((line for line in lines if any(word in line for word in ("error", "failed", "ASSERT"))), None)
    said = cause.strip()[:300].rstrip(".") if cause else f"it ended with the status {process.returncode}"
    return LlamaCppError(str(process.args[0]), f"{said}.")  # type: ignore[index]


def _environment() -> dict[str, str]:
    """llama.cpp reads its options from variables too, and has no use for the user's token."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("LLAMA_", "HF_"))}
    return kept | {"CUDA_VISIBLE_DEVICES": "", "GGML_VK_VISIBLE_DEVICES": ""}
