import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.model_folders import FAMILIES, assistant, user
from tuneyard.data.chat.reader import Piece, ReplyReader
from tuneyard.data.chat.reply_format import ReplyFormat, reply_format
from tuneyard.data.chat.tool_calls import ToolCall

MODELS = [*FAMILIES, "glm4moe", "padded", "no_template"]
PROPERTIES = {"zip": {"type": "string"}, "days": {"type": "integer"}, "metric": {"type": "boolean"}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "rain", "description": "Rain", "parameters": {"type": "object", "properties": PROPERTIES}},
    }
]
RAIN = ToolCall("rain", {"zip": "75001", "days": 3, "metric": True})


def whole(pieces):
    [finish] = [piece.finish for piece in pieces if piece.finish]
    return Piece(
        "".join(piece.reasoning for piece in pieces),
        "".join(piece.answer for piece in pieces),
        [position for piece in pieces for position in piece.positions],
        [call for piece in pieces for call in piece.calls],
        finish,
    )


def read(renderer, tokens, prompt=(), **options):
    """Token by token, which must give what all at once does."""
    singly, at_once = (ReplyReader(reply_format(renderer), list(prompt), **options) for _ in range(2))
    pieces = [*(singly.read([token]) for token in tokens), singly.read([], "length")]
    assert whole(pieces) == at_once.read(tokens, "length")
    return whole(pieces)


def read_trained(renderer, reply, tools=None, **options):
    """What a model that has learned the row by heart would give."""
    (row,) = renderer.render({"messages": [user("Hi"), reply], "tools": tools})
    return read(renderer, row.tokens[row.trained].tolist(), row.tokens[~row.trained].tolist(), tools=tools, **options)


def ids(renderer, text):
    return renderer.tokenizer.encode(text, add_special_tokens=False)


def calling(*calls, content=""):
    return assistant(content, tool_calls=[{"type": "function", "function": call._asdict()} for call in calls])


@pytest.mark.parametrize("name", MODELS)
class TestWhatWasTrainedComesBack:
    def test_an_answer_without_what_the_template_puts_around_it(self, renderer_of, name):
        reply = read_trained(renderer_of(name), assistant("Hello wörd 😀\n\n漢字 <b"))

        assert (reply.reasoning, reply.answer, reply.finish) == ("", "Hello wörd 😀\n\n漢字 <b", "stop")

    def test_a_tool_call_with_the_types_of_its_arguments(self, renderer_of, name):
        reply = read_trained(renderer_of(name), calling(RAIN), TOOLS)

        assert (reply.answer, reply.calls, reply.finish) == ("", [RAIN], "tool_calls")


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_think", "glm4moe", "no_template"])
def test_several_calls_follow_some_text(renderer_of, name):
    other = ToolCall("rain", {"zip": 'a "b"\nc'})

    reply = read_trained(renderer_of(name), calling(RAIN, other, content="I will look."), TOOLS)

    assert (reply.answer, reply.calls) == ("I will look.", [RAIN, other])


@pytest.mark.parametrize(
    "text", ['<tool_call>\n{"name": "rain", "argum', 'So:\n<tool_call>{"name": 3}</tool_call>', "a\n<tool_ca"]
)
def test_a_broken_call_is_given_as_the_text_that_it_is(renderer_of, text):
    reply = read(renderer_of("qwen2_5"), ids(renderer_of("qwen2_5"), text), tools=TOOLS)

    assert (reply.answer, reply.calls, reply.finish) == (text, [], "length")


def test_a_call_is_text_when_no_tools_were_offered(renderer_of):
    assert read_trained(renderer_of("qwen2_5"), calling(RAIN)).answer.startswith("<tool_call>")


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill", "glm4moe"])
def test_reasoning_is_set_apart_and_no_stop_text_ends_it(renderer_of, name):
    reply = read_trained(renderer_of(name), assistant("Hello\nmore", reasoning_content="One\nTwo"), stop_texts=["\n"])

    assert (reply.reasoning, reply.answer, reply.finish) == ("One\nTwo", "Hello", "stop")


def test_think_tags_stay_in_the_text_where_the_template_knows_none(renderer_of):
    text = "<think>Hm</think><answer>4</answer>"

    assert read_trained(renderer_of("qwen2_5"), assistant(text)).answer == text


@pytest.mark.parametrize("name", ["qwen2_5", "mistral"])
@settings(deadline=None, max_examples=60)
@given(st.text("ab é😀\n", max_size=12), st.lists(st.text("ab😀\n", min_size=1, max_size=3), max_size=3))
def test_no_character_is_split_and_no_stop_text_leaks(renderer_of, name, text, stops):
    renderer, text = renderer_of(name), f"x{text}x"

    reply = read(renderer, ids(renderer, text), stop_texts=stops)

    assert text.startswith(reply.answer)
    assert not any(stop in reply.answer for stop in stops)
    if any(stop in text for stop in stops):
        assert reply.finish == "stop"
        assert text.removeprefix(reply.answer).startswith(tuple(stops))
    else:
        assert (reply.answer, reply.finish) == (text, "length")


@settings(deadline=None, max_examples=60)
@given(st.data())
def test_any_tokens_read_as_the_tokenizer_decodes_them(renderer_of, data):
    renderer = renderer_of("qwen2_5")
    # Past the vocabulary's end too, as a model with spare rows may draw those.
    drawable = sorted(set(range(len(renderer.tokenizer) + 9)) - set(renderer.stop_token_ids))
    tokens = data.draw(st.lists(st.sampled_from(drawable), max_size=20))

    assert read(renderer, tokens).answer == renderer.tokenizer.decode(tokens, skip_special_tokens=True)


def test_the_positions_are_of_the_tokens_that_spell_the_answer(renderer_of):
    renderer = renderer_of("qwen3")
    tokens = ids(renderer, "<think>\nHm\n</think>\n\n😀é!STOP more")

    reply = read(renderer, tokens, stop_texts=["STOP"])

    assert b"".join(ReplyFormat(renderer).spell(tokens[position]) for position in reply.positions) == "😀é!".encode()


def test_tokens_past_a_stop_text_are_not_counted(renderer_of):
    renderer = renderer_of("qwen2_5")
    reader = ReplyReader(reply_format(renderer), [], ["34"])

    assert reader.read(ids(renderer, "123456")).answer == "12"
    assert reader.read(ids(renderer, "78"), "length") == Piece()
    assert (reader.token_count, reader.finish) == (4, "stop")
