"""Ranks that each have a work folder of their own, as on separate machines."""

import os
import shutil
import subprocess
import sys

import pytest
from transformers import AutoModelForCausalLM

from tests.support.processes import free_ports
from tests.training.architectures import model_folder
from tests.training.engines.test_engines import create
from tests.training.jobs import REPOSITORY, Job, chat, relative_error, same_weights
from tuneyard.spec.events import Evaluated
from tuneyard.spec.workfolder import OWN_FOLDERS_VARIABLE, WorkFolder

pytestmark = pytest.mark.slow

CASES = [
    ("llama", "sft", "full", "fsdp2"),
    ("qwen3_moe", "sft", "full", "fsdp2"),
    ("llama", "grpo", "lora", "fsdp2"),
    ("llama", "dpo", "lora", "ddp"),
    ("llama", "kto", "full", "zero2"),
]
ROOM_FOR_ONE_LAYER = 80_000
# The more that it learns of its own rows, the worse it does on these.
BEST_IS_EARLY = {
    "resources": {"strategy": "fsdp2"},
    "tuning": {"type": "full"},
    "training": {"learning_rate": 0.01, "max_steps": 4},
    "evaluation_rows": [chat(f"Letters {number}", "QXZ" * 9) for number in range(4)],
    "evaluation": {"steps": 2, "patience": 5, "metrics": [], "samples": 0},
}


def run_on_machines(jobs, machines):
    """Returns each job with all machines' files in one folder, as the storage has them."""
    [port], processes = free_ports(1), []
    for machine in range(machines):
        folders = [shutil.copytree(job.folder.root, f"{job.folder.root}-{machine}") for job in jobs]
        ranks = dict.fromkeys(("RANK", "GROUP_RANK"), machine) | dict.fromkeys(
            ("WORLD_SIZE", "GROUP_WORLD_SIZE"), machines
        )
        ranks |= {"LOCAL_RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        environment = os.environ | {name: str(value) for name, value in (ranks | {OWN_FOLDERS_VARIABLE: 1}).items()}
        command = [sys.executable, "-m", "tests.training.in_turn", *folders]
        processes.append(subprocess.Popen(command, cwd=REPOSITORY, env=environment))
    try:
        assert [process.wait(300) for process in processes] == [0] * machines
    finally:
        for process in processes:
            process.kill()
    for job in jobs:
        for machine in reversed(range(machines)):
            shutil.copytree(f"{job.folder.root}-{machine}", job.folder.root, dirs_exist_ok=True)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """For each case, the job on two machines and in one process."""
    new, pairs = tmp_path_factory.mktemp, {}
    models = {family: model_folder(family, new(family)) for family in ("llama", "qwen3_moe")}
    for family, method, tuning, strategy in CASES:
        pairs[family, method, tuning, strategy] = [
            create(new("job"), models[family], method, tuning, **given).change(cpu=True)
            for given in ({"strategy": strategy}, {})
        ]
    pairs["overshooting"] = [Job.of("sft", new("job"), models["llama"], cpu=True, **BEST_IS_EARLY)]
    for room in (0, ROOM_FOR_ONE_LAYER):
        pairs[room] = [create(new("job"), models["llama"], "grpo", "lora", strategy="fsdp2").change(cpu=True)]
        (pairs[room][0].folder.root / "room").write_text(str(room))
    run_on_machines([jobs[0] for jobs in pairs.values()], 2)
    return pairs


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_two_machines_match_one_process(pairs, case):
    two, one = pairs[case]
    assert one.run().outcome == "succeeded"

    # A mixture's balancing loss is of each pass, and so depends on how a step is split.
    if case[0] != "qwen3_moe":
        assert two.metric("loss") == pytest.approx(one.metric("loss"), rel=1e-3, abs=1e-5)
    assert relative_error(two.weights(), one.weights()) < (1e-2 if case[0] == "qwen3_moe" else 2e-3)


@pytest.mark.parametrize("case", CASES[:2], ids="-".join)
def test_each_machine_writes_a_part_of_an_ordinary_model(pairs, case):
    job = pairs[case][0]

    parts = [
        Job(WorkFolder(job.folder.root.with_name(f"{job.folder.root.name}-{machine}"))).weights(3) for machine in (0, 1)
    ]

    sizes = [sum(weight.numel() for weight in part.values()) for part in parts]
    assert all(0.3 < size / sum(sizes) < 0.7 for size in sizes)
    for folder in (job.folder.checkpoint(3), job.folder.result):
        assert not any(AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)[1].values())


def test_the_result_is_the_best_checkpoint_though_no_machine_has_all_of_it(pairs):
    [job] = pairs["overshooting"]

    assert job.events(Evaluated)[0].step == 2
    assert relative_error(job.weights(), job.weights(2)) == 0 < relative_error(job.weights(), job.weights(4))


def test_sampling_gathers_once_each_layer_that_there_is_room_for(pairs):
    jobs = [pairs[key][0] for key in (CASES[2], ROOM_FOR_ONE_LAYER, 0)]

    every, one, none = (int((job.folder.root / "gathers").read_text()) for job in jobs)

    assert every < one < none
    assert all(same_weights(job.weights(), jobs[0].weights()) for job in jobs)


def test_a_checkpoint_of_two_machines_resumes_on_three(pairs, tmp_path):
    unbroken = pairs[CASES[0]][0]
    shutil.copytree(unbroken.folder.root, tmp_path / "job", ignore=shutil.ignore_patterns("*-3", "best*", "result"))
    job = Job(WorkFolder(tmp_path / "job")).resume_from(2, best_step=2)

    run_on_machines([job], 3)

    before = unbroken.weights(2)
    changes = [{name: weight - before[name] for name, weight in each.weights(3).items()} for each in (job, unbroken)]
    assert relative_error(*changes) < 1e-3
