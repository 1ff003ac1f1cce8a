"""A host name whose answer a test controls. It only ever leads to listeners of the test's own, on loopback."""

import socket
from contextlib import contextmanager

NAME, FIRST, SECOND = "store.test", "127.0.0.1", "127.0.0.2"


def point_name(monkeypatch, *answers):
    """Each look-up gets the next answer, and the last one stays."""
    waiting, look_up = list(answers), socket.getaddrinfo

    def answer(host, *arguments, **options):
        if host == NAME:
            host = waiting.pop(0) if len(waiting) > 1 else waiting[0]
        assert host in (FIRST, SECOND)
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", answer)


def use_proxy(monkeypatch, port):
    for name in ("no_proxy", "NO_PROXY", "all_proxy", "ALL_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://{FIRST}:{port}")


@contextmanager
def never_reached(port):
    """Listens at the second address, and fails the test if anything connects."""
    with socket.create_server((SECOND, port)) as listener:
        yield
        listener.setblocking(False)
        try:
            listener.accept()
        except BlockingIOError:
            return
        raise AssertionError(f"Something connected to {SECOND}")
