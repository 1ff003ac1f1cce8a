import hashlib
import re

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from ruamel.yaml import YAML

from tests.training.exports.folders import REVISION, adapter, export_job, result_of
from tuneyard.spec.job import JobSpec
from tuneyard.training.exports.build import build
from tuneyard.training.exports.card import _settings, write_card
from tuneyard.training.exports.request import Request, Source

VERDICT = {
    **{"metric": "reward", "verdict": "better", "rows": 200, "base": 0.25, "tuned": 0.5, "interval": [0.2, 0.3]},
    "samples": [{"prompt": "A private prompt", "base": "No", "tuned": "Yes"}],
}


def card_of(job):
    return ModelCard.load(result_of(job) / "README.md")


def test_a_card_says_what_the_model_came_from_and_keeps_the_rest_private(tmp_path, base, lora):
    code = "def reward(reply, row):\n    return len(reply)"
    job = {
        "method": "grpo",
        "tuning": {"type": "qlora", "rank": 4},
        "grpo": {"rewards": [{"type": "python", "source": code}]},
        "tracking": {"wandb": {"entity": "private-team"}},
    }

    card = card_of(export_job(tmp_path, base, lora, job=job, facts={"evaluation": VERDICT}))

    assert (card.data.base_model, card.data.library_name) == ("acme/tiny", "transformers")
    facts = [
        REVISION,
        "ab" * 32,
        "1,200",
        "Step 30",
        "**Better",
        "0.25 to 0.5",
        "between 0.2 and 0.3",
        "the unquantised",
    ]
    assert [fact for fact in facts if fact not in card.text] == []
    settings = YAML(typ="safe").load(re.search("```yaml(.*?)```", card.text, re.DOTALL)[1])
    assert (settings["tuning"]["rank"], settings["training"]["learning_rate"]) == (4, 1e-5)
    assert settings["grpo"]["rewards"][0]["source_sha256"] == hashlib.sha256(code.encode()).hexdigest()
    assert not re.search("private|def reward", card.text)


def test_users_text_stays_text(tmp_path, base, lora):
    text = "a: [b] | <i>c</i> # ``` --- \u2028--- 模型"
    job = {
        "name": text,
        "model": text,
        "method": "grpo",
        "grpo": {"rewards": [{"type": "regex", "pattern": "\n```\n"}]},
    }
    data = [{"name": f"{text}\n---\nlicense: mit", "rows": 1, "sha256": "ab"}]

    card = card_of(export_job(tmp_path, base, lora, job=job, facts={"data": data}))

    assert (card.data.base_model, card.data.license) == (text, None)
    html = MarkdownIt().enable("table").render(card.text)
    assert (html.count("<td>"), html.count("<pre>"), html.count("<h1>")) == (4, 4, 1)
    assert "<i>" not in html


def test_a_sums_card_does_not_claim_its_parts_verdicts_and_a_folder_is_no_hub_model(tmp_path, base, lora):
    sources = {lora: 1, adapter(tmp_path / "other", base, seed=5): -0.5}

    card = card_of(export_job(tmp_path / "export", base, sources, revision=None, facts={"evaluation": VERDICT}))

    assert card.text.count("not for this export") == 2
    assert "with weight -0.5" in card.text
    assert card.data.base_model is None


def test_a_folder_that_came_from_no_job_is_exported_and_described(tmp_path, base, lora):
    request = Request([Source("borrowed", lora)], base, "acme/tiny", format="adapter")

    write_card(tmp_path, request, build(request, tmp_path, lambda share, doing: None), [None], None)

    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.library_name == "peft"
    assert "Nothing is known of how borrowed was trained" in card.text


@pytest.mark.parametrize("environment", [{"source": "class private: ..."}, {"url": "https://private.example.com"}])
def test_an_environment_and_a_judge_stay_private(environment):
    judge = {
        "type": "judge",
        "model": "big",
        "rubric": "private",
        "url": "https://private.example.com",
        "api_key": "private",
    }
    spec = JobSpec(model="m", datasets=["d"], grpo={"environment": environment, "rewards": [judge]}).resolved("grpo")

    shown = str(_settings(spec))

    assert ("private" in shown, "rubric_sha256" in shown) == (False, True)
