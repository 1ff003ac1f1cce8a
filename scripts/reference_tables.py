"""Rewrites the manual's generated tables from the code, where names, defaults and help are written once.

    python scripts/reference_tables.py

A page holds one between `<!-- generated: NAME -->` and `<!-- end -->`. A test keeps the pages and the code equal.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import typer
from pydantic import BaseModel

from tuneyard.cli.files.flat_job_keys import FlatJob
from tuneyard.cli.main import app
from tuneyard.jobs.datasets.catalog import BUILT_IN
from tuneyard.jobs.submit.model_templates import TEMPLATES
from tuneyard.spec.dataset import ReadOptions
from tuneyard.spec.distillation import DistillationSpec
from tuneyard.spec.evaluation import EvaluationSpec
from tuneyard.spec.export import ExportSpec
from tuneyard.spec.job import JobSpec
from tuneyard.spec.methods import METHODS
from tuneyard.spec.rewards import REWARD_TYPES, BaseReward

DOCS = Path(__file__).parents[1] / "docs"


def table(headings: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in [headings, *rows]]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


def setting_rows(schema: dict[str, Any], definitions: dict[str, Any], prefix: str = "") -> Iterator[list[str]]:
    for name, field in schema["properties"].items():
        first = field.get("anyOf", [field])[0]
        if reference := first.get("$ref"):
            yield from setting_rows(definitions[reference.rpartition("/")[2]], definitions, f"{prefix}{name}.")
            continue
        meaning, choices = field.get("description", ""), [f"`{value}`" for value in first.get("enum", [])]
        if not all(choice in meaning for choice in choices):
            meaning += f" One of {', '.join(choices)}."
        if field.get("default") is not None:
            meaning += f" Default: `{json.dumps(field['default'])}`."
        yield [f"`{prefix}{name}`", meaning]


def settings(model: type[BaseModel], *left_out: str) -> str:
    schema = model.model_json_schema()
    schema["properties"] = {name: field for name, field in schema["properties"].items() if name not in left_out}
    return table(["Setting", "Meaning"], setting_rows(schema, schema["$defs"]))


def rewards() -> str:
    def own_settings(reward: type[BaseReward]) -> Iterator[str]:
        for name, field in reward.model_fields.items():
            if name not in BaseReward.model_fields:
                has_default = not field.is_required() and field.default is not None
                yield f"`{name}: {json.dumps(field.default)}`" if has_default else f"`{name}`"

    rows = [[f"`{name}`", str(kind.__doc__), ", ".join(own_settings(kind))] for name, kind in REWARD_TYPES.items()]
    return table(["`type`", "Score", "Settings, with their defaults"], rows)


def model_templates() -> str:
    def listed(sections: dict[str, dict[str, Any]]) -> str:
        return ", ".join(f"`{name}={value}`" for section in sections.values() for name, value in section.items())

    rows = [
        [f"`{item.hub_id}`", item.licence, *(listed(item.defaults[name]) for name in METHODS)] for item in TEMPLATES
    ]
    return table(["Model", "Licence", *map(str.upper, METHODS)], rows)


def built_in_datasets() -> str:
    rows = [[f"`{item.name}`", f"`{item.hub}`", item.licence, item.note] for item in BUILT_IN]
    return table(["Name", "On the Hub", "Licence", "Holds"], rows)


def commands() -> str:
    rows = []
    for name, command in typer.main.get_group(app).commands.items():
        actions = ", ".join(f"`{action}`" for action in getattr(command, "commands", []))
        rows.append([f"`{name}`: {actions}".removesuffix(": "), str(command.help).split(". ")[0].rstrip(".")])
    return table(["Command", "What it does"], rows)


def routes() -> str:
    resources = defaultdict(list)
    for path, methods in json.loads((DOCS / "openapi.json").read_text())["paths"].items():
        route = path.removeprefix("/api/v1/")
        resources[route.split("/")[0]].append(f"`{'/'.join(methods).upper()} {route}`")
    return "\n".join(f"- {', '.join(listed)}" for listed in resources.values())


TABLES: dict[str, Callable[[], str]] = {
    "job settings": lambda: settings(JobSpec),
    "evaluation settings": lambda: settings(EvaluationSpec),
    "distillation settings": lambda: settings(DistillationSpec),
    "export settings": lambda: settings(ExportSpec),
    # These two have a key for each part of a row, which the page lists once.
    "read options": lambda: settings(ReadOptions, "columns", "templates"),
    "rewards": rewards,
    "model templates": model_templates,
    "built-in datasets": built_in_datasets,
    "commands": commands,
    "flat keys": lambda: ", ".join(f"`{key}`" for key in FlatJob.model_fields),
    "routes": routes,
}


def with_tables(page: str) -> str:
    marked = re.compile(r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
    return marked.sub(lambda found: f"{found[1]}\n{TABLES[found[2]]()}\n\n{found[3]}", page)


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(with_tables(path.read_text()))
