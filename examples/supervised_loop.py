"""Supervised fine-tuning with the `hpcai` client: this script makes the batches, and Tuneyard does the arithmetic.

    export TUNEYARD_API_KEY=ty_...
    python examples/supervised_loop.py tuneyard/data/examples/support-tickets.jsonl

Each line of the file is {"messages": [...]}, and ends with the reply to learn.
"""

import argparse
import json
import os
import random
from pathlib import Path
from typing import Any

import hpcai


def to_datum(tokenizer: Any, messages: list[dict[str, str]]) -> hpcai.Datum:
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False)
    reply = [*tokenizer.encode(messages[-1]["content"], add_special_tokens=False), tokenizer.eos_token_id]
    tokens, weights = prompt + reply, [0.0] * len(prompt) + [1.0] * len(reply)
    # Each position predicts the next token, and only the reply's tokens count.
    return hpcai.Datum(
        model_input=hpcai.ModelInput.from_ints(tokens[:-1]),
        loss_fn_inputs={"target_tokens": tokens[1:], "weights": weights[1:]},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    options = parser.parse_args()

    service = hpcai.ServiceClient(base_url=f"{options.url}/finetunesdk", api_key=os.environ["TUNEYARD_API_KEY"])
    run = service.create_lora_training_client(options.model, rank=16, seed=0, train_mlp=True)
    tokenizer = run.get_tokenizer()
    lines = options.rows.read_bytes().splitlines()
    data = [to_datum(tokenizer, json.loads(line)["messages"]) for line in lines if line.strip()]

    draw = random.Random(0)
    for step in range(options.steps):
        batch = draw.sample(data, min(options.batch_size, len(data)))
        rate = options.learning_rate * (1 - step / options.steps)
        # Both are queued before either is awaited, so the worker does not wait for this script in between.
        backward = run.forward_backward(batch, "cross_entropy")
        stepped = run.optim_step(hpcai.AdamParams(learning_rate=rate))
        loss = backward.result().metrics["loss:mean"]
        stepped.result()
        print(f"step {step + 1}: loss {loss:.4f}")

    print("Saved", run.save_state("final").result().path)
    run.unload_model().result()


if __name__ == "__main__":
    main()
