"""What `tuneyard sweep` is asked to do."""

from pathlib import Path
from typing import Any

from tuneyard.cli.files.job_file import JobFile, read_native
from tuneyard.cli.files.reading import overridden, read_settings
from tuneyard.common.schema import parse
from tuneyard.spec.sweep import SweepSpec


def read_sweep(source: str, overrides: list[str] | None) -> tuple[dict[str, Any], JobFile | None]:
    """A SweepSpec's settings, and its job where that has data to upload. `source` is a job's id or a file."""
    file = Path(source)
    is_id = source.startswith("job_") and not file.suffix and not file.exists()
    settings: dict[str, Any] = {"job": source} if is_id else read_settings(file)
    if "job" not in settings:
        # A file for `tuneyard train`, with the sweep's settings beside the job's.
        own = {key: settings.pop(key) for key in SweepSpec.model_fields if key in settings}
        settings = own | {"job": settings}
    settings = overridden(settings, overrides)
    if isinstance(search := settings.get("search"), dict):
        settings["search"] = _by_path(search)
    if not isinstance(given := settings["job"], dict):
        parse(SweepSpec, settings)
        return settings, None
    parse(SweepSpec, settings | {"job": "to be checked next"})
    job = read_native(given, file)
    job.check()
    return settings, job


def _by_path(search: dict[Any, Any]) -> dict[str, Any]:
    """Settings may be nested under their section, as in a job, which is also how an override sets them."""
    paths: dict[str, Any] = {}
    for key, values in search.items():
        is_section = isinstance(values, dict) and "." not in str(key)
        paths |= {f"{key}.{name}": each for name, each in values.items()} if is_section else {str(key): values}
    return paths
