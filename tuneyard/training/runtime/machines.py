"""What only a job on several machines needs: a test of the ranks' link, and each machine's speed."""

import threading
import time
from concurrent.futures import Future

import torch
import torch.distributed as dist

from tuneyard.common.errors import UnavailableError
from tuneyard.spec.members import LINK_FAILED, LINK_SECONDS, SLOW_SHARE, speed_metric
from tuneyard.training.runtime.eventlog import EventLog
from tuneyard.training.runtime.hardware import RANK_TIMEOUT, Hardware
from tuneyard.training.runtime.process import machine_count, machine_index

_LINK_NUMBERS = 2**22
_PROBE_EVERY_SECONDS = 30
# One slow probe can be chance, such as a checkpoint that is being hashed.
_SLOW_PROBES = 3


def require_link(hardware: Hardware, events: EventLog) -> None:
    """The machines reach each other by TCP, but NCCL may take another path, on which it would wait for hours."""
    if machine_count() == 1:
        return
    # NCCL connects only at its first use, so until now nothing has waited for the machine that is slowest to start.
    dist.barrier(dist.new_group(backend="gloo", timeout=RANK_TIMEOUT))
    summed: Future[float] = Future()

    def sum_twice() -> None:
        try:
            hardware.select_device()
            for _ in range(2):  # The first one also connects.
                values, began = torch.ones(_LINK_NUMBERS, device=hardware.device), time.perf_counter()
                dist.all_reduce(values)
                values[0].item()
            summed.set_result(time.perf_counter() - began)
        except Exception as error:
            summed.set_exception(error)

    threading.Thread(target=sum_twice, name="link", daemon=True).start()
    try:
        seconds = summed.result(2 * LINK_SECONDS)
    except TimeoutError:
        raise UnavailableError(
            f"The machines reach each other, but a sum across their devices by {dist.get_backend()} did not end in "
            f"{2 * LINK_SECONDS} seconds. Have the operator check their InfiniBand or RoCE, with NCCL_DEBUG=INFO.",
            code=LINK_FAILED,
        ) from None
    events.info(f"A sum of 16 MiB across the {machine_count()} machines' devices takes {1000 * seconds:,.0f} ms.")


class Speeds:
    """A step takes equally long on all machines, since they wait for the slowest. So each times a product alone."""

    def __init__(self, hardware: Hardware, events: EventLog) -> None:
        self._hardware, self._events = hardware, events
        self._due_at = 0.0
        self._shares: list[float] = []
        self._slow_probes = [0] * machine_count()

    def metrics(self) -> dict[str, float]:
        """Each machine's speed as a share of the quickest one's. All ranks call this together, between two steps."""
        if machine_count() > 1 and any(self._hardware.gather(time.monotonic() >= self._due_at)):
            self._compare(self._hardware.gather((machine_index(), self._probe())))
            self._due_at = time.monotonic() + _PROBE_EVERY_SECONDS
        return {speed_metric(machine): share for machine, share in enumerate(self._shares)}

    def _probe(self) -> float:
        hardware = self._hardware
        side = 768 if hardware.cpu else 8192 if torch.accelerator.get_memory_info()[0] > 2**30 else 2048
        matrix = torch.ones(side, side, dtype=hardware.dtype, device=hardware.device)
        (matrix @ matrix)[0, 0].item()
        began = time.perf_counter()
        for _ in range(8):
            product = matrix @ matrix
        product[0, 0].item()
        return (time.perf_counter() - began) / side**3

    def _compare(self, probes: list[tuple[int, float]]) -> None:
        seconds = [max(taken for place, taken in probes if place == machine) for machine in range(machine_count())]
        self._shares = [min(seconds) / taken for taken in seconds]
        for machine, share in enumerate(self._shares):
            self._slow_probes[machine] = self._slow_probes[machine] + 1 if share < SLOW_SHARE else 0
            if self._slow_probes[machine] == _SLOW_PROBES:
                self._events.warning(
                    f"Machine {machine + 1} computes at {share:.0%} of the quickest one's speed, and the others wait "
                    "for it. Have the operator check its cooling, and what else runs on it."
                )
