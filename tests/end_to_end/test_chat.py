"""The `openai` SDK and the playground, against `tuneyard up` with a single device."""

import json
import re
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from playwright.sync_api import expect

from tests.support import pages
from tests.support.batches import CHAT, request
from tests.support.platforms import TUNEYARD, Embedded
from tests.support.processes import clean_environment, wait_for
from tests.support.rest import chat_rows, jsonl

pytestmark = pytest.mark.slow
browser, page = pages.browser, pages.page

TICKET = chat_rows()[3]["messages"][:1]
QUICKLY = {"max_steps": 60, "learning_rate": 3e-3, "batch_size": 4, "save_steps": 6, "keep_checkpoints": 10}


@pytest.fixture(scope="module")
def embedded(tmp_path_factory, tiny_model):
    models = tmp_path_factory.mktemp("chat_models")
    shutil.copytree(tiny_model, models / "tiny")
    template = shutil.copytree(tiny_model, models / "desk") / "chat_template.jinja"
    template.write_text("{{ desk | default('') }}" + template.read_text())
    platform = Embedded(tmp_path_factory.mktemp("chat"), models, TUNEYARD_CHAT_WAIT_SECONDS=5)
    try:
        yield platform.start()
    finally:
        platform.program.kill()


@pytest.fixture(scope="module")
def client(embedded):
    """Its tries outlast the loading of a model on a busy machine."""
    http = openai.DefaultHttpxClient(trust_env=False)
    key = embedded.credentials["api_key"]
    with openai.OpenAI(base_url=f"{embedded.url}/v1", api_key=key, max_retries=15, http_client=http) as client:
        yield client


@pytest.fixture(scope="module")
def dataset(embedded):
    return embedded.rest.upload(chat_rows())


@pytest.fixture(scope="module")
def tuned(embedded, dataset):
    return embedded.rest.succeeded(embedded.rest.submit(dataset, training=QUICKLY, evaluation={"fraction": 0}))["id"]


def local_reply(folder, adapter=None, max_tokens=24):
    """Greedy, with plain transformers and PEFT: the text, the prompt's length, and each token's log-probability."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(adapter or folder), AutoModelForCausalLM.from_pretrained(folder)
    model = PeftModel.from_pretrained(model, adapter) if adapter else model
    prompt = tokenizer.apply_chat_template(TICKET, add_generation_prompt=True, return_tensors="pt")
    drawn = model.generate(**prompt, max_new_tokens=max_tokens, output_logits=True, return_dict_in_generate=True)
    length = prompt["input_ids"].shape[1]
    logprobs = [logits.log_softmax(-1).max().item() for logits in drawn.logits]
    return tokenizer.decode(drawn.sequences[0, length:], skip_special_tokens=True), length, logprobs


def test_the_sdk_gets_the_replies_that_peft_gives(embedded, client, tuned, tiny_model, tmp_path):
    [name] = [model.id for model in client.models.list() if model.id.endswith(tuned)]
    assert client.models.retrieve(name).id == name
    text, prompt_length, logprobs = local_reply(tiny_model, embedded.rest.download(tuned, tmp_path))
    greedy = {"messages": TICKET, "temperature": 0, "max_tokens": 24}

    reply = client.chat.completions.create(model=name, logprobs=True, top_logprobs=2, **greedy)

    [choice] = ChatCompletion.model_validate(reply.to_dict(), strict=True).choices
    assert (choice.message.content, choice.finish_reason, text) == (text, "stop", "billing")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (prompt_length, len(logprobs))
    assert [token.logprob for token in choice.logprobs.content] == pytest.approx(logprobs[:-1], abs=1e-3)
    assert [token.top_logprobs[0].token for token in choice.logprobs.content] == list(text)

    stream = client.chat.completions.create(model="tiny", stream=True, stream_options={"include_usage": True}, **greedy)
    *chunks, last = (ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True) for chunk in stream)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == local_reply(tiny_model)[0] != text
    assert (chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == ("length", 24)

    with client.chat.completions.stream(model=tuned, stop="lin", **greedy) as stream:
        assert stream.get_final_completion().choices[0].message.content == "bil"


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # As the SDK marks this route.
def test_a_text_completion_scores_its_prompt_as_peft_does_and_continues_it(
    embedded, client, tuned, tiny_model, tmp_path
):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, base = AutoTokenizer.from_pretrained(tiny_model), AutoModelForCausalLM.from_pretrained(tiny_model)
    model = PeftModel.from_pretrained(base, embedded.rest.download(tuned, tmp_path))
    prompt = tokenizer.apply_chat_template(TICKET, add_generation_prompt=True, tokenize=False)
    texts = [prompt + "billing", "Plain text"]

    scored = client.completions.create(model=tuned, prompt=texts, max_tokens=0, echo=True, logprobs=2)

    for choice, text in zip(scored.choices, texts, strict=True):
        tokens = tokenizer(text, return_tensors="pt").input_ids
        every, found = model(input_ids=tokens).logits[0, :-1].log_softmax(-1), choice.logprobs
        assert choice.text == "".join(found.tokens) == text
        assert found.token_logprobs == pytest.approx(
            [None, *every.gather(1, tokens[0, 1:, None])[:, 0].tolist()], abs=1e-3
        )
        assert [max(top.values()) for top in found.top_logprobs[1:]] == pytest.approx(every.amax(1).tolist(), abs=1e-3)

    stream = client.completions.create(
        model=tuned, prompt=tokenizer.encode(prompt), temperature=0, stop="ng", stream=True
    )
    assert "".join(chunk.choices[0].text for chunk in stream) == "billi"


def test_a_seed_repeats_its_replies(client, tuned):
    def replies(seed):
        reply = client.chat.completions.create(model="tiny", messages=TICKET, n=3, max_tokens=16, seed=seed)
        return [choice.message.content for choice in reply.choices]

    first = replies(1)

    assert first == replies(1) != replies(2)
    assert len(set(first)) == 3


def test_template_options_hold_in_training_the_result_its_export_chat_and_the_next_job(
    embedded, client, dataset, tmp_path
):
    from transformers import AutoTokenizer

    rest, desk = embedded.rest, "Night desk. "
    plain = rest.call("POST", "jobs/preflight", json={"model": "desk", "datasets": [dataset["id"]]})
    job = rest.succeeded(rest.submit(dataset, "desk", training={"max_steps": 1, "template_options": {"desk": desk}}))
    export = rest.exported(sources=[{"id": job["id"]}], format="adapter")

    assert job["preflight"]["longest_row"] == plain["longest_row"] + len(desk)
    for folder in (rest.download(job["id"], tmp_path / "a"), rest.download(export["id"], tmp_path / "b", "exports")):
        assert AutoTokenizer.from_pretrained(folder).apply_chat_template(TICKET, tokenize=False).startswith(desk)
    lengths = [
        client.chat.completions.create(model=model, messages=TICKET, max_tokens=1, extra_body=body).usage.prompt_tokens
        for model, body in (("desk", {}), (job["id"], {}), (job["id"], {"chat_template_kwargs": {"desk": "A"}}))
    ]
    assert lengths[1:] == [lengths[0] + len(desk), lengths[0] + 1]
    following = {"model": "desk", "datasets": [dataset["id"]], "start_from": job["id"]}
    assert rest.call("POST", "jobs/preflight", json=following)["template_options"] == {"desk": desk}


def test_a_model_of_random_weights_is_held_to_a_schema_and_to_a_call(client):
    class Route(pydantic.BaseModel):
        desk: Literal["billing", "shipping"]
        is_urgent: bool

    asked = {"model": "tiny", "messages": TICKET, "n": 3, "max_tokens": 600, "seed": 0}

    answered = client.chat.completions.parse(response_format=Route, **asked)
    called = client.chat.completions.parse(
        tools=[openai.pydantic_function_tool(Route)], tool_choice="required", parallel_tool_calls=False, **asked
    )

    assert [type(choice.message.parsed) for choice in answered.choices] == [Route] * 3
    assert [type(choice.message.tool_calls[0].function.parsed_arguments) for choice in called.choices] == [Route] * 3


def test_a_batch_gives_what_chats_give_and_a_teacher_here_writes_a_dataset(embedded, client, tuned, dataset):
    held = {"type": "json_schema", "json_schema": {"name": "team", "schema": {"enum": ["a", "b"]}}}
    settings = [
        {"temperature": 0, "logprobs": True},
        {"temperature": 0, "stop": "lin"},
        {"temperature": 2, "seed": 5, "n": 3, "max_tokens": 6},
        {"temperature": 0, "response_format": held, "max_tokens": 60},
    ]
    requests = [request(str(place), TICKET[0]["content"], tuned, **more) for place, more in enumerate(settings)]
    file = client.files.create(file=jsonl(requests), purpose="batch")
    id = client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h").id
    taught = embedded.rest.call("POST", "datasets", json={"generate": {"dataset": dataset["id"], "model": tuned}})["id"]

    wait_for(lambda: client.batches.retrieve(id).status in ("completed", "failed"), "the batch's end", 180)
    lines = client.files.content(client.batches.retrieve(id).output_file_id).read().splitlines()
    wait_for(lambda: embedded.rest.call("GET", f"datasets/{taught}")["status"] != "validating", "the dataset", 180)

    bodies = [ChatCompletion.model_validate(json.loads(line)["response"]["body"], strict=True) for line in lines]
    chats = [client.chat.completions.create(**one["body"]) for one in requests]
    for batched, chat in zip(bodies, chats, strict=True):
        assert [one.message.content for one in batched.choices] == [one.message.content for one in chat.choices]
    assert [one.choices[0].message.content for one in bodies[:2]] == ["billing", "bil"]
    assert json.loads(bodies[3].choices[0].message.content) in ("a", "b")
    logprobs = [[token.logprob for token in one.choices[0].logprobs.content] for one in (bodies[0], chats[0])]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)
    rows = map(json.loads, client.files.content(taught).read().splitlines())
    assert sorted(str(row["messages"]) for row in rows) == sorted(str(row["messages"]) for row in chat_rows())


def test_errors_are_the_sdks_own(client):
    with pytest.raises(openai.NotFoundError, match="GET /v1/models"):
        client.chat.completions.create(model="gpt-4o", messages=TICKET)
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model="tiny", messages=[{"role": "user", "content": "x" * 3000}], stream=True)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "messages")


def test_a_script_keeps_getting_replies_while_its_endpoint_is_switched_and_rolled_back(
    embedded, client, dataset, tuned
):
    rest, replies, done = embedded.rest, [], threading.Event()
    environment = clean_environment(TUNEYARD_URL=embedded.url, TUNEYARD_API_KEY=embedded.credentials["api_key"])

    def command(*words):
        return subprocess.check_output([TUNEYARD, "endpoints", *words], env=environment, text=True)

    def script():
        while not done.is_set():
            reply = client.with_options(max_retries=0).chat.completions.create(
                model="support", messages=TICKET, temperature=0, max_tokens=12
            )
            replies.append(reply.choices[0].message.content == "billing")

    command("create", "support", tuned, "--keep-warm")
    try:
        wait_for(lambda: rest.call("GET", "endpoints/support")["status"] == "loaded", "the endpoint")
        with ThreadPoolExecutor(1) as pool:
            calling = pool.submit(script)
            try:
                wait_for(lambda: replies or calling.done(), "a reply")
                # It would take the only device from a chat, or from an endpoint that is not kept warm.
                job_id = rest.submit(dataset, training={"max_steps": 1})
                rest.wait(job_id, lambda job: job["status"] != "validating")
                command("switch", "support", rest.all(f"jobs/{tuned}/checkpoints")[0]["id"])
                wait_for(lambda: not replies[-1] or calling.done(), "the checkpoint's reply")
                assert "undid 2" in command("rollback", "support")
                wait_for(lambda: replies[-1] or calling.done(), "the result's reply")
            finally:
                done.set()
            calling.result()
        assert [is_right for is_right, _ in groupby(replies)] == [True, False, True]
        assert rest.call("GET", f"jobs/{job_id}")["status"] == "queued"
        rest.call("POST", f"jobs/{job_id}/cancel")
    finally:
        command("delete", "support", "--yes")


def test_a_chat_gives_way_to_training_and_the_playground_takes_turns_on_one_device(
    embedded, client, dataset, tuned, page, tiny_model
):
    rest = embedded.rest
    sides = [page.get_by_role("article", name=name) for name in ("Base reply", "Tuned reply")]

    def send():
        page.get_by_label("Prompt", exact=True).fill(TICKET[0]["content"])
        page.get_by_text("System prompt and sampling").click()
        page.get_by_label("Longest reply").fill("24")
        page.get_by_role("button", name="Send").click()

    def expect_replies(*texts):
        for side, status, text in zip(sides, ("Cut off at the limit of 24", "Finished after 8"), texts, strict=True):
            expect(side.get_by_role("status")).to_contain_text(status)
            assert side.locator(".answer").text_content() == text

    base_text = local_reply(tiny_model)[0]
    page.goto(f"/jobs/{tuned}")
    send()
    expect_replies(base_text, "billing")
    expect(page.locator("#playground-code")).to_contain_text(re.compile(f'model="ft:tiny:.*:{tuned}"'))

    # The chats' host has the only device, and this job takes it for good.
    endless = {"max_steps": 100_000, "save_steps": 60, "learning_rate": 3e-3, "batch_size": 4}
    full = rest.submit(dataset, tuning={"type": "full"}, training=endless, evaluation={"fraction": 0})
    page.goto(f"/jobs/{full}")
    expect(page.locator("#playground")).to_be_hidden()
    expect(page.get_by_label("Tuned weights")).to_be_visible()
    send()
    for side in sides:
        expect(side.get_by_role("status")).to_contain_text("Waiting for a device.")
    page.get_by_role("button", name="Stop").click()
    expect(sides[1].get_by_role("status")).to_have_text("You stopped it.")
    with pytest.raises(openai.InternalServerError) as refusal:
        client.with_options(max_retries=0).chat.completions.create(model=tuned, messages=TICKET, stream=True)
    assert (refusal.value.status_code, refusal.value.code) == (503, "no_device")
    assert refusal.value.response.headers["Retry-After"] == "10"

    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#status")).to_have_text("Cancelled")
    newest = rest.all(f"jobs/{full}/checkpoints")[-1]["id"]
    expect(page.get_by_label("Tuned weights")).to_have_value(newest)
    page.get_by_role("button", name="Send").click()
    expect_replies(base_text, "billing")
