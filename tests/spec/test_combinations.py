"""The tables in docs/preflight.md are the cases."""

import re
from itertools import product
from typing import get_args

import pytest
from ruamel.yaml import YAML

from tests.support.processes import ROOT
from tuneyard.common.errors import UserError
from tuneyard.spec import combinations
from tuneyard.spec.combinations import require_supported, supported_strategies
from tuneyard.spec.job import JobSpec, Strategy
from tuneyard.spec.methods import Method

PAGE = (ROOT / "docs/preflight.md").read_text()


def table(first_heading):
    lines = re.search(rf"^\| {first_heading} \|.*\n(?:\|.*\n)+", PAGE, re.MULTILINE)[0].replace("`", "").splitlines()
    headings, _, *rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    return [dict(zip(headings, row, strict=True)) for row in rows]


def resolved(**settings):
    spec = JobSpec.model_validate({"model": "tiny", "datasets": ["data"], **settings})
    return spec.resolved(spec.method or spec.implied_method or "sft")


def refused_fields(**settings):
    spec = resolved(**settings)
    try:
        require_supported(spec, spec.resources.gpus, spec.resources.gpu_type == "CPU")
    except UserError as error:
        return list(error.fields)
    return []


def test_the_table_of_strategies_is_what_is_accepted():
    rows = {row["Strategy"]: row for row in table("Strategy")}
    assert list(rows) == list(get_args(Strategy))

    choices = rows, get_args(Method), ("lora", "qlora", "full"), (1, 2), (False, True), (False, True)
    for strategy, method, tuning, gpus, offload, vllm in product(*choices):
        if vllm and method != "grpo":
            continue
        row, resources = rows[strategy], {"strategy": strategy, "gpus": gpus, "offload": offload}
        engine = {"grpo": {"engine": "vllm"}} if vllm else {}
        documented = (
            row[tuning] == "Yes"
            and gpus >= int(row["GPUs"][0])
            and (not offload or row["offload"] == "Yes")
            and (not vllm or tuning in row["vLLM"].split(", "))
        )
        refused = refused_fields(method=method, tuning={"type": tuning}, resources=resources, **engine)
        assert documented == (not refused), (resources, method, tuning, engine, refused)


@pytest.mark.parametrize("row", table("Refused"), ids=lambda row: row["For example"])
def test_each_documented_example_is_refused_at_its_setting(row):
    assert refused_fields(**YAML(typ="safe").load(f"{{{row['For example']}}}")) == [row["Refused"]]


def test_the_page_names_every_setting_that_a_rule_refuses():
    source = (ROOT / combinations.__file__).read_text()

    assert set(re.findall(r'yield "([\w.]+)"', source)) <= {row["Refused"] for row in table("Refused")}


@pytest.mark.parametrize("setting", [{"rank": 8}, {"alpha": 32}, {"dropout": 0.1}, {"target_modules": "auto"}])
def test_no_adapter_setting_goes_with_full_tuning(setting):
    assert refused_fields(tuning={"type": "full", **setting}) == [f"tuning.{name}" for name in setting]


@pytest.mark.parametrize(
    ("settings", "gpus", "strategies"),
    [
        ({}, 1, ["ddp"]),
        ({"tuning": {"dropout": 0.1}, "evaluation": {"steps": 5, "patience": 2}}, 2, ["ddp", "zero2", "fsdp2"]),
        ({"tuning": {"type": "full", "rank": 16}, "resources": {"offload": True}}, 2, ["zero2"]),
        ({"tuning": {"type": "qlora"}}, 2, ["ddp", "fsdp2"]),
        ({"resources": {"machines": 2}}, 2, ["ddp", "fsdp2", "zero2"]),
        ({"grpo": {"engine": "vllm"}}, 2, ["ddp"]),
    ],
)
def test_an_open_strategy_is_chosen_among_those_that_the_other_settings_allow(settings, gpus, strategies):
    assert supported_strategies(resolved(**settings), gpus, False) == strategies
