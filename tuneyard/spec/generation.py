"""Generation: the task in which a base model, with each of some adapters, answers a file of prompts."""

from pathlib import Path
from typing import Literal

from tuneyard.common.addresses import AddressPolicy
from tuneyard.common.schema import Message
from tuneyard.spec.environment import Environment
from tuneyard.spec.job import Tuning
from tuneyard.spec.judges import LocalJudge
from tuneyard.spec.template_options import TemplateOptions

REPLIES = "replies.jsonl"
"""The one file of a saved chunk, and of the result. Each line is a `data.generation.Generated`."""


class Answerer(Message):
    place: int
    """Among all of the work's models."""
    name: str
    adapter: str | None = None
    """Its folder, relative to the work folder."""
    tuning: Tuning | None = None
    """The adapter's shape."""
    system_prompt: str | None = None
    template_options: TemplateOptions | None = None
    image_size: int | None = None
    max_tokens: int


class GenerationTask(Message):
    """Work with several base models has one of these for each, in turn."""

    version: Literal[1] = 1
    model_path: Path
    model_revision: str | None = None
    base_weights: str | None = None
    """As `TrainerTask.base_weights`."""
    prompts: str
    """Relative to the work folder. Each line is a `data.generation.Prompt`."""
    image_files: list[str] = []
    """The images of their rows, relative to the work folder."""
    answerers: list[Answerer]
    model_count: int
    """Of the whole work."""
    saved: list[str] = []
    """Files of replies from earlier attempts and earlier base models. None of those is written again."""
    engine: Literal["vllm", "builtin"] | None = None
    json_schema: str | None = None
    """For the replies to rows."""
    environment: Environment | None = None
    """With one, a reply to a row is an episode."""
    judges: dict[str, LocalJudge] = {}
    """By the names that the rewards give them."""
    policy: AddressPolicy = AddressPolicy()
    """Where a judge's or an environment's URL may lead."""
    cpu: bool = False
    stall_seconds: float | None = None


class BatchTask(GenerationTask):
    """Its prompts are samples, which the server has rendered and will read."""

    kind: Literal["batch"] = "batch"


class EvaluationTask(GenerationTask):
    kind: Literal["evaluation"] = "evaluation"
    answer_key: str
    """A `data.evaluation.questions.AnswerKey`. The task that writes the last replies scores all of them by it."""
