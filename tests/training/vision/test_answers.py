"""Images after training: on a host, and in an evaluation."""

import base64
import json
import shutil

import pytest
from peft import PeftModel
from transformers import AutoModelForImageTextToText

from tests.training.host.hosts import Driver, shared_model
from tests.training.jobs import ON_CPU, Job
from tests.training.vision.seeing import FILES, SIZE, image, image_job, reply, stock_inputs, stock_processor, user
from tuneyard.data.evaluation.questions import AnswerKey, Example
from tuneyard.data.evaluation.tasks import task_of
from tuneyard.data.images.store import images_of
from tuneyard.data.rendering.render import Renderer
from tuneyard.spec.events import EvaluatedRows
from tuneyard.spec.generation import Answerer, EvaluationTask
from tuneyard.spec.interactive import Sample
from tuneyard.spec.rewards import read_rewards
from tuneyard.spec.workfolder import WorkFolder

PROMPTS = [[user(image(seed, 90 + 30 * seed, 80), "What?")] for seed in range(3)]
ROWS = [{"messages": [*prompt, reply("A dog")]} for prompt in PROMPTS]
LONGEST = 6


@pytest.fixture(scope="module")
def tuned(seeing, tmp_path_factory):
    """A job with an adapter on the tower too, and what plain transformers replies: without it, and with it."""
    model, training = seeing("qwen3_vl"), {"max_steps": 2, "learning_rate": 0.02}
    job = image_job(tmp_path_factory.mktemp("job"), model, ROWS, training=training, tuning={"train_vision": True})
    job.run()
    stock = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(model), job.folder.result)

    def replies():
        inputs = (stock_inputs(stock_processor(job.folder.result), prompt) for prompt in PROMPTS)
        settings = {"do_sample": False, "max_new_tokens": LONGEST}
        return [stock.generate(**one, **settings)[0, one["input_ids"].shape[1] :].tolist() for one in inputs]

    with stock.disable_adapter():
        base = replies()
    assert len(set(map(tuple, base))) == len(PROMPTS)
    return job, {None: base, "result": replies()}


def sample(model, prompt, **settings):
    files = {one: base64.b64encode(FILES[one]).decode() for one in images_of(prompt)}
    tokens = Renderer.load(model, SIZE).render({"prompt": prompt})[0].tokens.tolist()
    given = {"images": files, "image_size": SIZE} | settings
    return Sample(prompt=tokens, max_tokens=LONGEST, temperature=0, **given)


def test_a_host_answers_about_images_while_others_join_its_batch(tuned):
    job, expected = tuned
    driver, sent = Driver(shared_model(job.task.model_path), job.folder.root), {}
    for number, prompt in enumerate(PROMPTS):
        for folder in expected:
            sent[folder, number] = driver.send(sample(job.task.model_path, prompt, folder=folder))
        driver.host.take_turn()

    for (folder, number), id in sent.items():
        assert driver.wait(id).sequences[0].tokens == expected[folder][number]
    assert "has the token id" in driver.refused(sample(job.task.model_path, PROMPTS[0], images={}), None).message


def test_an_evaluation_shows_each_model_the_images(tuned, tmp_path):
    (trained, expected), root, job = tuned, tmp_path, Job(WorkFolder(tmp_path))
    training = trained.task
    shutil.copytree(trained.folder.result, root / "adapter")
    shutil.copy(trained.folder.root / "images.arrow", root)
    task = task_of([], read_rewards([{"type": "exact_match"}]))
    prompts, questions = zip(*(Example(line, row).as_question(task) for line, row in enumerate(ROWS)), strict=True)
    (root / "prompts").write_text("".join(f"{prompt.model_dump_json()}\n" for prompt in prompts))
    (root / "key").write_text(AnswerKey(task=task, questions=questions).model_dump_json())
    shared = {"name": "M", "image_size": SIZE, "max_tokens": LONGEST}
    answerers = [
        Answerer(place=0, **shared),
        Answerer(place=1, adapter="adapter", tuning=training.spec.tuning, **shared),
    ]
    files = {"prompts": "prompts", "answer_key": "key", "image_files": training.image_files}
    evaluation = EvaluationTask(model_path=training.model_path, answerers=answerers, model_count=2, cpu=ON_CPU, **files)
    job.folder.task.write_text(evaluation.model_dump_json())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tuneyard.training.runtime.hardware.cpu_is_fast_at_bf16", lambda: False)
        assert job.run().outcome == "succeeded"

    rows = [row for event in job.events(EvaluatedRows) for row in event.rows]
    assert [(row.prompt, row.images) for row in rows] == [("What?", images_of(prompt)) for prompt in PROMPTS]
    saved = map(json.loads, (job.folder.result / "replies.jsonl").read_text().splitlines())
    written = {(one["model"], one["prompt"]): one["reply"]["token_ids"] for one in saved}
    assert [[written[place, row] for row in range(3)] for place in range(2)] == list(expected.values())
