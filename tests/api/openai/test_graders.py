import json
from io import BytesIO

import httpx2
import openai
import pytest
from django.test import Client
from openai.types.fine_tuning.alpha import GraderRunResponse, GraderValidateResponse

from tests.support.rest import jsonl
from tests.support.teachers import KEY, teaching
from tuneyard.api.openai.graders import grader_rewards
from tuneyard.data.reading.validate import validate
from tuneyard.jobs.models import Job
from tuneyard.platform.models import ApiKey
from tuneyard.rewards.reply import Reply
from tuneyard.rewards.scorer import Scorer
from tuneyard.spec.dataset import ORIGINAL, ReadOptions

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

TEXT = "{{ sample.output_text }}"
QUESTION = [{"role": "user", "content": "Which city?"}]


def check(operation="eq", input=TEXT, reference="{{item.city}}"):
    return {"type": "string_check", "name": "Check (1)", "operation": operation, "input": input, "reference": reference}


def similarity(metric="fuzzy_match", input=TEXT):
    texts = {"input": input, "reference": "{{ item.city }}"}
    return {"type": "text_similarity", "name": "alike", "evaluation_metric": metric, "pass_threshold": 0.9, **texts}


def python(value):
    return {"type": "python", "name": "own", "source": f"def grade(sample, item):\n    return {value}"}


def multi(formula, **graders):
    return {"type": "multi", "name": "both", "graders": graders, "calculate_output": formula}


def graders_of(token):
    def serve(request):
        headers = {"Authorization": request.headers["Authorization"]}
        response = Client().post(request.url.path, request.content, "application/json", headers=headers)
        return httpx2.Response(response.status_code, json=response.json())

    client = httpx2.Client(transport=httpx2.MockTransport(serve))
    return openai.OpenAI(api_key=token, base_url="http://localhost/v1", http_client=client).fine_tuning.alpha.graders


@pytest.fixture
def graders(ada):
    return graders_of(ada.token)


@pytest.fixture
def run(graders):
    def run(grader, sample, **item):
        response = graders.with_raw_response.run(grader=grader, model_sample=sample, item=item or {"city": "Oslo"})
        return GraderRunResponse.model_validate_json(response.text, strict=True)

    return run


def faults(result):
    return {name for name, value in result.metadata.errors if value is True}


def test_a_string_check_takes_the_text_as_it_is(run):
    samples = ["Oslo", "Oslo ", "in oslo", "<answer>Oslo</answer>", "<think>Oslo?</think>\n\nOslo", "<think>Oslo"]
    wanted = {
        "eq": [1, 0, 0, 0, 1, 0],
        "ne": [0, 1, 1, 1, 0, 1],
        "neq": [0, 1, 1, 1, 0, 1],
        "like": [1, 1, 0, 1, 1, 0],
        "ilike": [1, 1, 1, 1, 1, 0],
    }

    assert {operation: [run(check(operation), text).reward for text in samples] for operation in wanted} == wanted
    assert [run(check("ne", reference=""), text).reward for text in ("", "Oslo")] == [0, 1]
    assert run(check(), "", city="").reward == 1


def test_templates_reach_into_the_item_the_json_and_the_choices(run):
    grader = check(input="{{sample.output_json.stops[-1].ok}}!", reference="{{ item.Facts.list[0] }}!")
    assert run(grader, '{"stops": [1, {"ok": true}]}', Facts={"list": [True]}).reward == 1
    assert run(check(input="{{ sample.choices[0].message.content }}"), "Oslo").reward == 1

    not_json, no_field = run(grader, "Oslo", Facts={"list": [True]}), run(check("ne"), "Oslo", town="Oslo")
    assert (not_json.reward, faults(not_json)) == (0, {"invalid_variable_error", "sample_parse_error"})
    assert faults(run(check(input="{{ sample.output_json }}"), "[" * 300 + "]" * 300)) == faults(not_json)
    assert (no_field.reward, faults(no_field)) == (0, {"invalid_variable_error"})


def test_tool_calls_are_read_where_the_item_has_tools(run):
    sample = 'Wait.\n<tool_call>\n{"name": "go", "arguments": {"to":"Oslo"}}\n</tool_call>'
    call = "{{sample.output_tools[0].function.name}} {{sample.output_tools[0].function.arguments}}"
    grader = check(input=f"{TEXT} {call}", reference='Wait. go {"to": "{{item.city}}"}')

    assert run(grader, sample, city="Oslo", tools=[{"type": "function", "function": {"name": "go"}}]).reward == 1
    assert run(grader, sample).reward == 0


def test_a_multi_grader_gives_its_formula_and_each_part(run):
    parts = {"both": check(input="{{ sample.output_json.city }}"), "alike": similarity(input="Osla")}

    result = run(multi("(both + alike ^ 2) / 2", **parts), '{"city": "Oslo"}')

    assert (result.reward, result.sub_rewards) == ((1 + 0.75**2) / 2, {"both": 1, "alike": 0.75})
    assert (result.metadata.name, result.metadata.type, faults(result)) == ("both", "multi", set())
    assert run(multi("2 * a") | {"graders": check() | {"name": "a"}}, "Oslo").reward == 2
    assert faults(run(multi("1 / a", a=check()), "Bergen")) == {"other_error"}


@pytest.mark.usefixtures("sandbox")
def test_a_python_grader_gets_the_sample_and_the_item_and_an_exception_scores_zero(run):
    grader = multi("own + 1", own=python("sample['output_json']['n'] / len(item['City'])"))

    right, raised = (run(grader, sample, City="Oslo") for sample in ('{"n": 2}', "two"))

    assert (right.reward, faults(right)) == (1.5, set())
    assert (raised.reward, faults(raised)) == (1, {"python_grader_runtime_error"})
    assert "Line 2 raised KeyError: 'output_json'" in raised.metadata.errors.python_grader_runtime_error_details


@pytest.mark.usefixtures("sandbox")
def test_a_sound_grader_is_returned(graders):
    for grader in (check(), similarity("rouge_l"), python(1) | {"image_tag": "2025-05-08"}):
        response = graders.with_raw_response.validate(grader=grader)
        assert GraderValidateResponse.model_validate_json(response.text).grader.to_dict() == grader


@pytest.mark.usefixtures("sandbox")
def test_an_unsound_one_is_refused_at_its_field_with_what_is_offered(graders):
    offered = "Choose from: string_check, text_similarity, python, score_model, label_model, multi"
    for grader, field, said in [
        ({"type": "human"}, "", f"no grader of type 'human'. {offered}"),
        (multi("a", a={"type": "human"}), ".graders.a", "no grader of type 'human'"),
        (similarity("cosine"), ".evaluation_metric", "no metric 'cosine'. Choose from: fuzzy_match, bleu"),
        (check(input="{{ sample.output_audio.data }}"), ".input", "stands for nothing"),
        (check(reference="{{ row.answer }}"), ".reference", "item.FIELD"),
        (check("like", reference=""), ".reference", "at least 1"),
        (multi("a", a=multi("b", b=check())), ".graders.a", "cannot hold another"),
        (multi("a + c", a=check()), ".calculate_output", "names 'c'"),
        (multi("a if a else 0", a=check()), ".calculate_output", "cannot be read"),
        (multi("1", **{"a-b": check()}), ".graders", "could not name 'a-b'"),
        (multi("a", a=python(1) | {"source": "x = 1"}), ".graders.a.source", "`grade(sample, item)`"),
    ]:
        with pytest.raises(openai.BadRequestError) as refusal:
            graders.validate(grader=grader)
        assert refusal.value.param == f"grader{field}"
        assert said in refusal.value.body["message"]


def test_a_read_only_key_may_try_any_grader_but_python(ada):
    graders = graders_of(ApiKey.issue(ada.membership, "reader", read_only=True)[1])

    assert graders.run(grader=check(reference="Oslo"), model_sample="Oslo").reward == 1
    for grader in (python(1), multi("a", a=python(1)), multi("own") | {"graders": python(1)}):
        with pytest.raises(openai.PermissionDeniedError):
            graders.run(grader=grader, model_sample="Oslo")


@pytest.mark.usefixtures("sandbox")
def test_the_item_is_the_files_row_whatever_the_reader_makes_of_its_fields(tmp_path):
    fields = {"reference_answer": ["A #### 1"], "ground_truth": 2.5, "text": "t", "City": "Oslo", "city": "Bergen"}
    row, rows = {"messages": QUESTION, **fields}, BytesIO()
    (tmp_path / "rows.jsonl").write_bytes(jsonl([row]))
    validate(tmp_path / "rows.jsonl", ReadOptions(method="grpo", answers="optional", keep_original=True), rows=rows)
    template = " ".join(f"{{{{ item.{name} }}}}" for name in [*fields, "messages[0].content"])
    grader = multi("a + b", a=check(reference=template), b=python(f"item == {row!r}"))

    with Scorer(grader_rewards(grader, "grader")) as scorer:
        reply = Reply('["A #### 1"] 2.5 t Oslo Bergen Which city?')
        assert scorer.score([json.loads(rows.getvalue())], [reply])[0].total == 2


def test_a_job_keeps_the_rows_that_have_what_its_grader_reads(ada, machine):
    rows = [{"messages": [{"role": "user", "content": f"City {number}?"}], "City": "Oslo"} for number in range(12)]
    dataset = ada.upload([*rows, {"messages": QUESTION, "Town": "Oslo"}])
    rewards = grader_rewards(multi("a", a=check(reference="{{ item.City }}")), "grader")

    grpo = {"rewards": [reward.model_dump() for reward in rewards], "max_completion_tokens": 8}
    job = Job.objects.get(pk=ada.validated_job(datasets=[dataset], method="grpo", grpo=grpo))

    assert (job.status, job.spec.grpo.rewards) == ("queued", rewards)
    assert [problem["line"] for problem in job.preflight["problems"] if "no 'City'" in problem["message"]] == [13]


@pytest.mark.usefixtures("sandbox")
def test_a_python_grader_is_not_loaded_again_because_one_reply_made_it_raise():
    source = "seen = []\ndef grade(sample, item):\n    seen.append(sample['output_json'])\n    return len(seen)"

    with Scorer(grader_rewards(python(1) | {"source": source}, "grader")) as scorer:
        steps = [scorer.score([{ORIGINAL: {}}] * 2, [Reply("1"), Reply("one")]) for _ in range(2)]

    assert [[result.total for result in step] for step in steps] == [[1, 0], [2, 0]]


def test_model_graders_become_judges_and_their_key_is_not_given_back(graders, run, settings):
    asked = [{"role": "user", "content": [{"type": "input_text", "text": f"Is {TEXT} in {{{{ item.city }}}}?"}]}]
    with teaching(settings, lambda question: '{"score": 4, "label": "near"}') as server:
        scored = {"type": "score_model", "name": "s", "input": asked, "range": [1, 5]} | server.spec
        labelled = {"type": "label_model", "name": "l", "input": asked, "labels": ["near", "far"]} | server.spec

        assert run(scored, 'the "fjord"').reward == 4
        assert server.questions == ['Is "the \\"fjord\\"" in Oslo?']
        assert [run(labelled | {"passing_labels": [label]}, "x").reward for label in ("near", "far")] == [1, 0]
        assert run(scored | {"range": [0, 1]}, "x").metadata.errors.api_model_grader_parse_error
        assert KEY not in graders.with_raw_response.validate(grader=scored).text
