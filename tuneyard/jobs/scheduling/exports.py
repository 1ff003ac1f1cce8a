"""Placing exports: beside training and with no device, but one at a time on a worker."""

from collections import defaultdict
from collections.abc import Callable

from tuneyard.common import llama_cpp
from tuneyard.jobs.scheduling.entries import Machine, QueuedExport, Start, Wait

_LESS_RAM = "A merged export takes less with a lower shard_gib."


class ExportPlanner:
    def __init__(self, fleet: list[Machine], training: set[str]) -> None:
        """`training` has worker ids."""
        self._training = training
        self._exporting = {machine.worker_id for machine in fleet if machine.is_exporting}
        self._regions: dict[str, list[Machine]] = defaultdict(list)
        for machine in fleet:
            if not machine.is_draining:
                self._regions[machine.region].append(machine)

    def place(self, export: QueuedExport, hold_back: Callable[[str], None]) -> Start | Wait:
        """Start it on a worker that has enough free RAM, or else on one that runs nothing."""
        key, where = export.model.key, f"online in {export.region}"
        if not (machines := self._regions[export.region]):
            return Wait(export.id, f"No worker is {where} and taking work. The export starts when one is.")
        if export.needs_llama_cpp and not (machines := [item for item in machines if item.has_llama_cpp]):
            return Wait(export.id, f"No worker {where} has llama.cpp, which a GGUF export needs. {llama_cpp.INSTALL}")
        with_model = machines if export.model.source == "hub" else [item for item in machines if key in item.model_keys]
        if not with_model:
            return Wait(export.id, f"No worker {where} has the model folder {export.model.name} as it was in training.")
        ram = f"{export.ram_gib:.0f} GiB of RAM"
        if not (large_enough := [item for item in with_model if item.ram_gib >= export.ram_gib]):
            lack = f"No worker {where} has both the model and the {ram} that the export takes."
            return Wait(export.id, f"{lack} {_LESS_RAM}")
        if not (available := [item for item in large_enough if item.worker_id not in self._exporting]):
            return Wait(export.id, "Waiting for another export to finish. A worker runs one at a time.")

        failed, training = export.failed_on, self._training
        if ready := [item for item in available if item.free_ram_gib >= export.ram_gib]:
            chosen = min(
                ready,
                key=lambda item: (
                    item.worker_id in failed,
                    item.is_cluster,
                    key not in item.model_keys,
                    item.worker_id in training,
                ),
            )
            return self._start(export, chosen)

        chosen = min(
            available, key=lambda item: (item.worker_id in failed, item.worker_id in training, -item.free_ram_gib)
        )
        if chosen.worker_id not in training:
            # Waiting would free nothing more here. The program counts exactly, and succeeds or says what is short.
            return self._start(export, chosen)
        # Its jobs hold the memory. Stop new jobs from starting there, or the export could wait for ever.
        hold_back(chosen.worker_id)
        return Wait(export.id, f"Waiting for {ram} to come free on a worker in {export.region}. {_LESS_RAM}")

    def _start(self, export: QueuedExport, chosen: Machine) -> Start:
        self._exporting.add(chosen.worker_id)
        return Start(export.id, chosen.worker_id, "export", [], f"Starting on {chosen.name}.")
