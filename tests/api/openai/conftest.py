import pytest

from tests.support.chats import Talker
from tests.support.server import Caller


@pytest.fixture
def v1(ada):
    return Caller(ada.token, "/v1")


@pytest.fixture
def talker(machine, tiny_model, monkeypatch):
    return Talker(machine, tiny_model, monkeypatch)
