"""The short scripts that people write when they have no platform: `TASK MODEL OUTPUT ARGUMENT…`."""

import json
import sys
from pathlib import Path

# We install DeepSpeed and such a user need not, so its slow import is not charged to them.
sys.modules["deepspeed"] = None

GENERATED_AT_ONCE = 64


def train(model: str, output: str, rows: str, steps: str, batch_size: str) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    sizes = {"max_steps": int(steps), "per_device_train_batch_size": int(batch_size)}
    config = SFTConfig(output, use_cpu=True, report_to="none", activation_checkpointing=False, **sizes)
    dataset = Dataset.from_json(rows, cache_dir=output)
    adapter = LoraConfig(r=16, target_modules="all-linear")
    trainer = SFTTrainer(model, config, train_dataset=dataset, peft_config=adapter)
    trainer.train()
    trainer.save_model()


def merge(model: str, output: str, adapter: str) -> None:
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), adapter).merge_and_unload().save_pretrained(
        output
    )
    AutoTokenizer.from_pretrained(model).save_pretrained(output)


def generate(model: str, output: str, rows: str, tokens: str) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    loaded = AutoModelForCausalLM.from_pretrained(model)
    prompts = [json.loads(line)["messages"][:1] for line in Path(rows).read_text().splitlines()]
    replies = []
    for start in range(0, len(prompts), GENERATED_AT_ONCE):
        some = prompts[start : start + GENERATED_AT_ONCE]
        batch = tokenizer.apply_chat_template(some, add_generation_prompt=True, padding=True, return_tensors="pt")
        written = loaded.generate(**batch, do_sample=False, max_new_tokens=int(tokens))
        replies += tokenizer.batch_decode(written[:, batch["input_ids"].shape[1] :])
    Path(output).write_text(json.dumps(replies))


if __name__ == "__main__":
    {"train": train, "merge": merge, "generate": generate}[sys.argv[1]](*sys.argv[2:])
