import subprocess
import sys

HELP_THEN_IMPORTS = """
import sys
from tuneyard.cli.main import app
app(["--help"], standalone_mode=False)
slow = {"pydantic", "httpx", "ruamel", "django", "torch"}
print("imported:", *slow & sys.modules.keys())
"""


def test_the_help_imports_nothing_that_is_slow_to_load():
    output = subprocess.check_output([sys.executable, "-c", HELP_THEN_IMPORTS], text=True)

    assert "train" in output
    assert output.endswith("imported:\n")
