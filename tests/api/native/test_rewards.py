import pytest

from tests.rewards.scoring import python
from tests.support.server import Caller
from tuneyard.jobs.submit import reward_trials
from tuneyard.jobs.submit.reward_trials import Slots
from tuneyard.platform.models import ApiKey

GSM8K_ROW = {"question": "How many?", "answer": "48 + 24 = 72\n#### 72", "Level": 2}


def trial(reward, completion="72", **others):
    return "POST", "rewards/test", {"reward": reward, "completion": completion, **others}


@pytest.mark.parametrize(
    "row",
    [
        {"answer": 72},
        '{"answer": "72"}',
        {"prompt": [{"role": "user", "content": "How many?"}], "answer": "72"},
        GSM8K_ROW,
        {"messages": {"role": "user", "content": "How many?"}, "gt_answer": "72"},
        {"prompt": [{"role": "user", "content": "How many?"}], "reward_model": {"ground_truth": "72"}},
    ],
)
def test_a_row_is_read_as_it_would_be_in_a_file(ada, row):
    for kind in ("math", "exact_match"):
        assert [ada.call(*trial({"type": kind}, text, row=row))["score"] for text in ("#### 72", "#### 9")] == [1, 0]


@pytest.mark.usefixtures("sandbox")
def test_a_function_sees_the_row_that_a_job_would_give_it(ada):
    reward = python("def reward(reply, row): return row['level'] + len(row['prompt'])", weight=5)

    result = ada.call(*trial(reward, row=GSM8K_ROW))
    without_answer = ada.call(*trial(reward, row={"question": "Write a poem.", "Level": 1}))

    assert (result["score"], result["error"], result["row"]["answer"]) == (3, None, "72")
    assert without_answer["score"] == 2


@pytest.mark.parametrize(
    ("reward", "words", "timed_out"),
    [
        ({"type": "math"}, "There is no answer", False),
        (python("def reward(reply, row): return row['x']"), "Line 1 raised KeyError: 'x'", False),
        (python("from missing import reward"), "No module named 'missing'", False),
        (python("def reward(reply, row):\n    while True: pass", seconds=100), "0.1 s of CPU time", True),
    ],
)
@pytest.mark.usefixtures("sandbox")
def test_a_scorers_failure_is_not_a_score(ada, monkeypatch, reward, words, timed_out):
    monkeypatch.setattr(reward_trials, "MAX_SECONDS", 0.1)

    result = ada.call(*trial(reward))

    assert (result["score"], result["timed_out"]) == (None, timed_out)
    assert words in result["error"]


def test_a_length_is_guessed_only_where_none_is_given(ada):
    reward = {"type": "length", "max_tokens": 10}

    guessed, given = ada.call(*trial(reward, "x" * 20)), ada.call(*trial(reward, tokens=2))

    assert (guessed["score"], given["score"], given["notes"]) == (-0.5, -0.2, [])
    assert "guessed as 5 tokens" in guessed["notes"][0]


def test_bad_input_is_refused_by_its_field(ada):
    assert ada.refusal(*trial({"type": "regex", "pattern": "("}))["fields"].keys() == {"reward.pattern"}
    assert ada.refusal(*trial({"type": "maths"}, row={"answer": "\ud800"}))["fields"].keys() == {"reward", "row"}


def test_a_job_with_a_pattern_that_cannot_work_is_refused_at_submission(ada, machine):
    spec = ada.spec(grpo={"rewards": [{"type": "format"}, {"type": "regex", "pattern": "("}]})

    assert ada.refusal("POST", "jobs", spec)["fields"].keys() == {"grpo.rewards.1.pattern"}


def test_a_read_only_key_tries_rewards_but_runs_no_code(ada):
    reader = Caller(ApiKey.issue(ada.membership, "reader", read_only=True)[1], "/api/v1")

    assert reader.call(*trial({"type": "format"}))["score"] == 0
    assert reader.refusal(*trial(python("reward = max")), status=403)["code"] == "read_only_key"


@pytest.mark.parametrize("limits", [{"waiting": 0}, {"wait_seconds": 0}])
def test_trials_beyond_the_limit_are_turned_away_until_one_ends(ada, monkeypatch, limits):
    monkeypatch.setattr(reward_trials, "trials", slots := Slots(1, **limits))

    with slots.taken():
        assert ada.refusal(*trial({"type": "format"}), status=503)["code"] == "busy"
    ada.refusal(*trial({"type": "regex", "pattern": "("}))

    assert ada.call(*trial({"type": "format"}))["score"] == 0


@pytest.mark.parametrize(
    ("source", "row", "score", "note"),
    [
        ("def reward(completions, Level, **_): return Level", GSM8K_ROW, 2, None),
        ("def f(completions, gt_answer): return [completions == gt_answer]", {"gt_answer": "72"}, 1, None),
        ("def reward(completions, **_): return [None]", {}, None, "does not apply"),
        ("def reward(completion_ids, **_): return map(len, completion_ids)", {}, 1, "A job gives the reply's own"),
        ("def compute_score(solution_str, ground_truth): return solution_str == ground_truth", GSM8K_ROW, 1, None),
    ],
)
@pytest.mark.usefixtures("sandbox")
def test_a_function_for_trl_or_verl_can_be_tried(ada, source, row, score, note):
    result = ada.call(*trial(python(source), row=row))

    assert (result["score"], result["error"]) == (score, None)
    assert note is None or note in result["notes"][-1]
