"""`python -m tests.chaos`: jobs on three workers while every kind of process is killed, frozen and restarted."""

import argparse
import shutil
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest

from tests.chaos.machines import problems_on_two_machines
from tests.chaos.run import run_chaos
from tests.chaos.verdict import figures, problems
from tests.support.tiny_model import build_tiny_model


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=50, help="at least this many; more come until the faults are over")
    parser.add_argument(
        "--rounds", type=int, default=2, help="of faults on the server; 0 is one fault for each kind of process"
    )
    parser.add_argument("--machines", action="store_true", help="only the faults of jobs on two machines")
    options = parser.parse_args()
    # So that a terminated run stops its services too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix="tuneyard-chaos-"))
    print(f"The services' logs are in {folder}, which is kept if the run fails.", flush=True)
    model = build_tiny_model(folder / "models/tiny")
    say, found = partial(print, flush=True), []
    try:
        if not options.machines:
            record = run_chaos(folder, model, options.seed, options.jobs, options.rounds, say)
            print("\n| Figure | Value |\n|---|---|")
            for name, value in figures(record).items():
                print(f"| {name} | {value} |")
            found += problems(record)
        if options.machines or options.rounds:
            (folder / "machines").mkdir()
            found += problems_on_two_machines(folder / "machines", model, say)
    except pytest.skip.Exception as missing:
        sys.exit(missing.msg)
    if found:
        sys.exit("\n".join(["", *found]))
    print("\nEvery check passed.")
    shutil.rmtree(folder)


main()
