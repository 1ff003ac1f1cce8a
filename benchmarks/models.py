"""The real models that the benchmarks measure on a CPU."""

from pathlib import Path

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def smollm2_folder() -> Path:
    return hub_folder(SMOLLM2)


def hub_folder(name: str) -> Path:
    """From the hub's cache, or downloaded into it."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    if isinstance(weights := try_to_load_from_cache(name, "model.safetensors"), str):
        return Path(weights).parent
    return Path(snapshot_download(name, allow_patterns=["*.json", "merges.txt", "model.safetensors"]))
