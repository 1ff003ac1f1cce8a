import json

import pytest

from tests.support.http_server import serving
from tuneyard.client import Client
from tuneyard.spec.errors import UserError
from tuneyard.spec.job import JobSpec


def test_every_setting_that_the_caller_made_is_sent_and_no_default():
    spec = JobSpec(model="tiny", datasets=["a"], tracking={"wandb": {"api_key": "hush"}})
    spec.training.epochs = 3
    sent = []

    def respond(method, path, headers, body):
        sent.append(json.loads(body))
        return 200, {"Content-Type": "application/json"}, b"{}"

    with serving(respond) as port:
        Client(f"http://127.0.0.1:{port}", "key").preflight(spec, training={"seed": 1})

    given = {"model": "tiny", "datasets": ["a"], "tracking": {"wandb": {"api_key": "hush"}}}
    assert sent == [given | {"training": {"epochs": 3, "seed": 1}}]


@pytest.mark.parametrize(("url", "key"), [("http://127.0.0.1:port", "key"), ("http://127.0.0.1:1", "ty_…abcd")])
def test_a_mistyped_address_or_key_is_named(url, key):
    with pytest.raises(UserError, match=r"server address|API key"):
        Client(url, key)
