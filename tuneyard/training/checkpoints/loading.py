"""Reading a checkpoint, to resume from it."""

from pathlib import Path
from typing import Any

from transformers import TrainerState
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME

from tuneyard.training.checkpoints.run_state import RUN_STATE_NAME, RunState
from tuneyard.training.checkpoints.weights import load_weights_in_turn
from tuneyard.training.runtime.hardware import Hardware


def read_run_state(folder: Path) -> RunState:
    return RunState.model_validate_json((folder / RUN_STATE_NAME).read_bytes())


def read_checkpoint(folder: Path, model: Any, hardware: Hardware) -> RunState:
    """Load the weights. The Trainer loads the rest, but would silently start afresh on a file that is missing."""
    for name in (SCHEDULER_NAME, TRAINER_STATE_NAME, RUN_STATE_NAME):
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder.name} lacks {name}")
    TrainerState.load_from_json(str(folder / TRAINER_STATE_NAME))
    load_weights_in_turn(model, folder, hardware)
    return read_run_state(folder)
