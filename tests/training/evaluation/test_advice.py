import pytest

from tuneyard.spec.events import Evaluated
from tuneyard.spec.job import JobSpec
from tuneyard.training.evaluation.advice import advise


def advice(
    tuned, base=0, baseline=0.4, verdict="worse", losses=(3, 1, 1), steps=40, cut_off=0, method="sft", **training
):
    spec = JobSpec(model="m", datasets=["d"], training=training).resolved(method)
    task = {"kind": "labels", "metric": "accuracy", "rows": 50, "base": base, "prompted_base": baseline, "tuned": tuned}
    found = Evaluated(metric="loss", verdict=verdict, rows=50, base=losses[0], tuned=losses[1], task=task)
    return advise(spec, found, steps, losses[2], cut_off)


@pytest.mark.parametrize(
    ("given", "cause", "settings"),
    [
        ({}, "trained too little, with 40 steps. Try 3 epochs.", {"training": {"epochs": 3}}),
        ({"steps": 10}, "Try 10 epochs.", {"training": {"epochs": 10}}),
        (
            {"steps": 4, "max_steps": 4, "learning_rate": 1e-6},
            "Try 100 steps at the default learning rate.",
            {"training": {"max_steps": 100, "learning_rate": None}},
        ),
        ({"losses": (3, 5, 5), "learning_rate": 0.01}, "too high", {"training": {"learning_rate": 0.002}}),
        ({"losses": (3, 1, 0.01)}, "by heart", {}),
        ({"base": 0.35, "steps": 5000}, "away from what it did better before", {}),
        ({"epochs": 16}, "many passes", {}),
        ({"baseline": 0.98}, "already does this task", {}),
        ({"method": "grpo", "cut_off": 0.5}, "cut off", {"grpo": {"max_completion_tokens": 2048}}),
    ],
)
def test_a_weak_result_gets_its_likely_cause(given, cause, settings):
    found = advice(0.2, **given)

    assert cause in found.cause
    assert found.settings == settings


def test_a_good_result_gets_none_and_one_that_is_only_better_does():
    assert advice(0.93, verdict="better") is None
    assert advice(0.6, verdict="better").settings
