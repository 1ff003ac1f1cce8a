"""A real Slurm, of one node on loopback or of several in network namespaces. Its GPUs exist only in its books."""

import getpass
import ipaddress
import os
import socket
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.networks import HUB
from tests.support.processes import ROOT, Program, clean_environment, find_program, free_ports, wait_for

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
{binding}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
ReturnToService=1
MessageTimeout=5
KillWait=20
GresTypes=gpu
{nodes}
PartitionName=main Nodes=ALL Default=YES MaxTime=60 State=UP
PartitionName=urgent Nodes=ALL PriorityTier=2 State=UP
"""
NODE = "NodeName={} NodeAddr={} CPUs=8 RealMemory=16384 Gres=gpu:h100:2 State=UNKNOWN"


class Slurm:
    def __init__(self, folder):
        self.folder, self.node = folder, socket.gethostname().partition(".")[0]
        self.environment = {"SLURM_CONF": str(folder / "slurm.conf")}
        self.daemons = {}

    def run(self, *command):
        done = subprocess.run(command, env=clean_environment(**self.environment), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def start(self, name, *arguments, before=(), called=None):
        command, name = [*before, find_program(name), *arguments], called or name
        self.daemons[name] = Program(command, self.folder / f"{name}.log", clean_environment(**self.environment))

    def start_controller(self):
        self.start("slurmctld", "-D")
        log = self.daemons["slurmctld"].log
        starts = log.read_text().count("Running as primary")
        self.daemons["slurmctld"].wait_until(lambda: log.read_text().count("Running as primary") > starts, "slurmctld")

    def set_partition(self, *settings):
        self.run("scontrol", "update", "PartitionName=main", *settings)

    def live_jobs(self):
        return self.run("squeue", "--noheader", "--format=%i").split()

    def state(self, job_id):
        return self.run("squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--format=%T")

    def submit(self, *options):
        """Somebody else's job."""
        return self.run("sbatch", "--parsable", "--output=/dev/null", "--mem=1G", *options, "--wrap=sleep 600")

    def clear(self):
        if jobs := self.live_jobs():
            self.run("scancel", *jobs)
        self.set_partition("State=UP", "MaxTime=60")
        wait_for(lambda: not self.live_jobs(), "Slurm's jobs to end")


@contextmanager
def real_slurm(networks=None):
    """Its folder is open to every user, unlike pytest's. With `networks`, call it inside their hub."""
    # The daemons can be bound only to the address of the host's name.
    address = HUB if networks else socket.gethostbyname(socket.gethostname())
    if not (networks or ipaddress.ip_address(address).is_loopback):
        pytest.skip("Slurm would listen beyond loopback: map the host's name to 127.0.0.1 in /etc/hosts")
    with tempfile.TemporaryDirectory(prefix="tuneyard-slurm-", dir="/tmp") as name, ExitStack() as stack:
        folder = Path(name)
        folder.chmod(0o755)
        slurm = Slurm(folder)
        stack.callback(lambda: [daemon.kill() for daemon in slurm.daemons.values()])
        names = {"host": slurm.node, "address": address, "user": getpass.getuser(), "folder": folder}
        nodes = (
            {host: networks.address(host, "office") for host in networks.hosts} if networks else {slurm.node: address}
        )
        names["nodes"] = "\n".join(NODE.format(*node) for node in nodes.items())
        names["binding"] = "" if networks else "CommunicationParameters=NoCtldInAddrAny,NoInAddrAny"
        (folder / "slurm.conf").write_text(CONFIGURATION.format(**names, ports=free_ports(2)))
        (folder / "gres.conf").write_text(f"Name=gpu Type=h100 File={folder}/gpu[0-1]\n")
        for index in range(2):
            (folder / f"gpu{index}").symlink_to(os.devnull)
        (folder / "state").mkdir()
        slurm.run(find_program("mungekey"), "--create", f"--keyfile={folder}/munge.key")
        files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
        slurm.start("munged", "--foreground", *(f"--{flag}={folder}/munge.{end}" for flag, end in files.items()))
        slurm.daemons["munged"].wait_until((folder / "munge.sock").exists, "munged")
        slurm.start_controller()
        for node in nodes:
            (folder / f"spool-{node}").mkdir()
            if networks:
                # srun is reached by the name of its node.
                named = [find_program("unshare"), "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', node]
                slurm.start("slurmd", "-D", before=[*networks.on(node), *named], called=node)
            else:
                slurm.start("slurmd", "-D")
        wait_for(lambda: slurm.run("sinfo", "--noheader", "--format=%T") == "idle", "slurmd")
        stack.callback(slurm.clear)
        yield slurm


def ordinary_user():
    """A user who is not root, a Python that they may run, and its environment. Failing that, ourselves."""
    environment = {"PYTHONPATH": f"{ROOT}{os.pathsep}{sysconfig.get_path('purelib')}"}
    # Ours may be installed under /root.
    for python in (sys.executable, f"/usr/bin/python3.{sys.version_info.minor}") if os.geteuid() == 0 else ():
        try:
            command = [python, "-c", "import tuneyard, pydantic"]
            subprocess.run(command, env=environment, user="nobody", cwd="/", check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            continue
        return "nobody", python, environment
    return None, sys.executable, {}
