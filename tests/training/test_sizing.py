"""Memory running short. The CPU raises no out-of-memory error, so these raise it where a GPU would."""

from dataclasses import replace

import pytest
import torch

from tests.training.jobs import CHATS, DENSE_GRPO, SEVENS, Job, relative_error
from tuneyard.spec.events import Evaluated, PassLayout
from tuneyard.training import sizing
from tuneyard.training.failures import RestartSmallerError, explain
from tuneyard.training.logprobs import LogProbs
from tuneyard.training.outputs import RUN_STATE_NAME
from tuneyard.training.run_state import RunState
from tuneyard.training.sampler import Sampler
from tuneyard.training.sft import SftTrainer

TRAINING = {"max_steps": 2, "batch_size": 12, "learning_rate": 1e-3}


def run_out_past(monkeypatch, most_tokens):
    """From within the backward pass, when some of the gradients have already been added to."""
    score = LogProbs.__call__

    def limited(self, model, sequences, *arguments):
        def fail(gradient):
            raise torch.OutOfMemoryError

        first_weight = next(weight for weight in model.parameters() if weight.requires_grad)
        first_weight._backward_hooks and first_weight._backward_hooks.clear()
        if self.tokens_read(sequences) > most_tokens:
            first_weight.register_hook(fail)
        return score(self, model, sequences, *arguments)

    monkeypatch.setattr(LogProbs, "__call__", limited)


def test_a_step_that_runs_out_of_memory_is_repeated_smaller_to_the_same_result(tmp_path, tiny_model, monkeypatch):
    roomy, tight = (Job.create(tmp_path / name, tiny_model, CHATS, training=TRAINING, cpu=True) for name in "ab")
    roomy.run()
    run_out_past(monkeypatch, 150)

    assert tight.run().outcome == "succeeded"

    assert tight.metric("grad_norm") == pytest.approx(roomy.metric("grad_norm"), rel=1e-3)
    assert relative_error(tight.weights(), roomy.weights()) < 1e-3
    assert all(warning.startswith("Step 1 ran out of memory") for warning in tight.warnings())
    saved = RunState.model_validate_json((tight.folder.checkpoint(2) / RUN_STATE_NAME).read_bytes()).layout
    assert saved == PassLayout(token_budget=128, checkpoint_activations=True)


def test_when_one_row_does_not_fit_the_job_fails_with_the_fix(tmp_path, tiny_model, monkeypatch):
    job = Job.create(tmp_path, tiny_model, CHATS, training=TRAINING, cpu=True)
    run_out_past(monkeypatch, 10)

    failure = job.run().failure

    assert (failure.code, failure.retry) == ("out_of_memory", False)


def test_one_of_several_ranks_asks_for_a_new_attempt_with_smaller_passes(tmp_path, tiny_model):
    session = Job.create(tmp_path, tiny_model, CHATS, training={"token_budget": 8192}).session()
    trainer = SftTrainer(session)
    trainer.session = replace(session, hardware=replace(session.hardware, ranks=2))

    with pytest.raises(RestartSmallerError) as raised:
        trainer._layout_after(torch.OutOfMemoryError())

    failure = explain(raised.value)
    assert (failure.code, failure.retry, failure.next_layout.token_budget) == ("out_of_memory", True, 4096)


def test_the_worst_case_is_tried_until_it_fits_and_leaves_no_gradient(tmp_path, tiny_model, monkeypatch):
    session = Job.create(tmp_path, tiny_model, CHATS).session()
    run_out_past(monkeypatch, 3000)

    layout = sizing.fit_worst_case(PassLayout(token_budget=8192), session.log_probs, session.model, session.engine, 100)

    assert layout == PassLayout(token_budget=2048, checkpoint_activations=False)
    assert all(weight.grad is None for weight in session.model.parameters())


@pytest.mark.parametrize(
    ("free_mib", "budget", "checkpointing"), [(1000, 8192, False), (40, 2048, False), (5, 2048, True)]
)
def test_the_layout_follows_the_free_memory(tmp_path, tiny_model, monkeypatch, free_mib, budget, checkpointing):
    monkeypatch.setattr(sizing, "free_bytes", lambda hardware: free_mib * 2**20)

    session = Job.create(tmp_path, tiny_model, CHATS, training={"token_budget": 8192}, cpu=True).session()

    assert session.layout == PassLayout(token_budget=budget, checkpoint_activations=checkpointing)
    assert session.model.is_activation_checkpointing == checkpointing


def test_sampling_that_runs_out_of_memory_takes_fewer_replies_and_gives_the_same(tmp_path, tiny_model, monkeypatch):
    settings = {"training": {"max_steps": 1, "batch_size": 2}, "grpo": DENSE_GRPO, "cpu": True}
    settings["evaluation_rows"] = SEVENS
    roomy, tight = (Job.create(tmp_path / name, tiny_model, SEVENS, method="grpo", **settings) for name in "ab")
    roomy.run()
    generate = Sampler._generate

    def limited(self, *arguments):
        if self.batch_size > 4:
            raise torch.OutOfMemoryError
        return generate(self, *arguments)

    monkeypatch.setattr(Sampler, "_generate", limited)

    assert tight.run().outcome == "succeeded"
    assert "now takes 4 replies" in tight.warnings()[-1]
    assert (tight.metric("reward"), tight.metric("loss")) == (roomy.metric("reward"), roomy.metric("loss"))
    assert tight.events(Evaluated) == roomy.events(Evaluated) != []


def test_a_step_reports_the_share_of_tokens_that_sharing_saved(tmp_path, tiny_model):
    job = Job.create(tmp_path, tiny_model, CHATS[:1] * 4, training={"max_steps": 1})

    job.run()

    [tokens], [saved] = job.metric("tokens"), job.metric("saved_share")
    assert round(tokens * (1 - saved)) == tokens / 4 - 1
    assert job.metric("samples_per_second")[0] * job.metric("seconds")[0] == pytest.approx(4)
    assert 0 < job.metric("data_wait_share")[0] < 1
