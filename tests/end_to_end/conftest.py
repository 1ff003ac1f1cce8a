from contextlib import ExitStack

import pytest

from tests.support import services
from tests.support.http_server import serving
from tests.support.hub import Hub
from tests.support.platforms import Embedded, Production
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
    platform = Embedded(folder, tiny_model.parent, devices="cpu:2", HF_ENDPOINT=hub.url, HF_HUB_DISABLE_XET=1)
    try:
        yield platform.start()
    finally:
        platform.program.kill()


@pytest.fixture(scope="module")
def production(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("production")
    compose = services.compose_services(folder)
    with ExitStack() as stack:
        store_port = stack.enter_context(services.seaweedfs(compose["seaweedfs"], folder))
        ports = {
            "postgres:5432": stack.enter_context(services.postgres(compose["postgres"], folder)),
            "redis:6379": stack.enter_context(services.redis(compose["redis"], folder)),
            "fleet-redis:6379": stack.enter_context(services.redis(compose["fleet-redis"], folder)),
            "seaweedfs:8333": store_port,
        }
        addresses = {name: f"127.0.0.1:{port}" for name, port in ports.items()}
        slow_store = SlowStore(store_port)
        allowed = {"TUNEYARD_ALLOWED_ADDRESSES": f"127.0.0.1:{store_port}"}
        settings = {
            "migrate": {"TUNEYARD_S3_WORKER_ENDPOINT": f"http://localhost:{stack.enter_context(serving(slow_store))}"},
            "web": {"TUNEYARD_SIGNED_URL_SECONDS": 4, "TUNEYARD_PART_MIB": 5} | allowed,
            "tasks": allowed,
            "worker-cpu": {"TUNEYARD_MODELS": tiny_model.parent},
        }
        platform = Production(folder, compose, addresses | {"localhost:8333": f"localhost:{store_port}"}, settings)
        platform.slow_store, platform.compose, platform.ports = slow_store, compose, ports
        stack.callback(lambda: [program.kill() for program in platform.programs.values()])
        platform.start()
        yield platform
