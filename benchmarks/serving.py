"""First-token time and tokens a second through /v1, beside `transformers serve` and `llama-server`.

    python -m benchmarks.serving

It tunes an adapter for one step, and serves it as a warm endpoint. The peers serve its merged export and its f16 GGUF
file, one at a time. Each client streams replies to prompts that nobody has sent before. Needs `fastapi` for the first
peer, and llama.cpp on the PATH for the second. Exits with 1 when a target is missed.
"""

import argparse
import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import httpx

from benchmarks import models
from benchmarks.options import model_folder, positive
from benchmarks.platform.server import Api, free_port, running_platform, running_server
from benchmarks.report import Report
from benchmarks.runner import in_fresh_process
from tuneyard.training.check.device import describe_machine

LEAST_SPEEDUP, MOST_ADDED_MS = 2, 20
MANY = 16
_LONE_REQUESTS = 15
_TOPICS = ("a lighthouse", "the history of bread", "a long train journey", "how rivers form", "an old violin")
_numbers = count(1)


class Measured(NamedTuple):
    first_token_ms: float
    tokens_a_second: float


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.serving", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", type=model_folder, metavar="FOLDER", help="default: SmolLM2-135M-Instruct")
    parser.add_argument("--max-tokens", type=positive, default=64)
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--peers", nargs="+", help="by name, with one of transformers' among them; default: all")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even where there is a GPU")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser.parse_args()


def new_messages() -> list[dict[str, str]]:
    number = next(_numbers)
    return [{"role": "user", "content": f"{number}. Write a long essay on {_TOPICS[number % len(_TOPICS)]}."}]


def stream(http: httpx.Client, model: str, max_tokens: int) -> tuple[float, int]:
    """Seconds to the first text, and the reply's tokens."""
    body = {"model": model, "messages": new_messages(), "max_tokens": max_tokens, "temperature": 0, "stream": True}
    started, first, tokens = time.perf_counter(), 0.0, 0
    with http.stream("POST", "chat/completions", json=body | {"stream_options": {"include_usage": True}}) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                if not first and any(choice["delta"].get("content") for choice in chunk["choices"]):
                    first = time.perf_counter() - started
                tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
    if not (first and tokens):
        sys.exit(f"{http.base_url} sent no text, or did not count its tokens.")
    return first, tokens


def measure(
    name: str, url: str, model: str, key: str, arguments: argparse.Namespace, report: Report
) -> dict[int, Measured]:
    """By the number of clients."""
    headers, found = {"Authorization": f"Bearer {key}"}, {}
    # Sooner than a server closes an idle connection.
    limits = httpx.Limits(keepalive_expiry=2)
    with httpx.Client(base_url=url, headers=headers, limits=limits, timeout=600, trust_env=False) as http:

        def burst(clients: int, requests: int) -> Measured:
            started = time.perf_counter()
            with ThreadPoolExecutor(clients) as pool:
                replies = list(pool.map(lambda _: stream(http, model, arguments.max_tokens), range(requests)))
            rate = sum(tokens for _, tokens in replies) / (time.perf_counter() - started)
            return Measured(1000 * median(first for first, _ in replies), rate)

        burst(2, 2)
        for clients, requests in ((1, _LONE_REQUESTS // arguments.repeats or 1), (MANY, MANY)):
            firsts, rates = zip(*(burst(clients, requests) for _ in range(arguments.repeats)), strict=True)
            found[clients] = Measured(median(firsts), median(rates))
            line = f"{name}, {clients} at a time: first token in {median(firsts):.0f} ms"
            line += f", {median(rates):.0f} tokens a second ({min(rates):.0f} to {max(rates):.0f})"
            report.add("servers", line, server=name, clients=clients, first_token_ms=firsts, tokens_a_second=rates)
    return found


def host_first_token_ms(model: Path, adapter: Path, cpu: bool) -> float:
    """Of the host's built-in sampler alone, from a rendered prompt to its first token."""
    from tuneyard.spec.interactive import HostTask, Request, Sample
    from tuneyard.spec.workfolder import WorkFolder
    from tuneyard.training.host.host import Host
    from tuneyard.training.host.shared_model import SharedModel
    from tuneyard.training.runtime.eventlog import EventLog
    from tuneyard.training.runtime.hardware import Hardware

    folder, events, hardware, seconds = WorkFolder(adapter.parent), EventLog(None), Hardware.detect(cpu), []
    with hardware.opened():
        base = SharedModel(HostTask(model_name="model", model_path=model, cpu=cpu), folder, events, hardware)
        host = Host(base, folder, events, lambda reply: None)
        for _ in range(2 * _LONE_REQUESTS):
            prompt = base.renderer.tokenizer.apply_chat_template(new_messages(), add_generation_prompt=True)[
                "input_ids"
            ]
            sample = Sample(folder=adapter.name, prompt=prompt, max_tokens=1, temperature=0, watched=True)
            started = time.perf_counter()
            host.receive(Request(id="sample", operation=sample))
            host.take_turn()
            seconds.append(time.perf_counter() - started)
    return 1000 * median(seconds[_LONE_REQUESTS:])


def exported(api: Api, job: str, folder: Path, **settings: Any) -> Path:
    id = api.call("POST", "exports", json={"sources": [{"id": job}], **settings})["id"]
    if (export := api.when_ended(f"exports/{id}"))["status"] != "succeeded":
        sys.exit(f"The export ended as {export['status']}: {export['error']}")
    return api.download(f"exports/{id}", folder)


def peers(merged: Path, gguf: Path, dtype: str, cpu: bool) -> dict[str, list[Any]]:
    """Their commands, without a port."""
    serve = [Path(sys.executable).with_name("transformers"), "serve", merged, "--dtype", dtype, "--host", "127.0.0.1"]
    serve += ["--device", "cpu"] * cpu
    batching = ["--continuous-batching", *["--cb-num-blocks", "64", "--cb-max-batch-tokens", "512"] * cpu]
    llama = ["llama-server", "--model", next(gguf.glob("*.gguf")), "--parallel", str(MANY), "--ctx-size", "8192"]
    return {"transformers serve": serve, "transformers serve, batching": serve + batching, "llama-server": llama}


def main() -> None:
    arguments = parse_arguments()
    machine, model = (
        in_fresh_process(describe_machine, arguments.cpu or None),
        arguments.model or models.smollm2_folder(),
    )
    report = Report(arguments.json, device=machine["device"], model=str(arguments.model or models.SMOLLM2))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with running_platform(folder, model, machine["cpu"]) as api:
            (rows := folder / "rows.jsonl").write_text(json.dumps({"prompt": "Hello", "completion": "Hello!"}))
            job = api.submit(api.upload(rows), {"training": {"max_steps": 1, "learning_rate": 1e-4}})
            api.steps_when_done(job)
            adapter = api.download(f"jobs/{job}", folder / "adapter")
            merged = exported(api, job, folder / "merged", format="merged")
            gguf = exported(api, job, folder / "gguf", format="gguf", quantization="f16")
            api.call("POST", "endpoints", json={"name": "served", "model": job, "keep_warm": True})
            ours = measure("Tuneyard", str(api.url.join("/v1")), "served", api.key, arguments, report)
        alone = in_fresh_process(host_first_token_ms, model, adapter, machine["cpu"])
        report.add("host", f"The host alone: first token in {alone:.0f} ms", first_token_ms=alone)

        theirs, dtype = {}, "bfloat16" if "bf16" in machine["device"] else "float32"
        for name, command in peers(merged, gguf, dtype, machine["cpu"]).items():
            if arguments.peers and name not in arguments.peers:
                continue
            url = f"http://127.0.0.1:{(port := free_port())}"
            with running_server([*command, "--port", str(port)], f"{url}/health", folder / "peer.log"):
                theirs[name] = measure(name, f"{url}/v1", str(merged), "none", arguments, report)

    best = max(found[MANY].tokens_a_second for name, found in theirs.items() if name.startswith("transformers"))
    report.target(
        f"{MANY} clients, against transformers serve", ours[MANY].tokens_a_second / best, "at least", LEAST_SPEEDUP
    )
    report.target("added before the first token", ours[1].first_token_ms - alone, "under", MOST_ADDED_MS, " ms")
    report.finish()


if __name__ == "__main__":
    main()
