"""What a worker checks as it starts, so that a wrong setting is found by its operator and not by a user's job."""

import getpass
import logging
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from tuneyard.common.errors import UserError
from tuneyard.workers.launchers.slurm import commands
from tuneyard.workers.launchers.slurm.batch import Batch
from tuneyard.workers.launchers.slurm.cluster import Cluster
from tuneyard.workers.launchers.slurm.commands import SlurmRefusedError, SlurmUnavailableError
from tuneyard.workers.launchers.slurm.settings import seconds_of
from tuneyard.workers.launchers.slurm.submission import is_temporary

logger = logging.getLogger(__name__)

_FIXES = {
    "invalid partition|no partition specified": "Check {section}.partition against `sinfo`.",
    "invalid account": "Check account against `sacctmgr show associations user=$USER`.",
    "invalid qos": "Check qos against `sacctmgr show associations user=$USER`.",
    "time limit is invalid|MaxWall": "Lower time_limit to what `sinfo -o '%P %l'` allows.",
    "--mem|memory": "Check the RAM under {section} against `sinfo -o '%P %m'`. If your site forbids --mem, set "
    "ram_option to mem-per-cpu or none.",
    "generic resource|gres": "Check {section}.gres and per_node against `sinfo -o '%P %G'`.",
    "unrecognized option|invalid feature|reservation": "Check the options under sbatch.",
    "": "Check the GPUs, CPUs and RAM under {section} against `sinfo -o '%P %G %c %m'`, and your account's limits.",
}
_EXPORT_FIX = " If every job must have a GPU, set exports.gres to gpu, or exports.enabled to false."


def check(cluster: Cluster) -> str:
    """Returns a name for the worker that is the same on every login node. Waits for a controller that is down."""
    _check_this_machine(cluster)
    while True:
        try:
            configuration = commands.run("scontrol", "show", "config")
            for gpu_type, gpu in cluster.settings.gpus.items():
                most_nodes = min(gpu.nodes, gpu.devices // gpu.largest_job)
                _ask_slurm(cluster.batch("check", gpu_type, gpu.largest_job, most_nodes))
            if cluster.settings.exports.enabled:
                _ask_slurm(cluster.batch("check", None, 0))
        except SlurmUnavailableError as error:
            logger.warning("Slurm does not answer: %s Trying again.", error.message)
            time.sleep(cluster.settings.poll_seconds)
        except SlurmRefusedError as error:
            fix = "Run the worker where `sinfo` and `scontrol show config` work."
            raise UserError(f"Slurm cannot be used here: {error.message} {fix}") from None
        else:
            name = re.search(r"^ClusterName\s*=\s*(\S+)", configuration, re.MULTILINE)
            return f"{getpass.getuser()}@{name[1] if name else 'slurm'}"


def _check_this_machine(cluster: Cluster) -> None:
    settings = cluster.settings
    if missing := [name for name in ("sbatch", "squeue", "scancel", "scontrol", "sinfo") if not shutil.which(name)]:
        raise UserError(f"{missing[0]} is not on the PATH. Run the worker on a login node, with Slurm's module loaded.")
    try:
        cluster.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cluster.folder).close()
    except OSError as error:
        fix = "Give a folder of yours that the compute nodes see too."
        raise UserError(f"scratch: Cannot write in {settings.scratch}: {error.strerror}. {fix}") from None
    if settings.models and not settings.models.is_dir():
        raise UserError(f"models: {settings.models} is not a folder. Give one whose subfolders are models.")
    # It is not run: the nodes may have other processors, and a bare name may come from a module.
    python = shlex.split(settings.python)[0] if settings.python else ""
    if "/" in python and not (python.startswith("/") and Path(python).is_file() and os.access(python, os.X_OK)):
        raise UserError(
            f"python: {python} is not a program. Give the whole path of the shared environment's bin/python."
        )
    syntax = subprocess.run(["bash", "-n"], input="\n".join(settings.setup), capture_output=True, text=True)
    if syntax.returncode:
        raise UserError(f"setup: These lines are not valid bash. Mend this: {syntax.stderr.strip()}")


def _ask_slurm(batch: Batch) -> None:
    try:
        commands.run("sbatch", "--test-only", *batch.options(), script=batch.script(Path("check")))
    except SlurmRefusedError as error:
        if not is_temporary(error):
            fix = next(fix for pattern, fix in _FIXES.items() if re.search(pattern, error.message, re.IGNORECASE))
            fix += "" if batch.gpu_type else _EXPORT_FIX
            what = f"a job with {batch.gpus} × {batch.gpu_type}" if batch.gpu_type else "an export"
            if batch.machines > 1:
                what, fix = f"{what} on each of {batch.machines} nodes", f"{fix} Or lower its nodes."
            raise UserError(f"Slurm would refuse {what}: {error.message} {fix.format(section=batch.section)}") from None
        logger.warning("Slurm takes no job for %s just now: %s", batch.section, error.message)
    _check_time_limit(batch)


def _check_time_limit(batch: Batch) -> None:
    """By default Slurm takes a job that is too long for its partition, and leaves it pending for ever."""
    wanted = (batch.partition.partition or "").split(",")
    rows = (line.split("|") for line in commands.run("sinfo", "--all", "--noheader", "--format=%P|%l").splitlines())
    is_chosen = (lambda name: name.rstrip("*") in wanted) if any(wanted) else (lambda name: name.endswith("*"))
    limits = [row[1] for row in rows if len(row) == 2 and is_chosen(row[0])]
    if limits and all(0 < (seconds_of(limit) or 0) < (seconds_of(batch.time_limit) or 0) for limit in limits):
        message = f"The partition of {batch.section} allows {limits[0]}, not {batch.time_limit}. Lower time_limit."
        if not (batch.partition.qos or batch.settings.qos):
            raise UserError(message)
        logger.warning("%s If your QOS lifts that limit, all is well.", message)
