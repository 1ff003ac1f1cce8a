from django.test import RequestFactory
from django.views.defaults import server_error


def test_a_missing_thing_keeps_the_navigation(ada):
    response = ada.browser().get("/jobs/job_nothing")

    assert response.status_code == 404
    assert 'href="/datasets"' in response.text


def test_the_page_of_a_server_error_needs_no_database():
    assert "The server failed" in server_error(RequestFactory().get("/jobs")).text
