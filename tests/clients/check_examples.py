import re
import runpy
import sys
from statistics import mean

from tests.support.processes import ROOT


def run_example(name, arguments, rest, monkeypatch, capsys):
    """The figure that it printed for each step."""
    monkeypatch.setattr(sys, "argv", [name, "--url", rest.url, "--model", "tiny", *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    rest.succeeded(rest.call("GET", "jobs")["results"][0]["id"])
    return [float(figure) for figure in re.findall(r"^step \d+: \w+ (\S+)$", capsys.readouterr().out, re.MULTILINE)]


def test_the_supervised_example_lowers_the_loss(rest, monkeypatch, capsys):
    arguments = [ROOT / "tuneyard/data/examples/support-tickets.jsonl", "--steps", 12, "--learning-rate", 1e-2]

    losses = run_example("supervised_loop.py", arguments, rest, monkeypatch, capsys)

    assert len(losses) == 12
    assert losses[-1] < 0.5 * losses[0], losses


def test_the_reinforcement_example_raises_the_reward(rest, monkeypatch, capsys):
    rewards = run_example("reinforcement_loop.py", ["--steps", 15, "--learning-rate", 1e-2], rest, monkeypatch, capsys)

    assert mean(rewards[:2]) < 0.15, rewards
    assert mean(rewards[-2:]) > 0.5, rewards
