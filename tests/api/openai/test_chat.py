import json

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.chats import stream_events
from tests.support.server import Caller
from tuneyard.jobs.models import Host, Operation
from tuneyard.platform.models import ApiKey

PATH, END = "chat/completions", "<|im_end|>"
HELLO = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}]}
TOOLS = [{"type": "function", "function": {"name": "dim", "parameters": {"type": "object"}}}]
CALL = '<tool_call>\n{"name": "dim", "arguments": {"level": 0.5}}\n</tool_call>'


def complete(v1, **options):
    return ChatCompletion.model_validate(v1.call("POST", PATH, HELLO | options), strict=True)


def events_of(v1, **options):
    return stream_events(v1, PATH, HELLO | options)


def chunks_of(v1, **options):
    *events, last = events_of(v1, **options)
    assert last == "[DONE]"
    return [ChatCompletionChunk.model_validate_json(event, strict=True) for event in events]


def test_a_reply_is_drawn_after_the_rendered_prompt_with_the_options_given(v1, talker):
    talker.will_say(f"Yes{END}", f"No{END}")
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}]
    options = {"temperature": 0.5, "top_p": 0.9, "seed": 7, "presence_penalty": 1, "logit_bias": {"12": -100}}

    reply = complete(v1, messages=messages, n=2, max_completion_tokens=9, user="ada", store=True, stop=None, **options)

    [sample] = talker.asked
    prompt = f"<|im_start|>system\nBe brief{END}\n<|im_start|>user\nHi{END}\n<|im_start|>assistant\n"
    assert talker.tokenizer.decode(sample["prompt"]) == prompt
    assert sample.items() >= (options | {"max_tokens": 9, "stop_tokens": [talker.tokenizer.eos_token_id]}).items()
    choices = [(choice.index, choice.message.content, choice.finish_reason) for choice in reply.choices]
    assert choices == [(0, "Yes", "stop"), (1, "No", "stop")]
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.completion_tokens) == ("tiny", len(sample["prompt"]), 7)


def test_a_stream_holds_back_half_a_character_and_the_start_of_a_stop_text(v1, talker):
    first, second = talker.tokenizer.encode("é")
    talker.steps = [talker.take, *(lambda new=new: talker.draw(new) for new in ([first], [second], "! EN", "D more"))]

    chunks = chunks_of(v1, stop="END", stream_options={"include_usage": True})

    assert [chunk.choices[0].delta.content for chunk in chunks[:-1]] == ["", "é", "! ", None]
    assert (chunks[0].choices[0].delta.role, chunks[-2].choices[0].finish_reason) == ("assistant", "stop")
    assert (chunks[-1].choices, chunks[-1].usage.completion_tokens) == ([], 7)
    assert len({chunk.id for chunk in chunks}) == 1
    talker.side.poll()
    assert talker.side.news["awaited"] == []


def test_the_whole_sample_adds_only_what_its_pieces_lacked(v1, talker):
    talker.steps = [talker.take, lambda: talker.draw("ab", "x"), lambda: talker.end("abc", "xy", reason="length")]

    choices = [chunk.choices[0] for chunk in chunks_of(v1, n=2)]

    assert ["".join(each.delta.content or "" for each in choices if each.index == n) for n in (0, 1)] == ["abc", "xy"]
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["length", "length"]


def test_logprobs_are_of_the_tokens_of_the_content(v1, talker):
    a, *halves = talker.tokenizer.encode("aé")
    talker.will_say(f"aé{END}", top_logprobs=[[(a, -0.5)]] * 4)

    content = complete(v1, logprobs=True, top_logprobs=1).choices[0].logprobs.content

    assert [(item.bytes, item.logprob) for item in content] == [([97], -a), ([195], -halves[0]), ([169], -halves[1])]
    assert [(item.token, item.logprob) for item in content[1].top_logprobs] == [("a", -0.5)]
    assert talker.asked[0]["top_logprobs"] == 1


def test_tools_are_shown_and_their_calls_read_back(v1, talker):
    for _ in range(4):
        talker.will_say(f"{CALL}\n{CALL}{END}")

    [choice] = complete(v1, tools=TOOLS).choices
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
    functions = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]
    assert functions == [("dim", {"level": 0.5})] * 2
    assert len({call.id for call in choice.message.tool_calls}) == 2

    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "Dimmed"}
    history = [*HELLO["messages"], choice.message.model_dump(), result]
    assert (
        len(complete(v1, messages=history, tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    )
    assert [call.index for call in chunks_of(v1, tools=TOOLS)[1].choices[0].delta.tool_calls] == [0, 1]
    assert complete(v1, tools=TOOLS, tool_choice="none").choices[0].message.tool_calls is None
    prompts = [talker.tokenizer.decode(sample["prompt"]) for sample in talker.asked]
    assert ["You can call these tools" in prompt for prompt in prompts] == [True, True, True, False]
    assert CALL in prompts[1]


def test_what_would_change_the_reply_or_cannot_be_meant_is_refused_by_name_and_queues_nothing(v1, machine):
    def said(content, **fields):
        return {"messages": [{"role": "user", "content": content, **fields}]}

    cases = [
        ({"response_format": {"type": "json_schema"}}, "response_format", "invalid"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}},
            "response_format",
            "invalid",
        ),
        ({"tool_choice": "required"}, "tool_choice", "invalid"),
        ({"tool_choice": {"type": "function", "function": {"name": "no"}}, "tools": TOOLS}, "tool_choice", "invalid"),
        ({"tool_choice": "dim", "tools": TOOLS}, "tool_choice", "invalid"),
        ({"reasoning_effort": "low"}, "reasoning_effort", "unsupported_parameter"),
        ({"temprature": 0}, "temprature", "invalid"),
        ({"temperature": 3}, "temperature", "invalid"),
        ({"stop": ""}, "stop.0", "invalid"),
        ({"top_logprobs": 2}, "top_logprobs", "invalid"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "max_tokens", "invalid"),
        ({"tools": [{"type": "custom"}]}, "tools.0.type", "invalid"),
        ({"messages": []}, "messages", "invalid"),
        (said("Hi", role="function"), "messages.0.role", "invalid"),
        (said([{"type": "image_url", "image_url": {"url": "data:,"}}]), "messages.0.content.0", "invalid"),
        (said([{"type": "text"}]), "messages.0.content", "invalid"),
        (said("\ud800"), "messages", "invalid"),
        (said("x" * 2048), "messages", "context_length_exceeded"),
    ]

    errors = [v1.refusal("POST", PATH, HELLO | options) for options, _, _ in cases]

    assert [(error["param"], error["code"]) for error in errors] == [case[1:] for case in cases]
    assert {error["type"] for error in errors} == {"invalid_request_error"}
    assert v1.refusal("POST", PATH, [])["message"] == "The request's body must be a JSON object."
    assert not Host.objects.exists()


def test_values_that_ask_for_nothing_are_accepted(v1, talker):
    talker.will_say(END)

    complete(
        v1, response_format={"type": "text"}, modalities=["text"], audio=None, tool_choice="auto", top_p=0, seed=-1
    )

    assert talker.asked[0].items() >= {"temperature": 0, "seed": 2**63 - 1}.items()


@pytest.mark.parametrize("stream", [False, True])
def test_with_no_device_in_time_it_answers_503_and_gives_the_sample_up(v1, machine, settings, stream):
    settings.CHAT_WAIT_SECONDS = 0

    response = v1.send("POST", PATH, HELLO | {"stream": stream})

    assert (response.status_code, response["Retry-After"], response.json()["error"]["code"]) == (503, "10", "no_device")
    assert Operation.objects.get().ended_at
    assert Host.objects.get().status == "queued"


def test_the_wait_ends_while_the_model_loads_but_not_once_it_writes(v1, talker, settings):
    settings.CHAT_WAIT_SECONDS = 0
    v1.refusal("POST", PATH, HELLO, 503)
    talker.start()
    assert v1.refusal("POST", PATH, HELLO, 503)["code"] == "model_loading"

    talker.side.poll()
    talker.will_say("Late")

    assert complete(v1).choices[0].message.content == "Late"


def test_a_hosts_refusal_is_the_users_error(v1, talker):
    refused = {"type": "refused", "message": "No such token."}
    talker.steps = [talker.take, lambda: talker.side.answer(talker.errand, refused)]

    assert v1.refusal("POST", PATH, HELLO | {"stream": True})["message"] == "No such token."


def test_a_stream_whose_host_is_lost_ends_with_an_error_and_not_as_if_it_were_whole(v1, talker):
    talker.steps = [talker.take, lambda: talker.draw("Half"), lambda: talker.side.attempt.finish("failed")]

    *_, half, last = map(json.loads, events_of(v1))

    assert half["choices"][0]["delta"] == {"content": "Half"}
    assert last["error"]["type"] == "server_error"
    assert "It broke." in last["error"]["message"]


def test_a_chat_takes_a_key_that_may_use_gpus(ada, machine):
    reader = Caller(ApiKey.issue(ada.membership, "reads", read_only=True)[1], "/v1")

    assert reader.refusal("POST", PATH, HELLO, 403)["type"] == "permission_error"
    assert reader.call("GET", "models/tiny")["id"] == "tiny"
    assert Caller("ty_wrong", "/v1").refusal("POST", PATH, HELLO, 401)["code"] == "invalid_api_key"
