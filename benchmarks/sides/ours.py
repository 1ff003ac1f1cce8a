"""`python -m tuneyard.training`, with the benchmark's reward and a note of its peak memory."""

import os
import runpy
import shutil
import sys
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.trial import Outcome, TimedStep, Trial, read_trial, write_outcome
from benchmarks.workloads import text_reward
from tuneyard.rewards.reply import Reply
from tuneyard.rewards.scorer import Scorer, Scores
from tuneyard.spec.events import Event, Log, Step
from tuneyard.spec.workfolder import TrainerTask, WorkFolder


def score(scorer: Scorer, rows: list[Any], replies: list[Reply]) -> list[Scores]:
    return [Scores(total=(value := text_reward(reply.text)), scores={"math": value}) for reply in replies]


def stop_at_the_mark(trial: Trial) -> list[float]:
    """Returns a list that gains each held-out reward. A job's own split would keep half of the rows for its verdict."""
    from tuneyard.data.tokens import TokenFile
    from tuneyard.training.evaluation.measures import measure
    from tuneyard.training.loop.after_step import AfterStep

    rewards, usual = [], AfterStep.after_step

    def after_step(self: AfterStep, session: Any, step: int, metrics: dict[str, float]) -> tuple[bool, bool]:
        if step % trial.spec.evaluation.steps == 0:
            rewards.append(measure(session, TokenFile(trial.held_out[1])).mean)
            if rewards[-1] >= trial.mark:
                self.end_early("It has reached the mark.")
        return usual(self, session, step, metrics)

    AfterStep.after_step = after_step
    return rewards


def main(root: Path) -> None:
    trial, folder = read_trial(root), WorkFolder(root)
    shutil.copy(trial.tokens, root / "train.tokens")
    task = TrainerTask(
        job_id="benchmark", spec=trial.spec, model_path=trial.model, train_files=["train.tokens"], cpu=trial.cpu
    )
    task.image_files = [str(trial.images)] if trial.images else []
    rewards = stop_at_the_mark(trial) if trial.held_out else [0]
    folder.task.write_text(task.model_dump_json())

    with (
        # Entering a scorer would start the maths process, which nothing here uses, beside the timed steps.
        nullcontext() if trial.has_own_reward else patch.multiple(Scorer, score=score, __enter__=lambda scorer: scorer),
        # The trainer leaves through os._exit, which would take its peak memory with it.
        patch.object(os, "_exit", sys.exit),
        suppress(SystemExit),
    ):
        runpy.run_module("tuneyard.training", run_name="__main__")

    events = [Event.model_validate_json(line) for line in folder.events.read_bytes().splitlines()]
    if (ended := events[-1].body).outcome != "succeeded":
        sys.exit(f"{ended.failure.traceback or ''}\n{ended.failure.message}" if ended.failure else "It was stopped.")

    # Imported last, since the trainer may have settings to make before torch loads.
    from tuneyard.training.check.device import peak_memory_bytes
    from tuneyard.training.runtime.hardware import Hardware

    steps = [TimedStep(ended_at=event.time, **event.body.metrics) for event in events if isinstance(event.body, Step)]
    peak = peak_memory_bytes(Hardware.detect(trial.cpu).device)
    warnings = [log.message for event in events if isinstance(log := event.body, Log) and log.level == "warning"]
    began = steps[0].ended_at - steps[0].seconds
    write_outcome(
        root, Outcome(steps=steps, peak_bytes=peak, first_step_at=began, held_out_reward=rewards[-1], warnings=warnings)
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
