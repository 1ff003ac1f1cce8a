import re

from tests.support.server import Member
from tuneyard.jobs.submit.model_templates import FOR_IMAGES, TEMPLATES


def test_only_the_teams_finished_results_are_listed_with_names_that_the_api_knows(ada, machine):
    dataset = ada.upload()
    done = machine.complete(ada.validated_job(name="Tickets", datasets=[dataset]))
    unfinished = ada.validated_job(datasets=[dataset])
    machine.take(unfinished).commit("result", 3)

    page = ada.browser().get("/models").text

    [name] = re.findall(r'data-copy-text="([^"]+)"', page)
    assert name.endswith(done)
    assert ada.client.get(f"/v1/models/{name}").status_code == 200
    assert "No model matches" in ada.browser().get("/models", {"q": "sums"}).text
    assert done not in Member("bo").browser().get("/models").text


def test_a_base_model_opens_the_form_with_itself_chosen(ada, machine):
    browser = ada.browser()
    links = re.findall(r'href="(/jobs/new\?model=([^"]+))"', browser.get("/models").text)

    for link, model in (links[0], links[-1]):
        assert re.search(f'<option value="{model}"[^>]* selected', browser.get(link).text)


def test_each_template_shows_its_licence_and_those_offered_first_are_free_to_use(ada, machine):
    browser = ada.browser()
    page, form = browser.get("/models").text, browser.get("/jobs/new").text
    listed = {model["name"]: model["licence"] for model in ada.call("GET", "models")["results"]}

    assert "no commercial use" in listed["Qwen/Qwen2.5-3B-Instruct"]
    assert {TEMPLATES[0].licence, TEMPLATES[-1].licence} == {"Apache 2.0"}
    for template in TEMPLATES:
        name, licence = re.escape(template.hub_id), re.escape(listed[template.hub_id])
        assert re.search(f"<b>{name}</b>.*\\s*<td>{licence}</td>", page)
        assert re.search(f'value="{name}" data-note="[^"]*Licence: {licence}"', form)


def test_only_the_forms_own_choice_of_a_template_gives_way_to_one_that_reads_images(ada, machine, monkeypatch):
    def for_images(**asked):
        return re.search('data-for-images="([^"]*)"', ada.browser().get("/jobs/new", asked).text)[1]

    assert for_images() == ""
    monkeypatch.setattr("tuneyard.frontend.views.job_form.folder_models", list)
    assert for_images() == "Qwen/Qwen3.5-4B"
    assert for_images(model=TEMPLATES[0].hub_id) == ""
    assert set(FOR_IMAGES.values()) < {template.hub_id for template in TEMPLATES if template.licence == "Apache 2.0"}
