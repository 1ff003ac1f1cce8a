"""Builds an export's work folder, and works out by hand what its result should be."""

import json
import shutil

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.tiny_model import tiny_tokenizer
from tests.training.architectures import ARCHITECTURES, LLAMA_SIZES
from tests.training.jobs import Job
from tuneyard.spec.events import Event, Exported
from tuneyard.spec.export import ExportTask
from tuneyard.spec.job import JobSpec
from tuneyard.spec.workfolder import WorkFolder

REVISION = "0123456789abcdef0123456789abcdef01234567"
TOKENS = torch.arange(40, 70)[None]
SIZES = ARCHITECTURES | {"mixtral": LLAMA_SIZES | {"num_local_experts": 3}}


def base_model(folder, kind="qwen2", dtype=torch.float32, **settings):
    tokenizer = tiny_tokenizer()
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    config = AutoConfig.for_model(
        kind, vocab_size=len(tokenizer), initializer_range=0.2, **ids | SIZES[kind] | settings
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def logits(model):
    with torch.no_grad():
        return model(TOKENS).logits


def adapter(folder, base, size=0.05, seed=1, **settings):
    """As plain PEFT saves one. `size` is the spread of its second matrices, which training starts at zero."""
    torch.manual_seed(seed)
    model = load(base)
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    tuned = get_peft_model(model, LoraConfig(**defaults | settings, fan_in_fan_out=model.config.model_type == "gpt2"))
    for name, weight in tuned.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=size)
    tuned.save_pretrained(folder, save_embedding_layers=False)
    return folder


def tuned_model(folder, base, size=0.05):
    torch.manual_seed(2)
    model = load(base)
    for weight in model.parameters():
        weight.data += size * torch.randn_like(weight)
    model.config.use_cache = False
    model.save_pretrained(folder, max_shard_size="50KB")
    return folder


def changes(folder):
    """What an adapter adds to each weight, from its files alone."""
    config = json.loads((folder / "adapter_config.json").read_text())
    scale = config["lora_alpha"] / config["r"] ** (0.5 if config["use_rslora"] else 1)
    tensors = load_file(folder / "adapter_model.safetensors")
    return {
        name.removeprefix("base_model.model.").replace(".lora_A", ""): scale * tensors[name.replace("_A", "_B")] @ down
        for name, down in tensors.items()
        if "lora_A" in name
    }


def export_job(root, base, sources, *, revision=REVISION, base_weights=None, job=None, facts=None, **settings):
    """`sources` is a folder, or the weights of several by folder."""
    sources = sources if isinstance(sources, dict) else {sources: 1}
    job = {"name": "tutor", "model": "acme/tiny", "datasets": ["data"]} | (job or {})
    spec = JobSpec.model_validate(job).resolved(job.get("method", "sft"))
    facts = {"job_id": "job-1", "step": 30, "data": [{"name": "sums", "rows": 1200, "sha256": "ab" * 32}]} | (
        facts or {}
    )
    for folder in [*sources, *filter(None, [base_weights])]:
        shutil.copytree(folder, root / folder.name)
    task = ExportTask(
        spec={"sources": [{"id": folder.name, "weight": weight} for folder, weight in sources.items()], **settings},
        inputs=[{"folder": folder.name, "spec": spec, **facts} for folder in sources],
        model_path=base,
        model_revision=revision,
        base_weights=base_weights and base_weights.name,
    )
    WorkFolder(root).task.write_text(task.model_dump_json())
    return Job(WorkFolder(root))


def result_of(job):
    ended = job.run()
    assert ended.failure is None, ended.failure.traceback
    return job.folder.result


def exported(job):
    bodies = (Event.model_validate_json(line).body for line in job.folder.events.read_text().splitlines())
    return next(body for body in bodies if isinstance(body, Exported))


def failure_of(job):
    failure = job.run().failure
    assert failure is not None
    assert not any("result" in path.name for path in job.folder.root.iterdir())
    return failure
