"""A model that is already loaded: a chat's reply, switching an endpoint, and a step of a user's own loop."""

from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.interfaces.data import tokenizer_of
from benchmarks.interfaces.feature import Feature, reading
from benchmarks.interfaces.site import Site
from benchmarks.platform.server import MODEL_NAME
from benchmarks.training_api import time_client

MESSAGES: Any = [{"role": "user", "content": "how many apples"}]
ENDPOINT = "benchmark-endpoint"


@cache
def _model_of(folder: Path) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder)


def _generate(site: Site, options: dict[str, Any]) -> None:
    prompt = tokenizer_of(site.model).apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")
    tokens = options["max_tokens"]
    _model_of(site.model).generate(**prompt, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)


def _loaded(site: Site) -> dict[str, Any]:
    """The base model's random weights write no stop token, so every side writes as many tokens."""
    options = {"max_tokens": site.size.tokens, "temperature": 0}
    _generate(site, {"max_tokens": 1})
    if _ask_openai(site, options).usage.completion_tokens != site.size.tokens:
        raise SystemExit("The reply ended early, so the sides would not do the same work.")
    return options


def _ask_openai(site: Site, options: dict[str, Any]) -> Any:
    return site.openai.chat.completions.create(model=MODEL_NAME, messages=MESSAGES, **options)


def _endpoint(site: Site) -> bytes:
    if not list(site.client.endpoints()):
        site.client.create_endpoint(ENDPOINT, site.job)
    return site.rest.content(f"endpoints/{ENDPOINT}")


def _own_step(client: str, part: str, site: Site, _: None) -> float:
    credentials = {"url": site.client.url, "api_key": site.rest.key}
    return median(step[part] for step in time_client(client, credentials, 10, site.size.answered_rows // 10, 128))


FEATURES = {
    "chat": Feature(
        {
            "rest": lambda site, options: site.rest.call(
                "POST",
                f"{site.client.url}/v1/chat/completions",
                json={"model": MODEL_NAME, "messages": MESSAGES} | options,
            ),
            "client": lambda site, options: list(site.client.chat(MODEL_NAME, MESSAGES, **options)),
            "command": lambda site, options: site.command(
                "chat", MODEL_NAME, MESSAGES[0]["content"], "--temperature=0", f"--max-tokens={options['max_tokens']}"
            ),
            "openai": _ask_openai,
        },
        "a loaded model's generate",
        _generate,
        _loaded,
    ),
    "endpoint": reading(
        _endpoint,
        page=lambda site, _: site.see(f"/endpoints/{ENDPOINT}", "#state"),
        rest=lambda site, _: site.rest.call("PATCH", f"endpoints/{ENDPOINT}", json={"model": site.job}),
        client=lambda site, _: site.client.update_endpoint(ENDPOINT, site.job),
        command=lambda site, _: site.command("endpoints", "switch", ENDPOINT, site.job),
        openai=lambda site, _: site.openai.models.retrieve(ENDPOINT),
    ),
    "own-step": Feature(
        {client: partial(_own_step, client, "round_trip") for client in ("hpcai", "tinker")},
        "the host's arithmetic",
        {client: partial(_own_step, client, "arithmetic") for client in ("hpcai", "tinker")},
        times_itself=True,
    ),
}
