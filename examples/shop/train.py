"""Teaches a small model to answer customers from a shop's records, which it can only read through a tool.

    tuneyard up
    python examples/shop/train.py

A short SFT job shows how tools are called, and answers no question. GRPO then learns which record each one asks for.
"""

import argparse
import random
from pathlib import Path
from typing import Any

from tuneyard.client import Client

ENVIRONMENT = {"source": Path(__file__).with_name("shop.py").read_text(), "max_turns": 3}
ITEMS = """lamp chair kettle rug clock vase desk mirror sofa pan bowl towel fan drill ladder broom stool bench radio
blanket basket candle bucket hammer pillow table plate brush curtain heater"""
QUESTIONS = {
    "price": ["What is the price of the {}?", "Is the {} at a good price?"],
    "stock": ["Is the {} in stock?", "How much stock of the {} is left?"],
    "shelf": ["Which shelf is the {} on?", "I cannot find the shelf with the {}."],
}
WARM_UP = {"training": {"epochs": 1, "batch_size": 2, "learning_rate": 1e-3}, "evaluation": {"fraction": 0}}
TRAINING = {"max_steps": 12, "batch_size": 4, "learning_rate": 2e-4, "scheduler": "constant"}


def questions() -> list[dict[str, str]]:
    return [
        {"prompt": wording.format(item), "item": item, "fact": fact}
        for item in ITEMS.split()
        for fact, wordings in QUESTIONS.items()
        for wording in wordings
    ]


def warm_up_rows(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    def call(name: str, **arguments: Any) -> dict[str, Any]:
        return {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}

    draw, rows = random.Random(0), []
    for item in ITEMS.split():
        for fact in QUESTIONS:
            wording, number = (
                draw.choice(["Try the {}.", "Look up the {}.", "What about the {}?"]),
                draw.randint(100, 999),
            )
            messages = [
                {"role": "user", "content": wording.format(item)},
                call("look_up", item=item, fact=fact),
                {"role": "tool", "content": str(number)},
                call("answer", number=number),
                {"role": "tool", "content": "Sent."},
                {"role": "assistant", "content": "Done."},
            ]
            rows.append({"messages": messages, "tools": tools})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="SmolLM2-135M-Instruct")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    arguments, client = parser.parse_args(), Client()

    tools = client.try_episode(ENVIRONMENT, questions()[0]).tools
    warm_up = client.wait(
        client.submit(model=arguments.model, datasets=[client.upload(warm_up_rows(tools))], **WARM_UP)
    )
    for seed in arguments.seeds:
        job = client.submit(
            model=arguments.model,
            start_from=warm_up,
            datasets=[client.upload(questions(), options={"method": "grpo", "answers": "optional"})],
            training=TRAINING | {"seed": seed},
            evaluation={"fraction": 0.2},
            grpo={"environment": ENVIRONMENT, "max_completion_tokens": 160, "redraws": 1},
        )
        verdict = client.wait(job).evaluation
        print(
            f"{job.id}: {verdict.verdict}, from {verdict.base:.0%} to {verdict.tuned:.0%} of {verdict.rows} questions"
        )


if __name__ == "__main__":
    main()
