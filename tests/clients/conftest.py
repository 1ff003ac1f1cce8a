"""The `check_*.py` files here run in the clients' own environment. tests/end_to_end/test_training_api.py starts them.

The main suite loads this file too, and so the fixtures import the clients only when used.
"""

import os
from pathlib import Path

import pytest

from tests.support.rest import Rest


@pytest.fixture(scope="session")
def rest():
    return Rest(os.environ["TUNEYARD_URL"], os.environ["TUNEYARD_API_KEY"])


@pytest.fixture(scope="session")
def model_folder():
    return Path(os.environ["MODEL_FOLDER"])


@pytest.fixture(scope="session")
def hpcai_service(rest):
    from tests.clients.connections import connect_hpcai

    return connect_hpcai(rest.url)


@pytest.fixture(scope="session")
def tinker_service(rest):
    from tests.clients.connections import connect_tinker

    with connect_tinker(rest.url) as service:
        yield service


@pytest.fixture(scope="session")
def tinker_rest(rest):
    import tinker

    return tinker.RestClient(base_url=f"{rest.url}/finetunesdk", api_key="tml-" + os.environ["TUNEYARD_API_KEY"])
