"""Prints results as they arrive, holds them against their targets, and keeps the JSON file up to date."""

import json
import operator
import sys
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any, Literal, NoReturn

COMPARISONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}
_TRAINING = ("torch", "transformers", "peft", "trl")


def spread(values: list[float]) -> str:
    """The median, and the least and the most."""
    middle, least, most = (f"{float(f'{value:.3g}'):g}" for value in (median(values), min(values), max(values)))
    return f"{middle} ({least} to {most})"


class Report:
    def __init__(self, json_file: Path | None, packages: tuple[str, ...] = _TRAINING, **setup: Any) -> None:
        setup["versions"] = ", ".join(f"{name} {version(name)}" for name in packages)
        self._json_file = json_file
        self._content: dict[str, Any] = {"setup": setup, "targets": []}
        for name, value in setup.items():
            print(f"{name}: {value}")
        print(flush=True)
        self._save()

    def add(self, section: str, line: str, **facts: Any) -> None:
        print(line, flush=True)
        self._content.setdefault(section, []).append(facts)
        self._save()

    def target(
        self,
        name: str,
        value: float | None,
        comparison: Literal["at least", "at most", "under"],
        bound: float,
        unit: Literal["x", "%", " ms", ""] = "x",
    ) -> None:
        """A value that could not be measured does not meet its target."""
        met = value is not None and COMPARISONS[comparison](value, bound)
        scale = 100 if unit == "%" else 1
        shown = "not measured" if value is None else f"{round(value * scale, 3):g}{unit}"
        line = f"{'met ' if met else 'MISS'}  {name}: {shown} (target: {comparison} {bound * scale:g}{unit})"
        self.add("targets", line, name=name, value=value, comparison=comparison, bound=bound, met=met)

    def finish(self) -> NoReturn:
        missed = sum(not target["met"] for target in self._content["targets"])
        sys.exit(f"Missed {missed} of {len(self._content['targets'])} targets." if missed else None)

    def _save(self) -> None:
        if self._json_file:
            self._json_file.write_text(json.dumps(self._content, indent=2) + "\n")
