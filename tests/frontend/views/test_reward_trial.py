import re

import pytest

CITIES = [{"question": f"Town {number}?", "answer": "See it.", "city": f"Town {number}"} for number in range(3)]


def tried(ada, dataset, reference, reply):
    reward = {"grpo.rewards.0.type": "exact_match", "grpo.rewards.0.reference": reference}
    fields = {"datasets": dataset, "trial_row": 2, "trial_reply": reply, **reward}
    return re.findall(r"<b>(.*?)</b>", ada.browser().post("/jobs/new/trial/scores", fields).text)


@pytest.mark.parametrize(("reference", "reply"), [("{{ row.city }}", "Town 1"), ("{{ item.question }}", "Town 1?")])
def test_data_that_was_read_for_sft_is_tried_as_grpo_would_read_it(ada, reference, reply):
    dataset = ada.upload(CITIES)

    assert ada.call("GET", f"datasets/{dataset}")["method"] == "sft"
    assert tried(ada, dataset, reference, reply) == ["1"]


def test_an_item_has_the_files_own_names_before_any_job_has_kept_them(ada):
    dataset = ada.upload([{"problem": f"{number} + 7?", "gold": str(number + 7)} for number in range(3)])

    assert tried(ada, dataset, "{{ item.gold }}", "8") == ["1"]


def test_a_row_that_cannot_be_tried_says_why(ada):
    def shown(rows, number):
        return ada.browser().post("/jobs/new/trial/row", {"datasets": ada.upload(rows), "trial_row": number}).text

    assert "<dt>city</dt>" in shown(CITIES, 3)
    assert "Choose one of the first 3." in shown(CITIES, 4)
    assert "suits only SFT" in shown([{"text": "A story"}], 1)
