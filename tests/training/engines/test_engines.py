"""Each engine on two real processes, against one process with the same batch."""

import shutil
import subprocess

import pytest
import torch

from tests.training.architectures import model_folder
from tests.training.jobs import DENSE_GRPO, ROWS_FOR, Job, relative_error, same_weights
from tuneyard.spec.events import Evaluated, PassLayout, Scored, Step
from tuneyard.spec.workfolder import WorkFolder

pytestmark = pytest.mark.slow

CPU = torch.accelerator.device_count() < 2
ENGINES = {
    "ddp": ({"strategy": "ddp"}, "DDP."),
    "zero0": ({"strategy": "zero0"}, "DeepSpeed ZeRO-0."),
    "zero1": ({"strategy": "zero1"}, "DeepSpeed ZeRO-1."),
    "zero2": ({"strategy": "zero2"}, "DeepSpeed ZeRO-2."),
    "zero1-offload": ({"strategy": "zero1", "offload": True}, "DeepSpeed ZeRO-1 with the optimizer offloaded."),
    "zero2-offload": ({"strategy": "zero2", "offload": True}, "DeepSpeed ZeRO-2 with the optimizer offloaded."),
    "fsdp2": ({"strategy": "fsdp2"}, "FSDP2 in 3 groups."),
}
OF_THE_MACHINE = {"seconds", "tokens_per_second", "samples_per_second", "data_wait_share", "saved_share"}
CASES = [
    *((engine, "sft", tuning) for engine in ENGINES for tuning in ("lora", "full")),
    *((engine, *work) for engine in ("ddp", "zero2", "fsdp2") for work in (("dpo", "full"), ("grpo", "lora"))),
    ("fsdp2", "dpo", "lora"),
    ("ddp", "kto", "full"),
    ("zero2", "kto", "lora"),
    ("fsdp2", "kto", "lora"),
    ("fsdp2", "grpo", "full"),
    ("ddp", "sft", "qlora"),
    ("fsdp2", "sft", "qlora"),
]
# As on a GPU that is short of memory, with activation checkpointing.
BF16_CASES = [(engine, *work) for engine in ("ddp", "zero2", "fsdp2") for work in (("dpo", "full"), ("grpo", "lora"))]
AS_ON_A_GPU = {"precision": "bf16", "compile": True}
LOW_BIT = ("ddp", "sft", "full", "adamw_8bit")


def create(root, model, method, tuning, more_training=None, **resources):
    # An epoch ends with a batch of one row, which leaves a rank without work. The budget makes several passes a step.
    training = {"max_steps": 3, "batch_size": 11, "token_budget": 100, "save_steps": 2, "precision": "fp32"}
    training |= {"learning_rate": 1e-3, "weight_decay": 0.1, "max_grad_norm": 0.5} | (more_training or {})
    # Replies end at different lengths, and a group is split between the ranks.
    grpo = {"grpo": DENSE_GRPO | {"kl_weight": 0.1, "engine": "builtin"}} if method == "grpo" else {}
    return Job.of(
        method,
        root,
        model,
        cpu=CPU,
        resources=resources,
        tuning={"type": tuning},
        training=training | ({"batch_size": 3} if grpo else {}),
        # One rank has more rows to score, and more replies to write, than the other.
        evaluation_rows=ROWS_FOR[method][:6],
        evaluation={"steps": 2, "patience": 5, "samples": 1, "sample_tokens": 3},
        **grpo,
    )


def run_on_two_ranks(jobs):
    command = ["tests.training.in_turn", *(job.folder.root for job in jobs)]
    process = jobs[0].start(ranks=2, program=command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        output, _ = process.communicate(timeout=500)
    finally:
        process.terminate()
    assert process.returncode == 0, output
    (jobs[0].folder.root / "output.txt").write_text(output)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With tied embeddings, which an engine must not untie."""
    return model_folder("gemma", tmp_path_factory.mktemp("gemma"))


@pytest.fixture(scope="module")
def alone(tmp_path_factory, model):
    jobs = {work: create(tmp_path_factory.mktemp("alone"), model, *work) for work in {case[1:] for case in CASES}}
    assert all(job.run().outcome == "succeeded" for job in jobs.values())
    return jobs


@pytest.fixture(scope="module")
def shared(tmp_path_factory, model):
    jobs = {
        case: create(tmp_path_factory.mktemp("-".join(case)), model, *case[1:], **ENGINES[case[0]][0]) for case in CASES
    }
    for case in BF16_CASES:
        job = create(tmp_path_factory.mktemp("bf16"), model, *case[1:], AS_ON_A_GPU, strategy=case[0])
        jobs[*case, "bf16"] = job.change(layout=PassLayout(token_budget=100, checkpoint_activations=True))
    low_bit = {"precision": "bf16", "optimizer": "adamw_8bit"}
    jobs[LOW_BIT] = create(tmp_path_factory.mktemp("low-bit"), model, *LOW_BIT[1:3], low_bit, strategy="ddp")
    # So that one job resumes from FSDP's optimizer as that release stored it.
    (jobs["fsdp2", "dpo", "lora"].folder.root / "as-0.1.0").touch()
    run_on_two_ranks(list(jobs.values()))
    return jobs


@pytest.fixture(scope="module")
def resumed(tmp_path_factory, shared):
    jobs = {}
    for case in [*CASES, LOW_BIT]:
        job = shared[case]
        root = tmp_path_factory.mktemp("resumed-" + "-".join(case))
        shutil.copytree(
            job.folder.root, root, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*-3", "best", "result")
        )
        jobs[case] = Job(WorkFolder(root)).resume_from(2, best_step=2)
    run_on_two_ranks(list(jobs.values()))
    return jobs


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_the_engine_asked_for_runs_and_matches_one_process(alone, shared, case):
    one, two = alone[case[1:]], shared[case]

    assert f"The 2 devices work together through {ENGINES[case[0]][1]}" in two.log()
    for ours, theirs in zip(two.events(Step), one.events(Step), strict=True):
        for name in theirs.metrics.keys() - OF_THE_MACHINE:
            assert ours.metrics[name] == pytest.approx(theirs.metrics[name], rel=1e-3, abs=1e-5), name
    start = one.session().model.state_dict() if case[2] == "full" else {}
    # Of the change, which is small beside a whole model's weights.
    changes = [
        {name: weight - start.get(name, 0 * weight).cpu() for name, weight in job.weights(3).items()}
        for job in (two, one)
    ]
    assert relative_error(*changes) < 2e-3
    assert [score.value for score in two.events(Scored)] == pytest.approx(
        [score.value for score in one.events(Scored)], rel=1e-3
    )
    [by_one], [by_two] = one.events(Evaluated), two.events(Evaluated)
    assert (by_two.step, by_two.samples) == (by_one.step, by_one.samples)
    assert (by_two.base, by_two.tuned) == pytest.approx((by_one.base, by_one.tuned), rel=1e-3)


@pytest.mark.parametrize("case", BF16_CASES, ids="-".join)
def test_bf16_changes_a_step_only_by_rounding_and_keeps_the_trained_weights_in_fp32(shared, case):
    exact, rounded = shared[case], shared[*case, "bf16"]

    assert "in bf16" in rounded.log()
    assert "passed on this device for: variable-length FlashAttention, compiled layers" in rounded.log()
    assert {weight.dtype for weight in rounded.weights(3).values()} == {torch.float32}
    assert len(rounded.events(Evaluated)) == 1
    # Rounding can change a sampled reply, and with it GRPO's whole step.
    tolerance = 0.05 if case[1] == "dpo" else 0.5
    assert rounded.metric("grad_norm")[0] == pytest.approx(exact.metric("grad_norm")[0], rel=tolerance)


@pytest.mark.parametrize("case", [*CASES, LOW_BIT], ids="-".join)
def test_a_checkpoint_resumes_to_the_same_weights(shared, resumed, case):
    """Only the first rank's weights are saved, so this also fails if the ranks' have drifted apart."""
    unbroken, again = shared[case].weights(3), resumed[case].weights(3)

    assert same_weights(again, unbroken) if CPU else relative_error(again, unbroken) < 1e-3


@pytest.mark.parametrize("engine", ["zero1", "zero2", "fsdp2"])
def test_each_rank_holds_half_of_the_optimizers_state(alone, shared, engine):
    whole = (alone["sft", "full"].folder.checkpoint(3) / "optimizer.pt").stat().st_size

    folder = shared[engine, "sft", "full"].folder.checkpoint(3)
    parts = [*folder.glob("optimizer-?-of-2.pt"), *folder.glob("optimizer/*.distcp")]

    assert len(parts) == 2
    # torch.distributed.checkpoint wraps each tensor in a kilobyte or two, which shows in so small a model.
    assert all(0.4 < part.stat().st_size / whole < (0.9 if engine == "fsdp2" else 0.65) for part in parts)


def test_no_engine_prints_into_the_jobs_log(shared, resumed):
    assert [(jobs[CASES[0]].folder.root / "output.txt").read_text() for jobs in (shared, resumed)] == ["", ""]
