import json
import subprocess
import sys

import pytest

from tests.support.processes import ROOT, clean_environment


@pytest.mark.slow
def test_both_sides_do_the_same_work_and_the_verdict_follows_the_figures(tmp_path):
    options = ["--random", "tiny", "--cpu", "--workloads", "sft-system-prompt", "--repeats", "1", "--stock", "micro-1"]
    finished = subprocess.run(
        [sys.executable, "-m", "benchmarks.training", *options, "--json", tmp_path / "results.json"],
        cwd=ROOT,
        env=clean_environment(),
        capture_output=True,
        text=True,
    )

    assert "Medians" in finished.stdout, finished.stderr
    assert "FAILED" not in finished.stdout
    assert "generated rows" in finished.stdout
    results = json.loads((tmp_path / "results.json").read_text())
    ours, stock = results["medians"]
    assert (ours["trainer"], stock["trainer"]) == ("ours automatic", "stock micro-1")
    assert ours["tokens_per_step"] == stock["tokens_per_step"] > 8 * 250
    assert ours["first_loss"] == pytest.approx(stock["first_loss"], rel=1e-4)

    speed, *equal_work = results["targets"]
    assert [target["met"] for target in equal_work] == [True, True]
    assert speed["value"] == pytest.approx(stock["seconds_per_step"] / ours["seconds_per_step"])
    missed = speed["value"] < 4.5
    assert f"{'MISS' if missed else 'met '}  sft-system-prompt, speed against stock micro-1" in finished.stdout
    assert finished.returncode == int(missed)
