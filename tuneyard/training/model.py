"""Loading a base model, giving it a LoRA adapter, and reading and writing that adapter."""

import copy
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D
from trl.trainer.utils import disable_dropout_in_model

from tuneyard.spec.base import suggest
from tuneyard.spec.errors import UserError
from tuneyard.spec.job import JobSpec
from tuneyard.training.hardware import Hardware
from tuneyard.training.logprobs import add_scoring
from tuneyard.training.lora import fuse_lora

ADAPTER_WEIGHTS = "adapter_model.safetensors"


def load_model(folder: Path, spec: JobSpec, hardware: Hardware) -> Any:
    """The base model on its device, with a new adapter that follows from the job's seed."""
    base = _load_base(folder, hardware)
    disable_dropout_in_model(base)
    add_scoring(base)
    config = _lora_config(base, spec)
    torch.manual_seed(spec.training.seed)
    model = get_peft_model(base, config, autocast_adapter_dtype=True)
    fuse_lora(model)
    return model


def _load_base(folder: Path, hardware: Hardware) -> Any:
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=hardware.dtype,
            device_map={"": hardware.device},
            use_safetensors=True,
            trust_remote_code=False,
            local_files_only=True,
            output_loading_info=True,
        )
    except (OSError, ValueError, SafetensorError) as error:
        reason = str(error).partition("\n")[0].rstrip(". ")
        raise UserError(
            f"The model could not be loaded: {reason}. Choose a causal language model that transformers supports "
            "without custom code, with its weights in safetensors.",
            code="model_unusable",
        ) from error
    base, loading = loaded
    # transformers fills these with random numbers and carries on.
    if missing := sorted(loading["missing_keys"]):
        raise UserError(
            f"The model's files lack {len(missing)} of its weights, such as {missing[0]}. "
            "Choose a complete causal language model.",
            code="model_unusable",
        )
    return base


def _lora_config(base: Any, spec: JobSpec) -> LoraConfig:
    head = base.get_output_embeddings()
    layers = {
        path: module
        for path, module in base.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not head
    }
    targets = spec.tuning.target_modules
    # PEFT objects only when no name matches, so one misspelt name among several would silently go untrained.
    for name in [] if targets == "all" else targets:
        if not any(f".{path}".endswith(f".{name}") for path in layers):
            known = sorted({path.rpartition(".")[2] for path in layers})
            raise UserError(
                f"tuning.target_modules names '{name}', which is not a layer of this model that can take an adapter. "
                + suggest(name, known),
                code="unknown_target_module",
            )
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=spec.tuning.rank,
        lora_alpha=spec.tuning.alpha,  # type: ignore[arg-type]
        target_modules="all-linear" if targets == "all" else targets,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in layers.values()),
    )


def save_adapter(model: Any, folder: Path, base_name: str, revision: str | None) -> None:
    """As PEFT's `save_pretrained`, without its model card, its look-up on the hub, or the worker's cache path."""
    weights = get_peft_model_state_dict(model, save_embedding_layers=False)
    save_file(
        {name: weight.contiguous() for name, weight in weights.items()}, folder / ADAPTER_WEIGHTS, {"format": "pt"}
    )
    config = copy.copy(model.active_peft_config)
    config.base_model_name_or_path, config.revision, config.inference_mode = base_name, revision, True
    # A set's order differs from process to process.
    if isinstance(config.target_modules, set):
        config.target_modules = sorted(config.target_modules)
    config.save_pretrained(str(folder))


def load_adapter(model: Any, folder: Path) -> None:
    set_peft_model_state_dict(model, load_file(folder / ADAPTER_WEIGHTS))
