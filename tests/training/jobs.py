"""Builds work folders the way the platform does, and runs the trainer on them."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from tuneyard.common.addresses import AddressPolicy
from tuneyard.data.reading.validate import validate
from tuneyard.data.rendering.rows import prompt_hashes
from tuneyard.data.tokens import write_token_file
from tuneyard.rewards.environments.instances import describe
from tuneyard.spec.dataset import ReadOptions
from tuneyard.spec.events import Event, Log, PassLayout, Step
from tuneyard.spec.job import JobSpec
from tuneyard.spec.workfolder import TrainerTask, WorkFolder
from tuneyard.training.loop.session import Session
from tuneyard.training.methods import trainer_for
from tuneyard.training.runtime import program
from tuneyard.training.runtime.eventlog import EventLog
from tuneyard.training.runtime.hardware import Hardware, has_accelerator
from tuneyard.training.runtime.process import StopSwitch

REPOSITORY = Path(__file__).parents[2]
LOOPBACK = AddressPolicy(allowed=("127.0.0.1",))
ON_CPU = not has_accelerator()


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]}


def problem(prompt, answer):
    return {"messages": {"role": "user", "content": prompt}, "gt_answer": answer}


CHATS = [chat(f"Ticket {number}{'!' * number}", "ok" + " done" * (number % 3)) for number in range(12)]
SEVENS = [problem(f"{number}+{7 - number}?", "7") for number in range(8)]
# A random model starts with a letter about one time in five, so nearly every group has something to teach.
DENSE_GRPO = {"group_size": 16, "max_completion_tokens": 4, "rewards": [{"type": "regex", "pattern": "^[a-zA-Z]"}]}
PAIRS = [
    {"prompt": f"Ticket {number}", "chosen": "yes" + "!" * (number % 3), "rejected": "no way"} for number in range(12)
]
VOTES = [
    {
        "prompt": pair["prompt"],
        "completion": pair["rejected" if number % 3 == 1 else "chosen"],
        "label": number % 3 != 1,
    }
    for number, pair in enumerate(PAIRS)
]
ROWS_FOR = {
    "sft": CHATS,
    "dpo": PAIRS,
    "kto": VOTES,
    "grpo": [problem(f"Ticket {number}", "7") for number in range(12)],
}
CHECKPOINTED = PassLayout(token_budget=1024, checkpoint_activations=True)


def needs(package):
    """A GPU machine may lack it. CI may not."""
    if not find_spec(package) and not os.environ.get("CI"):
        pytest.skip(f"{package} is not installed")


def full_precision():
    """The accelerator if there is one, in fp32, for tests that compare numbers closely."""
    return Hardware.detect(ON_CPU, "fp32")


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def relative_error(actual, expected):
    assert actual.keys() == expected.keys()
    actual, expected = (torch.cat([part[name].flatten() for name in sorted(part)]) for part in (actual, expected))
    return ((actual - expected).norm() / expected.norm()).item()


@dataclass(frozen=True)
class Job:
    folder: WorkFolder

    @classmethod
    def create(cls, root, model, rows, *, method="sft", evaluation_rows=None, cpu=ON_CPU, revision=None, **settings):
        root.mkdir(parents=True, exist_ok=True)
        given = {"model": "acme/tiny", "datasets": ["data"], "evaluation": {"fraction": 0}} | settings
        spec = JobSpec.model_validate(given).resolved(method)
        if spec.tuning.type == "qlora":
            needs("bitsandbytes")
        if (spec.resources.strategy or "").startswith("zero"):
            needs("deepspeed")
        task = TrainerTask(
            job_id="job-1",
            spec=spec,
            model_path=model,
            model_revision=revision,
            train_files=[_token_file(root, "train", rows, model, spec)],
            evaluation_file=evaluation_rows and _evaluation_file(root, evaluation_rows, model, spec),
            cpu=cpu,
            policy=LOOPBACK,
        )
        folder = WorkFolder(root)
        folder.task.write_text(task.model_dump_json())
        return cls(folder)

    @classmethod
    def of(cls, method, root, model, **settings):
        """With rows that suit the method."""
        settings = ({"grpo": DENSE_GRPO} if method == "grpo" else {}) | settings
        return cls.create(root, model, ROWS_FOR[method], method=method, **settings)

    @property
    def task(self):
        return TrainerTask.model_validate_json(self.folder.task.read_bytes())

    def run(self):
        return program.run(self.folder, StopSwitch(self.folder))

    def session(self, hardware=None):
        hardware = hardware or Hardware.detect(self.task.cpu, self.task.spec.training.precision)
        task, folder, metric = self.task, self.folder, trainer_for(self.task.spec).held_out_metric
        return Session.load(task, folder, EventLog(folder.events), StopSwitch(folder), hardware, metric)

    def start(self, ranks=1, environment=None, program=None, **options):
        launcher = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={ranks}",
        ]
        program = program or ["tuneyard.training", self.folder.root]
        return subprocess.Popen(
            [sys.executable, *(launcher if ranks > 1 else []), "-m", *program],
            cwd=REPOSITORY,
            env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | (environment or {}),
            start_new_session=True,
            **options,
        )

    def change(self, **fields):
        self.folder.task.write_text(self.task.model_copy(update=fields).model_dump_json())
        return self

    def resume_from(self, step, best_step=None):
        """As a new attempt would: with the checkpoint, and no earlier events or request to stop."""
        self.change(resume_step=step, best_step=best_step)
        self.folder.events.unlink()
        self.folder.stop_request.unlink(missing_ok=True)
        return self

    def events(self, kind=object):
        text = self.folder.events.read_text() if self.folder.events.exists() else ""
        events = [Event.model_validate_json(line) for line in text.split("\n")[:-1]]
        assert [event.number for event in events] == list(range(1, len(events) + 1))
        return [event.body for event in events if isinstance(event.body, kind)]

    def metric(self, name):
        return [step.metrics[name] for step in self.events(Step)]

    def log(self):
        return " ".join(log.message for log in self.events(Log))

    def warnings(self):
        return [log.message for log in self.events(Log) if log.level == "warning"]

    def weights(self, step=None):
        """The result's, or a checkpoint's: an adapter or a whole model."""
        paths = (self.folder.checkpoint(step) if step else self.folder.result).glob("*.safetensors")
        weights = {name: weight for path in paths for name, weight in load_file(path).items()}
        assert weights
        return weights


def _evaluation_file(root, rows, model, spec):
    """Under other hashes, so that a test may score trained rows to see that they were learned."""
    with mock.patch("tuneyard.data.tokens.prompt_hashes", lambda row: [one ^ 2**63 for one in prompt_hashes(row)]):
        return _token_file(root, "evaluation", rows, model, spec)


def _token_file(root, name, rows, model, spec):
    source, canonical, lines = (root / f"{name}.{ending}" for ending in ("jsonl", "rows", "lines"))
    source.write_text("".join(json.dumps(row) + "\n" for row in rows))
    with canonical.open("wb") as row_file, lines.open("wb") as line_file:
        options = {"answers": "optional", "keep_original": True} if spec.environment else {}
        assert validate(source, ReadOptions(method=spec.method, **options), rows=row_file, lines=line_file).usable
    rewards = spec.grpo and spec.grpo.rewards
    write_token_file(
        canonical,
        lines,
        root / f"{name}.tokens",
        model,
        spec.method,
        spec.training.own_max_tokens,
        None,
        rewards,
        spec.training.template_options,
        spec.environment and describe(spec.environment, LOOPBACK)[0],
    )
    return f"{name}.tokens"
