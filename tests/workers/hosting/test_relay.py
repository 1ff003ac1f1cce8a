"""The relay between a scripted server and a scripted process, over its real socket and HTTP client."""

import hashlib
import json
import queue
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest

from tuneyard.client.worker import AttemptClient
from tuneyard.spec.events import Ended
from tuneyard.spec.workfolder import WorkFolder
from tuneyard.workers.hosting.folders import Folders
from tuneyard.workers.hosting.relay import Relay
from tuneyard.workers.supervisor.transfers import Transfers

PATIENCE = 60
DAMAGED = {"name": "adapter_model.safetensors", "size": 0, "sha256": hashlib.sha256(b"x").hexdigest(), "ticket": "t"}


def sample(id, delivery=1, download=(), **settings):
    operation = {"type": "sample", "prompt": [1], **settings}
    return {"id": id, "delivery": delivery, "operation": operation, "download": list(download)}


def drawn(*tokens, kind="drawn"):
    return {"type": kind, "sequences": [{"tokens": list(tokens), "logprobs": [-1] * len(tokens)}]}


class Scene:
    def __init__(self, folder, stack):
        self.replies, self.polls, self.answers, self.kills = (queue.Queue() for _ in range(4))
        self.answer_statuses = queue.Queue()
        server = AttemptClient("http://tuneyard.invalid", "token")
        server.http = httpx.Client(base_url=server.url, transport=httpx.MockTransport(self._serve))
        trainer = SimpleNamespace(folder=WorkFolder(folder), kill=lambda: self.kills.put(True))
        self.relay = stack.enter_context(Relay(trainer, server, Transfers(server, print), lambda: None))
        self._socket = stack.enter_context(socket.socket(socket.AF_UNIX))
        self._socket.settimeout(PATIENCE)
        self._socket.connect(str(self.relay.address))
        self._lines = stack.enter_context(self._socket.makefile("rb"))
        stack.callback(self.tell)

    def _serve(self, request):
        if request.url.path.endswith("errands"):
            self.polls.put(json.loads(request.content))
            return self.replies.get()
        self.answers.put(json.loads(request.content))
        return httpx.Response(self.answer_statuses.get(timeout=PATIENCE))

    def tell(self, *errands, **changes):
        news = {"version": 1, "wait_seconds": 5, "stall_seconds": 600, "runs": [], "may_stop": False}
        news |= {"errands": errands, "awaited": [errand["id"] for errand in errands]}
        self.replies.put(httpx.Response(200, json=news | changes))

    def request(self):
        line = self._lines.readline()
        return line and json.loads(line)

    def reply(self, id, outcome):
        self._socket.sendall(json.dumps({"id": id, "outcome": outcome}).encode() + b"\n")

    def answered(self, status=204):
        sent = self.answers.get(timeout=PATIENCE)
        self.answer_statuses.put(status)
        return sent


@pytest.fixture
def scene(tmp_path):
    with ExitStack() as stack:
        yield Scene(tmp_path, stack)


def test_polls_and_answers_are_repeated_while_the_server_is_away(scene):
    scene.tell(sample("a", delivery=7))
    scene.replies.put(httpx.Response(503))
    scene.reply(scene.request()["id"], drawn(5, kind="sampled"))

    assert scene.answered(503) == scene.answered()
    polls = [scene.polls.get(timeout=PATIENCE) for _ in range(3)]
    assert [(poll["after"], poll["wait_seconds"]) for poll in polls] == [(0, 0), (7, 5), (7, 0)]


def test_pieces_go_only_to_streams_and_add_up_however_they_are_joined(scene):
    scene.tell(sample("stream", streamed=True), sample("whole", 2))
    assert [scene.request()["operation"]["streamed"] for _ in range(2)] == [True, True]
    for token in range(50):
        scene.reply("stream", drawn(token))
        scene.reply("whole", drawn(token))
    scene.reply("stream", drawn(*range(50), kind="sampled"))

    answers = []
    while not answers or answers[-1]["outcome"]["type"] != "sampled":
        answers += scene.answered()["answers"]

    pieces = answers[:-1]
    assert [token for piece in pieces for token in piece["outcome"]["sequences"][0]["tokens"]] == list(range(50))
    assert [(piece["id"], piece["piece"]) for piece in pieces] == [("stream", n + 1) for n in range(len(pieces))]


def test_the_process_forgets_the_samples_and_runs_that_the_server_has(scene):
    scene.tell(sample("a"), runs=["gone", "staying"])
    scene.tell(runs=["staying"])

    _, abandon, close = (scene.request() for _ in range(3))

    assert (abandon["id"], abandon["operation"]["type"]) == ("a", "abandon")
    assert (close["run"], close["operation"]["type"]) == ("gone", "close")


def test_damaged_weights_never_reach_the_process(scene):
    scene.tell(sample("bad", folder="weights/a", download=[DAMAGED]), sample("good", 2))

    assert "does not match its SHA-256" in scene.answered()["answers"][0]["outcome"]["message"]
    assert scene.request()["id"] == "good"


def test_a_request_to_stop_goes_to_the_server_which_says_when(scene, tmp_path):
    WorkFolder(tmp_path).stop_request.touch()
    assert scene.answered() == {"answers": [], "stopping": True}

    scene.tell(may_stop=True)

    assert not scene.request()
    assert scene.relay.finish(Ended(outcome="succeeded")).outcome == "stopped"


def test_a_process_that_owes_a_reply_and_is_silent_is_killed(scene):
    scene.tell(sample("a"), stall_seconds=0.01)

    assert scene.kills.get(timeout=PATIENCE)
    assert scene.relay.finish(Ended(outcome="failed")).failure.code == "stalled"


def test_a_process_that_never_connects_is_said_not_to_have_loaded_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr("tuneyard.workers.hosting.relay._LOAD_SECONDS", 0)
    kills, server = queue.Queue(), AttemptClient("http://tuneyard.invalid", "token")
    trainer = SimpleNamespace(folder=WorkFolder(tmp_path), kill=lambda: kills.put(True))

    with Relay(trainer, server, Transfers(server, print), lambda: None) as relay:
        assert kills.get(timeout=PATIENCE)

    failure = relay.finish(Ended(outcome="failed")).failure
    assert (failure.code, "had not loaded the model" in failure.message) == ("stalled", True)
    assert "TUNEYARD_STALL_SECONDS" not in failure.message


def test_weights_in_use_and_the_last_few_stay_on_the_disk(tmp_path):
    folders = Folders(tmp_path, None)
    for name in "abcdefg":
        (tmp_path / name).mkdir()
        folders.hold(name)
        if name != "a":
            folders.release(name)

    assert sorted(path.name for path in tmp_path.iterdir()) == list("adefg")


def test_the_process_is_told_once_that_it_serves_an_endpoint(scene):
    scene.tell(serves=True)
    scene.tell(sample("a"), serves=True)

    assert [scene.request()["operation"]["type"] for _ in range(2)] == ["serve", "sample"]
