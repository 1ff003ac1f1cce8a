"""The files that make an export prompt and stop as it did in training."""

import json
from pathlib import Path

from tuneyard.data.rendering.render import Renderer
from tuneyard.spec.load_commands import MODEL_CONFIG
from tuneyard.training.exports.modelfile import write_modelfile
from tuneyard.training.exports.request import Request

GENERATION_CONFIG = "generation_config.json"


def write_chat_files(folder: Path, renderer: Renderer, request: Request) -> None:
    tokenizer = renderer.tokenizer
    renderer.save_tokenizer(folder, request.template_options)
    # As plain JSON, since transformers refuses to save the sampling settings that many models are published with.
    published = request.model_path / GENERATION_CONFIG
    settings = {"bos_token_id": tokenizer.bos_token_id, "pad_token_id": tokenizer.pad_token_id}
    settings |= json.loads(published.read_bytes()) if published.is_file() else {}
    settings["eos_token_id"] = renderer.stop_token_ids
    kept = {name: value for name, value in settings.items() if value is not None and name != "_from_model_config"}
    (folder / GENERATION_CONFIG).write_text(json.dumps(kept, indent=2, sort_keys=True) + "\n")
    if request.format == "merged" and _suits_ollama(folder):
        # Where Ollama looks for whether to put the opening token in front of a prompt.
        adds_bos = json.loads((folder / "tokenizer_config.json").read_bytes()).get("add_bos_token", False)
        write_modelfile(folder, ".", renderer, request, adds_bos=adds_bos)


def _suits_ollama(folder: Path) -> bool:
    """Whether Ollama's own converter reads this model. It refuses Qwen3, and takes any tokenizer.json as byte-level."""
    config, tokenizer = (json.loads((folder / name).read_bytes()) for name in (MODEL_CONFIG, "tokenizer.json"))
    return (
        config["model_type"] in ("llama", "qwen2")
        and config["rope_parameters"]["rope_type"] in ("default", "llama3")
        and not tokenizer["model"].get("byte_fallback")
    )
