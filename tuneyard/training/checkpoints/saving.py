"""Checkpoints. Training waits only for a copy in the machine's memory, which a thread then writes to the disk."""

import copy
import shutil
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import transform_subclass
from torch.utils._pytree import tree_leaves, tree_map_only
from torchao.optim.subclass_8bit import OptimState8bit
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME

from tuneyard.common.errors import TuneyardError, UnavailableError
from tuneyard.common.ram import usable_ram
from tuneyard.training.checkpoints.outputs import save_companions, staging_folder
from tuneyard.training.checkpoints.run_state import RUN_STATE_NAME
from tuneyard.training.checkpoints.shares import WeightShare, gather_own, own_tensors
from tuneyard.training.checkpoints.weights import own_slice
from tuneyard.training.loop.session import Session
from tuneyard.training.runtime.failures import explain
from tuneyard.training.runtime.hardware import RANK_TIMEOUT
from tuneyard.training.runtime.process import keeps_folder, machine_index

_SHARE_OF_FREE_RAM = 0.7
# After an error, how long a rank waits for the others to finish a checkpoint.
_GRACE_SECONDS = 300


class CheckpointWriter:
    """All ranks use it together. Leaving it waits for the checkpoint that is being written, also after an error."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[None] | None = None
        self._staging: Path | None = None
        self._companions: TemporaryDirectory[str] | None = None
        # A process group for that thread alone, whose collectives would interleave with those of training.
        self._ranks: Any = dist.new_group(backend="gloo", timeout=RANK_TIMEOUT) if session.hardware.ranks > 1 else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._thread.shutdown(wait=False)
        try:
            with self._session.heartbeat.untimed():
                if not error:
                    self.wait()
                elif self._writing:
                    # Once this rank reports its error, the others are ended.
                    futures.wait([self._writing], _GRACE_SECONDS if self._ranks else None)
        finally:
            if self._companions:
                self._companions.cleanup()
            if self._staging and keeps_folder():
                shutil.rmtree(self._staging, ignore_errors=True)

    def wait(self) -> None:
        if self._writing:
            self._writing.result()

    def raise_if_failed(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def save(self, trainer: Any, on_saved: Callable[[float], None]) -> None:
        """`on_saved` gets the seconds that it all took, once the folder is complete. `wait` for the last one first."""
        began, session = time.perf_counter(), self._session
        hardware, engine = session.hardware, session.engine
        target = session.folder.checkpoint(trainer.state.global_step)
        folder = staging_folder(target)
        if keeps_folder():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
        # Once, and on this thread, which is the one that uses the tokenizer.
        if hardware.rank == 0 and self._companions is None:
            self._companions = TemporaryDirectory(prefix=".companions-", dir=session.folder.root)
            save_companions(session, Path(self._companions.name))
        optimizer = engine.optimizer_state()
        # Without room for a copy, the live tensors are written, and training waits for that.
        wanted = hardware.gather((machine_index(), self._bytes_to_copy(optimizer)))
        here = sum(size for machine, size in wanted if machine == machine_index())
        copies = all(hardware.gather(here < _SHARE_OF_FREE_RAM * usable_ram().available))
        weights = gather_own(session)
        if copies:
            optimizer = tree_map_only(torch.Tensor, _copy_on_cpu, optimizer)
            weights = {name: weight.clone() for name, weight in weights.items()} if hardware.cpu else weights
        share = WeightShare.of(session, weights)
        schedule, progress = copy.deepcopy((trainer.lr_scheduler.state_dict(), trainer.state))
        run_state = session.state.model_dump_json()

        def write_own_files() -> None:
            if optimizer is not None:
                engine.save_optimizer(optimizer, folder, self._ranks)
            share.write(folder)
            if self._companions:
                shutil.copytree(self._companions.name, folder, dirs_exist_ok=True)
                torch.save(schedule, folder / SCHEDULER_NAME)
                progress.save_to_json(str(folder / TRAINER_STATE_NAME))
                (folder / RUN_STATE_NAME).write_text(run_state)

        def name_folder() -> None:
            if keeps_folder():
                shutil.rmtree(target, ignore_errors=True)
                folder.rename(target)
            on_saved(time.perf_counter() - began)

        def write() -> None:
            self._on_all_ranks(write_own_files)
            self._on_all_ranks(name_folder)

        self._staging, self._writing = folder, self._thread.submit(write)
        if not copies:
            self.wait()

    def _bytes_to_copy(self, optimizer: dict[str, Any] | None) -> int:
        state = [own_slice(leaf) for leaf in tree_leaves(optimizer) if isinstance(leaf, torch.Tensor)]
        return sum(
            tensor.numel() * (1 if isinstance(tensor, OptimState8bit) else tensor.element_size())
            for tensor in (*state, *own_tensors(self._session).values())
        )

    def _on_all_ranks(self, write: Callable[[], None]) -> None:
        """Returns once all have written. If one fails, all raise."""
        if self._ranks is None:
            return write()
        failures: list[Any] = [None] * self._ranks.size()
        try:
            write()
        except Exception as error:
            dist.all_gather_object(failures, explain(error), self._ranks)
            raise
        dist.all_gather_object(failures, None, self._ranks)
        for rank, failure in enumerate(failures):
            if failure:
                message = f"Rank {rank} could not write its part of a checkpoint. {failure.message}"
                raise (UnavailableError if failure.retry else TuneyardError)(message, code=failure.code)
        return None


def _copy_on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, OptimState8bit):
        # It ignores `copy=True`.
        return transform_subclass(tensor, lambda name, part: _copy_on_cpu(part))
    return tensor.to("cpu", copy=True)
