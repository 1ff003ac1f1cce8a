"""GGUF, the format of llama.cpp and Ollama: which models can be written in it, and what quantising cost."""

from typing import Literal

from pydantic import FiniteFloat

from tuneyard.common.schema import Message

Quantization = Literal["f16", "q8_0", "q4_k_m"]

ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5": "qwen35",
    "qwen3_5_text": "qwen35",
    "gemma3": "gemma3",
    "gemma3_text": "gemma3",
}
"""llama.cpp's name for each `model_type` that can be converted."""
DISK_BYTES = {"f16": 2, "q8_0": 3.1, "q4_k_m": 3.1}
"""For each parameter, during an export: the f16 file, and beside it the quantised one at its largest."""


def gguf_name(quantization: str) -> str:
    return f"model-{quantization}.gguf"


def why_not_gguf(model_type: str) -> str | None:
    if model_type in ARCHITECTURES:
        return None
    return (
        f"A model of the type '{model_type}' cannot be exported as GGUF: the converter knows only "
        f"{', '.join(ARCHITECTURES)}. Export it merged, and give that folder to llama.cpp's convert_hf_to_gguf.py."
    )


class QuantizedScore(Message):
    """The job's task, on its held-out rows, as llama.cpp answers it. Higher is better."""

    metric: str
    rows: int
    is_right_or_wrong: bool = False
    """Every reply scored 0 or 1."""
    before: FiniteFloat
    """In f16."""
    after: FiniteFloat
    """Of the exported file."""
    changed: int
    """How many of the replies quantising changed."""
