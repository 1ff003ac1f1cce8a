"""The folders that the trainer writes, which get their names only once they are complete."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from tuneyard.data.seen_prompts import write_seen
from tuneyard.training.checkpoints.rounding import narrow_result
from tuneyard.training.checkpoints.shares import WeightShare, gather_own
from tuneyard.training.loop.session import Session
from tuneyard.training.runtime.process import keeps_folder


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
    hardware, weights, target = session.hardware, gather_own(session), session.folder.result
    if not session.spec.tuning.is_adapter and (why_not := narrow_result(session.model, weights, hardware)):
        session.events.warning(why_not)
    share = WeightShare.of(session, weights)
    with whole_folder(target) if keeps_folder() else nullcontext(staging_folder(target)) as folder:
        hardware.meet()
        share.write(folder)
        if hardware.rank == 0:
            save_companions(session, folder)
        hardware.meet()
    hardware.meet()


def save_companions(session: Session, folder: Path) -> None:
    """Writes the files that go with the weights and never change: the tokenizer, and the prompts trained on."""
    session.renderer.save_tokenizer(folder, session.spec.training.template_options)
    write_seen(folder, session.split.seen)
