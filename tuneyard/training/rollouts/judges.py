"""A task's judges. One that runs here is loaded on the trainer's own device, so that a single GPU is enough."""

import json
import os

from tuneyard.data.chat.judging import Draw, ModelJudge
from tuneyard.data.generation import Prompt
from tuneyard.data.rendering.render import Renderer
from tuneyard.rewards.judge.judges import Judges
from tuneyard.spec.generation import Answerer, GenerationTask
from tuneyard.spec.interactive import Sample
from tuneyard.spec.judges import KEYS_VARIABLE, LocalJudge
from tuneyard.spec.rewards import JudgeReward
from tuneyard.spec.workfolder import TrainerTask, WorkFolder
from tuneyard.training.generation.base_model import BaseModel
from tuneyard.training.runtime.eventlog import EventLog
from tuneyard.training.runtime.hardware import Hardware

JUDGE_CALLS = "judge_calls"
"""Where a checkpoint's `RunState.method` has their counts."""
# For the size of its batches, which are halved if memory runs out.
_USUAL_PROMPT_TOKENS, _USUAL_ANSWER_TOKENS = 2048, 512


def load_judges(task: TrainerTask | GenerationTask, folder: WorkFolder, events: EventLog) -> Judges:
    draws = {name: _load(name, judge, task.cpu, folder, events) for name, judge in task.judges.items()}

    def local(settings: JudgeReward) -> ModelJudge:
        judge = task.judges[settings.model]
        return ModelJudge(settings, Renderer.load(judge.model_path), judge.template_options, draws[settings.model])

    return Judges(task.policy, json.loads(os.environ.get(KEYS_VARIABLE) or "{}"), local)


def _load(name: str, judge: LocalJudge, cpu: bool, folder: WorkFolder, events: EventLog) -> Draw:
    answerer = Answerer(place=0, name=name, adapter=judge.adapter, tuning=judge.tuning, max_tokens=_USUAL_ANSWER_TOKENS)
    weights = judge.model_dump(include={"model_path", "base_weights"})
    task = GenerationTask(**weights, prompts="", answerers=[answerer], model_count=1, engine="builtin")
    base = BaseModel(task, folder, events, Hardware.detect(cpu), _USUAL_PROMPT_TOKENS, 0)
    model = base.with_adapter_of(answerer)
    events.info(f"Loaded the judge {name}.")

    def draw(samples: list[Sample]) -> list[list[int] | str]:
        drawn = base.sampled(model, [Prompt(sample=sample) for sample in samples], lambda: None)
        return [refusal or sequences[0].tokens for sequences, refusal in drawn]

    return draw
