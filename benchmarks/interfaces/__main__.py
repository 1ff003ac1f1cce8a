"""Each feature through each interface that users call, on a small and a large input, beside its peer or its floor.

    make clients
    python -m benchmarks.interfaces
    python -m benchmarks.interfaces --features upload preflight --interfaces client command

It runs `tuneyard up` with a tiny model, so that the platform's time is not hidden by the arithmetic. Small is a tenth
of the usual size, and large is ten times it. Exits with 1 when a time grows faster than its input.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import psutil

from benchmarks.interfaces import data, history, replies, work
from benchmarks.interfaces.feature import INTERFACES, SIZES, Call, Feature
from benchmarks.interfaces.site import Site, running_site
from benchmarks.options import make_parser
from benchmarks.report import Report, spread

FEATURES = data.FEATURES | history.FEATURES | replies.FEATURES | work.FEATURES
IDLE_PERCENT, LONGEST_SETTLING_SECONDS = 25, 60


def parse_arguments() -> argparse.Namespace:
    parser = make_parser("interfaces", __doc__, model="a tiny random one", takes_rows=False)
    parser.add_argument("--features", nargs="+", choices=FEATURES, default=list(FEATURES))
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    return parser.parse_args()


def settle() -> None:
    """A worker imports PyTorch for its next job once the last has ended, which would be charged to the next call."""
    deadline = time.monotonic() + LONGEST_SETTLING_SECONDS
    while psutil.cpu_percent(0.15) > IDLE_PERCENT and time.monotonic() < deadline:
        pass


def seconds_of(feature: Feature, call: Call, site: Site) -> float:
    given = feature.prepare(site)
    settle()
    started = time.perf_counter()
    own_time = call(site, given)
    return own_time if feature.times_itself else time.perf_counter() - started


def measure(feature: Feature, site: Site, interfaces: list[str], repeats: int) -> dict[Call, list[float]]:
    calls = list(dict.fromkeys(call for name in interfaces for call in (feature.floor_of(name), feature.calls[name])))
    times = defaultdict(list)
    for repeat in range(repeats):
        # Every other repeat runs backwards, so that a machine that speeds up or slows down favours no side.
        for call in reversed(calls) if repeat % 2 else calls:
            times[call].append(seconds_of(feature, call, site))
    return times


def main() -> None:
    arguments = parse_arguments()
    sizes = {name: SIZES[name] for name in arguments.sizes}
    report = Report(arguments.json, cores=psutil.cpu_count(), repeats=arguments.repeats, sizes=str(sizes))
    medians: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    with tempfile.TemporaryDirectory() as scratch, running_site(Path(scratch), arguments.model) as site_of:
        sites = {name: site_of(size) for name, size in sizes.items()}
        print(f"{'feature':12} {'interface':9} {'size':5} {'seconds':>22} {'floor':>7} {'times the floor':>22}")
        for name in arguments.features:
            feature = FEATURES[name]
            interfaces = [interface for interface in arguments.interfaces if interface in feature.calls]
            print(f"{name}, against {feature.floor_text}")
            for size, site in sites.items():
                times = measure(feature, site, interfaces, arguments.repeats)
                for interface in interfaces:
                    ours, floor = times[feature.calls[interface]], times[feature.floor_of(interface)]
                    ratios = [one / other for one, other in zip(ours, floor, strict=True)]
                    line = f"{name:12} {interface:9} {size:5} {spread(ours):>22} {median(floor):7.3f}"
                    facts = {"feature": name, "interface": interface, "size": size, "seconds": ours, "floor": floor}
                    report.add("runs", f"{line} {spread(ratios):>22}", **facts)
                    medians[name, interface][size] = median(ours)
    if len(sizes) == len(SIZES):
        growth = {key: found["large"] / found["small"] for key, found in medians.items()}
        worst = max(growth, key=growth.__getitem__)
        most = SIZES["large"].rows / SIZES["small"].rows
        report.target(f"the most growth from small to large: {', '.join(worst)}", growth[worst], "at most", most)
    report.finish()


if __name__ == "__main__":
    main()
