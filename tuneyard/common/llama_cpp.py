"""The programs of llama.cpp that a GGUF export runs."""

import shutil

from tuneyard.common.errors import UnavailableError

PROGRAMS = ("llama-quantize", "llama-server", "llama-tokenize")
INSTALL = (
    "Install it with `micromamba create --prefix FOLDER --channel conda-forge 'llama.cpp=*=cpu*'` or "
    "`brew install llama.cpp`, and start the worker with its bin folder on the PATH."
)


def missing_programs() -> list[str]:
    return [name for name in PROGRAMS if not shutil.which(name)]


def require_llama_cpp() -> None:
    if missing := missing_programs():
        cause = f"A GGUF export needs llama.cpp, and this machine has no {' or '.join(missing)}."
        raise UnavailableError(f"{cause} {INSTALL}", code="llama_cpp_missing")
