import pytest
from django.utils import timezone

from tests.support.server import Member
from tuneyard.jobs.models import Charge, Quota
from tuneyard.platform.models import AuditEntry, User

QUOTA = {"gpus": "4", "gpu_hours": "10", "storage_gib": "", "high_priority": "False"}


@pytest.fixture
def root(home):
    member = Member("root")
    User.objects.filter(pk=member.user.pk).update(is_superuser=True)
    return member.browser()


def test_a_site_admin_sets_a_quota_that_the_team_sees_and_cannot_change(ada, root):
    spent = {"team": ada.team, "user": ada.user, "gpu_type_id": "H100", "gpu_hours": 12.5}
    Charge.objects.create(attempt_id="past", day=timezone.now().date(), **spent)
    dataset_id = ada.upload()

    root.post(f"/usage/teams/{ada.team.id}", QUOTA)

    assert ada.browser().post(f"/usage/teams/{ada.team.id}", QUOTA | {"gpus": ""}).status_code == 403
    page, report = ada.browser().get("/usage").text, ada.call("GET", "usage")
    for words in ("GPU-hours are used up", "12.5", "of 10", "may not use the high", f"/datasets/{dataset_id}"):
        assert words in page
    assert "Save" not in page
    assert "12.5" in root.get("/usage/teams").text
    assert (report["gpus"], report["storage_bytes"]["quota"]) == ({"used": 0, "quota": 4}, None)
    assert AuditEntry.objects.get(action="quota.change", team=ada.team).details["gpus"] == 4


@pytest.mark.parametrize("wrong", [{"gpus": "-1"}, {"gpus": "1.5"}, {"gpu_hours": "nan"}, {"storage_gib": "1e300"}])
def test_a_wrong_quota_is_not_saved(ada, root, wrong):
    assert 'class="error"' in root.post(f"/usage/teams/{ada.team.id}", QUOTA | wrong).text
    assert not Quota.objects.exists()


def test_the_job_form_offers_priority_and_preemption(ada, machine):
    browser = ada.browser()
    chosen = {"resources.priority": "low", "resources.preemptible": "true"}
    assert all(f'name="{name}"' in browser.get("/jobs/new").text for name in chosen)

    browser.post("/jobs/new", {"model": "tiny", "datasets": ada.upload(), **chosen})

    assert list(ada.team.jobs.values_list("priority", "preemptible")) == [(-1, True)]
