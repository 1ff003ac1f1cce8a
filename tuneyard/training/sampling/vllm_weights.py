"""The trained model as vLLM is given it: a plain language model, without any towers, and an adapter beside it."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def language_config(model: Any) -> Any:
    """The config of the model as it is in memory, which may be dequantised or have its head untied."""
    config = copy.deepcopy(_unwrapped(model).config.get_text_config())
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    config.tie_word_embeddings = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    vars(config).pop("quantization_config", None)
    return config


def weights_below_adapter(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    seen = set()
    for prefix, part in _language_parts(model).items():
        for name, weight in part.state_dict(prefix=prefix, keep_vars=True).items():
            # vLLM takes tied weights once.
            if ".lora_" not in name and id(weight) not in seen:
                seen.add(id(weight))
                yield name.replace(".base_layer.", "."), weight.detach()


def language_layers(model: Any) -> dict[str, Any]:
    """By vLLM's names."""
    return {
        prefix + name: layer for prefix, part in _language_parts(model).items() for name, layer in part.named_modules()
    }


def adapted_layers(model: Any) -> dict[str, Any]:
    return {name: layer for name, layer in language_layers(model).items() if isinstance(layer, LoraLayer)}


@torch.no_grad()
def adapter_matrices(model: Any) -> dict[str, torch.Tensor]:
    """The matrices with the scaling multiplied in. None are returned while the adapter is switched off."""
    matrices = {}
    for name, layer in adapted_layers(model).items():
        if not layer.disable_adapters:
            [adapter] = layer.active_adapters
            matrices[f"{name}.lora_A.weight"] = layer.lora_A[adapter].weight
            matrices[f"{name}.lora_B.weight"] = layer.lora_B[adapter].weight * layer.scaling[adapter]
    return {name: matrix.to(torch.bfloat16).cpu() for name, matrix in matrices.items()}


def _unwrapped(model: Any) -> Any:
    return model.get_base_model() if isinstance(model, PeftModel) else model


def _language_parts(model: Any) -> dict[str, Any]:
    """The parts of the language model, by how their weights' names start in a model that has no towers."""
    whole = _unwrapped(model)
    if whole.config.get_text_config() is whole.config:
        return {"": whole}
    [decoder] = [part for part in whole.modules() if whole.get_input_embeddings() in part.children()]
    return {"model.": decoder, "lm_head.": whole.get_output_embeddings()}
