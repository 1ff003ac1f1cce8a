"""The files that make an export prompt and stop as it did in training."""

import json
from pathlib import Path

from tuneyard.common.errors import UserError
from tuneyard.data.rendering.image_formats import PROCESSOR_FILES
from tuneyard.data.rendering.render import Renderer
from tuneyard.spec.load_commands import MODEL_CONFIG
from tuneyard.training.exports.modelfile import write_modelfile
from tuneyard.training.exports.request import Request

GENERATION_CONFIG = "generation_config.json"


def write_chat_files(folder: Path, renderer: Renderer, request: Request) -> None:
    tokenizer = renderer.tokenizer
    renderer.save_tokenizer(folder, request.template_options)
    _write_processor(folder, request)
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


def _write_processor(folder: Path, request: Request) -> None:
    """The sources' own, which scales images as their training did."""
    for target in folder.glob(PROCESSOR_FILES):
        paths = (source.folder / target.name for source in request.sources)
        first, *others = [path.read_bytes() for path in paths if path.is_file()] or [target.read_bytes()]
        if any(json.loads(other) != json.loads(first) for other in others):
            raise UserError(
                "The sources were trained with different training.image_size, and an export has one processor. "
                "Choose sources with the same size.",
                code="export_impossible",
            )
        target.write_bytes(first)


def _suits_ollama(folder: Path) -> bool:
    """Whether Ollama's own converter reads this model. It refuses Qwen3, and takes any tokenizer.json as byte-level."""
    config, tokenizer = (json.loads((folder / name).read_bytes()) for name in (MODEL_CONFIG, "tokenizer.json"))
    return (
        config["model_type"] in ("llama", "qwen2")
        and config["rope_parameters"]["rope_type"] in ("default", "llama3")
        and not tokenizer["model"].get("byte_fallback")
    )
