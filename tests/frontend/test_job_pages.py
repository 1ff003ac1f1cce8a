from urllib.parse import urlencode

from django.http import QueryDict

from tests.support.server import add_region
from tuneyard.frontend.views.job_form import spec_from
from tuneyard.jobs.events import thin


def spec_of(**fields):
    return spec_from(QueryDict(urlencode({"model": "tiny", "datasets": ["a", "b"], **fields}, doseq=True)))


def test_empty_controls_leave_the_defaults_to_the_template():
    spec = spec_of(
        **{"name": " ", "training.batch_size": "", "training.shuffle": "false", "tracking.wandb.project": "p"}
    )

    assert spec.model_dump(exclude_unset=True) == {
        "model": "tiny",
        "datasets": ["a", "b"],
        "training": {"shuffle": False},
    }


def test_the_form_reads_another_model_a_list_of_layers_and_a_wandb_key():
    fields = {
        "model": "",
        "other_model": "acme/m",
        "tuning.target_modules": "q_proj, v_proj",
        "tracking.wandb.api_key": "k",
    }

    spec = spec_of(**fields)

    assert (spec.model, spec.tuning.target_modules) == ("acme/m", ["q_proj", "v_proj"])
    assert spec.tracking.wandb.api_key.get_secret_value() == "k"


def test_the_form_offers_only_the_regions_own_storage(ada, machine):
    add_region("lima")

    here, there = (
        ada.browser().post("/jobs/new/resources", {"resources.region": name}).text for name in ("local", "lima")
    )

    assert "2 of 2 free" in here
    assert ada.storage.id in here
    assert ada.storage.id not in there
    assert "Your team has none in lima" in there


def test_a_long_chart_is_thinned_without_hiding_a_spike():
    points = [{"step": step, "loss": 9 if step == 777 else 1} for step in range(1, 10_001)]

    kept = thin(points, 100, "loss")

    assert len(kept) < 210
    assert {"step": 777, "loss": 9} in kept


def test_an_admin_makes_a_worker_token_and_sees_every_list(ada, machine):
    ada.user.is_staff = ada.user.is_superuser = True
    ada.user.save()
    browser = ada.browser()

    assert "TUNEYARD_WORKER_TOKEN=tyw_" in browser.post("/admin/jobs/workertoken/add/", {"name": "a"}, follow=True).text
    for page in ("region/local/change", "gputype", "bucket/add", f"worker/{machine.id}/change", "worker"):
        assert browser.get(f"/admin/jobs/{page}/").status_code == 200
