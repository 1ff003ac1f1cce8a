"""GRPO with an environment: against stock TRL on scripted turns, and with a tiny model that calls its tool."""

import shutil
from contextlib import closing, nullcontext
from dataclasses import replace
from importlib.resources import files

import pytest
from datasets import Dataset
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from tests.support.environments import COUNTER, ENVIRONMENT, call, goals
from tests.training.jobs import Job, full_precision, relative_error, same_weights
from tests.training.methods.test_parity import assert_same_step, one_step, stock_config, stock_model
from tuneyard.spec.events import Evaluated, Predictions, Rollouts
from tuneyard.training.methods.grpo import GrpoTrainer
from tuneyard.training.sampling.requests import Drawn

pytestmark = pytest.mark.usefixtures("sandbox")

FIRST_TURNS = [call(amount=1), call(amount=2), "No.", call(amount=-1)]


class ScriptedTurns:
    """After the first turn, it adds 1 for as long as 1 is left."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    def turn(self, prompt, place):
        _, result, rest = self.tokenizer.decode(prompt).rpartition("<tool_response>\n")
        text = (call(amount=1) if rest.startswith("1") else "Done.") if result else FIRST_TURNS[place % 4]
        return self.tokenizer.encode(f"{text}<|im_end|>")

    def kept_ready(self, model):
        return nullcontext()

    def answer(self, requests, *_):
        return [Drawn(self.turn(request.prompt, request.seed[-2]), []) for request in requests]


@pytest.mark.parametrize("loss", ["dapo", "dr_grpo"])
def test_loss_and_gradients_equal_stock_trl_with_the_same_class(tmp_path, tiny_model, loss, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "chat_template.jinja").write_text((files("trl") / "chat_templates/qwen2_5.jinja").read_text())
    script = ScriptedTurns(AutoTokenizer.from_pretrained(model))
    rows = [
        {"prompt": [{"role": "user", "content": "Count."}], "goal": goal, "hint": f" To {goal}."} for goal in (2, 1)
    ]
    exec(COUNTER, names := {})
    settings = {"loss_type": loss, "per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 600}
    stock = GRPOTrainer(
        stock_model(model),
        args=stock_config(GRPOConfig, tmp_path, **settings),
        train_dataset=Dataset.from_list(rows),
        environment_factory=names["Counter"],
    )
    stock._generate_single_turn = lambda prompts, *_, **__: (list(map(script.turn, prompts, range(8))), None, None)
    grpo = {"environment": ENVIRONMENT, "loss": loss, "group_size": 4, "max_completion_tokens": 600}
    job = Job.create(tmp_path / "ours", model, rows, method="grpo", training={"batch_size": 2}, grpo=grpo)

    session = replace(job.session(full_precision()), sampler=script)
    with closing(session.player):
        assert_same_step(GrpoTrainer, session, 2048, one_step(stock))

    assert job.metric("turns") == [15 / 8]


def counting_job(root, model, steps, evaluation=None, **grpo):
    grpo = {"environment": ENVIRONMENT, "group_size": 6, "max_completion_tokens": 160} | grpo
    training = {"max_steps": steps, "batch_size": 1, "learning_rate": 2e-3, "save_steps": 2, "keep_checkpoints": 9}
    settings = {"training": training, "evaluation": evaluation or {"fraction": 0}, "grpo": grpo}
    return Job.create(root, model, goals(24), method="grpo", cpu=True, **settings)


@pytest.mark.slow
def test_a_job_learns_its_verdict_plays_episodes_and_it_resumes_exactly(tmp_path, calling_model):
    job = counting_job(tmp_path, calling_model, 8, {"fraction": 0.5, "baseline_prompt": "Add two."})

    assert job.run().outcome == "succeeded"

    [verdict], weights = job.events(Evaluated), job.weights()
    assert (verdict.verdict, verdict.task.base, verdict.task.tuned, verdict.task.rows) == ("better", 0, 1, 12)
    assert verdict.task.prompted_base is not None
    assert [turn.text for turn in job.events(Predictions)[0].rows[0].tuned.turns] == [call(amount=2), "0", "ok"]
    assert any(turn.tool == "add" for reply in job.events(Rollouts)[0].groups[0].replies for turn in reply.turns)

    assert job.resume_from(2).run().outcome == "succeeded"
    assert same_weights(job.weights(), weights)


@pytest.mark.slow
def test_two_ranks_with_sharded_weights_play_as_one_does(tmp_path, calling_model):
    one, two = (counting_job(tmp_path / name, calling_model, 2, kl_weight=0.1) for name in ("one", "two"))
    spec = two.task.spec
    spec.resources.strategy = "fsdp2"

    with two.change(spec=spec).start(ranks=2) as process:
        assert one.run().outcome == "succeeded"

    assert process.returncode == 0
    assert two.events(Rollouts) == one.events(Rollouts)
    assert relative_error(two.weights(), one.weights()) < 1e-3
