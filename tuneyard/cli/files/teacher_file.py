"""What `tuneyard datasets generate` is asked to do, and the teacher's key."""

import os
from pathlib import Path
from typing import Any

from tuneyard.cli.files.reading import overridden, read_settings
from tuneyard.common.errors import UserError
from tuneyard.common.schema import parse
from tuneyard.spec.distillation import DistillationSpec

KEY_VARIABLE = "TUNEYARD_TEACHER_API_KEY"


def read_teacher(
    file: Path | None, flags: dict[str, Any], overrides: list[str] | None, key_file: Path | None
) -> dict[str, Any]:
    """A DistillationSpec's settings but its dataset. Flags count before the file, and overrides before both."""
    # The shell's history and every user of the machine could read an argument.
    if any(override.startswith("api_key") for override in overrides or []):
        raise UserError(f"A key is not taken as an argument. Put it in {KEY_VARIABLE}, or give --api-key-file.")
    given = {name: value for name, value in flags.items() if value is not None}
    settings = overridden((read_settings(file) if file else {}) | given, overrides)
    if "dataset" in settings:
        raise UserError("The dataset is the command's first argument. Leave `dataset` out of the settings.")
    if not settings.get("model"):
        raise UserError("No teacher is named. Give --model, and --url if it is on another server.")
    if key_file or (settings.get("url") and "api_key" not in settings):
        settings["api_key"] = read_key(key_file)
    parse(DistillationSpec, settings | {"dataset": "to be found next"})
    return settings


def read_key(file: Path | None) -> str | None:
    if file is None:
        return os.environ.get(KEY_VARIABLE) or None
    try:
        key = file.read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        # Not its name, in case the key itself was given in its place.
        raise UserError(f"Cannot read the --api-key-file: {error.strerror}. Check its path.") from None
    if not key:
        raise UserError(f"{file} is empty. Put the teacher's key in it.")
    return key
