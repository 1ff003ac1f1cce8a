"""Reinforcement learning with the `tinker` client: sample replies, score them here, and favour the better ones.

    export TUNEYARD_API_KEY=ty_...
    python examples/reinforcement_loop.py

The model learns to answer in digits. Put your own prompts and `reward` in their place.
"""

import argparse
import os
from statistics import mean

import tinker

QUESTIONS = ["What is two plus five?", "How many days has a week?", "What is half of ten?", "How many legs has a cat?"]


def reward(reply: str) -> float:
    return sum(character in "0123456789" for character in reply) / max(len(reply), 1)


def to_datum(prompt: list[int], reply: tinker.types.SampledSequence, advantage: float) -> tinker.Datum:
    tokens, unscored = prompt + reply.tokens, [0.0] * (len(prompt) - 1)
    return tinker.Datum(
        model_input=tinker.ModelInput.from_ints(tokens[:-1]),
        loss_fn_inputs={
            "target_tokens": tokens[1:],
            "logprobs": unscored + reply.logprobs,
            "advantages": unscored + [advantage] * len(reply.tokens),
        },
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    options = parser.parse_args()

    key = "tml-" + os.environ["TUNEYARD_API_KEY"]
    with tinker.ServiceClient(base_url=f"{options.url}/finetunesdk", api_key=key) as service:
        run = service.create_lora_training_client(options.model, rank=16, seed=0).result()
        tokenizer = run.get_tokenizer()
        chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
        prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) for chat in chats]

        for step in range(options.steps):
            sampler = run.save_weights_and_get_sampling_client().result()
            groups = []
            for number, prompt in enumerate(prompts):
                settings = tinker.SamplingParams(max_tokens=8, seed=step * len(prompts) + number)
                groups.append(sampler.sample(tinker.ModelInput.from_ints(prompt), options.group_size, settings))

            data, rewards = [], []
            for prompt, group in zip(prompts, groups, strict=True):
                replies = group.result().sequences
                scores = [reward(tokenizer.decode(reply.tokens, skip_special_tokens=True)) for reply in replies]
                # A reply counts as good or bad against the others to the same prompt.
                for reply, score in zip(replies, scores, strict=True):
                    data.append(to_datum(prompt, reply, score - mean(scores)))
                rewards += scores

            backward = run.forward_backward(data, "importance_sampling")
            stepped = run.optim_step(tinker.AdamParams(learning_rate=options.learning_rate))
            backward.result()
            stepped.result()
            print(f"step {step + 1}: reward {mean(rewards):.4f}")

        print("Saved", run.save_state("final").result().path)


if __name__ == "__main__":
    main()
