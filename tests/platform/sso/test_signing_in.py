"""Against a real provider on loopback."""

import dataclasses
import re
from datetime import timedelta

import httpx
import pytest
from django.test import Client
from django.utils import timezone

from tests.support.http_server import serving
from tests.support.server import Caller
from tuneyard.platform.models import ApiKey, AuditEntry, Invitation, Membership, User
from tuneyard.platform.sso.config import read_single_sign_on

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning:(authlib|oidc_provider_mock)")]

RULES = "ml=Research:member; leads=research:owner; all=Docs:viewer; ops=site-admin"
PASSWORD = {"username": "ada", "password": "correct horse battery"}


@pytest.fixture(scope="module")
def issuer():
    from oidc_provider_mock import run_server_in_thread

    with run_server_in_thread() as server, httpx.Client(base_url=f"http://localhost:{server.server_port}") as http:
        yield http


@pytest.fixture(autouse=True)
def configured(issuer, settings, home, monkeypatch):
    monkeypatch.setenv("AUTHLIB_INSECURE_TRANSPORT", "1")
    client = issuer.post("/oauth2/clients", json={"redirect_uris": [f"{settings.PUBLIC_URL}/sign-in/sso/callback"]})
    given = {"ISSUER": str(issuer.base_url), "GROUPS": RULES, "NAME": "Acme"}
    given |= {"CLIENT_ID": client.json()["client_id"], "CLIENT_SECRET": client.json()["client_secret"]}
    settings.SINGLE_SIGN_ON = read_single_sign_on({f"TUNEYARD_OIDC_{name}": value for name, value in given.items()})


@pytest.fixture
def way_back(issuer):
    def authorize(browser, subject, form=None, **claims):
        issuer.put(f"/users/{subject}", json=claims).raise_for_status()
        address = browser.post("/sign-in/sso", form or {})["Refresh"].removeprefix("0; url=")
        assert "code_challenge=" in address
        return httpx.URL(issuer.post(address, data={"sub": subject}).headers["Location"]).raw_path.decode()

    return authorize


@pytest.fixture
def sign_in(way_back):
    """Gives the page that it ends on."""

    def run(subject, form=None, browser=None, **claims):
        browser = browser or Client()
        return browser.get(way_back(browser, subject, form, **claims), follow=True)

    return run


def who(page):
    return User.objects.filter(pk=page.client.session.get("_auth_user_id")).first()


def roles(user):
    return dict(user.memberships.values_list("team__name", "role"))


def test_groups_give_teams_and_roles_and_losing_one_takes_them_with_the_keys(sign_in, ada):
    page = sign_in("s1", {"next": "/datasets"}, preferred_username="grace", groups=["ml", "leads", "all", "ops"])

    grace = who(page)
    assert (page.redirect_chain[-1][0], grace.username, grace.is_superuser) == ("/datasets", "grace", True)
    assert roles(grace) == {"Research": "owner", "Docs": "viewer"}
    assert page.client.session.get_expiry_age() == 12 * 3600
    docs_key = Caller(ApiKey.issue(grace.memberships.get(team__name="Docs"), "key")[1], "/api/v1")
    Invitation.issue(ada.membership, "member")[0].accept(grace)

    again = who(sign_in("s1", preferred_username="renamed", groups=["ml"]))

    assert (again.pk, again.is_superuser, again.is_staff) == (grace.pk, False, False)
    assert roles(again) == {"Research": "member", "ada's team": "member"}
    assert docs_key.refusal("GET", "jobs", status=401)["code"] == "invalid_key"
    assert AuditEntry.objects.get(action="member.remove").team.name == "Docs"
    assert roles(who(sign_in("s1", groups=[]))) == {"ada's team": "member"}


def test_a_role_from_groups_cannot_be_changed_by_hand(sign_in):
    member, owner = who(sign_in("s1", groups="ml")), sign_in("s2", groups=["leads"]).client

    page = owner.post(f"/team/members/{member.memberships.get().pk}/role", {"role": "owner"}, follow=True)

    assert ("follows their groups" in page.text, roles(member)) == (True, {"Research": "member"})


def test_groups_may_be_nested_and_a_list_that_was_left_out_removes_nobody(sign_in, settings):
    user = who(sign_in("s1", groups=["ml"]))

    page = sign_in("s1", _claim_names={"groups": "src1"})

    assert (who(page), "too many groups" in page.text, roles(user)) == (None, True, {"Research": "member"})
    assert ("sent no list of groups" in sign_in("s1").text, roles(user)) == (True, {"Research": "member"})
    settings.SINGLE_SIGN_ON = dataclasses.replace(settings.SINGLE_SIGN_ON, groups_claim="realm_access.roles")
    assert roles(who(sign_in("s1", realm_access={"roles": ["all"]}))) == {"Docs": "viewer"}


def test_a_stranger_gets_an_account_only_by_an_invitation(sign_in, ada, settings):
    settings.PASSWORDS = False
    link = f"/invitations/{Invitation.issue(ada.membership, 'viewer')[1]}"
    for form in ({}, {"next": "/invitations/tyi_wrong"}):
        assert "None of your groups has a team here" in sign_in("s1", form, groups=["sales"]).text
    own = {"username": "x", "password1": "a long password", "password2": "a long password"}
    assert "Sign in with Acme" in Client().post(link, own).text
    assert User.objects.count() == 1

    page = sign_in("s1", {"next": link}, name="Grace <b>Hopper")
    page.client.post(link)

    assert (who(page).username, roles(who(page))) == ("Grace-b-Hopper", {"ada's team": "viewer"})


@pytest.mark.parametrize("verified", [{}, {"email_verified": False}, {"email_verified": "false"}])
def test_the_same_name_or_an_unverified_address_leads_to_another_account(sign_in, ada, verified):
    User.objects.update(email="ada@example.com")

    other = who(sign_in("s1", preferred_username="Ada", email="ada@example.com", groups=["all"], **verified))

    assert (other.username, other.email, roles(other)) == ("Ada-2", "", {"Docs": "viewer"})
    assert Client().post("/sign-in", PASSWORD).status_code == 302


def test_a_verified_address_finds_its_account_once(sign_in, ada):
    User.objects.update(email="Ada@example.com")
    claims = {"email": "ada@example.com", "email_verified": True, "groups": ["all"]}

    assert who(sign_in("s1", **claims)) == ada.user
    assert who(sign_in("the-next-holder-of-the-address", **claims)).username == "ada-2"
    assert ada.call("GET", "jobs")["results"] == []


def test_an_address_never_leads_to_a_site_admins_account(sign_in, ada):
    User.objects.update(email="ops@example.com", is_superuser=True)

    assert not who(sign_in("s1", email="ops@example.com", email_verified=True, groups=["all"])).is_superuser


def test_an_owner_who_stays_away_no_longer_vouches_for_webhooks(sign_in):
    owner = who(sign_in("s1", groups=["leads"]))
    assert Membership.managing().filter(user=owner).exists()

    User.objects.update(last_login=timezone.now() - timedelta(days=31))

    assert not Membership.managing().filter(user=owner).exists()


def test_an_address_that_was_chosen_here_stays_until_the_providers_changes(sign_in):
    def address_after(email):
        return who(sign_in("s1", email=email, email_verified=True, groups=["ml"])).email

    assert address_after("a@example.com") == "a@example.com"
    User.objects.update(email="chosen@example.com")
    assert [address_after(f"{name}@example.com") for name in "ab"] == ["chosen@example.com", "b@example.com"]


def test_the_same_subject_at_another_provider_is_another_person(sign_in, settings):
    first = who(sign_in("s1", groups=["ml"]))
    elsewhere = settings.SINGLE_SIGN_ON.issuer + "/.well-known/openid-configuration"
    settings.SINGLE_SIGN_ON = dataclasses.replace(settings.SINGLE_SIGN_ON, issuer=elsewhere)

    assert who(sign_in("s1", groups=["ml"])) not in (first, None)


def test_connecting_keeps_keys_and_teams_and_ends_the_password(sign_in, ada):
    taken = who(sign_in("taken", groups=["ml"]))
    form = {"connect": "", "next": "/account"}
    assert f"belongs to the account {taken}" in sign_in("taken", form, ada.browser(), groups=["ml"]).text

    page = sign_in("s1", form, ada.browser())

    assert ("You sign in with Acme" in page.text, "<h2>Password" in page.text) == (True, False)
    assert (who(sign_in("s1")), roles(ada.user)) == (ada.user, {"ada's team": "owner"})
    assert (ada.send("GET", "jobs").status_code, Client().post("/sign-in", PASSWORD).status_code) == (200, 200)


def test_signing_in_on_somebody_elses_browser_does_not_connect_their_account(sign_in, ada):
    assert who(sign_in("s1", browser=ada.browser(), groups=["ml"])) not in (ada.user, None)


def test_a_site_admin_keeps_password_and_rights_and_can_disconnect_someone(sign_in, ada):
    User.objects.update(is_superuser=True, is_staff=True)
    sign_in("s1", {"connect": ""}, ada.browser(), groups=["ops"])
    admin = sign_in("s1").client
    assert Client().post("/sign-in", PASSWORD).status_code == 302
    user = who(sign_in("s2", groups=["ml"]))
    address = f"/admin/platform/user/{user.pk}/change/"
    form = dict(re.findall(r'<input type="(?:hidden|text)" name="([^"]+)" value="([^"]*)"', admin.get(address).text))

    assert admin.post(address, form | {"is_active": "on", "socialaccount_set-0-DELETE": "on"}).status_code == 302

    assert not User.objects.get(pk=user.pk).uses_provider
    assert who(sign_in("s2", groups=["ml"])) not in (user, None)


def test_with_passwords_off_none_works_and_keys_do(sign_in, ada, settings):
    settings.PASSWORDS, browser = False, Client()

    refused = browser.post("/sign-in", PASSWORD)

    assert (refused.status_code, who(refused), 'type="password"' in refused.text) == (403, None, False)
    assert ada.browser().post("/account/password").status_code == 403
    page = sign_in("s1", preferred_username="grace", groups=["ml"]).client.post(
        "/account/keys", {"name": "laptop", "access": "full"}
    )
    new_key = Caller(page.context["new_token"], "/api/v1")
    assert [caller.call("GET", "me")["user"] for caller in (ada, new_key)] == ["ada", "grace"]


def test_keys_are_on_hold_until_someone_who_stayed_away_signs_in_again(sign_in, ada):
    membership = who(sign_in("s1", groups=["ml"])).memberships.get()
    key = Caller(ApiKey.issue(membership, "laptop")[1], "/api/v1")
    application = Caller(ApiKey.issue(membership, "app", endpoints_only=True)[1], "/v1")
    User.objects.update(last_login=timezone.now() - timedelta(days=31))

    assert "has not signed in for 30 days" in key.refusal("GET", "jobs", status=401)["message"]
    assert (ada.send("GET", "jobs").status_code, application.send("GET", "models").status_code) == (200, 200)
    sign_in("s1", groups=["ml"])
    assert key.send("GET", "jobs").status_code == 200


def test_an_account_that_is_turned_off_stays_out(sign_in):
    sign_in("s1", groups=["ml"])
    User.objects.update(is_active=False)

    page = sign_in("s1", groups=["ml"])

    assert (who(page), "turned off" in page.text) == (None, True)


def test_an_answer_works_once_in_the_browser_that_asked_and_leads_to_no_other_site(way_back):
    browser = Client()
    path = way_back(browser, "s1", {"next": "//elsewhere.example/"}, groups=["ml"])

    elsewhere = Client().get(path, follow=True)

    assert (who(elsewhere), "began in another browser" in elsewhere.text) == (None, True)
    assert browser.get(path)["Location"] == "/jobs"
    browser.post("/sign-out")
    assert who(browser.get(path, follow=True)) is None


def test_a_wrong_secret_or_issuer_is_logged_with_its_cause(sign_in, settings, caplog):
    settings.SINGLE_SIGN_ON = dataclasses.replace(settings.SINGLE_SIGN_ON, client_secret="a-wrong-secret")

    assert "Signing in with Acme failed" in sign_in("s1", groups=["ml"]).text
    assert ("invalid_client" in caplog.text, "a-wrong-secret" in caplog.text) == (True, False)
    for answer in ((404, {}, b""), (200, {}, b"<html>"), (200, {}, b"{}")):
        with serving(lambda *request, answer=answer: answer) as port:
            settings.SINGLE_SIGN_ON = dataclasses.replace(settings.SINGLE_SIGN_ON, issuer=f"http://127.0.0.1:{port}")
            assert "Signing in with Acme failed" in Client().post("/sign-in/sso", follow=True).text
