import contextlib
import socket
import threading
import time

import httpx
import pytest

from tests.support.http_server import serving
from tests.support.names import FIRST, NAME, SECOND, never_reached, point_name, use_proxy
from tuneyard.common.addresses import AddressPolicy, AddressRefusedError
from tuneyard.common.guarded_http import guarded_client

ONLY_FIRST = AddressPolicy(allowed=(f"{FIRST}/32",))


def saying(text):
    return serving(lambda *request: (200, {}, text))


@pytest.mark.parametrize("host", [SECOND, "127.2", "2130706434", "0x7f.0.0.2", f"[::ffff:{SECOND}]"])
def test_no_spelling_of_a_private_address_is_connected_to(host):
    with saying(b"") as port, never_reached(port), pytest.raises(AddressRefusedError, match="ALLOWED_ADDRESSES"):
        guarded_client(ONLY_FIRST).get(f"http://{host}:{port}")


def test_a_name_that_changes_its_answer_is_caught(monkeypatch):
    point_name(monkeypatch, FIRST, SECOND)
    with saying(b"first") as port, never_reached(port):
        assert guarded_client(ONLY_FIRST).get(f"http://{NAME}:{port}").text == "first"

        with pytest.raises(AddressRefusedError):
            guarded_client(ONLY_FIRST).get(f"http://{NAME}:{port}")


def test_a_redirect_is_not_followed():
    with serving(lambda method, path, *rest: (307, {"Location": "/moved"}, b"")) as port:
        assert guarded_client(ONLY_FIRST).get(f"http://{FIRST}:{port}").status_code == 307


def test_only_a_host_that_the_operator_names_goes_through_a_proxy(monkeypatch):
    point_name(monkeypatch, FIRST)
    with saying(b"proxy") as proxy, saying(b"direct") as port:
        use_proxy(monkeypatch, proxy)
        url = f"http://{NAME}:{port}"

        assert guarded_client(AddressPolicy(allowed=(NAME,))).get(url).text == "proxy"
        assert guarded_client(ONLY_FIRST).get(url).text == "direct"
        with pytest.raises(AddressRefusedError):
            guarded_client(AddressPolicy()).get(url)


def test_headers_that_drip_are_given_up_on():
    def drip():
        with contextlib.suppress(OSError), listener.accept()[0] as link:
            for _ in range(100):
                link.sendall(b"HTTP/1.1 102 Processing\r\n\r\n")
                time.sleep(0.05)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=drip, daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"

        with pytest.raises(httpx.ReadTimeout):
            guarded_client(AddressPolicy(allowed=("127.0.0.1",))).get(url, timeout=0.5)
