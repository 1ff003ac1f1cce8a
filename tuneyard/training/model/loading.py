"""Loading a base model, and making it trainable: whole, or through a LoRA adapter."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import BitsAndBytesConfig, GenerationConfig
from trl.trainer.utils import disable_dropout_in_model

from tuneyard.common.errors import UserError
from tuneyard.spec.job import Tuning
from tuneyard.spec.workfolder import TrainerTask, WorkFolder
from tuneyard.training.checkpoints.rounding import remember_start
from tuneyard.training.checkpoints.weights import adapted_paths, adapter_config_for, load_weights, read_model
from tuneyard.training.engines.base import Engine, has_experts
from tuneyard.training.logprobs.primitive import add_scoring
from tuneyard.training.loop.optimizers import round_at_random
from tuneyard.training.model.four_bit import defer_quantising
from tuneyard.training.model.lora import fuse_lora, has_adapter
from tuneyard.training.model.targets import Targets, is_transposed
from tuneyard.training.model.towers import freeze_towers, has_towers, optimizer_has_towers, text_only_names
from tuneyard.training.runtime.failures import loading_checkpoint


def load_model(task: TrainerTask, folder: WorkFolder, engine: Engine) -> Any:
    """The model as the job starts with it. A new adapter follows from the job's seed."""
    return (_load_adapted if task.spec.tuning.is_adapter else _load_whole)(task, folder, engine)


def _load_whole(task: TrainerTask, folder: WorkFolder, engine: Engine) -> Any:
    dtype = engine.trained_dtype if task.start_adapter else engine.as_loaded(engine.trained_dtype)
    model = load_start(task, folder, engine, dtype).requires_grad_()
    with loading_checkpoint(task.resume_step or 0):
        keeps_towers = task.resume_step and optimizer_has_towers(folder.checkpoint(task.resume_step))
    if not (keeps_towers or task.spec.tuning.train_vision):
        freeze_towers(model)
    remember_start(model)
    return engine.place(model)


def _load_adapted(task: TrainerTask, folder: WorkFolder, engine: Engine) -> Any:
    base = _load_base(task, folder, engine, engine.as_loaded(engine.hardware.dtype))
    stored_paths = adapted_paths(base, folder.root / task.start_adapter) if task.start_adapter else []
    if task.resume_step:
        with loading_checkpoint(task.resume_step):
            stored_paths = adapted_paths(base, folder.checkpoint(task.resume_step))
    torch.manual_seed(task.spec.training.seed)
    model = engine.place(with_adapter(base, task.spec.tuning, stored_paths), narrows_frozen=True)
    if task.start_adapter:
        load_weights(model, folder.root / task.start_adapter)
    return model


def with_adapter(base: Any, tuning: Tuning, stored_paths: Collection[str]) -> Any:
    """A new adapter, which can take the weights of a stored one that is on those layers."""
    config = _lora_config(base, tuning, stored_paths)
    targets = config.target_modules
    model = get_peft_model(base, config, autocast_adapter_dtype=True)
    # PEFT shortens a long list to its last names.
    config.target_modules = targets
    fuse_lora(model)
    return model


def load_start(task: TrainerTask, folder: WorkFolder, engine: Engine, dtype: torch.dtype | str) -> Any:
    """Loads the weights that a full fine-tune starts from."""
    # To the nearest bf16, a small change from the job before would be rounded away.
    narrows = dtype == engine.trained_dtype == torch.bfloat16 and bool(task.start_adapter or task.base_weights)
    model = _load_base(task, folder, engine, torch.float32 if narrows else dtype)
    if getattr(model.config, "quantization_config", None):
        raise UserError(
            "This model's weights are stored quantised, so they cannot be trained. "
            "Set tuning.type to lora, or choose the unquantised model.",
            code="model_unusable",
        )
    if task.start_adapter:
        model = _merged(model, folder.root / task.start_adapter)
    if narrows:
        round_at_random(model, task.spec.training.seed)
    try:
        model.generation_config.validate(strict=True)
    except ValueError:
        # transformers loads contradictory settings, and then refuses to save the first checkpoint with them.
        model.generation_config = GenerationConfig.from_model_config(model.config)
    return model


def _merged(model: Any, adapter: Path) -> Any:
    config = adapter_config_for(model, adapter)
    tuned = PeftModel.from_pretrained(model, adapter, config=config, key_mapping=text_only_names(model))
    head = model.get_output_embeddings()
    if has_adapter(head) and head.weight is model.get_input_embeddings().weight:
        # The adapter changed only the head, and merging would change the embeddings with it.
        head.base_layer.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return tuned.merge_and_unload()


def _load_base(task: TrainerTask, folder: WorkFolder, engine: Engine, dtype: torch.dtype | str) -> Any:
    is_qlora = task.spec.tuning.type == "qlora"
    quantised = is_qlora and not engine.shards_weights
    model = read_model(
        folder.root / task.base_weights if task.base_weights else task.model_path,
        dtype=dtype,
        device_map={"": engine.loading_device},
        **({"quantization_config": _four_bit(engine.hardware.dtype)} if quantised else {}),
    )
    for layer in model.modules() if quantised else []:
        # On some CPUs bitsandbytes would re-lay the weights at the first evaluation, and could train no further.
        layer.support_avx512bf16_for_cpu = False
    if is_qlora and not quantised:
        defer_quantising(model)
    disable_dropout_in_model(model)
    add_scoring(model)
    return model


def _four_bit(dtype: torch.dtype) -> BitsAndBytesConfig:
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )


def _lora_config(base: Any, tuning: Tuning, stored_paths: Collection[str] = ()) -> LoraConfig:
    layers = Targets(base).continuing(tuning.target_modules, stored_paths, with_tower=tuning.train_vision)
    names = {path.rpartition(".")[2] for path in layers}
    named = {path for path, _ in base.named_modules() if path.rpartition(".")[2] in names}
    # By a short name PEFT would adapt routed experts too. And on a model that was loaded without its tower, it would
    # find the layers, miss their weights, and carry on.
    are_exact = named == layers.keys() and not has_experts(base) and not has_towers(base.config)
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=tuning.rank,
        lora_alpha=tuning.alpha,  # type: ignore[arg-type]
        lora_dropout=tuning.dropout,
        target_modules=list(names if are_exact else layers),
        fan_in_fan_out=is_transposed(layers),
    )
