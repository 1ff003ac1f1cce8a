"""Small batches as plain rows, which either client and the plain loop can each be given."""

import random


def rows(seed, count=3, loss="cross_entropy"):
    draw = random.Random(seed)
    made = []
    for _ in range(count):
        tokens = [draw.randrange(256) for _ in range(draw.randrange(6, 14))]
        scored = [0.0, 0.0] + [1.0] * (len(tokens) - 3)
        if loss == "cross_entropy":
            inputs = {"weights": [each * draw.choice([0.5, 1.0]) for each in scored]}
        else:
            # Around the model's own, so that some ratios are clipped and some are not.
            inputs = {
                "logprobs": [each * draw.uniform(-6.5, -5.0) for each in scored],
                "advantages": [each * draw.uniform(-1, 1) for each in scored],
            }
        made.append((tokens[:-1], {"target_tokens": tokens[1:], **inputs}))
    return made


def data(client, plain_rows):
    """`client` is the module `hpcai` or `tinker`."""
    return [
        client.Datum(model_input=client.ModelInput.from_ints(tokens), loss_fn_inputs=inputs)
        for tokens, inputs in plain_rows
    ]


def train(client, run, seed):
    """One step. Returns its summed loss."""
    backward = run.forward_backward(data(client, rows(seed)), "cross_entropy")
    run.optim_step(client.AdamParams(learning_rate=1e-2)).result()
    return backward.result().metrics["loss:sum"]


def loss_of(client, run, seed=0):
    return run.forward(data(client, rows(seed)), "cross_entropy").result().metrics["loss:sum"]
