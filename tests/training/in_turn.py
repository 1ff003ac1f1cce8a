"""Runs several work folders in one set of processes, since the imports take far longer than a tiny job."""

import itertools
import os
import sys
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from unittest import mock

from torch.distributed.fsdp._fully_shard import _fsdp_param_group

from tests.training.jobs import Job
from tests.training.pretend_gpu import as_on_a_gpu
from tuneyard.spec.workfolder import WorkFolder
from tuneyard.training.engines.base import Engine
from tuneyard.training.engines.fsdp import Fsdp
from tuneyard.training.runtime import program
from tuneyard.training.runtime.process import StopSwitch


@contextmanager
def counting_gathers(folder):
    """Writes how often FSDP gathered a group. Marker files fix its room for sampling, or its optimizer's format."""
    room, gather = folder.root / "room", _fsdp_param_group.foreach_all_gather
    calls = itertools.count()
    with ExitStack() as patches:
        counted = lambda *given: (next(calls), gather(*given))[1]  # noqa: E731
        patches.enter_context(mock.patch.object(_fsdp_param_group, "foreach_all_gather", counted))
        if room.exists():
            fixed = property(lambda engine: int(room.read_text()), lambda engine, value: None)
            patches.enter_context(mock.patch.object(Fsdp, "sampling_room", fixed))
        if (folder.root / "as-0.1.0").exists():
            patches.enter_context(mock.patch.object(Fsdp, "save_optimizer", Engine.save_optimizer))
        yield
    (folder.root / "gathers").write_text(str(next(calls)))


if __name__ == "__main__":
    for folder in map(WorkFolder, map(Path, sys.argv[1:])):
        with as_on_a_gpu() if Job(folder).task.spec.training.compile else nullcontext(), counting_gathers(folder):
            ended = program.run(folder, StopSwitch(folder))
        if ended.failure:
            print(folder.root, ended.failure.traceback, flush=True)
            os._exit(1)
    os._exit(0)
