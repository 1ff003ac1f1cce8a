import math
import random
from itertools import islice

from tuneyard.jobs.models import Trial
from tuneyard.jobs.sweeps.effects import effects_of
from tuneyard.jobs.sweeps.search import proposals
from tuneyard.spec.sweep import Range

RATE = "training.learning_rate"
SEARCH = {RATE: Range(min=1e-4, max=1e-2, log=True), "tuning.rank": [8, 16, 32], "training.shuffle": [True, False]}


def effects(tried, score_of):
    scores = ({"round": 1, "step": 1, "metric": "accuracy", "rows": 9, "value": score_of(each)} for each in tried)
    return effects_of([Trial(settings=each, stored_scores=[score]) for each, score in zip(tried, scores, strict=True)])


def test_a_setting_that_decides_the_order_is_named_with_its_direction():
    tried = list(islice(proposals(SEARCH, 0), 8))
    middle = sorted(each[RATE] for each in tried)[3]

    rising, *others = effects(tried, lambda each: each[RATE])
    peaked, *_ = effects(tried, lambda each: -abs(math.log(each[RATE] / middle)))

    assert (rising.setting, rising.share, rising.is_clear) == (RATE, 1, True)
    assert rising.finding == "Higher values did better."
    assert [effect.is_clear for effect in others] == [False, False]
    assert (peaked.setting, peaked.finding) == (RATE, f"Values near {middle:g} did best.")


def test_noise_is_seldom_called_an_effect():
    tried, noise = list(islice(proposals(SEARCH, 0), 8)), random.Random(0)

    fooled = sum(any(effect.is_clear for effect in effects(tried, lambda _: noise.random())) for _ in range(60))

    assert fooled <= 5
