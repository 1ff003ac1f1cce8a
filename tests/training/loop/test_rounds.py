"""A trial of a sweep, from real training of a tiny model."""

import pytest

from tests.training.jobs import ROWS_FOR, Job, chat, same_weights
from tuneyard.spec.events import Evaluated, RoundScored, Step
from tuneyard.spec.workfolder import Round

LABELLED = [chat(f"{number} {mark * 6}", label) for number in range(16) for mark, label in (("x", "a"), ("z", "b"))]


def labelling(root, model, **training):
    training = {"max_steps": 6, "learning_rate": 0.01} | training
    return Job.create(root, model, LABELLED, training=training, evaluation={"fraction": 0.2, "validation_rows": 4})


def test_a_trial_stops_at_each_round_and_ends_as_the_job_would_with_one_verdict(tmp_path, tiny_model):
    whole, trial = labelling(tmp_path / "whole", tiny_model), labelling(tmp_path / "trial", tiny_model)
    whole.run()

    ended = trial.change(round=Round(number=1, share=1 / 3)).run()

    [scored] = trial.events(RoundScored)
    assert (ended.outcome, ended.step, trial.events(Evaluated), trial.folder.result.exists()) == (
        "stopped",
        2,
        [],
        False,
    )
    assert (scored.round, scored.step, scored.metric, scored.rows) == (1, 2, "accuracy", 4)
    assert scored.loss > 0

    # As after a worker died with the checkpoint stored, and before it said so.
    assert trial.resume_from(2).run().outcome == "stopped"
    assert (trial.events(Step), trial.events(RoundScored)) == ([], [scored])

    assert trial.resume_from(2).change(round=Round(number=2, share=1)).run().outcome == "succeeded"
    assert same_weights(trial.weights(), whole.weights())
    assert trial.events(Evaluated) == whole.events(Evaluated)
    assert trial.events(RoundScored)[0].loss < scored.loss


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "metric"), [("sft", "loss"), ("dpo", "accuracy"), ("kto", "accuracy"), ("grpo", "reward")]
)
def test_a_job_without_a_task_is_scored_by_its_own_metric(tmp_path, tiny_model, method, metric):
    evaluation = {"validation_rows": 6} | ({"metrics": []} if method == "sft" else {})
    settings = {"evaluation_rows": ROWS_FOR[method], "evaluation": evaluation, "training": {"max_steps": 2}}
    trial = Job.of(method, tmp_path, tiny_model, **settings).change(round=Round(number=1, share=1 / 9))

    assert trial.run().outcome == "stopped"

    [scored] = trial.events(RoundScored)
    assert (scored.step, scored.metric, scored.rows, scored.lower_is_better) == (1, metric, 6, metric == "loss")
