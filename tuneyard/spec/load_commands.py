"""The commands that load a result or an export so that it keeps what was trained, told from its own config file."""

import json
import re
import shlex
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tuneyard.common.model_files import IMAGE_TEXT_MODELS
from tuneyard.spec.vllm import LORA_RANKS

ADAPTER_CONFIG, MODEL_CONFIG = "adapter_config.json", "config.json"
MODELFILE = "Modelfile"
TUNED_BASE = "base"
"""In the download of an adapter that was trained on a fully tuned model, the folder with that model."""
THIS_FOLDER = "PATH_OF_THIS_FOLDER"
ROUNDING_LOSES = "Rounding to"
"""How the warning begins that an export was made in fp32 to keep its change."""
NEEDS_FP32 = (
    "These weights are in fp32. Load them so: in 16 bits, which is vLLM's default, a small change is rounded away."
)
NO_MODELFILE = (
    "There is no Modelfile, since the chat template does more than put fixed text around each message, and so cannot "
    "be rewritten for Ollama. Without a template Ollama sends the bare text, and the replies are wrong."
)
SERVE_THE_ADAPTER = "Serve the adapter instead (export with format: adapter), which keeps all of its change in bf16."
_MERGE_FOR_VLLM = "vLLM may refuse or misread this adapter. For vLLM, export it as a merged model."
_NO_FP32_IN_VLLM = (
    "vLLM cannot run this family in fp32, and in 16 bits it would lose the change. It can serve an adapter."
)
_NOT_GGUF = "Export a merged model, since they may refuse or misread a GGUF file."
_FOR_IMAGES = "# For images, take AutoProcessor.from_pretrained({!r}), which scales them as training did."
_OLLAMA_TOOLS = "The Modelfile has no place for tools. To call them, use llama.cpp."
_OLLAMA_CONVERTS = (
    "Ollama converts the folder itself, and may split a text into other tokens than training did. "
    "A GGUF export is checked for that."
)


class Usage(NamedTuple):
    runtime: str
    command: str | None
    remark: str = ""
    language: str = "sh"


@dataclass(frozen=True)
class Commands:
    python: str | None
    vllm: str | None
    """None for what vLLM would refuse or misread."""
    needs_fp32: bool = False
    ollama: str | None = None
    llama_cpp: str | None = None

    @property
    def usages(self) -> list[Usage]:
        """For each runtime its command, or what to export for it."""
        if self.llama_cpp:
            return [
                Usage("Ollama", self.ollama, _OLLAMA_TOOLS if self.ollama else NO_MODELFILE),
                Usage("llama.cpp", self.llama_cpp),
                Usage("transformers and vLLM", None, _NOT_GGUF),
            ]
        return [
            Usage("transformers", self.python, language="python"),
            Usage("vLLM", self.vllm, "" if self.vllm else self.why_not_vllm),
            *([Usage("Ollama", self.ollama, _OLLAMA_CONVERTS)] if self.ollama else []),
            Usage("llama.cpp" if self.ollama else "Ollama and llama.cpp", None, "Export it as GGUF."),
        ]

    @property
    def why_not_vllm(self) -> str:
        return _NO_FP32_IN_VLLM if self.needs_fp32 else _MERGE_FOR_VLLM


def commands_for(file_name: str, content: bytes, name: str, *, has_tuned_base: bool = False) -> Commands:
    config = json.loads(content)
    if has_tuned_base:
        # vLLM serves an adapter only on 16-bit weights, which may lose what the base was taught.
        return replace(adapter_commands(config | {"base_model_name_or_path": f"{name}/{TUNED_BASE}"}, name), vllm=None)
    return (adapter_commands if file_name == ADAPTER_CONFIG else model_commands)(config, name)


def gguf_commands(file_name: str, name: str, *, on_hub: bool = False) -> Commands:
    folder, download = _downloaded(name, on_hub)
    model = ["--model", f"{folder}/{file_name}", "--jinja", "--temp", "0"]
    lines = [
        f"{download}{shlex.join(['llama-cli', *model])}",
        "# Or serve OpenAI's API, on port 8080:",
        shlex.join(["llama-server", *model]),
    ]
    return Commands(None, None, llama_cpp="\n".join(lines))


def with_ollama(commands: Commands, name: str, title: str, *, on_hub: bool = False) -> Commands:
    """For an export that has a Modelfile. `title` is any text, from which the model's name in Ollama is made."""
    folder, download = _downloaded(name, on_hub)
    # The end says which format it is.
    model = "-".join(re.findall("[a-z0-9][a-z0-9_]*", title.lower()))[-80:].lstrip("-_") or "tuned"
    create = shlex.join(["ollama", "create", model, "--file", f"{folder}/{MODELFILE}"])
    return replace(commands, ollama=f"{download}{create}\nollama run {model}")


def _downloaded(name: str, on_hub: bool, folder: str = "model") -> tuple[str, str]:
    """The folder that has the files, and any command that puts them there."""
    return (folder, f"{shlex.join(['hf', 'download', name, '--local-dir', folder])}\n") if on_hub else (name, "")


def model_commands(config: dict[str, Any], name: str) -> Commands:
    """`name` is a folder or a hub id."""
    is_fp32 = config.get("dtype") == "float32"
    auto = _auto_class(has_tower=config.get("model_type") in IMAGE_TEXT_MODELS)
    dtype = ", dtype='float32'" if is_fp32 else ""
    python = [
        f"from transformers import {auto}, AutoTokenizer\n",
        f"tokenizer = AutoTokenizer.from_pretrained({name!r})",
        f"model = {auto}.from_pretrained({name!r}{dtype})",
        *[_FOR_IMAGES.format(name)] * ("vision_config" in config),
    ]
    # vLLM's linear attention has no fp32.
    is_served = not (is_fp32 and str(config.get("model_type")).startswith("qwen3_5"))
    vllm = shlex.join(["vllm", "serve", name, *["--dtype", "float32"] * is_fp32]) if is_served else None
    return Commands("\n".join(python), vllm, is_fp32)


def adapter_commands(config: dict[str, Any], name: str, *, on_hub: bool = False) -> Commands:
    base, revision = str(config.get("base_model_name_or_path")), config.get("revision")
    has_tower = bool(re.search("(language|text)_model", str(config.get("target_modules"))))
    auto = _auto_class(has_tower=has_tower)
    at = f", revision={revision!r}" if revision else ""
    python = [
        "from peft import PeftModel",
        f"from transformers import {auto}, AutoTokenizer\n",
        f"tokenizer = AutoTokenizer.from_pretrained({name!r})",
        f"base = {auto}.from_pretrained({base!r}{at})",
        f"model = PeftModel.from_pretrained(base, {name!r})",
        *[_FOR_IMAGES.format(name)] * has_tower,
    ]
    folder, download = _downloaded(name, on_hub, "adapter")
    vllm = _serve_adapter(config, base, folder)
    return Commands("\n".join(python), vllm and download + vllm)


def _serve_adapter(config: dict[str, Any], base: str, folder: str) -> str | None:
    rank = next((rank for rank in LORA_RANKS if rank >= config["r"]), None)
    if not rank or not _suits_vllm(config, base):
        return None
    lines = [
        ["vllm", "serve", base, *(["--revision", str(config["revision"])] if config.get("revision") else [])],
        ["--enable-lora", "--max-lora-rank", str(rank), "--lora-modules", f"tuned={folder}"],
        ["--chat-template", f"{folder}/chat_template.jinja"],
    ]
    if base.startswith("mistralai/"):
        # vLLM would prefer the copy in Mistral's own format, which takes no chat template.
        lines.append(["--config-format", "hf", "--load-format", "hf", "--tokenizer-mode", "hf"])
    return " \\\n  ".join(map(shlex.join, lines)) + "\n# Ask for the model `tuned`."


def _suits_vllm(config: dict[str, Any], base: str) -> bool:
    targets = str(config.get("target_modules"))
    return not (
        any(config.get(setting) for setting in ("rank_pattern", "alpha_pattern", "target_parameters"))
        # Only some of vLLM's models take an adapter on the head.
        or "lm_head" in targets
        # It reorders the rows of Llama 4's query and key weights, and not those of an adapter on them.
        or (("language_model.model." in targets or "Llama-4" in base) and ("q_proj" in targets or "k_proj" in targets))
        # Under the names of the model without its tower, it would match no layer and carry on.
        or ("Qwen3.5" in base and "language_model" not in targets)
    )


def _auto_class(*, has_tower: bool) -> str:
    return "AutoModelForImageTextToText" if has_tower else "AutoModelForCausalLM"
