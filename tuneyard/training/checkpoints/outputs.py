"""The folders that the trainer writes, which get their names only once they are complete."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from tuneyard.data.seen_prompts import write_seen
from tuneyard.training.checkpoints.rounding import narrow_result
from tuneyard.training.checkpoints.weights import adapter_base, gather_weights, save_adapter, save_model
from tuneyard.training.loop.session import Session


@contextmanager
def whole_folder(target: Path) -> Iterator[Path]:
    """A folder to fill, which takes the name `target` only once it is complete."""
    staging = staging_folder(target)
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        shutil.rmtree(target, ignore_errors=True)
        staging.rename(target)
    finally:
        # On a full disk, this frees the room that the last event needs.
        shutil.rmtree(staging, ignore_errors=True)


def staging_folder(target: Path) -> Path:
    return target.with_name(f".{target.name}.partial")


def link_weights(checkpoint: Path, target: Path) -> None:
    """A second name for a checkpoint's weights, which outlives the supervisor's deleting of the first."""
    with whole_folder(target) as folder:
        for path in [*checkpoint.glob("*.safetensors"), *checkpoint.glob("*.json")]:
            try:
                os.link(path, folder / path.name)
            except OSError:
                shutil.copy(path, folder)


def write_result(session: Session) -> None:
    """All ranks call this together."""
    model, writes = session.model, session.hardware.rank == 0
    weights = gather_weights(model, session.engine.trained_dtype, keep=writes)
    if writes:
        with whole_folder(session.folder.result) as folder:
            if not session.spec.tuning.is_adapter and (
                why_not := narrow_result(model, weights, session.hardware.dtype)
            ):
                session.events.warning(why_not)
            save_weights(session, weights, folder)
            save_companions(session, folder)
    session.hardware.meet()


def save_companions(session: Session, folder: Path) -> None:
    """Writes the files that go with the weights and never change: the tokenizer, and the prompts trained on."""
    session.renderer.save_tokenizer(folder, session.spec.training.template_options)
    write_seen(folder, session.split.seen)


def save_weights(session: Session, weights: dict[str, torch.Tensor], folder: Path) -> None:
    if session.spec.tuning.is_adapter:
        task = session.task
        base = adapter_base(task.spec.model, task.model_revision, task.model_path, is_tuned=bool(task.base_weights))
        save_adapter(session.model, weights, folder, *base)
    else:
        session.model.generation_config.eos_token_id = list(session.renderer.stop_token_ids)
        save_model(session.model, weights, folder)
