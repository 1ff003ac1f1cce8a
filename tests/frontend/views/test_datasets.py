import re

import pytest
from django.utils.html import strip_tags

QUESTIONS = [{"question": f"What is {number} + 7?", "answer": f"Add. #### {number + 7}"} for number in range(9)]


@pytest.mark.parametrize("reward", [{"type": "math"}, {"type": "exact_match", "reference": "{{ item.answer }}"}])
def test_a_jobs_link_shows_the_tokens_with_its_method_and_its_limit(ada, machine, reward):
    dataset, browser = ada.upload(QUESTIONS), ada.browser()
    job_id = ada.validated_job(datasets=[dataset], grpo={"rewards": [reward]}, training={"max_tokens": 96})
    link = re.search(r'href="([^"]+)#tokens"', browser.get(f"/jobs/{job_id}").text)[1]

    form = re.search(r'<form id="token-form".*?</form>', browser.get(link).text, re.DOTALL)[0]
    fields = dict(re.findall(r'name="(\w+)"[^>]* value="([^"]*)"', form))

    assert fields == {"model": "tiny", "max_tokens": "96", "job": job_id}
    as_trained = strip_tags(browser.get(f"/datasets/{dataset}/tokens", fields).text)
    assert "What is 0 + 7?" in as_trained
    assert "Add." not in as_trained
    assert "Add." in strip_tags(browser.get(f"/datasets/{dataset}/tokens", fields | {"job": ""}).text)
