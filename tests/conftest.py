import gc
import os
from importlib import import_module
from pathlib import Path

import pytest

from tests.support.environments import build_calling_model
from tests.support.order import Order
from tests.support.processes import find_program, require_sandbox
from tests.support.tiny_model import build_tiny_model

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# The tests' numbers are fp32's, which is the default only without bf16 instructions.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")
# Collecting the tests imports millions of objects, which the garbage collector would walk again and again.
gc.set_threshold(50_000)


def pytest_addoption(parser):
    parser.addoption("--and-skipped", action="store_true", help="count as slow what `make test-bare` last skipped")


def pytest_configure(config):
    config.pluginmanager.register(Order(config))


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session")
def sandbox():
    """For a test that runs a Python reward."""
    require_sandbox()


@pytest.fixture(scope="module")
def llama_cpp():
    """Puts llama.cpp's programs on the PATH, of this process and of those that it starts."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", os.pathsep.join([os.environ["PATH"], str(Path(find_program("llama-server")).parent)]))
        yield


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    from tests.support.ollama import running_ollama

    with running_ollama(tmp_path_factory.mktemp("ollama")) as running:
        yield running


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a model named `tiny`; its parent serves as a `--models` folder."""
    return build_tiny_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def calling_model(tiny_model, tmp_path_factory, sandbox):
    """The folder of a model named `caller`, for `support.environments`."""
    return build_calling_model(tiny_model, tmp_path_factory.mktemp("calling") / "caller")


# The fixtures below import Django only when used, so that the trainer's tests run where it is not installed.


@pytest.fixture(scope="session")
def django_db_modify_db_settings(django_db_modify_db_settings, tmp_path_factory):
    """Under `make test-postgres`, each test process starts its own server."""
    from django.db import connection

    from tests.support import services

    if connection.vendor != "postgresql":
        yield
        return
    with services.plain_postgres(tmp_path_factory.mktemp("postgres")) as server:
        connection.settings_dict["PORT"] = server.port
        yield


@pytest.fixture(scope="session")
def django_db_setup(django_db_setup):
    """A test with real transactions ends by emptying every table, also the one that a migration fills."""
    from django.apps import apps
    from django.db.models.signals import post_migrate

    def fill_again(**_):
        if not apps.get_model("jobs", "GpuType").objects.exists():
            import_module("tuneyard.jobs.migrations.0002_gpu_types").add_gpu_types(apps, None)

    post_migrate.connect(fill_again, sender=apps.get_app_config("jobs"), weak=False)


@pytest.fixture
def home(db, settings, tmp_path):
    """A server with the region `local`, whose store is a folder."""
    from tuneyard.jobs.models import Bucket, Region

    settings.HOME = tmp_path / "home"
    Region.objects.create(name="local", bucket=Bucket.objects.create(kind="folder", name="storage"))
    return settings.HOME


@pytest.fixture
def ada(home):
    from tests.support.server import Member

    return Member("ada")


@pytest.fixture
def machine(home, tiny_model):
    """Two H100s and the model `tiny`."""
    from tests.support.server import Machine

    return Machine(tiny_model.parent)
