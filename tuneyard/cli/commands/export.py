"""`tuneyard export`"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import typer

from tuneyard.cli.commands.train import File, Overrides
from tuneyard.cli.connecting import some_server
from tuneyard.cli.extras import require
from tuneyard.cli.loading import print_usage
from tuneyard.cli.output import INTERRUPTED, AsJson, echo, echo_err, echo_json, exit_as
from tuneyard.common.errors import TuneyardError, UserError

if TYPE_CHECKING:
    from tuneyard.cli.files.export_file import ExportFile
    from tuneyard.client import Client


def export(file: File, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Make a merged model, an adapter or a GGUF file: of jobs on the server, or of any local folder on this machine."""
    from tuneyard.cli.files.export_file import read_export_file
    from tuneyard.cli.output_folder import OutputFolder, OutputRecord

    asked = read_export_file(file, overrides)
    echo_err(*(f"warning: {warning}" for warning in asked.warnings))
    folder = OutputFolder(asked.output_dir)
    if folder.path.resolve() in (*asked.folders, asked.model and Path(asked.model)):
        raise UserError(f"{folder.path} is one of the inputs, and would be overwritten. Choose another output_dir.")
    if not asked.overwrite:
        folder.require_no_weights("Set overwrite_output_dir to true, or choose another output_dir.")
    folder.require_writable()
    merge = _merge_here if any(asked.folders) else _merge_on_server
    folder.fill(lambda staging: merge(asked, staging), OutputRecord())
    print_usage(folder.path)
    return echo_json({"folder": folder.path.absolute()}) if as_json else echo(f"Saved to {folder.path}")


def _merge_on_server(asked: "ExportFile", target: Path) -> None:
    from tuneyard.spec.verdict_text import quantizing_summary

    shutil.rmtree(target, ignore_errors=True)
    name = asked.model_name
    with some_server((name, Path(asked.model)) if name and asked.model else None, asked.cache_dir) as server:
        client = server.client
        for source in asked.spec.sources:
            if name and source.id.startswith("job_") and Path(used := client.job(source.id).model).name != name:
                raise UserError(f"{source.id} was trained on {used}, not on {name}. Leave the model out.")
        started = client.submit_export(asked.spec)
        try:
            ended = client.wait_for_export(started, check=False)
        except KeyboardInterrupt:
            echo_err("", f"{started.id} stays on the server. Its files will be on its job's page.")
            raise typer.Exit(INTERRUPTED) from None
        if ended.status != "succeeded":
            echo_err(ended.error.message if ended.error else f"The export was {ended.status}.")
            raise exit_as(ended)
        client.download_export(ended, target)
        echo_err(*(f"warning: {note}" for note in ended.notes))
        if ended.score:
            echo_err(quantizing_summary(ended.score, asked.spec.quantization))
        if ended.hub_url:
            echo_err(f"Pushed to {ended.hub_url}")


def _merge_here(asked: "ExportFile", target: Path) -> None:
    from tuneyard.spec.local_export import LocalExport

    require("worker")
    if asked.spec.hub:
        raise UserError("Only the server pushes to the Hub. Leave `hub` out, and upload the folder with `hf upload`.")
    target.parent.mkdir(exist_ok=True)
    with TemporaryDirectory(dir=target.parent) as scratch:
        folders = [folder or Path(scratch, str(place)) for place, folder in enumerate(asked.folders)]
        if not all(asked.folders):
            with some_server() as server:
                for source, given, folder in zip(asked.spec.sources, asked.folders, folders, strict=True):
                    if given is None:
                        _download(server.client, source.id, folder)
        task = LocalExport(
            spec=asked.spec, folders=folders, model=asked.model, target=target, output_dir=asked.output_dir
        )
        cache = {"HF_HUB_CACHE": str(asked.cache_dir.absolute())} if asked.cache_dir else {}
        # A process of its own, as this one never imports torch.
        command = [sys.executable, "-m", "tuneyard.training.exports"]
        code = subprocess.run(command, input=task.model_dump_json().encode(), env=os.environ | cache).returncode
    if code < 0:
        raise TuneyardError(f"The merge was killed by signal {-code}, perhaps for lack of memory. Lower shard_gib.")
    if code:
        raise typer.Exit(code)


def _download(client: "Client", source_id: str, folder: Path) -> None:
    if not source_id.startswith("job_"):
        fix = f"Download it with `tuneyard jobs download JOB FOLDER --checkpoint {source_id}`, and name that folder."
        raise UserError(f"A checkpoint cannot be merged with a local folder by its id alone. {fix}")
    if (job := client.job(source_id)).base_weights:
        raise UserError(f"{job.id} was trained on a fully tuned model, not on {job.model}. Export it by itself.")
    client.download(job, folder)
