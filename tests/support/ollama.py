"""A real Ollama on loopback, with a home of its own."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.support.processes import find_program, free_ports, listens
from tests.support.services import Service


class Ollama:
    def __init__(self, home, port):
        self.url, self.program = f"http://127.0.0.1:{port}", find_program("ollama")
        self.environment = {
            "PATH": os.pathsep.join([str(Path(self.program).parent), os.environ["PATH"]]),
            "HOME": str(home),
            "OLLAMA_HOST": self.url,
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_MAX_LOADED_MODELS": "1",
        }

    def shell(self, commands, typed=""):
        """With -e, since `ollama run` would try to pull a model that `ollama create` had failed to make."""
        done = subprocess.run(
            ["sh", "-ec", commands], input=typed, env=self.environment, capture_output=True, text=True, errors="replace"
        )
        assert done.returncode == 0, done.stderr[-2000:]
        return done.stdout

    def create(self, name, folder):
        self.shell(f"ollama create {name} --file {folder}/Modelfile")
        return name

    def ask(self, route, model, most_tokens=1, **body):
        body |= {"model": model, "stream": False, "options": {"num_predict": most_tokens, "num_thread": 1}}
        reply = httpx.post(f"{self.url}/api/{route}", json=body, timeout=300, trust_env=False)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def chat_text(self, model, messages):
        return self.ask("chat", model, messages=messages, _debug_render_only=True)["_debug_info"]["rendered_template"]


@contextmanager
def running_ollama(home):
    [port] = free_ports(1)
    ollama = Ollama(home, port)
    with Service("Ollama", port, lambda: listens(port), [ollama.program, "serve"], home / "log", ollama.environment):
        yield ollama
