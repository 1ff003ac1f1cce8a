"""Stock TRL, unmodified, under one of the named settings."""

import os
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback

from benchmarks.rows import read_jsonl
from benchmarks.sides.inputs import hardware_of, labelled_ids, load_base, lora_config, pair_ids
from benchmarks.trial import Outcome, TimedStep, Trial, read_trial, write_outcome
from benchmarks.workloads import STOCK_SETTINGS, StockSetting, text_reward
from tuneyard.training.check.device import peak_memory_bytes, synchronized_clock


class Stopwatch(TrainerCallback):
    """Times what our trainer's `seconds` covers: from before the rollouts to after the optimizer's update."""

    def __init__(self, folder: Path, device: torch.device, trial: Trial) -> None:
        self._folder, self._device, self._trial = folder, device, trial
        self._held_out_reward = 0.0
        self._steps: list[TimedStep] = []

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._steps:
            self._first_step_at = time.time()
        if self._trial.only_start:
            self.on_train_end(args, state, control)
            sys.exit()
        self._started = synchronized_clock(self._device)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        # The Trainer also logs a summary at the end.
        if "loss" not in logs:
            return
        step = TimedStep(
            seconds=synchronized_clock(self._device) - self._started,
            tokens=int(logs["num_tokens"]) - sum(step.tokens for step in self._steps),
            loss=logs["loss"],
            ended_at=time.time(),
        )
        if "reward" in logs:
            step.reply_tokens, step.signal_share = logs["completions/mean_length"], 1 - logs["frac_reward_zero_std"]
        self._steps.append(step)
        if self._trial.held_out and state.global_step % self._trial.spec.evaluation.steps == 0:
            self._held_out_reward = held_out_reward(self._trial, kwargs["model"], kwargs["processing_class"])
            control.should_training_stop |= self._held_out_reward >= self._trial.mark

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        peak = peak_memory_bytes(self._device)
        found = {"peak_bytes": peak, "first_step_at": self._first_step_at, "held_out_reward": self._held_out_reward}
        write_outcome(self._folder, Outcome(steps=self._steps, **found))


def held_out_reward(trial: Trial, model: Any, tokenizer: Any) -> float:
    rows, tokenizer.padding_side = read_jsonl(trial.held_out[0]), "left"
    prompts = [row["prompt"] for row in rows]
    batch = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
    longest = trial.spec.grpo.max_completion_tokens
    written = model.generate(**batch.to(model.device), do_sample=False, max_new_tokens=longest)
    replies = tokenizer.batch_decode(written[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    return fmean(reply.strip() == row["answer"] for reply, row in zip(replies, rows, strict=True))


def own_scoring(trial: Trial, tokenizer: Any) -> dict[str, Any]:
    def exact_match(completions: list[list[dict[str, str]]], answer: list[str], **kwargs: Any) -> list[float]:
        return [float(reply[0]["content"].strip() == right) for reply, right in zip(completions, answer, strict=True)]

    if (environment := trial.spec.environment) is None:
        return {"reward_funcs": exact_match}
    from trl.chat_template_utils import qwen3_template

    # TRL cannot read this model's calls by itself, and they are written as Qwen's are.
    tokenizer.response_template = qwen3_template
    exec(environment.source, names := {})
    return {"environment_factory": names[environment.class_name]}


def shared_arguments(trial: Trial, setting: StockSetting, folder: Path) -> dict[str, Any]:
    training, grpo = trial.spec.training, trial.spec.grpo
    sequences = training.batch_size * (grpo.group_size if grpo else 1)
    micro_batch = min(setting.micro_batch or sequences, sequences)
    return {
        "output_dir": str(folder),
        "max_steps": training.max_steps,
        "learning_rate": training.learning_rate,
        "lr_scheduler_type": training.scheduler,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": sequences // micro_batch,
        "use_cpu": trial.cpu,
        "bf16": setting.always_bf16 or hardware_of(trial).mixed_precision,
        "use_liger_kernel": setting.uses("liger_kernel", trial.cpu),
        "activation_checkpointing": setting.checkpoint_activations,
        "pad_to_multiple_of": "auto" if setting.rounds_up else None,
        "torch_compile": setting.compiles,
        "seed": training.seed,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def sft_trainer(trial: Trial, setting: StockSetting, arguments: dict[str, Any], **parts: Any) -> Any:
    from trl import SFTConfig, SFTTrainer

    if setting.renders_text:
        rows = [{"prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in read_jsonl(trial.rows)]
    else:
        rows = labelled_ids(trial)
    if setting.padding_free:
        # cuDNN plans anew for each shape.
        torch.backends.cuda.enable_cudnn_sdp(False)
        arguments = arguments | {"padding_free": True}
    config = SFTConfig(**arguments, max_length=None, train_sampling_strategy="sequential")
    return SFTTrainer(args=on_one_device(config), train_dataset=Dataset.from_list(rows), **parts)


def grpo_trainer(trial: Trial, setting: StockSetting, arguments: dict[str, Any], **parts: Any) -> Any:
    from trl import GRPOConfig, GRPOTrainer

    def reward(completions: list[list[dict[str, str]]], **kwargs: Any) -> list[float]:
        return [text_reward(messages[0]["content"]) for messages in completions]

    grpo = trial.spec.grpo
    config = GRPOConfig(
        **arguments,
        num_generations=grpo.group_size,
        max_completion_length=grpo.max_completion_tokens,
        temperature=grpo.temperature,
        shuffle_dataset=trial.spec.training.shuffle,
        max_tool_calling_iterations=grpo.environment and grpo.environment.max_turns - 1,
        use_vllm=setting.uses("vllm", trial.cpu),
        vllm_mode="colocate",
        # Room for any of the benchmark's prompts with its reply. The whole context would take the cache's memory.
        vllm_max_model_length=2048,
    )
    if trial.has_own_reward:
        parts |= own_scoring(trial, parts["processing_class"])
        return GRPOTrainer(args=on_one_device(config), train_dataset=Dataset.from_list(read_jsonl(trial.rows)), **parts)
    prompts = Dataset.from_list([{"prompt": row["messages"]} for row in read_jsonl(trial.rows)])
    return GRPOTrainer(args=on_one_device(config), train_dataset=prompts, reward_funcs=reward, **parts)


def dpo_trainer(trial: Trial, setting: StockSetting, arguments: dict[str, Any], **parts: Any) -> Any:
    from trl import DPOConfig, DPOTrainer

    class Tokenised(DPOTrainer):
        """Unlike SFT's, it has no setting for rows that are token ids already."""

        def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
            return dataset

    config = DPOConfig(**arguments, max_length=None, train_sampling_strategy="sequential")
    return Tokenised(args=on_one_device(config), train_dataset=Dataset.from_list(pair_ids(trial)), **parts)


def on_one_device(config: Any) -> Any:
    """With several GPUs in sight, the Trainer would use them all and multiply the batch."""
    config._n_gpu = min(config.n_gpu, 1)
    return config


def main(folder: Path) -> None:
    # We install DeepSpeed and a TRL user need not, so its slow import is not charged to TRL.
    sys.modules["deepspeed"] = None
    # Layer by layer, and for any length. Compiled whole, the model takes over six minutes to reach its first steps.
    os.environ.update(ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION="true", ACCELERATE_DYNAMO_USE_DYNAMIC="true")
    trial = read_trial(folder)
    setting, device = STOCK_SETTINGS[trial.setting], hardware_of(trial).device
    make_trainer = {"sft": sft_trainer, "grpo": grpo_trainer, "dpo": dpo_trainer}[trial.spec.method]
    make_trainer(
        trial,
        setting,
        shared_arguments(trial, setting, folder),
        model=load_base(trial, setting.attention(trial.cpu)),
        processing_class=AutoTokenizer.from_pretrained(trial.model),
        peft_config=lora_config(trial),
        callbacks=[Stopwatch(folder, device, trial)],
    ).train()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
