"""The models that the form offers, each with settings that suit it."""

from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from tuneyard.spec.dataset import Method

Defaults = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class ModelTemplate:
    hub_id: str
    note: str
    defaults: dict[Method, Defaults] = field(default_factory=dict)
    """For an adapter on one GPU."""

    @property
    def name(self) -> str:
        return self.hub_id.partition("/")[2]


def _defaults(sft_rate: float, sft_batch: int, prompts: int, reply_tokens: int) -> dict[Method, Defaults]:
    return {
        "sft": {"training": {"learning_rate": sft_rate, "batch_size": sft_batch}},
        "grpo": {"training": {"batch_size": prompts}, "grpo": {"max_completion_tokens": reply_tokens}},
        # A pair is two sequences, so a step costs about as much as SFT's.
        "dpo": {"training": {"batch_size": sft_batch // 2}},
    }


TEMPLATES = [
    ModelTemplate("Qwen/Qwen2.5-3B-Instruct", "A good first choice on one GPU", _defaults(2e-4, 16, 8, 1024)),
    ModelTemplate("Qwen/Qwen2.5-7B-Instruct", "Stronger, and about half as fast", _defaults(1e-4, 16, 8, 1024)),
    ModelTemplate("Qwen/Qwen2.5-14B-Instruct", "The strongest here; best on 80 GB", _defaults(1e-4, 16, 8, 1024)),
    ModelTemplate("Qwen/Qwen3-8B", "Thinks before it answers", _defaults(1e-4, 16, 4, 4096)),
    ModelTemplate("Qwen/Qwen2-7B", "A base model, not tuned for chat", _defaults(1e-4, 16, 8, 1024)),
    ModelTemplate("meta-llama/Llama-3.2-1B", "A base model; needs a Hugging Face token", _defaults(3e-4, 16, 8, 512)),
    ModelTemplate(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "Small enough for a CPU",
        {
            "sft": {"training": {"learning_rate": 1e-3, "batch_size": 4}, "evaluation": {"sample_tokens": 48}},
            "grpo": {
                "training": {"learning_rate": 1e-4, "batch_size": 2},
                "grpo": {"group_size": 4, "max_completion_tokens": 64},
            },
            "dpo": {"training": {"learning_rate": 1e-4, "batch_size": 4}, "evaluation": {"sample_tokens": 48}},
        },
    ),
]


def find_template(name: str) -> ModelTemplate | None:
    return next((item for item in TEMPLATES if name.lower() in (item.name.lower(), item.hub_id.lower())), None)


def template_defaults(model: str, method: Method, *, gpus: int = 1, is_adapter: bool = True) -> Defaults:
    if (template := find_template(model)) is None:
        return {}
    defaults = deepcopy(template.defaults[method])
    defaults["training"]["batch_size"] *= gpus
    if not is_adapter:
        # A rate that suits an adapter would wreck the model's own weights.
        defaults["training"].pop("learning_rate", None)
    return defaults
