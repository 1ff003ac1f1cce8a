"""Language models that are published with an image or audio tower, which is trained only if a job asks for that."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from tuneyard.common.model_files import IMAGE_TEXT_MODELS
from tuneyard.data.model.layer_names import is_idle

ADAPTED = "base_model.model."
"""What PEFT puts in front of a layer's path."""
_FROZEN = "towers_frozen"


def has_towers(config: Any) -> bool:
    return config.get_text_config() is not config


def freeze_towers(model: Any) -> None:
    """Towers get no gradient. Unless frozen they would take room in the optimizer, and ZeRO would decay them."""
    if has_towers(model.config):
        for name, weight in model.named_parameters():
            weight.requires_grad_(not is_idle(name))
        setattr(model.config, _FROZEN, True)


def optimizer_has_towers(checkpoint: Path) -> bool:
    """Checkpoints of release 0.1.0 have the towers in their optimizer, so a job that resumes from one must too."""
    config = json.loads((checkpoint / "config.json").read_bytes())
    return "text_config" in config and _FROZEN not in config


def trains_tower(model: Any) -> bool:
    return any(weight.requires_grad and is_idle(name) for name, weight in model.named_parameters())


def text_only_names(model: Any) -> dict[str, str]:
    """Patterns for the paths that a model's layers have when it is loaded without its tower, with their paths here.

    Release 0.1.0 stored Qwen3.5 and Llama 4 under those, as does anyone who loads them with `AutoModelForCausalLM`.
    """
    model = model.get_base_model() if isinstance(model, PeftModel) else model
    if model.config.model_type not in IMAGE_TEXT_MODELS:
        return {}
    paths = {module: path for path, module in model.named_modules()}
    decoder = paths[model.get_input_embeddings()].rpartition(".")[0]
    return {r"^model\.(?=layers|embed_tokens|norm)": f"{decoder}.", "^lm_head": paths[model.get_output_embeddings()]}


def renamed(name: str, names: dict[str, str]) -> str:
    """A layer's path or a stored weight's name, by `text_only_names`."""
    path = name.removeprefix(ADAPTED)
    prefix = name.removesuffix(path)
    for pattern, replacement in names.items():
        path = re.sub(pattern, replacement, path)
    return prefix + path


def as_named_in(model: Any, stored: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    names = text_only_names(model)
    return {renamed(name, names): tensor for name, tensor in stored.items()}
