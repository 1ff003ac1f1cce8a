"""An export's model card. It holds no row of the data, since the card may become public."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from huggingface_hub.utils import yaml_dump

from tuneyard.spec.events import Evaluated
from tuneyard.spec.export import ExportInput, label
from tuneyard.spec.gguf import gguf_name
from tuneyard.spec.job import JobSpec
from tuneyard.spec.load_commands import (
    ADAPTER_CONFIG,
    MODEL_CONFIG,
    MODELFILE,
    NEEDS_FP32,
    THIS_FOLDER,
    Commands,
    adapter_commands,
    gguf_commands,
    model_commands,
    with_ollama,
)
from tuneyard.spec.methods import METHOD_SECTIONS
from tuneyard.spec.run import RunSpec
from tuneyard.spec.verdict_text import explanation, headline, quantizing_summary
from tuneyard.training.exports.check import Built
from tuneyard.training.exports.request import Request, Source

_TUNINGS = {"lora": "LoRA", "qlora": "QLoRA", "full": "full tuning"}


def write_card(folder: Path, request: Request, built: Built, jobs: list[ExportInput | None], repo: str | None) -> None:
    """`jobs` goes with `request.sources`, and has None for a folder that came from no job."""
    known = [job for job in jobs if job]
    parts = [
        f"---\n{_yaml(_metadata(request, known))}---",
        f"# {_plain(request.title)}",
        *_summary(request, built, known),
        "## Use",
        *_use(folder, request, built, repo),
    ]
    for source, job in zip(request.sources, jobs, strict=True):
        parts += _source(source, job, alone=len(jobs) == 1 and source.weight == 1)
    (folder / "README.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _metadata(request: Request, jobs: list[ExportInput]) -> dict[str, Any]:
    adapter = request.format == "adapter"
    kinds = {kind for job in jobs for kind in (job.spec.method, job.spec.tuning.type) if kind and kind != "full"}
    metadata = {
        "library_name": {"adapter": "peft", "merged": "transformers", "gguf": "gguf"}[request.format],
        "pipeline_tag": "text-generation",
        "tags": ["tuneyard", *sorted(kinds)],
    }
    # The hub refuses a card whose base model it does not have, and only a model from the hub has a revision.
    if request.model_revision:
        metadata |= {"base_model": request.model_name, "base_model_relation": "adapter" if adapter else "finetune"}
    return metadata


def _summary(request: Request, built: Built, jobs: list[ExportInput]) -> list[str]:
    base = _plain(request.model_name)
    base += f" at revision {_plain(request.model_revision)}" if request.model_revision else " (a local model folder)"
    whole = f"A {'GGUF file' if request.format == 'gguf' else 'whole model'} in {built.precision}, tuned from"
    what = "A LoRA adapter for" if request.format == "adapter" else whole
    parts = [f"{what} {base} and exported with Tuneyard. The base model's licence applies."]
    if len(request.sources) > 1:
        parts.append("Its change to the base model is the weighted sum of the changes of the adapters below.")
    if request.base_weights:
        parts.append("Training started from an earlier, fully tuned version of that model, which is included.")
    if any(job.spec.tuning.type == "qlora" for job in jobs):
        use = "is checked on" if request.format == "adapter" else "is merged into"
        parts.append(
            f"QLoRA trains on a 4-bit (NF4) copy of the base model. Its adapter {use} the unquantised weights, so "
            "the outputs differ a little from those that training and its verdict saw."
        )
    comparison, where = built.comparison, "in llama.cpp" if request.format == "gguf" else "again"
    parts.append(
        f"Loaded {where} and run on a short chat, its log-probabilities differ from its sources' by "
        f"{comparison.difference:.2g} on average. Training moved them by {comparison.change:.2g}."
    )
    if built.score:
        parts.append(_plain(quantizing_summary(built.score, request.quantization)))
    return parts + built.notes


def _use(folder: Path, request: Request, built: Built, repo: str | None) -> list[str]:
    name = repo or THIS_FOLDER
    if request.format == "adapter":
        return _blocks(adapter_commands(_read(folder / ADAPTER_CONFIG), name, on_hub=bool(repo)))
    if request.format == "gguf":
        whole = gguf_commands(gguf_name(request.quantization), name, on_hub=bool(repo))
    else:
        whole = model_commands(_read(folder / MODEL_CONFIG), name)
    if (folder / MODELFILE).is_file():
        whole = with_ollama(
            whole, name, f"{request.title} {label(request.format, request.quantization)}", on_hub=bool(repo)
        )
    caution = [built.warning or NEEDS_FP32] if whole.needs_fp32 else []
    if not (built.warning and request.could_be_adapter):
        return [*caution, *_blocks(whole)]
    adapter = adapter_commands(_as_adapter(request, built), "PATH_OF_THE_ADAPTER")
    return [*caution, "### The adapter", *_blocks(adapter), "### This model, in fp32", *_blocks(whole)]


def _as_adapter(request: Request, built: Built) -> dict[str, Any]:
    """Enough of the config that these sources would have in the adapter format."""
    configs = [_read(source.folder / ADAPTER_CONFIG) for source in request.sources]
    return configs[0] | {
        "base_model_name_or_path": request.model_name,
        "revision": request.model_revision,
        "r": sum(config["r"] for config in configs),
        "target_modules": built.adapted,
    }


def _blocks(commands: Commands) -> list[str]:
    blocks = []
    for runtime, command, remark, language in commands.usages:
        blocks.append(f"**{runtime}.** {remark}".rstrip())
        if command:
            blocks.append(_fenced(language, f"{command}\n"))
    return blocks


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def _source(source: Source, job: ExportInput | None, alone: bool) -> list[str]:
    name = _plain(job.spec.name or job.job_id if job else source.name)
    heading = "## Training" if alone else f"## {name}, with weight {source.weight:g}"
    if job is None:
        return [heading, f"Nothing is known of how {name} was trained."]
    spec = job.spec
    table = ["| Data | Used for | Rows | SHA-256 |", "|---|---|---|---|"]
    for data in job.data:
        use = "Evaluation" if data.for_evaluation else "Training"
        table.append(f"| {_plain(data.name)} | {use} | {data.rows:,} | {_plain(data.sha256)} |")
    method = "a loop over the training API" if isinstance(spec, RunSpec) else str(spec.method).upper()
    return [
        heading,
        f"Step {job.step:,} of the job {_plain(job.job_id)}: {method} with {_TUNINGS[spec.tuning.type]}.",
        "\n".join(table) if job.data else "Its data is not recorded.",
        _verdict(job.evaluation, alone),
        _fenced("yaml", _yaml(_settings(spec))),
    ]


def _verdict(evaluated: Evaluated | None, alone: bool) -> str:
    if evaluated is None:
        return "These weights have no verdict."
    text = f"**{headline(evaluated)}.** {explanation(evaluated)} The base is what training started from."
    return text if alone else f"{text} That is for this adapter alone, with weight 1, and not for this export."


def _settings(spec: JobSpec) -> dict[str, Any]:
    """The settings that shape the weights. Accounts, regions, storages, servers, code and rubrics stay private."""
    sections = {"method", "tuning", "training", *METHOD_SECTIONS}
    settings = spec.model_dump(mode="json", include=sections, exclude_none=True)
    if not spec.tuning.is_adapter:
        settings["tuning"] = {"type": spec.tuning.type}
    grpo = settings.get("grpo", {})
    for scoring in (*grpo.get("rewards", []), grpo.get("environment", {})):
        scoring.pop("url", None)
        for name in scoring.keys() & {"source", "rubric"}:
            scoring[f"{name}_sha256"] = hashlib.sha256(scoring.pop(name).encode()).hexdigest()
    return settings


def _yaml(content: dict[str, Any]) -> str:
    return yaml_dump(content, sort_keys=False)


def _fenced(language: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}{fence}"


def _plain(text: str) -> str:
    """A user's text on one line, with nothing that Markdown or HTML would act on."""
    return re.sub(r"([\\`*_\[\]<>|#&~$])", r"\\\1", " ".join(text.split()))
