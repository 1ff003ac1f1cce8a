"""A flat training file, as openMind and LLaMA-Factory users have them, translated to a job."""

from pathlib import Path
from typing import Any

from tuneyard.cli.files.flat import is_flat, parse_flat
from tuneyard.cli.files.flat_data import find_flat_data, read_json
from tuneyard.cli.files.flat_job_keys import NO_EFFECT, ONLY, FlatJob
from tuneyard.cli.files.job_file import Data, JobFile, find_model, output_folder, read_native
from tuneyard.cli.files.reading import locate, read_settings
from tuneyard.spec.errors import UserError

_TRACKERS = ("wandb", "swanlab")


def read_job_file(file: Path, overrides: list[str] | None = None) -> JobFile:
    """In either dialect."""
    settings = read_settings(file, overrides)
    job = (_read_flat if is_flat(settings, ["stage", "finetuning_type", "dataset"]) else read_native)(settings, file)
    job.check()
    return job


def _read_flat(settings: dict[str, Any], file: Path) -> JobFile:
    flat, warnings = parse_flat(FlatJob, settings, NO_EFFECT, ONLY)
    if not flat.do_train:
        raise UserError("do_train is false, so there is nothing to do. Set it to true.")
    if flat.model is None:
        raise UserError("Name the model with model_id, such as Qwen2-7B, or with model_name_or_path.")
    model, folder = (flat.model_id, None) if flat.model_id else find_model(flat.model, file)

    def data(name: str) -> Data:
        return find_flat_data(name, flat.dataset_dir, file, is_text=flat.stage == "pt", max_rows=flat.max_samples)

    spec = {
        "name": flat.run_name,
        "method": "dpo" if flat.stage == "dpo" else "sft",
        "model": model,
        "resources": {"gpus": "all"} | _sharding(flat, file, warnings) | flat.resources,
        "tuning": _tuning(flat, warnings),
        "training": _training(flat, warnings),
        "evaluation": _evaluation(flat, warnings),
        "dpo": {"beta": flat.pref_beta} if flat.stage == "dpo" else None,
        "tracking": _tracking(flat, warnings),
    }
    warmup_share = flat.warmup_steps if 0 < flat.warmup_steps < 1 else 0 if flat.warmup_steps else flat.warmup_ratio
    return JobFile(
        _without_nulls(spec),
        datasets=[data(name) for name in flat.dataset],
        evaluation_data=data(flat.eval_dataset[0]) if flat.eval_dataset else None,
        output_dir=output_folder(flat.output_dir, file),
        on_earlier_weights="overwrite" if flat.overwrite_output_dir else "continue",
        model_folder=folder,
        rows_per_card=flat.per_device_train_batch_size * flat.gradient_accumulation_steps,
        warmup_share=0 if flat.lr_scheduler_type == "constant" else warmup_share,
        held_out_rows=int(flat.val_size),
        logging_dir=flat.logging_dir and flat.logging_dir.expanduser(),
        cache_dir=flat.cache_dir and flat.cache_dir.expanduser(),
        warnings=warnings,
    )


def _without_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in settings.items() if value is not None}
    return {key: _without_nulls(value) if isinstance(value, dict) else value for key, value in given.items()}


def _tuning(flat: FlatJob, warnings: list[str]) -> dict[str, Any]:
    is_quantised = flat.load_in_4bit or flat.quantization_bit
    if flat.finetuning_type == "full":
        if is_quantised:
            raise UserError("4-bit weights cannot be trained whole. Set finetuning_type to lora, or load them as is.")
        if idle := sorted(key for key in flat.model_fields_set if key.startswith("lora_")):
            warnings.append(f"These have no effect on full tuning: {', '.join(idle)}.")
        return {"type": "full"}
    if flat.lora_target and flat.lora_target_modules and {*flat.lora_target} != {*flat.lora_target_modules}:
        raise UserError("lora_target and lora_target_modules name different layers. Remove one of them.")
    targets = flat.lora_target_modules or flat.lora_target or ["all"]
    return {
        "type": "qlora" if is_quantised else "lora",
        "rank": flat.lora_rank,
        "alpha": flat.lora_alpha,
        "dropout": flat.lora_dropout,
        "target_modules": "all" if targets in (["all"], ["all-linear"]) else targets,
    }


def _training(flat: FlatJob, warnings: list[str]) -> dict[str, Any]:
    if flat.max_length and flat.max_length < flat.cutoff_len:
        cause = f"Rows are cut to cutoff_len, {flat.cutoff_len}, and cannot be padded to max_length, {flat.max_length}."
        raise UserError(f"{cause} Raise max_length, or lower cutoff_len.")
    if flat.fp16:
        warnings.append("fp16 has no effect here: a GPU computes in bf16, which needs no loss scaling.")
    is_constant = flat.lr_scheduler_type == "constant"
    if is_constant and (flat.warmup_steps or flat.warmup_ratio):
        warnings.append("A constant schedule has no warm-up. For one, set lr_scheduler_type to constant_with_warmup.")
    return {
        "max_steps": flat.max_steps if flat.max_steps > 0 else None,
        "epochs": flat.num_train_epochs,
        "learning_rate": flat.learning_rate,
        "scheduler": flat.lr_scheduler_type.removesuffix("_with_warmup"),
        "warmup_steps": 0 if is_constant else int(flat.warmup_steps),
        "weight_decay": flat.weight_decay,
        "max_grad_norm": flat.max_grad_norm,
        "precision": "bf16" if flat.bf16 else "fp32" if flat.bf16 is False and not flat.fp16 else None,
        "max_tokens": flat.cutoff_len,
        "pad_tokens": flat.max_length,
        "logging_steps": flat.logging_steps,
        "save_steps": flat.save_steps,
        "keep_checkpoints": flat.save_total_limit,
        "seed": flat.seed,
    }


def _evaluation(flat: FlatJob, warnings: list[str]) -> dict[str, Any]:
    if flat.eval_dataset and flat.val_size:
        raise UserError("eval_dataset and val_size both give the rows to evaluate on. Remove one of them.")
    if not (flat.eval_dataset or flat.val_size):
        warnings.append("No rows are held out, so the job will have no verdict. For one, set val_size, such as 0.02.")
        return {"fraction": 0}
    when = flat.eval_strategy or flat.evaluation_strategy
    if when == "epoch":
        warnings.append("An eval_strategy of epoch has no effect here: the model is evaluated at the end.")
    share = flat.val_size if 0 < flat.val_size < 1 else None
    return {"fraction": share, "steps": flat.eval_steps if when in (None, "steps") else None}


def _tracking(flat: FlatJob, warnings: list[str]) -> dict[str, Any]:
    if others := [name for name in flat.report_to if name not in (*_TRACKERS, "none")]:
        fix = "Tuneyard reports to wandb and swanlab, and writes metrics.jsonl into logging_dir."
        warnings.append(f"report_to: {', '.join(others)} has no effect here. {fix}")
    return {name: {} for name in _TRACKERS if name in flat.report_to}


def _sharding(flat: FlatJob, file: Path, warnings: list[str]) -> dict[str, Any]:
    if not flat.deepspeed:
        return {}
    if (path := locate(flat.deepspeed, file)) is None:
        raise UserError(f"deepspeed: there is no file {flat.deepspeed}, here or beside {file}.")
    config = read_json(path)
    zero = config.get("zero_optimization") or {}
    if not isinstance(zero, dict) or (stage := zero.get("stage", 0)) not in (0, 1, 2, 3):
        raise UserError(f"{path}: zero_optimization.stage must be 0, 1, 2 or 3.")
    if own := [key for key in ("optimizer", "scheduler") if key in config]:
        warnings.append(f"Only the stage and the offloading are read from {path.name}, not its {' or its '.join(own)}.")
    offload = zero.get("offload_optimizer")
    is_offloaded = zero.get("cpu_offload") or (isinstance(offload, dict) and offload.get("device", "none") != "none")
    if stage == 3:
        warnings.append("ZeRO stage 3 runs as FSDP2, which shards the same things and offloads nothing.")
        return {"strategy": "fsdp2"}
    return {"strategy": f"zero{stage}", "offload": bool(stage and is_offloaded)}
