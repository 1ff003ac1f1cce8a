import base64

import pytest

from tests.support.pictures import data_url, picture
from tuneyard.client.images import image_parts, with_parts
from tuneyard.common.errors import UserError
from tuneyard.common.schema import parse
from tuneyard.data.chat.prompts import read_chat
from tuneyard.data.images.store import hash_of, images_of
from tuneyard.jobs.chat.openai.chat_request import ChatBody

RED, BLUE = picture("red"), picture("blue", kind="JPEG")


def request(*messages):
    return parse(ChatBody, {"model": "tiny", "messages": list(messages)}).as_request()


def showing(*urls, role="user"):
    return {"role": role, "content": [{"type": "image_url", "image_url": {"url": url}} for url in urls]}


def test_a_chat_carries_each_image_once_beside_its_messages(tmp_path):
    (tmp_path / "red").write_bytes(RED)
    first = with_parts({"role": "user", "content": "Same?"}, image_parts([tmp_path / "red", BLUE]))

    asked = request(first, {"role": "assistant", "content": "No"}, showing(data_url(RED)))

    assert asked.sample.images == {hash_of(data): base64.b64encode(data).decode() for data in (RED, BLUE)}
    turns, _ = read_chat(asked.messages, None)
    assert images_of(turns) == [hash_of(RED), hash_of(BLUE), hash_of(RED)]
    blue = {"type": "image", "image": hash_of(BLUE), "width": 12, "height": 8}
    assert turns[0]["content"][1:] == [blue, {"type": "text", "text": "Same?"}]


@pytest.mark.parametrize(
    ("message", "field", "words"),
    [
        (showing(data_url(RED), "https://pictures.invalid/1.png"), "content.1", "No address is fetched"),
        (showing(data_url(RED[:-30])), "content.0", "damaged"),
        (showing("data:image/png;base64,é"), "content.0", "base64"),
        (showing(*[data_url(RED)] * 101), "content.100", "100 images"),
        (showing(data_url(RED), role="assistant"), "content", "writes only text"),
        ({"role": "user", "content": [{"type": "image", "image": hash_of(RED)}]}, "content", "'image' is not supp"),
    ],
)
def test_a_bad_image_is_named(message, field, words):
    with pytest.raises(UserError) as error:
        request(message)
    assert words in error.value.fields[f"messages.0.{field}"]


def test_a_photo_larger_than_other_requests_reaches_the_model(v1, talker):
    body = {"model": "tiny", "messages": [showing(data_url(picture(size=(1600, 1600), kind="BMP")))]}

    assert "The messages have an image" in v1.refusal("POST", "chat/completions", body)["message"]
