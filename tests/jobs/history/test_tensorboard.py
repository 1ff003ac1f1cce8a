import json
import subprocess

import pytest

from tests.support.peers import python_of
from tests.support.server import streamed

READER = """
import json, sys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
read = EventAccumulator(sys.argv[1], {"scalars": 0}).Reload()
print(json.dumps({tag: [[point.step, point.value] for point in read.Scalars(tag)] for tag in read.Tags()["scalars"]}))
"""


@pytest.mark.slow
def test_tensorboard_reads_every_step_and_score(ada, machine, tmp_path):
    job, steps, name = ada.validated_job(), [*range(1, 1200), 2**21], "reward/" + "é" * 100
    run = machine.take(job)
    for start in range(0, len(steps), 200):
        run.report(*({"type": "step", "step": n, "metrics": {"loss": n / 4}} for n in steps[start : start + 200]))
    run.report({"type": "step", "step": 2**22, "metrics": {name: -0.5, "grad_norm": 1e300}})
    run.report(*({"type": "score", "step": n, "metric": "loss", "value": n + 1, "rows": 9} for n in (0, 300)))

    response = ada.send("GET", f"jobs/{job}/tensorboard")
    (tmp_path / response["Content-Disposition"].split('"')[1]).write_bytes(streamed(response))

    assert json.loads(subprocess.check_output([python_of("mlflow"), "-c", READER, tmp_path])) == {
        "loss": [[step, step / 4] for step in steps],
        name: [[2**22, -0.5]],
        "grad_norm": [[2**22, float("inf")]],
        "evaluation/loss": [[0, 1], [300, 301]],
    }
