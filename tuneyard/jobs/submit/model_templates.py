"""The models that the form offers, each with settings that suit it, and the defaults of any other model."""

import math
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from tuneyard.spec.methods import METHODS, Method

Defaults = dict[str, dict[str, Any]]

# The methods' own learning rates suit models of this size and larger.
_USUAL_PARAMETERS = 3.5e9
_LARGEST_RATE_FACTOR = 5


@dataclass(frozen=True)
class ModelTemplate:
    hub_id: str
    licence: str
    note: str
    defaults: dict[Method, Defaults] = field(default_factory=dict)
    """For an adapter on one GPU."""
    parameters: float = _USUAL_PARAMETERS
    """Given only for a smaller model, whose learning rates the form must show before the Hub has been asked."""

    @property
    def name(self) -> str:
        return self.hub_id.partition("/")[2]


def _for_preferences(defaults: Defaults) -> dict[Method, Defaults]:
    return {name: defaults for name, method in METHODS.items() if method.replies}


def _defaults(sft_rate: float, sft_batch: int, prompts: int, reply_tokens: int) -> dict[Method, Defaults]:
    return {
        "sft": {"training": {"learning_rate": sft_rate, "batch_size": sft_batch}},
        "grpo": {"training": {"batch_size": prompts}, "grpo": {"max_completion_tokens": reply_tokens}},
        # A row takes about twice the work, so a step costs about as much as SFT's.
        **_for_preferences({"training": {"batch_size": sft_batch // 2}}),
    }


_SMALL, _LARGE = _defaults(2e-4, 16, 8, 1024), _defaults(1e-4, 16, 8, 1024)
_THINKING = _defaults(1e-4, 16, 4, 4096)
_APACHE = "Apache 2.0"

# The form offers the first for a GPU, and the last for a CPU. Both must be free for a company to use.
TEMPLATES = [
    ModelTemplate("Qwen/Qwen3-4B-Instruct-2507", _APACHE, "A good first choice on one GPU", _SMALL),
    ModelTemplate("Qwen/Qwen3-8B", _APACHE, "Thinks before it answers", _THINKING),
    ModelTemplate("Qwen/Qwen3-30B-A3B-Instruct-2507", _APACHE, "A mixture of experts; needs 80 GB", _LARGE),
    ModelTemplate("Qwen/Qwen3.5-4B", _APACHE, "Thinks before it answers; mostly linear attention", _THINKING),
    ModelTemplate("Qwen/Qwen3.5-9B", _APACHE, "As Qwen3.5-4B, and stronger", _THINKING),
    ModelTemplate("Qwen/Qwen2.5-3B-Instruct", "Qwen Research (no commercial use)", "Small and quick", _SMALL),
    ModelTemplate("Qwen/Qwen2.5-7B-Instruct", _APACHE, "Stronger than 3B, and about half as fast", _LARGE),
    ModelTemplate("Qwen/Qwen2.5-14B-Instruct", _APACHE, "Stronger again; best on 80 GB", _LARGE),
    ModelTemplate("Qwen/Qwen2-7B", _APACHE, "A base model, not tuned for chat", _LARGE),
    ModelTemplate("google/gemma-4-E4B-it", _APACHE, "Computes like 4B, and takes the memory of 8B", _SMALL),
    ModelTemplate("google/gemma-3-4b-it", "Gemma Terms of Use", "Needs a Hugging Face token", _SMALL),
    ModelTemplate("mistralai/Ministral-3-8B-Instruct-2512", _APACHE, "Published in FP8, and trained in bf16", _LARGE),
    ModelTemplate("openai/gpt-oss-20b", _APACHE, "A mixture of experts that thinks; best on 80 GB", _THINKING),
    ModelTemplate(
        "meta-llama/Llama-4-Scout-17B-16E-Instruct",
        "Llama 4 Community",
        "109B in experts; needs several 80 GB GPUs and a Hugging Face token",
        _defaults(1e-4, 4, 2, 1024),
    ),
    ModelTemplate(
        "meta-llama/Llama-3.2-1B",
        "Llama 3.2 Community",
        "A base model; needs a Hugging Face token",
        _defaults(3e-4, 16, 8, 512),
        1.236e9,
    ),
    ModelTemplate(
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        _APACHE,
        "Reads images, and is small enough for a CPU",
        {name: {"training": {"batch_size": 8}} for name in METHODS},
        2.565e8,
    ),
    ModelTemplate(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        _APACHE,
        "Small enough for a CPU",
        {
            "sft": {"training": {"learning_rate": 1e-3, "batch_size": 4}, "evaluation": {"sample_tokens": 48}},
            "grpo": {
                "training": {"learning_rate": 1e-4, "batch_size": 2},
                "grpo": {"group_size": 4, "max_completion_tokens": 64},
            },
            **_for_preferences(
                {"training": {"learning_rate": 1e-4, "batch_size": 4}, "evaluation": {"sample_tokens": 48}}
            ),
        },
        1.345e8,
    ),
]
# What the form offers in their place, once it has data with images.
FOR_IMAGES = {TEMPLATES[0].hub_id: "Qwen/Qwen3.5-4B", TEMPLATES[-1].hub_id: "HuggingFaceTB/SmolVLM-256M-Instruct"}


def find_template(name: str) -> ModelTemplate | None:
    return next((item for item in TEMPLATES if name.lower() in (item.name.lower(), item.hub_id.lower())), None)


def model_defaults(
    model: str, parameters: float, method: Method, *, gpus: int = 1, is_adapter: bool = True
) -> Defaults:
    """`parameters` is 0 where the model's size is not known."""
    info, template = METHODS[method], find_template(model)
    defaults = deepcopy(template.defaults[method]) if template else {"training": {}}
    training = defaults["training"]
    if template:
        training["batch_size"] *= gpus
    # A template's rate suits an adapter, and would wreck the model's own weights.
    if "learning_rate" not in training or not is_adapter:
        usual = info.adapter_learning_rate if is_adapter else info.full_learning_rate
        training["learning_rate"] = float(f"{usual * _rate_factor(parameters):.1g}")
    return defaults


def _rate_factor(parameters: float) -> float:
    """AdamW's best rate rises as a model gets narrower, and the width goes about with the root of the size."""
    return min(max(1, math.sqrt(_USUAL_PARAMETERS / parameters)), _LARGEST_RATE_FACTOR) if parameters else 1
