import re
from dataclasses import replace

import pytest

from tests.data.model_folders import job_spec
from tests.data.test_memory import A40, CONFIG
from tuneyard.data.preflight_memory import check_memory


@pytest.mark.parametrize(("hardware", "given"), [(A40, 65536), (replace(A40, cpu=True, memory_gib=72), None)])
def test_a_refusal_suggests_the_largest_token_budget_that_fits(hardware, given):
    def problems(budget):
        spec = job_spec(training={"token_budget": budget, "batch_size": 512})
        return check_memory(spec, CONFIG, hardware, 128).problems

    (error,) = problems(given)
    budget = int(re.search(r"To make it fit, set training.token_budget to (\d+) or less", error.message)[1])

    assert problems(budget) == []
    assert problems(budget + 64) != []
