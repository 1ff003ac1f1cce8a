"""The batch job's program, given a work folder. On each node, it stands in for the supervisor.

It needs no way to the server and holds no platform token. When the supervisor is gone, it frees the node.
"""

import contextlib
import os
import shutil
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn, get_args

from tuneyard.common.errors import UnavailableError
from tuneyard.spec.events import Ended, Failure, Machine
from tuneyard.spec.members import Contact, Rendezvous, labelled
from tuneyard.spec.worker import SecretVariable
from tuneyard.spec.workfolder import WorkFolder
from tuneyard.workers.environment import BATCH_SECRET_PREFIX, make_temporary_folder, without_credentials
from tuneyard.workers.launchers.local import TrainerProcess
from tuneyard.workers.launchers.slurm.exchange import Exchange, Orders, Status
from tuneyard.workers.machine.devices import share_of_cores
from tuneyard.workers.machine.links import Meeting
from tuneyard.workers.machine.metrics import sampling

_TICK_SECONDS = 0.5
_LINGERING_TICKS = 20


def _take_secrets() -> dict[SecretVariable, str]:
    """Returns the job's secrets. Whatever credentials the operator's profile or `setup` exported are dropped."""
    given = {name: os.environ.get(BATCH_SECRET_PREFIX + name) for name in get_args(SecretVariable)}
    for name in os.environ.keys() - without_credentials(os.environ).keys():
        del os.environ[name]
    return {name: value for name, value in given.items() if value}


class Node:
    def __init__(self, folder: WorkFolder) -> None:
        self._folder = folder
        self._exchange = Exchange(folder)
        self._status = Status(node=os.environ.get("SLURMD_NODENAME") or socket.gethostname())
        self._machine = int(os.environ.get("SLURM_NODEID", "0"))
        self._machines = 1
        self._is_unwanted = False
        self._starting = threading.Lock()
        self._secrets = _take_secrets()

    def run(self, job_id: str) -> bool:
        """Whether the trainer succeeded or stopped in order."""
        orders = self._orders()
        first = next((order for order in orders if order.job_id), None)
        if first is None or first.job_id != job_id:
            return False
        signal.signal(signal.SIGTERM, lambda number, frame: setattr(self._status, "signalled", True))
        self._exchange.status(self._machine).write(self._status)
        self._machines = first.machines
        # The GPUs are those in Slurm's CUDA_VISIBLE_DEVICES, which the trainer inherits.
        threads = share_of_cores(int(os.environ["SLURM_CPUS_PER_TASK"]), max(1, first.ranks))
        trainer = TrainerProcess(self._folder, first.ranks, threads)
        threading.Thread(target=self._follow_orders, args=[orders, trainer], name="orders", daemon=True).start()
        try:
            trainer.rendezvous = self._meet(first.interface) if first.machines > 1 and first.interface else None
        except UnavailableError as error:
            trainer.kill()
            self._exit(Failure(code=error.code, message=error.message, retry=True))
            return False
        with self._starting:
            trainer.start(self._secrets, self._print)
        ended = None
        with sampling(self._emit_sample, os.environ):
            for event in trainer.events():
                ended = event.body if isinstance(event.body, Ended) else ended
        # Its last output is in Slurm's file already.
        # The first rank's last event does not say why it lost another.
        self._exit(
            None
            if ended and not (self._machine and trainer.was_killed)
            else trainer.death().model_copy(update={"traceback": None})
        )
        return ended is not None and ended.outcome != "failed"

    def _meet(self, interface: str) -> Rendezvous:
        def exchange(own: Contact) -> list[Contact]:
            if self._is_unwanted:
                raise UnavailableError("The job was ended before its nodes had met.")
            if own != self._status.contact:
                self._status.contact = own
                self._exchange.status(self._machine).write(self._status)
            statuses = [self._exchange.status(machine).read() for machine in range(self._machines)]
            contacts = [status.contact for status in statuses if status and status.contact]
            return contacts if len(contacts) == self._machines else []

        meeting = Meeting(self._status.node, interface, self._machine, exchange)
        self._print(meeting.test_links())
        return meeting.wait_until_all_are_ready().model_copy(update={"shares_folder": True})

    def _exit(self, death: Failure | None) -> None:
        self._status.exited, self._status.death = True, death
        with contextlib.suppress(OSError):
            os.fsync(1)  # Otherwise NFS would hold back the last lines until the supervisor has stopped reading.
        with contextlib.suppress(OSError):
            self._exchange.status(self._machine).write(self._status)
            # Once this node exits with a failure, srun kills the first, which may be about to say what failed.
            for _ in range(_LINGERING_TICKS if self._machine and death else 0):
                if (first := self._exchange.status().read()) and first.exited:
                    break
                time.sleep(_TICK_SECONDS)

    def _orders(self) -> Iterator[Orders]:
        """Yields the newest orders at each tick, until the supervisor has gone or wants the job ended."""
        orders, silent_ticks = None, 0
        # We count ticks and not seconds, so that a hung file system or a suspension is not taken for silence.
        while orders is None or silent_ticks * _TICK_SECONDS < orders.orphan_seconds:
            try:
                newest = self._exchange.orders.read()
            except OSError as error:
                if orders is None or isinstance(error, FileNotFoundError):
                    return
                newest = None
            silent_ticks = 0 if newest and newest != orders else silent_ticks + 1
            if orders := newest or orders:
                if orders.kill:
                    return
                yield orders
            time.sleep(_TICK_SECONDS)
        self._print(f"The login node has given no sign of life for {orders.orphan_seconds} seconds, so the job ends.")

    def _follow_orders(self, orders: Iterator[Orders], trainer: TrainerProcess) -> None:
        try:
            for order in orders:
                if order.stop or self._status.signalled:
                    trainer.request_stop()
        finally:
            self._is_unwanted = True
            # It may be about to start.
            while True:
                with self._starting:
                    trainer.kill()
                time.sleep(_TICK_SECONDS)

    def _print(self, line: str) -> None:
        """Output goes to a file on a shared disk, so secrets are hidden before it is written."""
        for secret in self._secrets.values():
            line = line.replace(secret, "[hidden]")
        with contextlib.suppress(OSError):
            os.write(1, f"{labelled(line, self._machine) if self._machines > 1 else line}\n".encode())

    def _emit_sample(self, sample: Machine) -> None:
        sample.machine = self._machine + 1
        with contextlib.suppress(OSError), self._exchange.samples(self._machine).open("a") as file:
            file.write(f"{sample.model_dump_json()}\n")


def main() -> NoReturn:
    os.environ["TMPDIR"] = temporary_folder = make_temporary_folder()
    try:
        ended_well = Node(WorkFolder(Path(sys.argv[1]))).run(os.environ["SLURM_JOB_ID"])
    finally:
        shutil.rmtree(temporary_folder, ignore_errors=True)
    sys.exit(0 if ended_well else 1)


if __name__ == "__main__":
    main()
