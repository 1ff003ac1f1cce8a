"""Tiny random models of the kinds that differ in ways the trainer must notice."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.tiny_model import tiny_tokenizer
from tests.training.jobs import full_precision
from tuneyard.training.logprobs import add_scoring

TOKENIZER = tiny_tokenizer()
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA_SIZES = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2}

ARCHITECTURES = {
    "llama": LLAMA_SIZES,
    "qwen3": LLAMA_SIZES | {"head_dim": 8},
    # Soft-capped logits, and a window shorter than the tests' sequences.
    "gemma2": LLAMA_SIZES | {"head_dim": 8, "final_logit_softcapping": 1.5, "sliding_window": 6},
    "granite": LLAMA_SIZES | {"logits_scaling": 4.0},
    "cohere": LLAMA_SIZES | {"logit_scale": 0.25},
    # Learned positions.
    "gpt2": SIZES,
    # Ignores position_ids.
    "bloom": SIZES,
    # Convolutions carry state from token to token.
    "lfm2": LLAMA_SIZES | {"layer_types": ["conv", "full_attention"]},
    # More than a linear layer follows the backbone.
    "bert": SIZES | {"intermediate_size": 48, "is_decoder": True},
}


def random_model(kind):
    ids = {"bos_token_id": None, "eos_token_id": TOKENIZER.eos_token_id, "pad_token_id": TOKENIZER.pad_token_id}
    config = AutoConfig.for_model(kind, vocab_size=len(TOKENIZER), initializer_range=0.2, **ids, **ARCHITECTURES[kind])
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).to(full_precision().device).eval()
    add_scoring(model)
    return model
