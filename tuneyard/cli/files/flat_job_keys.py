"""The keys of a flat training file: those that we translate, those with no effect, and those that we lack."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from tuneyard.cli.files import flat
from tuneyard.cli.files.flat import FlatFile, Names
from tuneyard.cli.files.reading import Folder
from tuneyard.spec.fields import Name, lower_case, one_message

Schedule = Annotated[
    Literal["linear", "cosine", "constant", "constant_with_warmup"],
    one_message("Tuneyard has only linear, cosine, constant and constant_with_warmup"),
]
# Under YAML 1.1, which wrote many of these files, `no` was false.
When = Annotated[Literal["no", "steps", "epoch"], BeforeValidator(lambda value: "no" if value is False else value)]


class FlatJob(FlatFile):
    """The defaults are those of transformers' trainer, which such a file was written for."""

    stage: Annotated[Literal["sft", "pt", "dpo"], lower_case, one_message("Tuneyard has sft, pt and dpo")] = "sft"
    do_train: bool = True
    finetuning_type: Annotated[Literal["lora", "full"], lower_case, one_message("Tuneyard has lora and full")] = "lora"
    lora_rank: int = Field(8, ge=1)
    lora_alpha: float | None = Field(None, gt=0)
    lora_dropout: float = Field(0, ge=0, lt=1)
    lora_target_modules: Names | None = None
    lora_target: Names | None = None
    load_in_4bit: bool = False
    quantization_bit: Annotated[Literal[4], one_message("Tuneyard has only 4-bit weights")] | None = None
    bf16: bool | None = None
    fp16: bool = False
    pref_beta: float = Field(0.1, gt=0)

    dataset: Names = Field(min_length=1)
    dataset_dir: str = "data"
    max_samples: int | None = Field(None, ge=1)
    eval_dataset: Names = Field([], max_length=1)
    val_size: float = Field(0, ge=0)
    eval_strategy: When | None = None
    evaluation_strategy: When | None = None
    eval_steps: float | None = Field(None, gt=0)
    cutoff_len: int = Field(1024, ge=8)
    max_length: int | None = Field(None, ge=8)

    max_steps: int = -1
    num_train_epochs: float = Field(3, gt=0)
    per_device_train_batch_size: int = Field(8, ge=1)
    gradient_accumulation_steps: int = Field(1, ge=1)
    learning_rate: float = Field(5e-5, gt=0)
    lr_scheduler_type: Schedule = "linear"
    warmup_steps: float = Field(0, ge=0)
    warmup_ratio: float = Field(0, ge=0, lt=1)
    weight_decay: float = Field(0, ge=0)
    max_grad_norm: float = Field(1, ge=0)
    seed: int = Field(42, ge=0)
    logging_steps: float = Field(1, gt=0)
    save_steps: float | None = Field(None, gt=0)
    save_total_limit: int | None = Field(None, ge=1)

    deepspeed: str | None = None
    report_to: Names = []
    run_name: Name | None = None
    logging_dir: Folder | None = None
    use_swanlab: bool = False
    swanlab_project: Name | None = None
    swanlab_workspace: Name | None = None
    swanlab_run_name: Name | None = None

    # Ours, since such a file has no other way to say them.
    resources: dict[str, Any] = {}
    skip_bad_rows: bool = False


_IDLE = [
    *("preprocessing_num_workers", "preprocessing_batch_size", "overwrite_cache", "streaming", "group_by_length"),
    *("dataloader_num_workers", "dataloader_pin_memory", "remove_unused_columns", "include_num_input_tokens_seen"),
    *("plot_loss", "disable_tqdm", "log_level", "logging_strategy", "logging_first_step", "skip_memory_metrics"),
    *("ddp_timeout", "ddp_find_unused_parameters", "ddp_backend", "per_device_eval_batch_size", "do_eval", "tf32"),
    *("save_strategy", "save_only_model", "save_safetensors", "predict_with_generate", "do_predict"),
    *("disable_gradient_checkpointing", "gradient_checkpointing_kwargs", "upcast_layernorm", "use_cache"),
]
_BY_ITSELF = "the trainer turns it on where memory is short"
_OWN_KERNELS = "the trainer chooses its own kernels"
NO_EFFECT = flat.NO_EFFECT | dict.fromkeys(_IDLE, "")
NO_EFFECT |= dict.fromkeys(["gradient_checkpointing", "use_gradient_checkpointing"], _BY_ITSELF)
NO_EFFECT |= dict.fromkeys(["flash_attn", "attn_implementation", "enable_liger_kernel", "use_unsloth"], _OWN_KERNELS)

# The first value of each is the one that an error suggests.
ONLY: dict[str, list[Any]] = {
    "optim": ["adamw_torch", "adamw_torch_fused", "adamw_hf"],
    "adam_beta1": [0.9],
    "adam_beta2": [0.999],
    "adam_epsilon": [1e-8],
    "pref_loss": ["sigmoid"],
    "pref_ftx": [0],
    "quantization_method": ["bnb", "bitsandbytes"],
    "quantization_type": ["nf4"],
    "bnb_4bit_quant_type": ["nf4"],
    "double_quantization": [True],
    "bnb_4bit_use_double_quant": [True],
    "resume_from_checkpoint": [None, False],
    "enable_thinking": [True],
    "mix_strategy": ["concat"],
    "neftune_noise_alpha": [None, 0],
    "label_smoothing_factor": [0],
    "rope_scaling": [None, "none"],
}
ONLY |= {
    key: [False]
    for key in (
        *("packing", "neat_packing", "train_on_prompt", "mask_history", "pure_bf16", "load_in_8bit", "resize_vocab"),
        *("use_dora", "use_rslora", "pissa_init", "use_galore", "use_badam", "load_best_model_at_end", "push_to_hub"),
        *("train_from_scratch", "disable_shuffling"),
    )
}
