"""A generation task from start to end: each model answers the prompts that it has not answered yet."""

from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from typing import Any

from tuneyard.common.errors import UserError
from tuneyard.data.chat.reader import ReplyReader
from tuneyard.data.chat.reply_format import reply_format
from tuneyard.data.generation import Generated, Prompt, RenderedPrompt, render_prompts, with_system
from tuneyard.data.memory import SAMPLING_BATCH
from tuneyard.data.rendering.render import Renderer
from tuneyard.rewards.reply import Reply
from tuneyard.spec.events import Plan, Progress
from tuneyard.spec.generation import Answerer, GenerationTask
from tuneyard.spec.workfolder import WorkFolder
from tuneyard.training.generation.base_model import BaseModel
from tuneyard.training.generation.replies import Replies
from tuneyard.training.rollouts.episodes import Opening, Player
from tuneyard.training.runtime.eventlog import EventLog
from tuneyard.training.runtime.failures import is_out_of_memory
from tuneyard.training.runtime.hardware import Hardware
from tuneyard.training.runtime.heartbeat import HeartbeatRecorder
from tuneyard.training.runtime.process import StopSwitch
from tuneyard.training.runtime.quiet import quieten_libraries
from tuneyard.training.sampling.vllm_choice import MOST_REPLIES

ROWS_AT_A_TIME = 2 * SAMPLING_BATCH
# vLLM takes the weights anew at each call, and its last few replies leave the device idle.
_ROWS_AT_A_TIME_WITH_VLLM = 4 * MOST_REPLIES
_OUT_OF_MEMORY = (
    "The model ran out of memory on one reply at a time. "
    "Lower max_tokens, shorten the longest rows, or choose a GPU with more memory."
)


def pausing(stop: StopSwitch, heartbeat: HeartbeatRecorder) -> Callable[[], None]:
    def pause() -> None:
        heartbeat.advance()
        stop.raise_if_requested()

    return pause


def generate(task: GenerationTask, folder: WorkFolder, events: EventLog, pause: Callable[[], None]) -> Replies:
    """Writes this task's replies as the result, and returns those of the whole work. `pause` may raise to stop."""
    quieten_libraries()
    replies = Replies(folder, events, task.saved)
    try:
        _Generation(task, folder, events, pause, replies).run()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    else:
        replies.write_result([answerer.place for answerer in task.answerers])
        return replies
    finally:
        replies.save()
    # Outside the handler, or it would be explained as a job's lack of memory.
    raise UserError(_OUT_OF_MEMORY, code="out_of_memory")


class _Generation:
    def __init__(
        self, task: GenerationTask, folder: WorkFolder, events: EventLog, pause: Callable[[], None], replies: Replies
    ) -> None:
        self._task, self._folder, self._events, self._pause, self._replies = task, folder, events, pause, replies
        self._renderer = Renderer.load(task.model_path)
        with (folder.root / task.prompts).open("rb") as file:
            self._prompts = [Prompt.model_validate_json(line) for line in file]
        self._player = Player(task.environment, task.policy, self._renderer) if task.environment else None
        self._total = task.model_count * len(self._prompts)

    def run(self) -> None:
        left = [(answerer, self._unanswered(answerer)) for answerer in self._task.answerers]
        rows = [row for _, some in left for row in some.values()]
        if kept := len(left) * len(self._prompts) - len(rows):
            self._events.info(f"Going on from {kept:,} saved replies.")
        if not rows:
            return
        hardware = Hardware.detect(self._task.cpu)
        with hardware.opened(), closing(self._player) if self._player else nullcontext():
            longest_given = max((len(sequence) for row in rows for sequence in row.given), default=0)
            longest_prompt = max(len(row.tokens) for row in rows)
            base = BaseModel(self._task, self._folder, self._events, hardware, longest_prompt, longest_given)
            self._events.info(f"Loaded the base model on {hardware.device.type.upper()} in {hardware.precision}.")
            self._events.emit(Plan(first_step=len(self._replies) + 1, total_steps=self._total))
            self._events.phase("evaluating")
            for answerer, some in (pair for pair in left if pair[1]):
                with base.answering_as(answerer) as model:
                    self._answer(base, model, answerer, some)

    def _unanswered(self, answerer: Answerer) -> dict[int, RenderedPrompt]:
        """By index, from the shortest, so that a batch has little padding."""
        indices = [index for index in range(len(self._prompts)) if (answerer.place, index) not in self._replies.by_key]
        prompts = [self._prompts[index] for index in indices]
        renderer = self._renderer.with_image_size(answerer.image_size)
        rendered = render_prompts(renderer, prompts, answerer.system_prompt, answerer.template_options)
        if problem := next((row.problem for row in rendered if row.problem), None):
            fix = "Run the same Tuneyard version on the server and its workers."
            raise UserError(f"This worker cannot use a row that the server passed: {problem} {fix}")
        self._pause()
        return dict(sorted(zip(indices, rendered, strict=True), key=lambda item: len(item[1].tokens)))

    def _answer(self, base: BaseModel, model: Any, answerer: Answerer, rows: dict[int, RenderedPrompt]) -> None:
        waiting = list(rows)
        while waiting:
            doing = f"{answerer.name}: {len(self._prompts) - len(waiting):,} of {len(self._prompts):,} rows"
            self._events.emit(Progress(share=len(self._replies) / self._total, doing=doing))
            size = _ROWS_AT_A_TIME_WITH_VLLM if base.vllm and base.vllm.engine else ROWS_AT_A_TIME
            some, waiting = {index: rows[index] for index in waiting[:size]}, waiting[size:]
            self._replies.add(list(self._generated(base, model, answerer, some)))

    def _generated(
        self, base: BaseModel, model: Any, answerer: Answerer, rows: dict[int, RenderedPrompt]
    ) -> Iterator[Generated]:
        asked = [
            Opening(prompt.asked, row.tokens, prompt.task_seed)
            for index, row in rows.items()
            if (prompt := self._prompts[index]).asked
        ]
        sampled = iter(base.sampled(model, [self._prompts[index] for index in rows], self._pause))
        written = iter(self._answers(base, model, answerer, asked))
        losses = iter(base.losses(model, [row.given for row in rows.values() if row.given], self._pause))
        for index, row in rows.items():
            generated = Generated(model=answerer.place, prompt=index)
            if self._prompts[index].asked:
                generated.reply = next(written)
            if self._prompts[index].sample:
                generated.sequences, generated.refusal = next(sampled)
            if row.given:
                generated.loss, generated.loss_tokens = next(losses)
            yield generated

    def _answers(self, base: BaseModel, model: Any, answerer: Answerer, asked: list[Opening]) -> list[Reply]:
        if self._player:
            if system := answerer.system_prompt:
                asked = [
                    one._replace(row=one.row | {"prompt": with_system(one.row["prompt"], system)}) for one in asked
                ]
            with base.writing_turns(model, self._pause) as write:
                played = self._player.play(asked, answerer.max_tokens, answerer.template_options, write, self._pause)
            return [rollout.reply for rollout in played]
        written = base.replies(model, [one.prompt for one in asked], answerer.max_tokens, self._pause)
        return [
            ReplyReader(reply_format(self._renderer), one.prompt, tools=one.row.get("tools")).for_rewards(tokens)
            for one, tokens in zip(asked, written, strict=True)
        ]
