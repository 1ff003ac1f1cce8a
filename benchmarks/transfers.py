"""Moving one large file to and from SeaweedFS on loopback: as a worker, as the Python client, and with rclone.

    python -m benchmarks.transfers --gib 5

The sides take turns. Ours check each file's SHA-256, and rclone its MD5. Exits with 1 under 80% of rclone's speed.
"""

import argparse
import os
import shutil
import subprocess
import timeit
from collections.abc import Callable
from pathlib import Path
from statistics import median

from benchmarks.options import positive
from benchmarks.report import Report
from benchmarks.services import database_and_broker
from tests.support import services
from tests.support.processes import find_program

LEAST_SHARE = 0.8
BUCKET = "transfers"


def rounds(folder: Path, url: str, endpoint: str, keys: dict[str, str]) -> Callable[[int], dict[str, float]]:
    """Returns what times each side once, given a number that no other round has."""
    from benchmarks.load.seed import Estate
    from tuneyard.client import Client, uploads
    from tuneyard.client.worker import AttemptClient
    from tuneyard.jobs.attempts import credentials
    from tuneyard.jobs.models import Bucket, Checkpoint, Job
    from tuneyard.jobs.storage.stores import open_store
    from tuneyard.platform.encryption import encrypt
    from tuneyard.platform.models import ApiKey
    from tuneyard.spec.manifest import Manifest
    from tuneyard.workers.supervisor.transfers import Transfers

    estate, key, secret = Estate(), keys["AWS_ACCESS_KEY_ID"], keys["AWS_SECRET_ACCESS_KEY"]
    Bucket.objects.update(
        kind="s3", name=BUCKET, endpoint=endpoint, access_key_id=key, encrypted_secret_key=encrypt(secret)
    )
    store = open_store(Bucket.objects.get())
    store.create_bucket()  # type: ignore[attr-defined]
    client = Client(url, ApiKey.issue(estate.actor, "benchmark")[1], progress=False)
    storage, read = client.storage().id, {"options": {}, "skip_bad_rows": False}
    source, target = folder / "source/model.safetensors", folder / "target"
    settings = {"PROVIDER": "Other", "ENDPOINT": endpoint, "ACCESS_KEY_ID": key, "SECRET_ACCESS_KEY": secret}
    environment = os.environ | {f"RCLONE_S3_{name}": value for name, value in settings.items()}

    def rclone(*ends: object) -> None:
        subprocess.run([find_program("rclone"), "copyto", "--quiet", *map(str, ends)], env=environment, check=True)

    def timed(move: Callable[[], object]) -> float:
        shutil.rmtree(target, ignore_errors=True)
        return timeit.timeit(move, number=1)

    def one_round(number: int) -> dict[str, float]:
        with source.open("r+b") as file:
            file.write(os.urandom(16))  # The client sends no file that the team has already.
        job, remote = estate.live_job(number), f":s3:{BUCKET}/rclone/file"
        server = AttemptClient(url, job.attempt_token)
        worker = Transfers(server, print)

        def as_a_worker() -> None:
            server.commit(Manifest(kind="result", step=1, files=worker.upload_folder(source.parent, "result")))

        seconds = {"rclone up": timed(lambda: rclone(source, remote)), "worker up": timed(as_a_worker)}
        result = Checkpoint.objects.get(job=job.id)
        Job.objects.filter(pk=job.id).update(status="succeeded")
        files = credentials.downloads(job.attempt_id, result, result.manifest.files)
        seconds["rclone down"] = timed(lambda: rclone(remote, target / "file"))
        seconds["worker down"] = timed(lambda: worker.download(files, target))
        seconds["client down"] = timed(lambda: client.download(job.id, target))
        for prefix in ("rclone", "all"):
            store.delete_folder(prefix)
        # Without the wait for its validation.
        seconds["client up"] = timed(
            lambda: uploads.upload(client._server, source, "rows", storage, read, lambda *_: None)
        )
        store.delete_folder("all")
        return seconds

    return one_round


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.transfers", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--gib", type=float, default=5)
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here, as they arrive")
    arguments = parser.parse_args()
    report = Report(arguments.json, ("httpx", "boto3"), gib=arguments.gib, repeats=arguments.repeats)
    mebibytes, found = int(arguments.gib * 1024), []
    with database_and_broker() as folder:
        from benchmarks.load import server

        (folder / "source").mkdir()
        with (folder / "source/model.safetensors").open("wb") as file:
            file.writelines(os.urandom(2**20) for _ in range(mebibytes))
        service = services.compose_services(folder)["seaweedfs"]
        with services.seaweedfs(service, folder, volume_mib=4096) as store, server.web(folder) as web:
            one_round = rounds(folder, web.url, f"http://127.0.0.1:{store.port}", service["environment"])
            for number in range(arguments.repeats):
                found.append(one_round(number))
                for name, seconds in found[-1].items():
                    line = f"{name:12} {seconds:6.1f} s {mebibytes / seconds:6.0f} MiB/s"
                    report.add("runs", line, name=name, seconds=seconds)
    for name in (name for name in found[0] if not name.startswith("rclone")):
        shares = [seconds[f"rclone {name.split()[1]}"] / seconds[name] for seconds in found]
        report.target(f"{name} ({min(shares):.0%} to {max(shares):.0%})", median(shares), "at least", LEAST_SHARE, "%")
    report.finish()


if __name__ == "__main__":
    main()
