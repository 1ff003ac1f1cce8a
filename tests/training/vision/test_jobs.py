"""Jobs on images: each method against stock TRL, the tower's work, resuming, and the verdict."""

from dataclasses import replace

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from tests.training.jobs import DENSE_GRPO, same_weights
from tests.training.methods.test_parity import assert_same_step, one_step, stock_config
from tests.training.vision.seeing import (
    image,
    image_job,
    opened,
    reply,
    stock_inputs,
    stock_processor,
    stock_text,
    user,
)
from tuneyard.data.images.store import images_of
from tuneyard.data.rendering.image_ids import image_id, image_ids_in
from tuneyard.spec.events import Ended, Evaluated, Predictions, Rollouts
from tuneyard.training.evaluation.exam import Exam
from tuneyard.training.exports.build import build
from tuneyard.training.exports.request import Request, Source
from tuneyard.training.methods import TRAINERS
from tuneyard.training.vision import feature_cache
from tuneyard.training.vision.tower import Tower

PROMPTS = [[user(image(seed, 30 + 20 * seed), question)] for seed in range(2) for question in ("What?", "Where is it?")]
REPLIES = ["yes", "no", "a cat", "7"]
ROWS = {
    "sft": [{"messages": [*prompt, reply(text)]} for prompt, text in zip(PROMPTS, REPLIES, strict=True)],
    "dpo": [{"prompt": prompt, "chosen": [reply("yes")], "rejected": [reply("no way")]} for prompt in PROMPTS],
    "kto": [{"prompt": one, "completion": [reply("yes")], "label": n % 3 > 0} for n, one in enumerate(PROMPTS)],
    "grpo": [{"prompt": prompt} for prompt in PROMPTS],
}
SETTINGS = {"grpo": {"grpo": DENSE_GRPO | {"group_size": 4}}}


def job_of(method, root, model, **settings):
    return image_job(root, model, ROWS[method], method, **SETTINGS.get(method, {}) | settings)


class Scripted:
    def __init__(self, tokenizer):
        self.replies = [tokenizer.encode(text + tokenizer.eos_token, add_special_tokens=False) for text in REPLIES]

    def sample(self, prompts, *_):
        return [self.replies[row % 4] for row in range(len(prompts))]


def stock_trainer(method, job, session, folder):
    """It makes its own tokens and pixels, with the processor that the job saves."""
    session.renderer.save_tokenizer(folder, None)
    processor, config = stock_processor(folder), session.model.active_peft_config
    adapter = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules=config.target_modules)
    model = get_peft_model(AutoModelForImageTextToText.from_pretrained(job.task.model_path), adapter)
    rows = [{"prompt": stock_text(processor, prompt), "images": opened(prompt)} for prompt in PROMPTS]
    # SmolVLM's template puts a space between the prompt and the reply.
    lead, end = " " * rows[0]["prompt"].endswith(":"), processor.tokenizer.eos_token
    shared = {"processing_class": processor}
    if method == "sft":
        data = [row | {"completion": lead + text + end} for row, text in zip(rows, REPLIES, strict=True)]
        config = stock_config(SFTConfig, folder, per_device_train_batch_size=4, max_length=None)
        return SFTTrainer(model, config, train_dataset=Dataset.from_list(data), **shared)
    if method == "dpo":
        data = [row | {"chosen": f"{lead}yes{end}", "rejected": f"{lead}no way{end}"} for row in rows]
        config = stock_config(DPOConfig, folder, per_device_train_batch_size=4, max_length=None, beta=0.1)
        return DPOTrainer(model, args=config, train_dataset=Dataset.from_list(data), **shared)
    data = [{"prompt": [user(one[0]["content"][1]["text"])], "images": opened(one)} for one in PROMPTS]
    config = stock_config(GRPOConfig, folder, per_device_train_batch_size=16, num_generations=4)

    def reward(completion_ids, **_):
        return [float(processor.tokenizer.decode(ids)[0].isalpha()) for ids in completion_ids]

    processor.tokenizer.padding_side = "left"
    trainer = GRPOTrainer(model, reward, config, Dataset.from_list(data), **shared)
    trainer._generate_single_turn = lambda prompts, *_: (Scripted(processor.tokenizer).sample(prompts), None, None)
    return trainer


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3"])
@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_loss_and_gradients_equal_stock_trl(method, family, seeing, tmp_path):
    job = job_of(method, tmp_path / "job", seeing(family), training={"batch_size": 4})
    session = job.session()
    expected = one_step(stock_trainer(method, job, session, tmp_path))
    with session.scorer:
        assert_same_step(
            TRAINERS[method], replace(session, sampler=Scripted(session.renderer.tokenizer)), 150, expected
        )


@pytest.fixture
def encoded(monkeypatch):
    """An entry for each time that a tower has run."""
    calls, encode = [], Tower._encode
    monkeypatch.setattr(Tower, "_encode", lambda *given: calls.append(1) or encode(*given))
    return calls


@pytest.mark.parametrize(("method", "tuning"), [("sft", "qlora"), ("dpo", "full"), ("kto", "lora"), ("grpo", "lora")])
def test_a_frozen_tower_encodes_each_image_once_and_a_job_resumes_exactly(method, tuning, seeing, tmp_path, encoded):
    settings = {"tuning": {"type": tuning}, "training": {"batch_size": 2, "max_steps": 4, "save_steps": 2}}
    job = job_of(method, tmp_path, seeing("qwen2_5_vl"), **settings)
    job.run()
    assert job.events(Ended)[0].outcome == "succeeded"
    assert len(encoded) == 2
    assert not same_weights(whole := job.weights(), job.weights(2))
    if method == "grpo":
        shown = {one for event in job.events(Rollouts) for group in event.groups for one in group.images}
        assert shown == {one for prompt in PROMPTS for one in images_of(prompt)}

    for path in (tmp_path / "features").iterdir():
        path.unlink()
    job.resume_from(2).run()

    assert len(encoded) == 4
    assert same_weights(job.weights(), whole)


def test_a_cache_that_is_full_keeps_only_the_latest_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(feature_cache, "_MOST_ON_DISK", 9000)
    monkeypatch.setattr(feature_cache, "_MOST_IN_MEMORY", 5000)
    cache = feature_cache.FeatureCache(tmp_path / "features")
    for id in range(5):
        cache.put(id, torch.full((1000,), float(id)))

    assert [id for id in range(5) if cache.get(id) is not None and cache.get(id)[0] == id] == [0, 1, 4]
    assert len(list((tmp_path / "features").iterdir())) == 2


@pytest.mark.parametrize("tuning", ["lora", "full"])
@pytest.mark.parametrize("train_vision", [False, True])
def test_the_tower_is_trained_only_if_asked_and_the_export_answers_alike(tuning, train_vision, seeing, tmp_path):
    model, training = seeing("idefics3"), {"batch_size": 4, "max_steps": 2, "learning_rate": 0.01}
    job = job_of(
        "dpo", tmp_path / "job", model, tuning={"type": tuning, "train_vision": train_vision}, training=training
    )
    job.run()
    (export := tmp_path / "export").mkdir()
    build(Request([Source("job", job.folder.result)], model, "tiny"), export, lambda *_: None)

    base, tuned = (AutoModelForImageTextToText.from_pretrained(folder) for folder in (model, export))
    assert same_weights(*(one.model.vision_model.state_dict() for one in (base, tuned))) != train_vision
    session = job.resume_from(2).session()
    sequence = session.split.train[0].sequences[0]
    [ours] = session.log_probs.each(session.model, [sequence])
    inputs = stock_inputs(AutoProcessor.from_pretrained(export), PROMPTS[0], " yes<end_of_utterance>")
    theirs = tuned(**inputs).logits[0, :-1].log_softmax(-1).gather(1, inputs["input_ids"][0, 1:, None])
    torch.testing.assert_close(ours.cpu(), theirs[-len(ours) :, 0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3"])
def test_the_verdict_scores_the_task_and_shows_the_base_model_examples(family, seeing, tmp_path):
    rows = [{"messages": [user(image(seed), "Which?"), reply(["red", "blue"][seed % 2])]} for seed in range(24)]
    job = image_job(tmp_path, seeing(family), rows, training={"max_steps": 1}, evaluation={"fraction": 0.5})
    session = job.session()

    exam = Exam.of(session)

    def conversation(prompt):
        return rows[next(n for n, row in enumerate(rows) if images_of(row) == prompt.images)]["messages"]

    (first, answer), second = map(conversation, exam.examples)
    instructed = user(exam.baseline.instruction + "\n\n", *[image(0) | first["content"][0], "Which?"])
    expected = session.renderer.prompt([instructed, answer, *second, conversation(exam.questions[0].prompt)[0]])
    shown = [*exam.examples, exam.questions[0].prompt]
    assert [*dict.fromkeys(image_ids_in(exam.baseline.prompts[0]))] == [image_id(one.images[0], 64) for one in shown]
    # Gemma's template trims each part.
    assert family == "gemma3" or session.renderer.in_vocabulary(exam.baseline.prompts[0]) == expected

    if family == "idefics3":
        job.run()
        assert job.events(Evaluated)[0].task.prompted_base is not None
        for row in (row for event in job.events(Predictions) for row in event.rows):
            assert (row.prompt, row.images) == ("Which?", images_of(rows[row.line - 1]))


@pytest.mark.slow
def test_two_ranks_train_a_tower_as_one_does_although_only_one_has_an_image(seeing, tmp_path):
    rows = [ROWS["sft"][0], {"messages": [user("No image"), reply("Fine")]}]
    settings = {"tuning": {"train_vision": True}, "training": {"batch_size": 2, "max_steps": 2}}
    one, two = (image_job(tmp_path / name, seeing("qwen3_vl"), rows, **settings).change(cpu=True) for name in "12")

    one.run()
    assert two.start(ranks=2).wait(timeout=300) == 0

    assert two.metric("grad_norm") == pytest.approx(one.metric("grad_norm"), rel=1e-3)
