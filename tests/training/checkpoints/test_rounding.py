"""A fully tuned result is rounded to bf16 only where that keeps what was trained."""

import json

import pytest
import torch

from tests.training.exports.folders import base_model
from tests.training.jobs import Job
from tuneyard.training.checkpoints.rounding import lost_share, remember_start
from tuneyard.training.runtime.hardware import Hardware


@pytest.mark.parametrize("size", [1e-6, 1e-4, 1e-2])
def test_the_sample_gives_the_share_that_all_of_the_weights_do(size):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.LayerNorm(512)).bfloat16().float()
    remember_start(model)
    tuned = {name: weight.detach() + size * torch.randn_like(weight) for name, weight in model.named_parameters()}

    before, after = (torch.cat([part.flatten() for part in parts]) for parts in (model.parameters(), tuned.values()))
    exact = (after - after.bfloat16().float()).norm() / (after - before).norm()
    assert lost_share(model, tuned, torch.bfloat16, Hardware.detect(cpu=True)) == pytest.approx(exact.item(), rel=0.05)


@pytest.mark.parametrize(("rate", "dtype"), [(1e-6, "float32"), (1e-2, "bfloat16")])
def test_a_result_stays_in_fp32_where_bf16_would_lose_its_change_also_after_a_resume(tmp_path, rate, dtype):
    base = base_model(tmp_path / "base", dtype=torch.bfloat16)
    training = {"max_steps": 2, "learning_rate": rate, "precision": "bf16", "optimizer": "adamw"}
    job = Job.of("sft", tmp_path / "job", base, tuning={"type": "full"}, training=training)
    job.run()

    assert job.resume_from(2).run().outcome == "succeeded"

    assert {weight.dtype for weight in job.weights().values()} == {getattr(torch, dtype)}
    assert json.loads((job.folder.result / "config.json").read_text())["dtype"] == dtype
    assert any("Load it in fp32" in warning for warning in job.warnings()) == (dtype == "float32")
