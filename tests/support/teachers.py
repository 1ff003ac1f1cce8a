"""An OpenAI-style server on loopback, to stand in for a teacher."""

import json
import threading
import time
from contextlib import contextmanager

from tests.support.http_server import serving
from tuneyard.common.addresses import AddressPolicy

KEY = "sk-teacher-secret"


class Teacher:
    """`answer(question)` gives a reply's text, a choice, or a whole response as (status, headers, body)."""

    def __init__(self, answer):
        self.answer, self.key, self.received, self.times = answer, KEY, [], []
        self.trouble = None
        """A whole response that every request gets."""
        self._lock = threading.Lock()

    @property
    def questions(self):
        return [body["messages"][-1]["content"] for body in self.received]

    def fail_after(self, count, response):
        answer = self.answer

        def answering(question):
            self.trouble = response if len(self.received) == count else None
            return answer(question)

        self.answer = answering

    def __call__(self, method, path, headers, body):
        if path != "/v1/chat/completions":
            return 404, {}, b"Not found"
        if (sent := headers.get("Authorization")) != f"Bearer {self.key}":
            return 401, {}, json.dumps({"error": {"message": f"Wrong key: {sent}"}}).encode()
        asked = json.loads(body)
        with self._lock:
            if self.trouble:
                return self.trouble
            if (question := asked["messages"][-1]["content"]) == "Say OK.":
                said = "OK"
            else:
                self.received.append(asked)
                self.times.append(time.monotonic())
                said = self.answer(question)
        if isinstance(said, tuple):
            return said
        choice = {"message": {"role": "assistant", "content": said}} if isinstance(said, str) else said
        return (
            200,
            {},
            json.dumps({"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}).encode(),
        )


@contextmanager
def teaching(settings=None, answer=str.upper):
    """With Django's `settings`, the address policy allows it. `spec` has what a distillation needs to name it."""
    teacher = Teacher(answer)
    with serving(teacher) as port:
        teacher.port = port
        teacher.spec = {"model": "big", "url": f"http://127.0.0.1:{port}/v1", "api_key": KEY}
        if settings:
            settings.ADDRESS_POLICY = AddressPolicy(allowed=(f"127.0.0.1:{port}",))
        yield teacher
