"""A flat training file, as openMind and LLaMA-Factory users have them, translated to a job."""

from pathlib import Path
from typing import Any

from tuneyard.cli.files.flat import is_flat, parse_flat
from tuneyard.cli.files.flat_data import find_flat_data, read_json
from tuneyard.cli.files.flat_job_keys import FlatJob
from tuneyard.cli.files.foreign_keys import NO_EFFECT, ONLY
from tuneyard.cli.files.job_file import JobFile, find_model, output_folder, read_native
from tuneyard.cli.files.reading import locate, read_settings
from tuneyard.common.errors import UserError

_TRACKERS = ("wandb", "swanlab")
_TEMPLATE_KEYS = {"enable_thinking", "preserve_thinking", "reasoning_effort", "thinking_budget"}


def read_job_file(file: Path, overrides: list[str] | None = None) -> JobFile:
    """In either dialect."""
    settings = read_settings(file, overrides)
    job = (_read_flat if is_flat(settings, ["stage", "finetuning_type", "dataset"]) else read_native)(settings, file)
    job.check()
    return job


def _read_flat(settings: dict[str, Any], file: Path) -> JobFile:
    if settings.get("adapter_name_or_path"):
        fix = "To go on from a job, use Tuneyard's own form with `start_from`. To go on from a folder, export it first."
        raise UserError(f"adapter_name_or_path: a job cannot start from an adapter on this machine. {fix}")
    flat, warnings = parse_flat(FlatJob, settings, NO_EFFECT, ONLY)
    if not flat.do_train:
        raise UserError("do_train is false, so there is nothing to do. Set it to true.")
    if flat.model is None:
        raise UserError("Name the model with model_id, such as Qwen2-7B, or with model_name_or_path.")
    model, folder = (flat.model_id, None) if flat.model_id else find_model(flat.model, file)

    spec: dict[str, Any] = {
        "name": flat.run_name,
        "method": "sft" if flat.stage == "pt" else flat.stage,
        "model": model,
        "resources": {"gpus": "all"} | _sharding(flat, file, warnings) | _without_nulls(flat.resources),
        "tuning": _tuning(flat, warnings),
        "training": _training(flat, warnings),
        "evaluation": _evaluation(flat, warnings),
        "dpo": {"beta": flat.pref_beta} if flat.stage == "dpo" else None,
        "kto": _kto(flat) if flat.stage == "kto" else None,
        "tracking": _tracking(flat, warnings),
    }
    spec = _without_nulls(spec)
    options = flat.model_dump(include=_TEMPLATE_KEYS, exclude_none=True)
    if options := flat.chat_template_kwargs | flat.template_options | options:
        spec["training"]["template_options"] = options
    return JobFile(
        spec,
        datasets=[find_flat_data(name, flat, file) for name in flat.dataset],
        evaluation_data=find_flat_data(flat.eval_dataset[0], flat, file) if flat.eval_dataset else None,
        output_dir=output_folder(flat.output_dir, file),
        on_earlier_weights="overwrite" if flat.overwrite_output_dir else "continue",
        model_folder=folder,
        rows_per_card=flat.per_device_train_batch_size * flat.gradient_accumulation_steps,
        step_shares=_step_shares(flat),
        held_out_rows=int(flat.val_size),
        logging_dir=flat.logging_dir,
        cache_dir=flat.cache_dir,
        is_text=flat.stage == "pt",
        warnings=warnings,
    )


def _kto(flat: FlatJob) -> dict[str, float]:
    weights = {"desirable_weight": flat.kto_chosen_weight, "undesirable_weight": flat.kto_rejected_weight}
    return {"beta": flat.pref_beta} | weights


def _step_shares(flat: FlatJob) -> dict[tuple[str, str], float]:
    """A number of steps below 1 is a share of them all."""
    warmup = 0 if flat.lr_scheduler_type == "constant" else flat.warmup_steps or flat.warmup_ratio
    given = {
        ("training", "warmup_steps"): warmup,
        ("training", "logging_steps"): flat.logging_steps,
        ("training", "save_steps"): flat.save_steps,
        ("evaluation", "steps"): _steps_between_evaluations(flat),
    }
    return {setting: share for setting, share in given.items() if share and share < 1}


def _whole(steps: float | None) -> int | None:
    return int(steps or 0) or None


def _steps_between_evaluations(flat: FlatJob) -> float | None:
    is_wanted = (flat.eval_strategy or flat.evaluation_strategy) in (None, "steps")
    return flat.eval_steps if is_wanted and (flat.eval_dataset or flat.val_size) else None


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
    if flat.max_length and flat.cutoff_len and flat.max_length < flat.cutoff_len:
        cause = f"Rows of cutoff_len, {flat.cutoff_len}, cannot be padded to max_length, {flat.max_length}."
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
        "logging_steps": _whole(flat.logging_steps),
        "save_steps": _whole(flat.save_steps),
        "keep_checkpoints": flat.save_total_limit,
        "seed": flat.seed,
    }


def _evaluation(flat: FlatJob, warnings: list[str]) -> dict[str, Any]:
    if flat.eval_dataset and flat.val_size:
        raise UserError("eval_dataset and val_size both give the rows to evaluate on. Remove one of them.")
    if not (flat.eval_dataset or flat.val_size):
        warnings.append("No rows are held out, so the job will have no verdict. For one, set val_size, such as 0.02.")
        return {"fraction": 0}
    if "epoch" in (flat.eval_strategy, flat.evaluation_strategy):
        warnings.append("An eval_strategy of epoch has no effect here: the model is evaluated at the end.")
    share = flat.val_size if 0 < flat.val_size < 1 else None
    return {"fraction": share, "steps": _whole(_steps_between_evaluations(flat))}


def _tracking(flat: FlatJob, warnings: list[str]) -> dict[str, Any]:
    if others := [name for name in flat.report_to if name not in (*_TRACKERS, "none")]:
        fix = "For MLflow, use tracking.mlflow in a job file. For TensorBoard, run `tuneyard jobs tensorboard`."
        warnings.append(f"report_to: {', '.join(others)} has no effect here. {fix}")
    tracking: dict[str, Any] = {name: {} for name in _TRACKERS if name in flat.report_to}
    if flat.use_swanlab or "swanlab" in tracking:
        tracking["swanlab"] = {
            "project": flat.swanlab_project,
            "workspace": flat.swanlab_workspace,
            "name": flat.swanlab_run_name,
        }
    return tracking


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
