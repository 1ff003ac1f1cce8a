import re

import pytest
from django.test import Client
from django.utils.html import escape, strip_tags

from tests.support.estate import MARKUP
from tests.support.teachers import KEY, teaching
from tuneyard.jobs.datasets.validation import validate_dataset
from tuneyard.jobs.models import Dataset, Distillation
from tuneyard.platform.models import Membership, User

PROMPTS = [{"prompt": "one", "answer": "ONE"}, {"prompt": "two", "answer": "TWO"}, {"prompt": "three", "answer": "3"}]


@pytest.fixture
def teacher(settings):
    with teaching(settings) as teacher:
        teacher.form = teacher.spec | {"where": "server"}
        yield teacher


@pytest.fixture
def source(ada):
    return ada.upload(PROMPTS, name=f"prompts{MARKUP}")


def start(browser, source, form):
    return browser.post(f"/datasets/{source}/teacher", form)["HX-Redirect"].rpartition("/")[2]


def actions(browser, dataset):
    heading = browser.get(f"/datasets/{dataset}").text.partition('<div class="row">')[2].partition("</div>")[0]
    return re.findall(r">([^<>]+)</(?:a|button)>", heading)


def test_the_cost_is_shown_and_nothing_starts(ada, source, teacher):
    form = teacher.form | {"samples": "2", "max_tokens": "1000", "output_price": "1000"}

    said = ada.browser().post(f"/datasets/{source}/teacher/cost", form).text

    assert "Up to 6 replies to 3 prompts" in said
    assert "at most about 6.00" in said
    assert not Distillation.objects.exists()


def test_the_new_page_follows_the_teacher_and_then_says_where_the_rows_came_from(ada, source, teacher):
    browser = ada.browser()
    form = teacher.form | {"rewards.0.type": "exact_match", "output_price": "1000000", "idempotency_key": "form"}
    made = start(browser, source, form)

    assert start(browser, source, form) == made
    assert actions(browser, made) == ["Delete", "Stop"]
    assert "Checking the prompts" in browser.get(f"/datasets/{made}/progress").text
    assert "Checking the prompts" in browser.get("/datasets").text

    validate_dataset(made)
    page = browser.get(f"/datasets/{made}").text
    assert actions(browser, made) == ["Delete", "Download", "Have a teacher answer", "Train on it"]
    assert f'href="/datasets/{source}">prompts{escape(MARKUP)}</a>' in page
    for fact in ("3 of 3", "Rows kept2", "1 prompt was left out, since no reply reached min_score", "prices9.00"):
        assert fact in strip_tags(page)
    assert KEY not in page

    ada.call("DELETE", f"datasets/{source}")
    assert f"prompts{escape(MARKUP)} (deleted)" in browser.get(f"/datasets/{made}").text


def test_a_failure_offers_to_resume_and_to_keep_the_replies_but_not_to_a_viewer(ada, source, teacher):
    teacher.fail_after(1, (401, {}, MARKUP.encode()))
    browser, viewer = ada.browser(), Client()
    viewer.force_login(Membership.objects.create(user=User.objects.create(), team=ada.team, role="viewer").user)
    validate_dataset(made := start(browser, source, teacher.form | {"concurrency": "1"}))

    page = browser.get(f"/datasets/{made}").text
    assert escape(Dataset.objects.get(pk=made).failure) in page
    assert MARKUP not in page
    assert KEY not in page
    assert re.findall(r'name="resume\.(\w+)"', page) == ["api_key"]
    assert actions(browser, made) == ["Delete", "Keep the replies so far", "Resume"]
    assert (actions(viewer, made), actions(viewer, source)) == ([], ["Download"])


def test_an_endpoint_is_offered_and_taken_as_the_teacher(ada, machine, source):
    job = machine.complete(ada.validated_job())
    ada.call("POST", "endpoints", {"name": "live", "model": job})
    browser = ada.browser()

    assert '<option value="live">' in browser.get(f"/datasets/{source}/teacher").text
    made = start(browser, source, {"where": "here", "here.model": "live"})
    assert Distillation.objects.get(pk=made).teacher.startswith(job)


@pytest.mark.parametrize(
    ("form", "field"),
    [
        ({"where": "here"}, "model"),
        ({"where": "here", "here.model": "other"}, "here.other"),
        ({"where": "server", "model": "tiny"}, "url"),
        ({"where": "server", "url": "nonsense"}, "model"),
        ({"where": "server", "url": "nonsense", "model": "big", "api_key": f"{KEY}é"}, "api_key"),
    ],
)
def test_a_refusal_names_its_control_and_never_the_key(ada, source, form, field):
    said = ada.browser().post(f"/datasets/{source}/teacher", form).text

    assert re.findall(r'data-field="(.+?)"', said) == [field]
    assert KEY not in said
