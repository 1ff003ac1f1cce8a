"""Telling the user how to load what a command has saved."""

import re
import shlex
from pathlib import Path

from tuneyard.cli.output import echo_err


def warn_of_precision(folder: Path) -> None:
    """Warns if a loader's default precision would round a job's result."""
    from tuneyard.spec.load_commands import MODEL_CONFIG, NEEDS_FP32, commands_for

    if (config := folder / MODEL_CONFIG).is_file():
        commands = commands_for(config.name, config.read_bytes(), str(folder))
        if commands.needs_fp32:
            echo_err(f"warning: {NEEDS_FP32}", f"  {commands.vllm or commands.why_not_vllm}")


def print_usage(folder: Path) -> None:
    """Prints the Use section of an export's model card."""
    card = folder / "README.md"
    if use := card.is_file() and re.search(r"(?ms)^## Use\n(.*?)^## ", card.read_text(encoding="utf-8")):
        lines = _with_folder(use[1], folder).splitlines()
        echo_err(
            *(
                re.sub(r"^\*\*(.+?)\.\*\*", r"\1:", line.removeprefix("### "))
                for line in lines
                if not line.startswith("```")
            )
        )


def _with_folder(text: str, folder: Path) -> str:
    """Quoted for Python where the placeholder is a string, and otherwise for the shell."""
    from tuneyard.spec.load_commands import THIS_FOLDER

    def quoted(found: re.Match[str]) -> str:
        return repr(str(folder)) if found[0].startswith("'") else shlex.quote(str(folder))

    return re.sub(f"'{THIS_FOLDER}'|{THIS_FOLDER}", quoted, text)
