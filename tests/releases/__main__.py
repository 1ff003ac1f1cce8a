"""`make release-fixture`: uses this version as a team would, and keeps its home folder for later versions to open."""

import json
import sqlite3
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

from tests.releases.activity import use
from tests.releases.answers import read_all
from tests.support.platforms import Embedded
from tests.support.processes import ROOT
from tests.support.receivers import receiving
from tests.support.tiny_model import build_tiny_model
from tests.training.vision.seeing import seeing_folder
from tuneyard import __version__

_KEPT = ["home/tuneyard.sqlite3", "home/storage", "home/secret_key", "home/credentials.json", "models", "then.json"]


def main():
    archive = Path(__file__).with_name(f"{__version__}.tar.xz")
    if archive.exists():
        sys.exit(f"{archive.name} exists, and what a release stored never changes. Raise tuneyard.__version__ first.")
    with tempfile.TemporaryDirectory() as name, receiving() as receiver:
        folder = Path(name)
        models = build_tiny_model(folder / "models/tiny").parent
        seeing_folder("idefics3", models / "seeing")
        platform = Embedded(folder, models, TUNEYARD_ALLOWED_ADDRESSES=f"127.0.0.1:{receiver.port}")
        try:
            made = use(platform.start(), receiver)
            (folder / "then.json").write_text(json.dumps({"made": made, "answers": read_all(platform)}))
            platform.program.stop()
        finally:
            platform.program.kill()
        with closing(sqlite3.connect(folder / "home/tuneyard.sqlite3")) as database:
            database.execute("VACUUM")
        _pack(folder, archive)
    print(f"Wrote {archive.relative_to(ROOT)}, {archive.stat().st_size // 1024} KiB.")


def _pack(folder, archive):
    files = [file for name in _KEPT for file in [folder / name, *sorted((folder / name).rglob("*"))] if file.is_file()]
    if telling := [file for file in files if bytes(ROOT) in file.read_bytes()]:
        sys.exit(f"The checkout's path is in {telling[0].relative_to(folder)}, and would be published with it.")
    with tarfile.open(archive, "w:xz") as packed:
        for file in files:
            packed.add(file, file.relative_to(folder), filter=_without_owner)


def _without_owner(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


main()
