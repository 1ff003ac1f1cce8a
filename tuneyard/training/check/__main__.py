"""Trains, resumes and exports random weights of a real shape on one GPU, and holds each fast path to the plain one.

Each part prints a line as it ends. Exits with 1 if one failed, or if the time ran out before it.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from tuneyard.training.check.inputs import SHAPES
from tuneyard.training.check.runner import JOB_PARTS, KERNEL_PARTS, Options, Outcome, run_parts
from tuneyard.training.runtime.process import prepare_environment

SECONDS = 290
# Compiling for a CPU runs g++ some twenty times, which takes minutes on a small or busy machine.
CPU_SECONDS = 890


def main() -> None:
    names = [*JOB_PARTS, *KERNEL_PARTS]
    parser = argparse.ArgumentParser(prog="python -m tuneyard.training.check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: all of {', '.join(names)}")
    parser.add_argument("--cpu", action="store_true", help="run on the CPU, without the parts that need a GPU")
    parser.add_argument("--shape", choices=SHAPES, help="default: llama-3.2-1b, or tiny with --cpu")
    parser.add_argument(
        "--seconds", type=float, help=f"end after this long; default: {SECONDS}, or {CPU_SECONDS} with --cpu"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write a line here as each part ends")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.parts if name not in names]:
        parser.error(f"there is no part '{unknown[0]}'. Choose from: {', '.join(names)}")
    if arguments.seconds is None:
        arguments.seconds = CPU_SECONDS if arguments.cpu else SECONDS
    prepare_environment()
    statuses = []

    def report(outcome: Outcome) -> None:
        statuses.append(outcome.status)
        print(f"{outcome.status:8}{outcome.part:18}{outcome.message} ({outcome.seconds:.0f} s)", flush=True)
        if outcome.details:
            print(outcome.details, file=sys.stderr, flush=True)
        if arguments.json:
            with arguments.json.open("a") as file:
                file.write(json.dumps(vars(outcome)) + "\n")

    with tempfile.TemporaryDirectory(prefix="tuneyard-check-") as scratch:
        shape = arguments.shape or ("tiny" if arguments.cpu else "llama-3.2-1b")
        run_parts(arguments.parts or names, Options(Path(scratch), shape, arguments.cpu), arguments.seconds, report)
    sys.exit("failed" in statuses)


if __name__ == "__main__":
    main()
