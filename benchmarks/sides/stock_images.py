"""Stock TRL on rows with images, with the adapter on the language model alone."""

import sys
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.rows import read_jsonl
from benchmarks.sides.inputs import hardware_of
from benchmarks.sides.stock import Stopwatch, on_one_device, shared_arguments
from benchmarks.trial import Trial, read_trial
from benchmarks.workloads import STOCK_SETTINGS, text_reward
from tuneyard.data.images.store import ImageStore, images_of
from tuneyard.data.rendering.chat_template import texts_of
from tuneyard.data.rendering.render import Renderer


def make_trainer(trial: Trial, arguments: dict[str, Any], processor: Any, **parts: Any) -> Any:
    from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

    store, rows = ImageStore(trial.images), []
    for row in read_jsonl(trial.rows):
        question, *answer = row.get("prompt") or row["messages"]
        made = {"images": [store.open(image) for image in images_of(row)]}
        if answer:
            # As text, so that it trains on what ours does, and not on the line break after the stop token.
            made["prompt"] = processor.apply_chat_template([question], add_generation_prompt=True)
            made["completion"] = f" {answer[0]['content']}<end_of_utterance>"
        else:
            made["prompt"] = [{"role": "user", "content": texts_of(question)[0]}]
        rows.append(made)
    parts |= {"train_dataset": Dataset.from_list(rows), "processing_class": processor}
    if (grpo := trial.spec.grpo) is None:
        config = SFTConfig(**arguments, max_length=None, train_sampling_strategy="sequential")
        return SFTTrainer(args=on_one_device(config), **parts)

    def reward(completions: list[list[dict[str, str]]], **kwargs: Any) -> list[float]:
        return [text_reward(messages[0]["content"]) for messages in completions]

    processor.tokenizer.padding_side = "left"
    settings = {"num_generations": grpo.group_size, "max_completion_length": grpo.max_completion_tokens}
    config = GRPOConfig(**arguments, **settings, temperature=grpo.temperature, shuffle_dataset=False)
    return GRPOTrainer(args=on_one_device(config), reward_funcs=reward, **parts)


def main(folder: Path) -> None:
    sys.modules["deepspeed"] = None
    trial = read_trial(folder)
    hardware, tuning = hardware_of(trial), trial.spec.tuning
    Renderer.load(trial.model, trial.spec.training.image_size).save_tokenizer(folder, None)
    torch.manual_seed(trial.spec.training.seed)
    loading = {"dtype": hardware.dtype, "device_map": {"": hardware.device}, "use_kernels": False}
    make_trainer(
        trial,
        shared_arguments(trial, STOCK_SETTINGS[trial.setting], folder),
        AutoProcessor.from_pretrained(folder),
        model=AutoModelForImageTextToText.from_pretrained(trial.model, **loading),
        peft_config=LoraConfig(r=tuning.rank, lora_alpha=tuning.alpha, target_modules=r".*text_model.*_proj"),
        callbacks=[Stopwatch(folder, hardware.device, trial)],
    ).train()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
