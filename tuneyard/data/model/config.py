"""What a model folder's JSON files say, read without transformers."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tuneyard.common.errors import FieldError

_WINDOWED = ("sliding_attention", "chunked_attention")


def unusable_model(reason: str) -> FieldError:
    return FieldError("model", f"This model cannot be fine-tuned: {reason}", code="model_unusable")


@dataclass(frozen=True)
class TowerConfig:
    """How a vision tower cuts an image up. Sides are in pixels."""

    patch: int
    tile: int | None
    """The side of what it reads at once, unless that is an image of any size."""
    splits: bool
    """Whether a large image becomes several tiles."""
    patches_a_token: int
    levels: int
    """How many layers of the language model are given features."""

    @classmethod
    def of(cls, outer: dict[str, Any]) -> Self | None:
        if not isinstance(tower := outer.get("vision_config"), dict):
            return None

        def size(name: str, default: int) -> int:
            return value if type(value := (outer | tower).get(name)) is int and value > 0 else default

        patch, tile = size("patch_size", 14), size("image_size", 224)
        if outer.get("model_type") == "gemma3":
            return cls(patch, tile, False, max(1, (tile // patch) ** 2 // size("mm_tokens_per_image", 256)), 1)
        if outer.get("model_type") in ("idefics3", "smolvlm"):
            return cls(patch, tile, True, size("scale_factor", 2) ** 2, 1)
        levels = 1 + len(_as_list(tower.get("deepstack_visual_indexes") or []))
        return cls(patch, None, False, size("spatial_merge_size", 2) ** 2, levels)


@dataclass(frozen=True)
class ModelConfig:
    """A size that the config does not give under any usual name is None."""

    model_type: str
    architectures: list[str]
    stop_token_ids: list[int]
    """What `generate` stops on."""
    context_tokens: int | None
    vocabulary: int | None
    hidden: int | None
    heads: int | None
    key_value_heads: int | None
    experts_per_token: int | None
    quantisation: str | None
    """The method by which the stored weights are quantised."""
    has_generation_stops: bool = False
    """Whether they are from its generation config. A model's own config may name only the end of a document."""
    is_8_bit: bool = False
    """Whether bitsandbytes has stored them in 8 bits, and not in 4."""
    ties_embeddings: bool = False
    caps_logits: bool = False
    window: int | None = None
    windowed_layers: tuple[int, ...] = ()
    """Those that attend only within the window, where the config lists them."""
    tower: TowerConfig | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (folder / "config.json").is_file():
            if (folder / "adapter_config.json").is_file():
                raise unusable_model("it is an adapter. Name the base model that it was trained on.")
            raise unusable_model("it has no config.json. Choose a model saved in the transformers format.")
        return cls.of(_read_object(folder / "config.json"), _read_object(folder / "generation_config.json"))

    @classmethod
    def of(cls, outer: dict[str, Any], generation: dict[str, Any]) -> Self:
        # A model that also reads images keeps its language model's sizes one level down.
        config = outer | outer["text_config"] if isinstance(outer.get("text_config"), dict) else outer
        quantisation = config.get("quantization_config") or outer.get("quantization_config")
        kinds = _as_list(config.get("layer_types"))

        def size(*names: str) -> int | None:
            return next((config[name] for name in names if type(config.get(name)) is int and config[name] > 0), None)

        return cls(
            model_type=str(outer.get("model_type") or ""),
            architectures=[name for name in _as_list(outer.get("architectures")) if isinstance(name, str)],
            stop_token_ids=_stop_ids(generation) or _stop_ids(outer) or _stop_ids(config),
            has_generation_stops=bool(_stop_ids(generation)),
            context_tokens=size("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"),
            vocabulary=size("vocab_size"),
            hidden=size("hidden_size", "n_embd", "d_model"),
            heads=size("num_attention_heads", "n_head", "n_heads"),
            key_value_heads=size("num_key_value_heads", "num_kv_heads"),
            experts_per_token=size("num_experts_per_tok", "top_k_experts"),
            quantisation=_quantisation(quantisation),
            is_8_bit=isinstance(quantisation, dict) and bool(quantisation.get("load_in_8bit")),
            ties_embeddings=outer.get("tie_word_embeddings", config.get("tie_word_embeddings")) is True,
            caps_logits=bool(config.get("final_logit_softcapping")),
            window=size("sliding_window", "attention_chunk_size"),
            windowed_layers=tuple(number for number, kind in enumerate(kinds) if kind in _WINDOWED),
            tower=TowerConfig.of(outer),
        )


def _read_object(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise unusable_model(f"its {path.name} is not a JSON object. Download or save the model again.")
    return content


def _quantisation(settings: Any) -> str | None:
    if not settings:
        return None
    given = settings if isinstance(settings, dict) else {}
    # Older bitsandbytes models name no method.
    if given.get("load_in_4bit") or given.get("load_in_8bit"):
        return "bitsandbytes"
    return str(given.get("quant_method") or "an unnamed method")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _stop_ids(config: dict[str, Any]) -> list[int]:
    return [token for token in _as_list(config.get("eos_token_id")) if type(token) is int and token >= 0]
