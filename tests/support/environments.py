"""An environment that counts, scripted turns for it, and a tiny model that really calls its tool."""

import json
import shutil

COUNTER = '''
import os, random, time

class Counter:
    def reset(self, goal, hint=None, **row):
        self.left, self.luck = int(goal), random.random()
        return hint

    def add(self, amount: int) -> int:
        """Adds.

        Args:
            amount: How much.
        """
        if amount < 0:
            raise ValueError("Only upwards")
        if amount == 66:
            os._exit(1)
        time.sleep({77: 60, 88: 2}.get(amount, 0))
        self.left -= amount
        return self.left

    def get_reward(self):
        return float(self.left == 0)
'''
ENVIRONMENT = {"source": COUNTER}


def goals(count, goal=2):
    """All with the same prompt, as where an environment sets the task."""
    return [{"prompt": "Count.", "goal": goal, "number": number} for number in range(count)]


def call(name="add", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def build_calling_model(tiny_model, folder):
    """It adds 1 or 2, by chance but mostly 1, and then says "ok"."""
    import torch
    from transformers import AutoModelForCausalLM

    from tuneyard.common.addresses import AddressPolicy
    from tuneyard.data.rendering.render import Renderer
    from tuneyard.rewards.environments.instances import describe
    from tuneyard.spec.environment import Environment

    tools, sequences = describe(Environment(**ENVIRONMENT), AddressPolicy())[0], []
    for amount in (1, 2):
        made = [{"type": "function", "function": {"name": "add", "arguments": {"amount": amount}}}]
        messages = [
            {"role": "user", "content": "Count."},
            {"role": "assistant", "content": "", "tool_calls": made},
            {"role": "tool", "content": str(2 - amount)},
            {"role": "assistant", "content": "ok"},
        ]
        sequences += Renderer.load(tiny_model).render({"messages": messages, "tools": tools})
    tokens, trained = (
        torch.stack([torch.tensor(getattr(one, name)) for one in sequences]) for name in ("tokens", "trained")
    )
    weights = trained[:, 1:] * torch.tensor([[0.65], [0.35]])
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in range(120):
        losses = torch.nn.functional.cross_entropy(model(tokens).logits[:, :-1].mT, tokens[:, 1:], reduction="none")
        (losses * weights).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(shutil.copytree(tiny_model, folder))
    return folder
