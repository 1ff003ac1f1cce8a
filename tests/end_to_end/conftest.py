import os

import pytest

from tests.support import services
from tests.support.http_server import serving
from tests.support.hub import Hub
from tests.support.platforms import Embedded, production_stack
from tests.support.processes import ROOT
from tests.support.slow_store import SlowStore


@pytest.fixture(scope="module")
def hub(tiny_model):
    hub = Hub(tiny_model)
    with serving(hub) as port:
        hub.url = f"http://127.0.0.1:{port}"
        yield hub


@pytest.fixture(scope="module")
def embedded(tmp_path_factory, tiny_model, hub):
    folder = tmp_path_factory.mktemp("embedded")
    settings = {"HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_XET": 1}
    settings["TUNEYARD_ALLOWED_ADDRESSES"] = hub.url.removeprefix("http://")
    settings["PATH"] = os.pathsep.join([os.environ["PATH"], str(ROOT / ".tools/llama.cpp/bin")])
    platform = Embedded(folder, tiny_model.parent, devices="cpu:2", **settings)
    try:
        yield platform.start()
    finally:
        platform.program.kill()


@pytest.fixture(scope="module")
def production(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("production")
    with production_stack(folder, services.compose_services(folder)) as platform:
        store_port = platform.backing["seaweedfs"].port
        platform.slow_store = SlowStore(store_port)
        with serving(platform.slow_store) as proxy_port:
            allowed = {"TUNEYARD_ALLOWED_ADDRESSES": f"127.0.0.1:{store_port}"}
            platform.settings = {
                "migrate": {"TUNEYARD_S3_WORKER_ENDPOINT": f"http://localhost:{proxy_port}"},
                "web": {"TUNEYARD_SIGNED_URL_SECONDS": 4, "TUNEYARD_PART_MIB": 5} | allowed,
                "tasks": allowed,
                "worker-cpu": {"TUNEYARD_MODELS": tiny_model.parent},
            }
            platform.start()
            yield platform
