"""Inputs that need no download: random weights in a real model's shape, and random words."""

import json
import random
from pathlib import Path
from typing import Any

from tuneyard.common.addresses import AddressPolicy
from tuneyard.spec.dataset import ReadOptions
from tuneyard.spec.job import JobSpec

# Common enough to be one token each in any English vocabulary, so that a count of words is a count of tokens.
_TEXT = """
the a she he they we each every half twice more less than then buys sells gives makes needs keeps pays counts reads
apples books boxes cars coins days hours miles pages people friends water money price total week month market school
garden river train order account three four five seven ten red green small large first last how many much left for with
"""
WORDS = _TEXT.split()

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.2-1b": {
        "model_type": "llama",
        "vocab_size": 128_256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "qwen2.5-3b": {
        "model_type": "qwen2",
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "intermediate_size": 11_008,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
    },
    "tiny": {
        "model_type": "llama",
        "vocab_size": 2048,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        # At the usual 0.02 the loss is the same on any rows, and so could not show unequal work.
        "initializer_range": 0.2,
    },
}


def words(choose: random.Random, fewest: int, most: int) -> str:
    return " ".join(choose.choices(WORDS, k=choose.randint(fewest, most)))


def write_tokens(stem: Path, rows: list[dict[str, Any]], model: Path, spec: JobSpec) -> tuple[Path, Path]:
    """The rows as JSONL and as a token file, made as the server makes it."""
    from tuneyard.data.reading.validate import validate
    from tuneyard.data.tokens import write_token_file
    from tuneyard.rewards.environments.instances import describe

    source, canonical, lines, tokens = (stem.with_suffix(end) for end in (".jsonl", ".rows", ".lines", ".tokens"))
    source.write_text("".join(json.dumps(row) + "\n" for row in rows))
    with canonical.open("wb") as row_file, lines.open("wb") as line_file:
        options = ReadOptions(method=spec.method, answers="optional" if spec.environment else None)
        validate(source, options, rows=row_file, lines=line_file)
    rewards = spec.grpo.rewards if spec.grpo else None
    tools = describe(spec.environment, AddressPolicy())[0] if spec.environment else None
    write_token_file(
        canonical,
        lines,
        tokens,
        model,
        spec.method or "sft",
        spec.training.own_max_tokens,
        rewards=rewards,
        tools=tools,
    )
    return source, tokens


def write_random_model(folder: Path, shape: str, texts: list[str], cpu: bool) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from tuneyard.training.runtime.hardware import Hardware

    tokenizer = _generate_tokenizer(texts, SHAPES[shape]["vocab_size"])
    config = AutoConfig.for_model(
        **SHAPES[shape],
        tie_word_embeddings=True,
        max_position_embeddings=4096,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(0)
    with Hardware.detect(cpu).device:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _generate_tokenizer(texts: list[str], size: int) -> Any:
    """Learned from the rows, so that they come to about as many tokens as with a real tokenizer."""
    from tokenizers.pre_tokenizers import ByteLevel
    from tokenizers.trainers import BpeTrainer
    from transformers import Qwen2Tokenizer

    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    learner = Qwen2Tokenizer().backend_tokenizer
    learner.train_from_iterator(
        [*texts, "system", "user", "assistant"],
        BpeTrainer(vocab_size=size, special_tokens=special, initial_alphabet=ByteLevel.alphabet(), show_progress=False),
    )
    learned = json.loads(learner.to_str())["model"]
    # A random model samples any id. Each must decode to some text, or all replies would get the same reward.
    vocab = learned["vocab"] | {f"unused{number}": number for number in range(len(learned["vocab"]), size)}
    merges: Any = [tuple(pair) for pair in learned["merges"]]
    tokenizer = Qwen2Tokenizer(vocab=vocab, merges=merges, eos_token="<|im_end|>", pad_token="<|endoftext|>")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>"]})
    tokenizer.chat_template = CHATML
    return tokenizer
