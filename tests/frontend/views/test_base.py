from django.test import Client, RequestFactory
from django.views.defaults import server_error


def test_a_missing_thing_keeps_the_navigation(ada):
    response = ada.browser().get("/jobs/job_nothing")

    assert response.status_code == 404
    assert 'href="/datasets"' in response.text


def test_the_page_of_a_server_error_needs_no_database():
    assert "The server failed" in server_error(RequestFactory().get("/jobs")).text


def test_once_signed_out_a_form_is_not_refreshed_away(db):
    browser = Client(headers={"HX-Request": "true"})

    posted = browser.post("/jobs/new")

    assert (posted.status_code, posted.get("HX-Refresh")) == (401, None)
    assert browser.get("/fleet")["HX-Refresh"] == "true"


def test_signing_in_leads_back_only_to_what_was_read(db):
    assert Client().get("/team")["Location"] == "/sign-in?next=/team"
    assert Client().post("/team/invitations")["Location"] == "/sign-in"
