"""The folders that the trainer writes: checkpoints and the result."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from tuneyard.spec.errors import TuneyardError
from tuneyard.spec.events import PassLayout
from tuneyard.spec.workfolder import TrainerTask
from tuneyard.training.model import ADAPTER_WEIGHTS, load_adapter, save_adapter

LAYOUT_NAME = "layout.json"


@contextmanager
def whole_folder(target: Path) -> Iterator[Path]:
    """A folder to fill, which takes the name `target` only once it is complete."""
    staging = target.with_name(f".{target.name}.partial")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        shutil.rmtree(target, ignore_errors=True)
        staging.rename(target)
    finally:
        # On a full disk, this frees the room that the last event needs.
        shutil.rmtree(staging, ignore_errors=True)


def write_checkpoint(target: Path, trainer: Any, task: TrainerTask, layout: PassLayout) -> None:
    """There is no random state to save: the data order and every draw follow from the seed and the step."""
    with whole_folder(target) as folder:
        save_adapter(trainer.model, folder, task.spec.model, task.model_revision)
        trainer._save_optimizer_and_scheduler(str(folder))
        trainer.state.save_to_json(str(folder / TRAINER_STATE_NAME))
        (folder / LAYOUT_NAME).write_text(layout.model_dump_json())


def read_checkpoint(folder: Path, model: Any) -> PassLayout:
    """Load the adapter. The Trainer loads the rest, but would silently start afresh on a file that is missing."""
    for name in (ADAPTER_WEIGHTS, OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME, LAYOUT_NAME):
        if not (folder / name).is_file():
            raise TuneyardError(
                f"Training cannot continue from {folder.name}, which lacks {name}. Submit the job again.",
                code="checkpoint_incomplete",
            )
    load_adapter(model, folder)
    return PassLayout.model_validate_json((folder / LAYOUT_NAME).read_bytes())


def write_result(target: Path, model: Any, tokenizer: Any, task: TrainerTask) -> None:
    # An operator's folder has no name on the hub, so only its path lets PEFT find the base model.
    base_name = task.spec.model if task.model_revision else str(task.model_path)
    with whole_folder(target) as folder:
        save_adapter(model, folder, base_name, task.model_revision)
        tokenizer.save_pretrained(folder)
