import csv
import io
import re

from django.contrib import admin
from django.test import Client

from tests.support.server import Member, streamed
from tuneyard.platform import audit
from tuneyard.platform.admin import AuditedAdmin
from tuneyard.platform.models import AuditEntry, Membership, User


def actions(member, query=""):
    return [entry["action"] for entry in reversed(member.call("GET", f"audit{query}")["results"])]


def site_admin():
    member = Member("root")
    User.objects.filter(pk=member.user.pk).update(is_superuser=True, is_staff=True)
    return member


def test_what_happens_to_a_job_is_recorded_with_its_key_and_address(ada, machine):
    ada.call("POST", "storages", {"name": "second", "region": "local"})
    job = ada.validated_job(name="first try")
    for action in ("pause", "resume", "cancel"):
        ada.call("POST", f"jobs/{job}/{action}")
    ada.refusal("POST", f"jobs/{job}/resume", status=409)
    ada.call("DELETE", f"jobs/{job}")

    assert actions(ada, "?action=job") == ["job.submit", "job.pause", "job.resume", "job.cancel", "job.delete"]
    assert actions(ada, "?action=storage.create&user=ada") == ["storage.create"]
    assert actions(ada, "?user=%00") == []
    last = ada.call("GET", "audit")["results"][0]
    assert (last["user"], last["subject_id"], last["subject_name"]) == ("ada", job, "first try")
    assert (last["address"], last["key_id"]) == ("127.0.0.1", ada.membership.api_keys.get().id)


def test_keys_and_members_are_recorded_for_the_teams_owners_alone(ada):
    browser, grace = ada.browser(), Member("grace")
    browser.post("/account/keys", {"name": "laptop", "access": "full"})
    browser.post(f"/account/keys/{ada.membership.api_keys.get(name='laptop').id}/revoke")
    link = re.search(r"/invitations/tyi_\w+", browser.post("/team/invitations", {"role": "member"}).text)[0]
    grace.browser().post(link)
    joined = Membership.objects.get(user=grace.user, team=ada.team)
    browser.post(f"/team/members/{joined.pk}/role", {"role": "viewer"})
    browser.post(f"/team/members/{joined.pk}/remove")

    members = ["member.join", "member.change_role", "member.remove"]
    assert actions(ada) == ["key.create", "key.revoke", "invitation.create", *members]
    assert "role: viewer" in browser.get("/team/audit?action=member.change_role").text
    assert actions(grace) == []


def test_sign_ins_and_secrets_are_recorded_for_site_admins_without_what_was_typed(ada):
    browser = Client()
    for username, password in [("my password", ""), ("a\0", "x"), ("ada", "wrong"), ("ada", "correct horse battery")]:
        browser.post("/sign-in", {"username": username, "password": password})
    browser.post("/account/secrets/hub", {"value": "hf_very_secret"})
    browser.post("/sign-out")

    assert actions(site_admin()) == [*["user.sign_in_failed"] * 3, "user.sign_in", "secret.save", "user.sign_out"]
    assert [entry.subject_name for entry in AuditEntry.objects.order_by("id")[:3]] == ["", "", "ada"]
    assert not re.search("my password|hf_very_secret", str(list(AuditEntry.objects.values())))
    assert actions(ada) == []


def test_the_admin_site_records_every_change(home):
    root = site_admin()
    browser = root.browser()

    browser.post("/admin/jobs/gputype/add/", {"name": "X1", "memory_gib": 8})
    browser.post("/admin/jobs/gputype/X1/change/", {"memory_gib": 16})
    browser.post("/admin/jobs/gputype/", {"action": "delete_selected", "_selected_action": "X1", "post": "yes"})

    assert actions(root) == ["gpu_type.create", "gpu_type.change", "gpu_type.delete"]
    assert [item for item in admin.site._registry.values() if not isinstance(item, AuditedAdmin)] == []


def test_no_cell_of_the_csv_is_a_formula(ada):
    names = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "a;=1", 'é, "quoted"']
    for ada.storage.name in names:
        audit.record(ada.membership, "storage.create", ada.storage)

    text = streamed(ada.send("GET", "audit/csv")).decode("utf-8-sig")

    cells = [row["subject_name"] for row in csv.DictReader(io.StringIO(text))]
    assert cells[::-1] == ["'=1+1", "'+1", "'-1", "'@SUM(A1)", "' =1", "a;'=1", 'é, "quoted"']
