import os

import pytest

from tests.support.tiny_model import build_tiny_model

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a model named `tiny`; its parent serves as a `--models` folder."""
    return build_tiny_model(tmp_path_factory.mktemp("models") / "tiny")
