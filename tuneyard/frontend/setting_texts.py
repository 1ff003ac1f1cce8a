"""A job's settings as text, by their dotted paths in the spec."""

from collections.abc import Iterator
from typing import Any

from tuneyard.frontend.settings_form import as_text
from tuneyard.jobs.models import Job


def _flattened(path: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        yield path, ", ".join(value)
    elif isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flattened(f"{path}.{name}" if path else str(name), item)
    else:
        yield path, as_text(value)


def setting_texts(job: Job) -> dict[str, str]:
    """Those that are set and that apply. Its name and its data are left out, since the spec has only their ids."""
    spec = job.spec
    settings = spec.model_dump(mode="json", exclude_none=True, exclude={"name", "datasets"})
    settings.get("evaluation", {}).pop("dataset", None)
    if not spec.tuning.is_adapter:
        settings["tuning"] = {"type": spec.tuning.type}
    settings["resources"]["storage"] = job.storage.name
    return {path: text for path, text in _flattened("", settings) if text}


def by_section(texts: dict[str, str]) -> list[tuple[str, list[tuple[str, str]]]]:
    """Settings that are in no section come under the empty name."""
    sections: dict[str, list[tuple[str, str]]] = {}
    for path, text in texts.items():
        section, name = path.split(".", 1) if "." in path else ("", path)
        sections.setdefault(section, []).append((name, text))
    return list(sections.items())
