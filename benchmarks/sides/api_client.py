"""Times steps of the training API from the clients' environment. Reads its settings, and prints its times, as JSON."""

import importlib
import json
import random
import sys
import time
from typing import Any

import httpx

WARM_UP_STEPS = 5


def note_sends() -> list[float]:
    """The list gets the time at which each batch leaves the client. Both clients send through httpx."""
    times, send = [], httpx.AsyncClient.send

    async def noting(self: httpx.AsyncClient, request: httpx.Request, **options: Any) -> httpx.Response:
        if request.url.path.endswith("/forward_backward"):
            times.append(time.perf_counter())
        return await send(self, request, **options)

    httpx.AsyncClient.send = noting
    return times


def time_steps(
    client: str, url: str, api_key: str, model: str, steps: int, batch_size: int, tokens: int
) -> list[dict[str, float]]:
    package = importlib.import_module(client)
    service = package.ServiceClient(base_url=f"{url}/finetunesdk", api_key=f"tml-{api_key}")
    made = service.create_lora_training_client(model, rank=32)
    run = made.result() if client == "tinker" else made
    draw, times, sends = random.Random(0), [], note_sends()
    for _ in range(WARM_UP_STEPS + steps):
        batch = [
            package.Datum(
                model_input=package.ModelInput.from_ints(ids[:-1]),
                loss_fn_inputs={"target_tokens": ids[1:], "weights": [1.0] * tokens},
            )
            for ids in (draw.choices(range(256), k=tokens + 1) for _ in range(batch_size))
        ]
        sends.clear()
        started = time.perf_counter()
        backward, stepped = run.forward_backward(batch, "cross_entropy"), run.optim_step(package.AdamParams())
        backward.result()
        metrics = stepped.result().metrics
        round_trip = time.perf_counter() - started
        times.append({"round_trip": round_trip, "encoding": sends[0] - started, "arithmetic": metrics["seconds"]})
    (service.close("success") if client == "tinker" else run.unload_model()).result()
    return times[WARM_UP_STEPS:]


if __name__ == "__main__":
    print(json.dumps(time_steps(**json.load(sys.stdin))))
