"""Everything that one run of the trainer has loaded."""

import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from tuneyard.data.plan import Split, StepPlan
from tuneyard.data.render import Renderer
from tuneyard.data.tokens import TokenFile
from tuneyard.rewards.scorer import Scorer
from tuneyard.spec.errors import UserError
from tuneyard.spec.events import PassLayout
from tuneyard.spec.job import Grpo, JobSpec
from tuneyard.spec.workfolder import TrainerTask, WorkFolder
from tuneyard.training.eventlog import EventLog
from tuneyard.training.hardware import Hardware
from tuneyard.training.logprobs import LogProbs
from tuneyard.training.model import load_model
from tuneyard.training.outputs import read_checkpoint
from tuneyard.training.process import StopSwitch
from tuneyard.training.sampler import Sampler
from tuneyard.training.selfcheck import checked
from tuneyard.training.sizing import apply_layout, choose_layout


@dataclass(frozen=True)
class Session:
    task: TrainerTask
    folder: WorkFolder
    events: EventLog
    stop: StopSwitch
    hardware: Hardware
    split: Split
    plan: StepPlan
    renderer: Renderer
    model: Any
    """The PEFT model, holding the checkpoint's adapter if the task resumes from one."""
    longest: int
    """The most tokens that one training sequence can have."""
    layout: PassLayout
    log_probs: LogProbs
    sampler: Sampler
    scorer: Scorer

    @classmethod
    def load(
        cls, task: TrainerTask, folder: WorkFolder, events: EventLog, stop: StopSwitch, hardware: Hardware
    ) -> Self:
        spec = task.spec
        evaluation_file = TokenFile(folder.root / task.evaluation_file) if task.evaluation_file else None
        split = Split.of([TokenFile(folder.root / name) for name in task.train_files], evaluation_file, spec)
        if not split.train:
            raise UserError("No row is left to train on. Check the data and training.max_tokens.", code="no_rows")
        renderer = Renderer.load(task.model_path)
        model = load_model(task.model_path, spec, hardware)

        reply_tokens = spec.grpo.max_completion_tokens if spec.grpo else 0
        # Models without position embeddings name no limit.
        context_tokens = renderer.context_tokens or sys.maxsize
        longest = min(split.train.longest_row + reply_tokens, context_tokens)
        # Before the checkpoint is read, so that every attempt of a job checks the same weights and decides alike.
        log_probs = checked(
            LogProbs(hardware, longest),
            model,
            renderer.tokenizer,
            max(longest, split.evaluation.longest_row),
            events.warning,
            try_blocks=not hardware.cpu,
        )
        saved = read_checkpoint(folder.checkpoint(task.resume_step), model) if task.resume_step else None
        layout = task.layout or saved or choose_layout(log_probs, model, longest, spec.training.token_budget)

        return cls(
            task=task,
            folder=folder,
            events=events,
            stop=stop,
            hardware=hardware,
            split=split,
            plan=StepPlan(len(split.train), spec),
            renderer=renderer,
            model=model,
            longest=longest,
            layout=layout,
            log_probs=apply_layout(layout, log_probs, model),
            sampler=Sampler(model, hardware, renderer.stop_token_ids, context_tokens),
            scorer=Scorer(spec.grpo.rewards if spec.grpo else []),
        )

    def with_layout(self, layout: PassLayout) -> Self:
        return replace(self, layout=layout, log_probs=apply_layout(layout, self.log_probs, self.model))

    @property
    def spec(self) -> JobSpec:
        return self.task.spec

    @property
    def grpo(self) -> Grpo:
        assert self.spec.grpo is not None, "A resolved GRPO spec has these settings."
        return self.spec.grpo

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.renderer.tokenizer.decode(list(tokens), skip_special_tokens=True))

    def rewards(self, rows: list[Any], replies: list[str]) -> list[float | None]:
        """Each reply's weighted sum. None where a scorer failed, since a part of the sum would rank it wrongly."""
        weights = [reward.weight for reward in self.grpo.rewards]
        # A group's replies often repeat, and scoring one can take longer than sampling it.
        distinct = {(id(row), reply): row for row, reply in zip(rows, replies, strict=True)}
        scored = self.scorer.score(list(distinct.values()), [reply for _, reply in distinct])
        sums = {
            key: None if None in scores else sum(map(operator.mul, weights, scores))
            for key, scores in zip(distinct, scored, strict=True)
        }
        return [sums[id(row), reply] for row, reply in zip(rows, replies, strict=True)]
