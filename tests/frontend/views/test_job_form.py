import re
from urllib.parse import urlencode

import pytest
from django.http import QueryDict

from tests.support.server import Machine, Member, add_region
from tuneyard.common.errors import UserError
from tuneyard.frontend.job_settings import spec_from
from tuneyard.frontend.settings_form import nested
from tuneyard.jobs.models import Worker
from tuneyard.spec.environment import Environment
from tuneyard.spec.job import Evaluation, JobSpec, Resources, Training, Tuning
from tuneyard.spec.methods import METHOD_SECTIONS
from tuneyard.spec.rewards import REWARD_TYPES
from tuneyard.spec.tracking import Mlflow, Swanlab, Tracking, Wandb

SUMS = [{"prompt": f"What is {number} + 7?", "answer": str(number + 7)} for number in range(9)]


def spec_of(**fields):
    return spec_from(QueryDict(urlencode({"model": "tiny", "datasets": ["a", "b"], **fields}, doseq=True)))


def rewards(*listed):
    return {f"grpo.rewards.{place}.{key}": value for place, item in enumerate(listed) for key, value in item.items()}


def test_every_setting_has_a_control(ada, machine, tiny_model):
    machine.complete(ada.validated_job())
    Machine(tiny_model.parent, "second")
    Worker.objects.update(network="rack")
    sections = {
        "resources": Resources,
        "tuning": Tuning,
        "training": Training,
        "evaluation": Evaluation,
        **METHOD_SECTIONS,
        "grpo.environment": Environment,
        "tracking.wandb": Wandb,
        "tracking.swanlab": Swanlab,
        "tracking.mlflow": Mlflow,
    }
    wanted = {f"{path}.{name}" for path, model in sections.items() for name in model.model_fields} - {*sections}
    wanted |= {*JobSpec.model_fields, *(f"tracking.{name}" for name in Tracking.model_fields)} - {*sections}
    lists = {"grpo.rewards", "evaluation.metrics"}
    wanted |= {f"{path}.new.{name}" for path in lists for model in REWARD_TYPES.values() for name in model.model_fields}

    offered = set(re.findall(r' name="([^"]+)"', ada.browser().get("/jobs/new").text))

    assert wanted - offered == {*lists, "tracking", "datasets"}


def test_empty_controls_leave_the_defaults_to_the_template():
    spec = spec_of(
        **{"name": " ", "training.batch_size": "", "training.shuffle": "false", "tracking.wandb.project": "p"}
    )

    assert spec.model_dump(exclude_unset=True) == {
        "model": "tiny",
        "datasets": ["a", "b"],
        "training": {"shuffle": False},
    }


def test_the_form_reads_another_model_lists_and_trackers():
    fields = {
        "model": "",
        "other_model": "acme/m",
        "tuning.target_modules": "q_proj, v_proj",
        "trackers": ["wandb", "swanlab"],
        "tracking.wandb.api_key": "k",
        "tracking.wandb.tags": "first try, maths,",
    }

    spec = spec_of(**fields)

    assert (spec.model, spec.tuning.target_modules) == ("acme/m", ["q_proj", "v_proj"])
    assert spec.tracking.wandb.api_key.get_secret_value() == "k"
    assert spec.tracking.wandb.tags == ["first try", "maths"]
    assert spec.tracking.swanlab == Swanlab()


def test_rewards_keep_their_white_space():
    listed = [
        {"type": "regex", "pattern": " a ", "weight": " 2 "},
        {"type": "python", "source": "if 1:\r\n  x = 1\r\n"},
    ]

    regex, python = spec_of(method="grpo", **rewards(*listed)).grpo.rewards

    assert (regex.pattern, regex.weight, python.source) == (" a ", 2, "if 1:\n  x = 1\n")


def test_grpo_with_every_reward_removed_does_not_fall_back_to_math():
    with pytest.raises(UserError, match="at least one reward"):
        spec_of(method="grpo")


def test_numbered_names_make_a_list_in_the_order_of_their_numbers():
    posted = QueryDict(urlencode({f"items.{place}.id": place for place in reversed(range(12))}))

    assert nested(posted, ["items"]) == {"items": [{"id": str(place)} for place in range(12)]}


def test_the_form_offers_only_the_regions_own_storage(ada, machine):
    add_region("lima")

    here, there = (
        ada.browser().post("/jobs/new/resources", {"resources.region": name}).text for name in ("local", "lima")
    )

    assert "2 of 2 free" in here
    assert ada.storage.id in here
    assert ada.storage.id not in there
    assert "Your team has none in lima" in there


def test_the_defaults_shown_follow_the_tuning_and_the_gpus(ada):
    def defaults(**chosen):
        return ada.browser().get("/jobs/new/defaults", {"model": "Qwen/Qwen2.5-3B-Instruct", **chosen}).json()

    plain, full = defaults(**{"tuning.rank": 4}), defaults(**{"tuning.type": "full", "resources.gpus": 4})

    assert (plain["training.batch_size"], plain["training.learning_rate"]) == ("up to 16", "0.0002")
    assert (full["training.batch_size"], full["training.learning_rate"]) == ("up to 64", "2e-05")
    assert (plain["tuning.alpha"], plain["training.epochs"]) == ("8", "by the data")
    assert defaults(model="SmolLM2-135M-Instruct", **{"tuning.type": "full"})["training.learning_rate"] == "0.0001"
    assert defaults(model="", other_model="acme/any")["training.learning_rate"] == "by the model's size"
    assert defaults(**{"tuning.rank": "many"}) == {}


def test_continuing_fills_in_the_jobs_choices_for_its_own_team_only(ada, machine):
    dataset = ada.upload(SUMS)
    grpo = {"rewards": [{"type": "regex", "pattern": "seven", "weight": 0.25}]}
    job_id = ada.validated_job(datasets=[dataset], grpo=grpo, tuning={"type": "qlora", "rank": 4})
    machine.take(job_id).commit("checkpoint", 1)
    [checkpoint] = ada.call("GET", f"jobs/{job_id}/checkpoints")["results"]
    query = {"start_from": checkpoint["id"]}

    page = ada.browser().get("/jobs/new", query).text

    assert re.search(f'value="{checkpoint["id"]}"[^>]* selected', page)
    for filled in ('"grpo" checked', '"qlora" checked', f'name="datasets" value="{dataset}"', '"seven"', '"0.25"'):
        assert filled in page
    assert ada.browser().get("/jobs/new/defaults", query).json()["tuning.rank"] == "4"
    strangers = Member("bo").browser().get("/jobs/new", query).text
    assert "Your team has no job or checkpoint" in strangers
    assert dataset not in strangers


def test_a_trial_names_the_wrong_field_of_the_wrong_reward(ada):
    fields = {"datasets": ada.upload(SUMS), **rewards({"type": "format"}, {"type": "regex", "pattern": "("})}

    assert 'data-field="grpo.rewards.1.pattern"' in ada.browser().post("/jobs/new/trial/scores", fields).text


def test_a_trial_shows_rows_of_the_teams_own_data_only(ada):
    fields = {"datasets": ada.upload(SUMS), "trial_row": 3}

    assert "What is 2 + 7?" in ada.browser().post("/jobs/new/trial/row", fields).text
    assert "There is no row 10" in ada.browser().post("/jobs/new/trial/row", fields | {"trial_row": 10}).text
    assert "What is" not in Member("bo").browser().post("/jobs/new/trial/row", fields).text
