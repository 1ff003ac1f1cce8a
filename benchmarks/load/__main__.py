"""Pages, charts and live streams on a large installation, against real PostgreSQL and Redis on loopback.

    python -m benchmarks.load
    python -m benchmarks.load --parts live --jobs 1000 --workers 400

Exits with 1 when a target is missed. docs/performance.md has the method.
"""

import argparse
from pathlib import Path

from benchmarks.options import positive
from benchmarks.services import database_and_broker

PARTS = ("pages", "chart", "live")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.load", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--jobs", type=positive, default=100_000, help="stored; at least 100")
    parser.add_argument("--steps", type=positive, default=1_000_000, help="of the longest job; at least 1,000")
    parser.add_argument("--repeats", type=positive, default=100, help="requests for each page")
    parser.add_argument("--workers", type=positive, default=200)
    parser.add_argument("--pages", type=positive, default=500, help="open and live")
    parser.add_argument("--seconds", type=positive, default=45, help="for which the workers report")
    parser.add_argument("--web-processes", type=positive, default=2, help="that the workers and pages are spread over")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here, as they arrive")
    arguments = parser.parse_args()
    if arguments.jobs < 100 or arguments.steps < 1000:
        parser.error("give at least 100 jobs and 1,000 steps")
    with database_and_broker(durable=True) as folder:
        # It imports Django's models, which must wait for the settings.
        from benchmarks.load.parts import run

        run(arguments, folder)


if __name__ == "__main__":
    main()
