"""Imports every module of the named parts of Tuneyard, and finds every library that their functions import later."""

import ast
import importlib
import os
import sys
from importlib.util import find_spec
from pathlib import Path

import tuneyard

# Used only where they are installed, or only by the type checker.
OPTIONAL = {"IPython", "mypy_boto3_s3", "vllm"}
PACKAGE = Path(tuneyard.__file__).parent


def libraries(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def main(parts):
    assert PACKAGE.is_relative_to(sys.prefix), f"{PACKAGE} is not the installed package"
    if "platform" in parts:
        import django

        os.environ |= {"DJANGO_SETTINGS_MODULE": "tuneyard.platform.settings", "TUNEYARD_SECRET_KEY": "unused"}
        django.setup()
    for file in (file for part in parts for file in (PACKAGE / part).rglob("*.py")):
        missing = {name for name in set(libraries(file)) - OPTIONAL if find_spec(name) is None}
        assert not missing, f"{file} imports {missing}, which the extra does not install"
        if file.stem not in ("__main__", "__init__"):
            importlib.import_module(".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts))


main(sys.argv[1:])
