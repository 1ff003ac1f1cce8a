"""Loads a model's tokenizer, and refuses a folder that cannot be fine-tuned as a causal language model."""

from pathlib import Path
from typing import TYPE_CHECKING

from tuneyard.data.model_config import ModelConfig, unusable_model

if TYPE_CHECKING:
    from transformers import TokenizersBackend

_GENERATING_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def load_tokenizer(folder: Path, config: ModelConfig) -> "TokenizersBackend":
    # Importing these takes seconds, and reading a token file needs none of them.
    from transformers import AutoTokenizer, TokenizersBackend

    _require_causal_model(config)
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # The loaders raise anything from KeyError to a bare Exception.
        cause = str(error).strip().partition("\n")[0][:200].replace(str(folder), "the model")
        raise unusable_model(f"its tokenizer does not load ({cause}). Choose one with a tokenizer.json.") from error
    # With its files missing, a tokenizer class loads anyway and has an empty vocabulary.
    if not isinstance(tokenizer, TokenizersBackend) or tokenizer.vocab_size <= len(tokenizer.all_special_ids):
        raise unusable_model("it has no tokenizer.json. Save the tokenizer into the same folder as the weights.")
    return tokenizer


def _require_causal_model(config: ModelConfig) -> None:
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    )

    if config.model_type not in CONFIG_MAPPING_NAMES:
        raise unusable_model(
            f"transformers does not know the model type '{config.model_type}', and code that comes with a model "
            "is never run. Choose a model that transformers supports."
        )
    causal_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    # BERT and BART have a causal class too, but their published weights were not trained for it.
    generates = not config.architectures or any(
        name == causal_class
        or (name.endswith(_GENERATING_HEADS) and name not in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.values())
        for name in config.architectures
    )
    if causal_class is None or not generates:
        kind = config.architectures[0] if config.architectures else config.model_type
        raise unusable_model(f"{kind} is not a causal language model. Choose one that writes text, such as Qwen.")
