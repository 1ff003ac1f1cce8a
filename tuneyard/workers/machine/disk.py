"""Checking that the disk has space for an attempt before it starts, and not at its first checkpoint."""

import shutil
from pathlib import Path

from tuneyard.common.errors import UnavailableError
from tuneyard.common.model_files import count_parameters, read_shapes
from tuneyard.common.sizes import size_text
from tuneyard.spec.events import DISK_FULL
from tuneyard.spec.export import ExportTask
from tuneyard.spec.gguf import DISK_BYTES
from tuneyard.spec.worker import Assignment
from tuneyard.spec.workfolder import TrainerTask

# A weight and AdamW's two moments, in fp32.
_CHECKPOINT_BYTES_A_WEIGHT = 12
# Behind a slow store: one that is being uploaded, one that waits, and one that is being written.
_CHECKPOINTS_AT_ONCE = 3
_MARGIN_BYTES = 16 * 2**20


def needed_bytes(assignment: Assignment, model_path: Path) -> int:
    """The most that the attempt's work folder will hold."""
    inputs, task = sum(file.size for file in assignment.files), assignment.task
    if isinstance(task, TrainerTask):
        stored = sum(file.size for point in assignment.checkpoints[:1] for file in point.files)
        copies = _CHECKPOINTS_AT_ONCE + bool(task.spec.evaluation.patience)
        whole, resources = _CHECKPOINT_BYTES_A_WEIGHT * _trained_weights(task, model_path), task.spec.resources
        outputs = copies * (stored or whole)
        if assignment.member is not None and resources.strategy == "fsdp2":
            outputs = stored + copies * whole // resources.machines
    elif isinstance(task, ExportTask) and task.spec.format == "merged":
        outputs = (4 if task.spec.precision == "fp32" else 2) * count_parameters(model_path)
    elif isinstance(task, ExportTask) and task.spec.format == "gguf":
        outputs = int(DISK_BYTES[task.spec.quantization] * count_parameters(model_path))
    else:
        outputs = inputs if isinstance(task, ExportTask) else 0
    return inputs + outputs + _MARGIN_BYTES


def _trained_weights(task: TrainerTask, model_path: Path) -> int:
    if not task.spec.tuning.is_adapter:
        return count_parameters(model_path)
    # As if every matrix of the layers were adapted.
    shapes = read_shapes(model_path).items()
    sides = sum(sum(shape) for name, shape in shapes if len(shape) == 2 and "layers." in name and "experts" not in name)
    return task.spec.tuning.rank * sides


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free


def is_full(folder: Path) -> bool:
    return free_bytes(folder) < _MARGIN_BYTES


def require_space(folder: Path, needed: int, what: str, where: str) -> None:
    if (free := free_bytes(folder)) < needed:
        raise UnavailableError(
            f"{what} needs {size_text(needed)} of disk, and the worker has {size_text(free)} free. "
            f"Ask its operator to free space in {where}.",
            code=DISK_FULL.code,
        )
