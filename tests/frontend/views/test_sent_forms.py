"""A page's forms act once, and on the team that the page was drawn for."""

import re
from html import unescape
from pathlib import Path

import pytest

from tests.support.server import Member
from tuneyard import frontend
from tuneyard.jobs.models import Webhook, WorkerToken
from tuneyard.platform.models import ApiKey, Invitation, Membership, User

# The page, the form's address, what is typed, and what it makes.
FORMS = [
    ("/account", "/account/keys", {"name": "laptop", "access": "full"}, ApiKey.objects.filter(name="laptop")),
    ("/team", "/team/invitations", {"role": "member"}, Invitation.objects),
    ("/team/webhooks", "/team/webhooks", {"url": "https://receiver.invalid", "events": "job.failed"}, Webhook.objects),
    ("/fleet", "/fleet/workers", {"name": "gpu-9", "region": "local", "launcher": "local"}, WorkerToken.objects),
]


def hidden_fields(browser, page, action):
    form = re.search(rf'<form[^>]* action="{action}".*?</form>', browser.get(page).text, re.DOTALL)[0]
    return {name: unescape(value) for name, value in re.findall(r'type="hidden" name="(\w+)" value="(.*?)"', form)}


@pytest.mark.parametrize(("page", "action", "typed", "made"), FORMS)
def test_a_form_sent_twice_makes_one_and_a_fresh_form_another(ada, page, action, typed, made):
    User.objects.update(is_superuser=True)
    browser = ada.browser()
    form = hidden_fields(browser, page, action) | typed

    first, second = browser.post(action, form), browser.post(action, form, follow=True)

    assert ("shown-once" in first.text, made.count()) == (True, 1)
    assert (second.redirect_chain, "sent already" in second.text) == ([(page, 302)], True)
    browser.post(action, hidden_fields(browser, page, action) | typed)
    assert made.count() == 2


@pytest.mark.parametrize(("page", "action", "typed", "made"), FORMS[:3])
def test_a_form_acts_on_its_pages_team_or_on_none(ada, page, action, typed, made):
    other = Membership.objects.create(user=ada.user, team=Member("grace").team, role="owner")
    browser = ada.browser()
    form, late = (hidden_fields(browser, page, action) | typed for _ in range(2))
    browser.post("/team/switch", {"team": other.team_id})

    browser.post(action, form)
    assert getattr(made.get(), "membership", made.get()).team == ada.team

    ada.membership.delete()
    before = made.count()
    refused = browser.post(action, late)
    assert (refused.status_code, "not in now" in refused.text, made.count()) == (403, True, before)


def test_naming_a_team_gives_no_access_to_it(ada):
    named = {"X-Tuneyard-Team": Member("grace").team.id}

    assert [ada.browser().get(path, headers=named).status_code for path in ("/jobs", "/api/v1/jobs")] == [403, 401]


def test_every_form_of_a_team_has_the_fields_for_that():
    templates = Path(frontend.__file__).with_name("templates").rglob("*.html")

    plain = {path.name for path in templates if "{% csrf_token %}" in path.read_text()}

    assert plain == {"base.html", "sign_in.html", "invitation.html", "provider_button.html", "account.html"}
