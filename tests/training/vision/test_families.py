"""Every family that is shown images, against its stock processor and its stock forward pass."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText

from tests.training.jobs import relative_error
from tests.training.vision.seeing import SEEING, image, image_job, reply, stock_inputs, stock_processor, user
from tuneyard.common.errors import UserError
from tuneyard.data.rendering.image_formats import IMAGE_FORMATS
from tuneyard.training.logprobs.primitive import Packing

PROMPTS = [
    [user(image(0), "What is it?")],
    [user(image(1), "What is it?")],
    [user(image(0), "What is there?")],
    [user("Compare", image(2, 17, 70), "with", image(0), image(0))],
    [user(image(3, 90, 80), "Hi"), reply("Hello") | {"weight": 0}, user("And", image(1))],
    [user("No image")],
]


def test_every_family_is_tested():
    assert SEEING.keys() == IMAGE_FORMATS.keys()


@pytest.fixture(scope="module", params=SEEING)
def family(request, seeing, tmp_path_factory):
    root, tuning = tmp_path_factory.mktemp("job"), {"type": "full", "train_vision": True}
    rows = [{"messages": [*prompt, reply("A dog")]} for prompt in PROMPTS]
    session = image_job(root, seeing(request.param), rows, tuning=tuning).session()
    # As a user of the result would load it.
    session.renderer.save_tokenizer(saved := tmp_path_factory.mktemp("saved"), None)
    stock = AutoModelForImageTextToText.from_pretrained(seeing(request.param), dtype=torch.float32)
    return session, stock_processor(saved), stock.to(session.hardware.device)


def gradients(model):
    found = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    model.zero_grad()
    return found


def test_tokens_scores_and_gradients_equal_the_stock_models(family, monkeypatch):
    session, processor, stock = family
    # So that a window cuts these short rows into runs too.
    monkeypatch.setattr("tuneyard.training.logprobs.attention_kernels.SHORTEST_RUN", 1)
    sequences, expected = [row.sequences[0] for row in session.split.train], []
    for prompt, sequence in zip(PROMPTS, sequences, strict=True):
        answer = session.renderer.decode(sequence.tokens[sequence.trained].tolist())
        inputs = stock_inputs(processor, prompt, answer).to(stock.device)
        assert session.renderer.in_vocabulary(sequence.tokens.tolist()) == inputs["input_ids"][0].tolist()
        scores = stock(**inputs).logits[0, :-1].log_softmax(-1).gather(1, inputs["input_ids"][0, 1:, None])
        expected.append(scores[sequence.trained[1:], 0])
    torch.cat(expected).sum().backward()
    expected_gradients = gradients(stock)
    assert not torch.allclose(expected[0], expected[1], atol=1e-2), "The image makes a difference."

    assert session.log_probs.shares_prefixes
    padded = replace(
        session.log_probs, packing=Packing.ROW_EACH, pad_tokens=max(map(len, sequences)), chunked_head=False
    )
    for way in (session.log_probs, padded):
        if way is padded and session.renderer.images.attends_within:
            with pytest.raises(UserError, match="pad_tokens out"):
                way(session.model, sequences)
            continue
        found = way(session.model, sequences)
        found.sum().backward()
        torch.testing.assert_close(found, torch.cat(expected), atol=1e-4, rtol=1e-4)
        assert relative_error(gradients(session.model), expected_gradients) < 1e-4


@pytest.mark.parametrize("chosen", [range(len(PROMPTS)), [0, 2]], ids=["different", "behind one image"])
def test_replies_equal_those_of_generate(family, chosen):
    session, processor, stock = family
    sequences = [session.split.train[index].sequences[0] for index in chosen]
    prompts = [sequence.tokens[: np.argmax(sequence.trained)].tolist() for sequence in sequences]

    found = session.sampler.greedy(prompts, 5)

    for index, tokens in zip(chosen, found, strict=True):
        inputs = stock_inputs(processor, PROMPTS[index]).to(stock.device)
        written = stock.generate(**inputs, do_sample=False, max_new_tokens=5)
        assert tokens == written[0, inputs["input_ids"].shape[1] :].tolist()
