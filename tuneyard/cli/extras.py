from importlib.util import find_spec

from tuneyard.spec.errors import UserError

_MARKERS = {"data": ["pyarrow", "transformers"], "server": ["django", "uvicorn"], "worker": ["trl", "pynvml"]}


def require(*extras: str) -> None:
    """The bare package is only the client, so say what to install in place of an ImportError."""
    if any(find_spec(module) is None for extra in extras for module in _MARKERS[extra]):
        names = ",".join(extras)
        raise UserError(f"This command needs more packages. In Tuneyard's folder, run: pip install '.[{names}]'")
