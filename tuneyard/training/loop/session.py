"""Everything that one run of the trainer has loaded."""

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tuneyard.common.errors import UserError
from tuneyard.data.chat.reader import ReplyReader
from tuneyard.data.chat.reply_format import reply_format
from tuneyard.data.rendering.chat_template import Tools
from tuneyard.data.rendering.render import Renderer
from tuneyard.data.seen_prompts import read_seen
from tuneyard.data.step_plan import Split, StepPlan
from tuneyard.data.tokens import TokenFile
from tuneyard.rewards.judge.judges import Judges
from tuneyard.rewards.reply import Reply
from tuneyard.rewards.scorer import Scorer
from tuneyard.spec.events import PassLayout
from tuneyard.spec.job import JobSpec
from tuneyard.spec.methods import Grpo, Metric
from tuneyard.spec.workfolder import TrainerTask, WorkFolder
from tuneyard.training.checkpoints.loading import read_checkpoint
from tuneyard.training.checkpoints.run_state import RunState
from tuneyard.training.engines import engine_for
from tuneyard.training.engines.base import Engine
from tuneyard.training.evaluation.metrics import HeldOutMetric
from tuneyard.training.logprobs.primitive import LogProbs
from tuneyard.training.logprobs.selfcheck import checked
from tuneyard.training.loop.optimizers import require_sound_optimizer
from tuneyard.training.loop.sizing import apply_layout, fitting_layout, sampling_batch
from tuneyard.training.model.compiling import is_worth_compiling
from tuneyard.training.model.loading import load_model
from tuneyard.training.model.reference import Reference
from tuneyard.training.model.towers import trains_tower
from tuneyard.training.rollouts.episodes import Player
from tuneyard.training.rollouts.judges import JUDGE_CALLS, load_judges
from tuneyard.training.runtime.eventlog import EventLog
from tuneyard.training.runtime.failures import loading_checkpoint
from tuneyard.training.runtime.hardware import Hardware
from tuneyard.training.runtime.heartbeat import HeartbeatRecorder
from tuneyard.training.runtime.process import StopSwitch
from tuneyard.training.sampling.constraints import JsonReplies
from tuneyard.training.sampling.sampler import Sampler
from tuneyard.training.sampling.vllm_choice import start_vllm
from tuneyard.training.sampling.vllm_sampler import VllmSampler
from tuneyard.training.vision.attaching import show_files


@dataclass(frozen=True)
class JobData:
    """A job's rows and how to read them, which is all of a session that needs no model."""

    task: TrainerTask
    split: Split
    renderer: Renderer
    held_out_metric: HeldOutMetric

    @staticmethod
    def read(task: TrainerTask, folder: WorkFolder, renderer: Renderer, held_out_metric: HeldOutMetric) -> "JobData":
        return JobData(task, _read_split(task, folder), renderer, held_out_metric)

    @property
    def metric(self) -> Metric:
        """What held-out rows are scored by."""
        return self.spec.method_info.metric

    @property
    def spec(self) -> JobSpec:
        return self.task.spec

    def read_reply(self, prompt: Sequence[int], tokens: Sequence[int], tools: Tools = None) -> Reply:
        return ReplyReader(reply_format(self.renderer), prompt, tools=tools).for_rewards(tokens)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.renderer.decode(tokens, skip_special_tokens=True)

    def readable(self, tokens: Sequence[int]) -> str:
        """With the template's marks, and without the images."""
        text, images = self.renderer.decode(tokens), self.renderer.images
        return images.removed_from(text) if images else text


@dataclass(frozen=True)
class Session(JobData):
    folder: WorkFolder
    events: EventLog
    stop: StopSwitch
    hardware: Hardware
    plan: StepPlan
    engine: Engine
    model: Any
    """It holds the checkpoint's weights if the task resumes from one."""
    reference: Reference
    longest: int
    """The most tokens that one pass may have to hold."""
    state: RunState
    log_probs: LogProbs
    sampler: Sampler
    vllm: VllmSampler | None
    """Samples GRPO's replies in place of `sampler`, where it can be used."""
    scorer: Scorer
    judges: Judges = field(default_factory=Judges)
    player: Player | None = None
    """For a job with an environment."""
    heartbeat: HeartbeatRecorder = field(default_factory=HeartbeatRecorder)
    started_at: float = field(default_factory=time.monotonic)

    @classmethod
    def load(
        cls,
        task: TrainerTask,
        folder: WorkFolder,
        events: EventLog,
        stop: StopSwitch,
        hardware: Hardware,
        held_out_metric: HeldOutMetric,
    ) -> Self:
        spec = task.spec
        split = _read_split(task, folder)
        if not split.train:
            raise UserError("No row is left to train on. Check the data and training.max_tokens.", code="no_rows")
        renderer = Renderer.load(task.model_path, spec.training.image_size)
        require_sound_optimizer(spec, hardware)
        engine = engine_for(spec, hardware)
        model = load_model(task, folder, engine)
        if task.image_files:
            show_files(model, hardware, folder, task.image_files, [renderer.images], is_frozen=not trains_tower(model))

        reply_tokens = spec.sampled_tokens
        # Models without position embeddings name no limit.
        context_tokens = renderer.context_tokens or sys.maxsize
        pad_tokens = min(spec.training.pad_tokens or 0, context_tokens)
        longest_row = max(min(split.train.longest_row + reply_tokens, context_tokens), pad_tokens)
        plan = StepPlan(len(split.train), spec)
        # Before the checkpoint is read, so that every attempt of a job checks the same weights and decides alike.
        log_probs = checked(
            LogProbs(hardware, longest_row, pad_tokens=pad_tokens, has_dropout=spec.tuning.dropout > 0),
            model,
            renderer.tokenizer,
            max(longest_row, split.evaluation.longest_row),
            events.warning,
            try_compiling=_wants_compiling(spec, split, plan, model, hardware),
        )
        reference = Reference(task, folder, engine, model, log_probs)
        if spec.needs_reference:
            reference.load()

        longest = spec.sequences_together * longest_row
        state = None
        if task.resume_step:
            with loading_checkpoint(task.resume_step):
                state = read_checkpoint(folder.checkpoint(task.resume_step), model, hardware)
        # Before the memory that is left is shared out.
        judges = load_judges(task, folder, events)
        judges.calls.update(state.method.get(JUDGE_CALLS, {}) if state else {})
        vllm = None
        has_steps = (task.resume_step or 0) < plan.total_steps and not (state and state.early_stop_reason)
        if has_steps or split.test:
            prompt = max(split.train.longest_row, split.evaluation.longest_row)
            # Before the layout, which takes what it leaves while it sleeps.
            vllm = start_vllm(
                task, model, renderer, log_probs, engine, min(prompt + reply_tokens, context_tokens), prompt, events
            )
        layout = task.layout or (state and state.layout)
        # Before the trial passes, after which a CPU's allocator keeps what is freed.
        replies = sampling_batch(spec, model, engine, max(longest_row, split.evaluation.longest_row))
        layout = layout or fitting_layout(spec, log_probs, model, engine, longest, spec.sequences_together)

        schema = spec.grpo and spec.grpo.json_schema
        held_to = JsonReplies(schema, renderer, model) if schema else None
        session = cls(
            task=task,
            folder=folder,
            events=events,
            stop=stop,
            hardware=hardware,
            split=split,
            plan=plan,
            renderer=renderer,
            engine=engine,
            model=model,
            reference=reference,
            longest=longest,
            state=state or RunState(layout=layout, precision=hardware.precision),
            log_probs=log_probs,
            sampler=Sampler(
                model, engine, renderer.stop_token_ids, context_tokens, events.warning, replies, held_to=held_to
            ),
            vllm=vllm,
            scorer=Scorer(spec.grpo.rewards if spec.grpo else [], judges),
            judges=judges,
            player=Player(spec.environment, task.policy, renderer) if spec.environment else None,
            held_out_metric=held_out_metric,
        )
        return session.with_layout(layout)

    def with_layout(self, layout: PassLayout) -> Self:
        self.state.layout = layout
        self.reference.scoring = apply_layout(layout, self.log_probs, self.model)
        return replace(self, log_probs=self.reference.scoring)

    @property
    def layout(self) -> PassLayout:
        return self.state.layout

    @property
    def last_step(self) -> int:
        """Of the job, or of a trial's round. The learning rate follows the whole job's schedule either way."""
        total = self.plan.total_steps
        return max(1, round(total * self.task.round.share)) if self.task.round else total

    @property
    def grpo(self) -> Grpo:
        assert self.spec.grpo is not None, "A resolved GRPO spec has these settings."
        return self.spec.grpo


def _read_split(task: TrainerTask, folder: WorkFolder) -> Split:
    evaluation_file = TokenFile(folder.root / task.evaluation_file) if task.evaluation_file else None
    seen = read_seen(folder.root / start for start in (task.start_adapter, task.base_weights) if start)
    return Split.of([TokenFile(folder.root / name) for name in task.train_files], evaluation_file, task.spec, seen)


def _wants_compiling(spec: JobSpec, split: Split, plan: StepPlan, model: Any, hardware: Hardware) -> bool:
    if spec.training.compile is not None or hardware.cpu:
        return bool(spec.training.compile)
    row_tokens = float(split.train.column("token_count").mean())
    if spec.grpo:
        row_tokens += spec.grpo.group_size * spec.grpo.max_completion_tokens / 2
    tokens = plan.total_steps * spec.training.batch_size * row_tokens
    return is_worth_compiling(model.num_parameters(), tokens / hardware.ranks)
