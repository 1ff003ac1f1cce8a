"""What the platform adds to a forward_backward and optim_step round trip, on loopback, with both real clients.

    make clients
    python -m benchmarks.training_api

It is the client's time for the pair, less the host's for the arithmetic and the client's own before its first request
leaves. All that the client does after that counts as the platform's. The default model is tiny.
Exits with 1 when the target is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.options import model_folder, positive
from benchmarks.platform.server import MODEL_NAME, running_platform
from benchmarks.report import Report
from tuneyard.training.check.inputs import write_random_model

MOST_ADDED_SECONDS = 0.1
ROOT = Path(__file__).parents[1]
CLIENTS_PYTHON = ROOT / ".venv-clients/bin/python"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.training_api",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--model", type=model_folder, metavar="FOLDER", help="default: a tiny random one")
    parser.add_argument("--steps", type=positive, default=100, help="timed steps, after five that are not")
    parser.add_argument("--batch-size", type=positive, default=8)
    parser.add_argument("--tokens", type=positive, default=128, help="in each datum")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even where there is a GPU")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser.parse_args()


def time_client(
    client: str, credentials: dict[str, str], steps: int, batch_size: int, tokens: int
) -> list[dict[str, float]]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("HPCAI_", "TINKER_"))}
    environment |= {"TINKER_TELEMETRY": "0", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    sizes = {"steps": steps, "batch_size": batch_size, "tokens": tokens}
    server = {"url": credentials["url"], "api_key": credentials["api_key"], "model": MODEL_NAME}
    request = json.dumps({"client": client, **server, **sizes})
    command = [CLIENTS_PYTHON, "-m", "benchmarks.sides.api_client"]
    ran = subprocess.run(command, input=request, env=environment, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    if ran.returncode:
        sys.exit(f"The {client} client failed.")
    return json.loads(ran.stdout)


def main() -> None:
    options = parse_arguments()
    if not CLIENTS_PYTHON.exists():
        sys.exit("The clients are not installed. Run `make clients`.")
    batch = f"{options.batch_size} datums of {options.tokens} tokens"
    report = Report(options.json, model=str(options.model or "tiny"), batch=batch, cores=os.cpu_count())
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if options.model is None:
            write_random_model(folder / "tiny", "tiny", ["Any text will do."], cpu=True)
        with running_platform(folder, options.model or folder / "tiny", options.cpu):
            credentials = json.loads((folder / "home/credentials.json").read_text())
            for client in ("hpcai", "tinker"):
                steps = time_client(client, credentials, options.steps, options.batch_size, options.tokens)
                added = [step["round_trip"] - step["encoding"] - step["arithmetic"] for step in steps]
                seconds = {name: median(step[name] for step in steps) for name in steps[0]}
                seconds |= {"added": median(added), "added_p95": sorted(added)[int(0.95 * len(added))]}
                shown = ", ".join(f"{name.replace('_', ' ')} {value * 1000:.1f} ms" for name, value in seconds.items())
                report.add("clients", f"{client}: {shown}", client=client, seconds=seconds)
                share = seconds["added"] / MOST_ADDED_SECONDS
                report.target(f"{client}, median time added over 100 ms", share, "under", 1)
    report.finish()


if __name__ == "__main__":
    main()
