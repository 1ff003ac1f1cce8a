"""The command, and which checks it runs."""

import os
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tuneyard.cli.commands.up import DEFAULT_HOME, Home
from tuneyard.cli.commands.worker import Devices
from tuneyard.cli.output import AsJson, echo, echo_json

if TYPE_CHECKING:
    from tuneyard.cli.commands.doctor.checks import Check, Finding

Subject = Literal["database", "brokers", "storage", "server", "gpus", "sandbox", "exports", "training"]


def doctor(
    only: Annotated[
        Subject | None, typer.Argument(help="Default: all but training, which takes minutes.", show_default=False)
    ] = None,
    home: Home = DEFAULT_HOME,
    devices: Devices = "auto",
    timeout_seconds: Annotated[
        float | None,
        typer.Option(min=1, max=86400, help="The longest that one check takes. Default: 120, or 930 for training."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check the database, brokers, storage, GPUs, sandbox and llama.cpp, with fixes. Exits with 1 if one fails."""
    from tuneyard.cli.commands.doctor.checks import run

    os.environ["TUNEYARD_HOME"] = str(home.expanduser().resolve())
    findings = []
    for name, check in _checks(devices).items():
        is_wanted = name == only or (only is None and name != "training")
        for finding in run(check, timeout_seconds or check.seconds) if is_wanted else []:
            findings.append({"check": name, **vars(finding)})
            if not as_json:
                echo(*_describe(name, finding))
    has_failed = any(finding["status"] == "failed" for finding in findings)
    if as_json:
        echo_json({"ok": not has_failed, "findings": findings})
    raise typer.Exit(has_failed)


def _checks(devices: str) -> "dict[Subject, Check]":
    from tuneyard.cli.commands.doctor import brokers, database, exports, gpus, sandbox, server, storage, training
    from tuneyard.cli.commands.doctor.checks import Check

    return {
        "database": Check(database.check, database.FIX),
        "brokers": Check(brokers.check, brokers.FIX),
        "storage": Check(storage.check, storage.FIX),
        "server": Check(server.check, server.FIX),
        "gpus": Check(partial(gpus.check, devices), gpus.FIX),
        "sandbox": Check(sandbox.check, sandbox.FIX),
        "exports": Check(exports.check, exports.FIX),
        "training": Check(partial(training.check, devices), training.FIX, training.SECONDS),
    }


def _describe(name: str, finding: "Finding") -> Iterator[str]:
    yield f"{finding.status:9}{name:10}{finding.message}"
    if finding.fix:
        yield f"{'':19}Fix: {finding.fix}"
