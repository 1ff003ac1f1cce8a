"""A JobSpec as the code that submits it. A tracker's key is never in it, as a spec does not give that back."""

import io
import json
import shlex
from pprint import pformat
from textwrap import indent
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString, LiteralScalarString

from tuneyard.spec.job import JobSpec

_WIDTH = 88


def snippets(spec: JobSpec, server: str) -> dict[str, str]:
    writers = {"curl": _curl, "Python": _python, "YAML": _yaml}
    return {name: write(spec.model_dump(mode="json", exclude_unset=True), server) for name, write in writers.items()}


def _curl(settings: dict[str, Any], server: str) -> str:
    return (
        f"curl --fail-with-body {shlex.quote(f'{server}/api/v1/jobs')} \\\n"
        '  -H "Authorization: Bearer $TUNEYARD_API_KEY" \\\n'
        '  -H "Content-Type: application/json" \\\n'
        f"  --data-binary @- <<'JSON'\n{json.dumps(settings, ensure_ascii=False, indent=2)}\nJSON\n"
    )


def _python(settings: dict[str, Any], server: str) -> str:
    arguments = ""
    for name, value in settings.items():
        margin = " " * len(f"    {name}=")
        text = pformat(value, width=_WIDTH - len(margin), sort_dicts=False)
        arguments += f"    {name}={indent(text, margin).lstrip()},\n"
    return (
        "import os\n\nfrom tuneyard.client import Client\n\n"
        f"client = Client({server!r}, os.environ['TUNEYARD_API_KEY'])\n"
        f"job = client.submit(\n{arguments})\nprint(job.id)\n"
    )


def _yaml(settings: dict[str, Any], server: str) -> str:
    text = io.StringIO()
    YAML().dump(_styled(settings), text)
    return f"# Save as job.yaml, then: TUNEYARD_URL={shlex.quote(server)} tuneyard train job.yaml\n{text.getvalue()}"


def _styled(value: Any) -> Any:
    """Text of several lines, such as a reward's source, becomes a block wherever a block can hold it exactly."""
    match value:
        case dict():
            return {key: _styled(item) for key, item in value.items()}
        case list():
            return [_styled(item) for item in value]
        case str() if not value.isprintable():
            fits_a_block = value.replace("\n", "").isprintable() and not value[0].isspace()
            return (LiteralScalarString if fits_a_block else DoubleQuotedScalarString)(value)
    return value
