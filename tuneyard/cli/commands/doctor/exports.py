"""llama.cpp: a GGUF export is quantised and checked with it."""

import re
import subprocess
from collections.abc import Iterator

from tuneyard.cli.commands.doctor.checks import Finding
from tuneyard.cli.extras import is_installed
from tuneyard.common.llama_cpp import INSTALL, missing_programs

FIX = f"Only GGUF exports need llama.cpp. {INSTALL}"


def check() -> Iterator[Finding]:
    if not is_installed("worker"):
        yield Finding("skipped", "Exports run on workers, and none is installed.")
    elif missing := missing_programs():
        yield Finding("skipped", f"This machine takes no GGUF exports, since it has no {' or '.join(missing)}.", FIX)
    else:
        done = subprocess.run(["llama-server", "--version"], capture_output=True, text=True, errors="replace")
        if done.returncode == 0 and (version := re.search(r"version: (\S+)", done.stderr + done.stdout)):
            yield Finding("ok", f"llama.cpp {version[1]} is here, for GGUF exports.")
        else:
            yield Finding("failed", f"llama-server does not start: {done.stderr.strip()[-300:]}", FIX)
