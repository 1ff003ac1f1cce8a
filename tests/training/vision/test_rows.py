"""Rows with images before training: their tokens, their hashes, the preflight, and the model of memory."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.data.model_folders import job_spec
from tests.training.counting import Count
from tests.training.vision.seeing import SIZE, image, reply, stock_processor, token_file, user
from tuneyard.common.errors import UserError
from tuneyard.common.model_files import read_shapes
from tuneyard.data.chat.prompts import prompt_tokens
from tuneyard.data.images.store import images_of
from tuneyard.data.memory.tower import TowerMemory
from tuneyard.data.preflight.images import image_size_for
from tuneyard.data.preflight.memory_fit import Hardware
from tuneyard.data.preflight.report import check_file, preflight
from tuneyard.data.rendering.image_ids import is_image
from tuneyard.data.rendering.render import Renderer
from tuneyard.data.rendering.token_view import token_view
from tuneyard.data.step_plan import Split
from tuneyard.data.tokens import TokenFile
from tuneyard.training.logprobs.packing import Pack
from tuneyard.training.loop.sizing import size_of
from tuneyard.training.runtime.hardware import Hardware as Device
from tuneyard.training.vision.pictures import Pictures
from tuneyard.training.vision.tower import Tower


def asked(*parts):
    return {"messages": [user(*parts), reply("A dog")]}


def test_rows_that_differ_only_in_their_image_share_nothing_from_the_image_on(seeing, tmp_path):
    rows = [asked(image(0), "What?"), asked(image(1), "What?"), asked(image(0), "Who?")]
    file = TokenFile(token_file(tmp_path, "rows", rows, seeing("gemma3")))
    first, other_image, other_question = (row.sequences[0] for row in file)

    def shared(*sequences):
        return np.count_nonzero(Pack.of(sequences, share=True).uses == 2)

    start, end = np.flatnonzero(is_image(first.tokens))[[0, -1]]
    assert shared(first, other_image) == start
    assert shared(first, other_question) > end
    assert len(set(file.column("row_hash"))) == len(set(file.column("whole_prompt_hash"))) == 3
    assert np.array_equal(first.tokens, Renderer.load(seeing("gemma3"), SIZE).render(rows[0])[0].tokens)


def test_no_question_about_a_held_out_image_is_trained_on(seeing, tmp_path):
    rows = [asked(image(seed), question) for seed in range(10) for question in ("What?", "Who?", "Why?")]
    file = TokenFile(token_file(tmp_path, "rows", rows, seeing("gemma3")))

    split = Split.of([file], None, job_spec(evaluation={"fraction": 0.3}))

    trained, held_out = ({id for row in part for id in row.images} for part in (split.train, split.test))
    assert (len(trained), len(held_out), trained & held_out) == (7, 3, set())


@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl"])
@pytest.mark.parametrize("size", [None, 64, 70])
def test_an_image_of_any_shape_has_the_tokens_that_the_saved_processor_gives_it(family, size, seeing, tmp_path):
    renderer, draw = Renderer.load(seeing(family), size), random.Random(0)
    renderer.save_tokenizer(tmp_path, None)
    processor = stock_processor(tmp_path)

    for sides in [(1, 1), (64, 63), (3, 200), *((draw.randint(2, 300), draw.randint(2, 300)) for _ in range(20))]:
        theirs = processor(text=[renderer.images.placeholder], images=[[Image.new("RGB", sides)]])["input_ids"][0]
        assert renderer.encode(renderer.images.spelled(*sides)) == theirs, sides


def test_the_token_view_has_one_span_for_an_image(seeing):
    row = asked(image(0), "What?")

    [spans] = token_view(Renderer.load(seeing("gemma3")), row, "sft", None).sequences

    assert [(span.image, span.tokens) for span in spans if span.image] == [(*images_of(row), 16)]
    assert "".join(span.text for span in spans if span.trained) == "A dog<end_of_turn>"


@pytest.mark.parametrize(("sides", "expected"), [((20, 30), 512), ((513, 30), 1024), ((3000, 4000), 2048)])
def test_the_default_size_holds_the_largest_image(sides, expected, tmp_path):
    rows = [asked(image(0), "What?"), {"prompt": [user(image(0) | dict(zip(("width", "height"), sides, strict=True)))]}]
    (tmp_path / "rows").write_text("".join(json.dumps(row) + "\n" for row in rows))

    assert image_size_for([tmp_path / "rows"]) == expected


@pytest.fixture
def check(tmp_path):
    def run(model, rows, gpus=1, training=None, size=SIZE, **sections):
        spec = job_spec(training={"image_size": size} | (training or {}), evaluation={"fraction": 0}, **sections)
        hardware = Hardware(read_shapes(model), "A40", 48, False, gpus, gpus, 0, {})
        return preflight(spec, model, [("", TokenFile(token_file(tmp_path, "rows", rows, model)))], None, hardware)

    return run


def test_the_preflight_counts_images_and_names_the_rows_that_it_leaves_out(check, seeing):
    thin = image(0) | {"width": 1, "height": 500}
    rows = [asked(image(0), "What?"), asked(thin, "What?"), asked(image(0), "<|image_pad|>"), asked("No image")]

    report = check(seeing("qwen2_vl"), rows)

    assert (report.train_rows, report.image_tokens, report.errors) == (2, 5 * 3, [])
    left_out = {problem.line: problem.message for problem in report.problems if "Left out" in problem.message}
    assert "1 × 500 pixels is too narrow" in left_out[2]
    assert "spells <|image_pad|>" in left_out[3]


def test_a_row_whose_image_the_template_drops_is_left_out(check, seeing):
    row = {"messages": [user("Be brief", image(0)) | {"role": "system"}, *asked("What?")["messages"]]}

    assert "drops or changes an image" in check(seeing("gemma3"), [row]).errors[0].message


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        (None, {}, "cannot show images to this model"),
        ("gemma3", {"training": {"pad_tokens": 512}}, "Leave training.pad_tokens out"),
        ("gemma3", {"gpus": 2, "resources": {"strategy": "fsdp2"}}, "fsdp2 does not train on images"),
        ("gemma3", {"size": None, "tuning": {"train_vision": True}}, "No row has an image"),
    ],
)
def test_the_preflight_refuses_what_would_mistrain(family, settings, message, check, seeing, tiny_model):
    rows = [asked("No image"), *[asked(image(0), "What?")] * ("size" not in settings)]

    [error] = check(seeing(family) if family else tiny_model, rows, **settings).errors

    assert message in error.message


def test_an_adapter_on_the_tower_may_go_on_with_text(check, seeing):
    settings = {"size": None, "tuning": {"train_vision": True}, "start_from": "job_1"}

    assert not check(seeing("gemma3"), [asked("No image")], **settings).errors


def test_a_file_is_checked_at_the_size_that_a_job_would_choose(seeing, tmp_path):
    token_file(tmp_path, "rows", [asked(image(0) | {"width": 4000, "height": 4000}, "What?")], seeing("qwen2_vl"))
    model = shutil.copytree(seeing("qwen2_vl"), tmp_path / "model")
    pixels = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 32, "max_pixels": 10**8}
    (model / "preprocessor_config.json").write_text(json.dumps(pixels))

    report = check_file(tmp_path / "rows.rows", tmp_path / "rows.lines", "sft", str(model), None)

    assert report.image_tokens == (2048 // 64) ** 2


def test_a_chat_with_an_image_tells_why_a_text_model_cannot_take_it(tiny_model):
    with pytest.raises(UserError, match="cannot show images to this model"):
        prompt_tokens(Renderer.load(tiny_model), [user(image(0), "What?")], None)


_TEXT = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 32, "pad_token_id": 0}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
_SIGLIP = {"hidden_size": 96, "intermediate_size": 384, "num_hidden_layers": 3, "num_attention_heads": 3}
_SIGLIP |= {"image_size": 64, "patch_size": 4}
_QWEN = {"hidden_size": 96, "intermediate_size": 384, "depth": 3, "num_heads": 3, "patch_size": 4}
_QWEN |= {"out_hidden_size": 64, "deepstack_visual_indexes": [1]}


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize(
    ("family", "tower", "shape"),
    [("idefics3", _SIGLIP, (1, 5, 3, 64, 64)), ("qwen3_vl", _QWEN, (1024, 96))],
)
def test_the_model_of_memory_covers_a_towers_tensors(family, tower, shape, is_trained):
    model = AutoModelForImageTextToText.from_config(
        AutoConfig.for_model(family, text_config=_TEXT, vision_config=tower)
    )
    memory = TowerMemory.of(size_of(model), 128)
    pixels = {"pixel_values": np.ones(shape, np.float32)}
    pixels |= {"image_grid_thw": np.array([[1, 32, 32]])} if len(shape) == 2 else {}
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)

    with Count() as count, torch.set_grad_enabled(is_trained):
        features = Tower(model, Device.detect(True, "fp32"), Pictures())._encode(pixels)
        if is_trained:
            features.sum().backward()

    alone = (memory.going_back_bytes if is_trained else memory.reading_bytes)(4, len(features))
    assert 1 <= (alone + memory.kept_bytes(4, len(features), is_trained=is_trained)) / count.peak <= 1.7
