import os
import subprocess
import sys

HELP_THEN_IMPORTS = """
import sys
from tuneyard.cli.main import app
app(["--help"], standalone_mode=False)
slow = {"pydantic", "httpx", "ruamel", "django", "torch", "orjson", "numpy"}
print("imported:", *slow & sys.modules.keys())
"""


def test_the_help_imports_nothing_that_is_slow_to_load():
    output = subprocess.check_output([sys.executable, "-c", HELP_THEN_IMPORTS], text=True)

    assert "train" in output
    assert output.endswith("imported:\n")


def test_text_that_the_output_cannot_encode_is_escaped(tmp_path):
    (tmp_path / "data").write_text('{"text": "a", "价格": 1}\n', encoding="utf-8")
    command = [sys.executable, "-m", "tuneyard", "data", "check", tmp_path / "data"]

    assert rb"\u4ef7\u683c" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
