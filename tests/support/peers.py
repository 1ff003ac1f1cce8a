"""Programs that have an environment of their own, which the Makefile makes."""

import os
from pathlib import Path

import pytest


def python_of(name):
    if not (python := Path(__file__).parents[2] / f".venv-{name}/bin/python").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed; run `make {name}`")
    return python
