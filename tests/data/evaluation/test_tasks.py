import json

import pytest

from tests.rewards.scoring import rewards
from tuneyard.data.evaluation.tasks import task_of
from tuneyard.rewards.reply import Reply
from tuneyard.training.evaluation.scoring import macro_f1

ROWS = range(60)
PROSE = "Thank you for writing to us about your order. We have looked into it, and will send you an answer by letter "
CALL = Reply("", calls=(("find", "{}"),))


def task(texts, metrics=None):
    return task_of([Reply(text) if isinstance(text, str) else text for text in texts], metrics)


@pytest.mark.parametrize(
    ("texts", "kind"),
    [
        (["billing", "card_arrival", "Billing "] * 20, "labels"),
        (["<think>It is about money.</think>\n\nbilling", "<think>A parcel.</think>shipping"] * 20, "labels"),
        (["yes", "no"] * 20 + [PROSE], "labels"),
        (["0", "1", "2"] * 20, "labels"),
        ([str(number % 19) for number in ROWS], "math"),
        ([f"Add them.\n#### {number}" for number in ROWS], "math"),
        ([f"So it is $\\boxed{{x^{number}}}$." for number in ROWS], "math"),
        ([f"Add them. The answer is {number}." for number in ROWS], "math"),
        (['{"team": "billing"}', '```json\n{"team": "shipping"}\n```'] * 20, "json"),
        ([CALL] * 20 + ["I cannot do that."] * 40, "tools"),
        ([CALL] + [f"{PROSE}{number}." for number in ROWS], None),
        ([json.dumps({"summary": f"{PROSE}{number}."}) for number in ROWS], None),
        ([f"Hello, number {number}!" for number in ROWS], None),
        ([f"{PROSE}.", f"{PROSE}!"] * 20, None),
        ([json.dumps({"steps": [f"{PROSE}{number}."] * 2}) for number in ROWS], None),
        ([json.dumps({"reply": f"It is {number}, as far as I can tell from this."}) for number in ROWS], None),
        (["No, I am a model that some people trained.", "I am a model, and have no name."] * 20, None),
        (["ok"] * 20, None),
        ([], None),
    ],
)
def test_the_kind_of_task_follows_the_replies(texts, kind):
    assert getattr(task(texts), "kind", None) == kind


@pytest.mark.parametrize(
    ("reply", "label"),
    [
        ("card_arrival", "card_arrival"),
        (' **"Card arrival".**\n', "card_arrival"),
        ("Category: C++", "C++"),
        ("The answer is C#.", "C#"),
        ("<think>C++?</think>C#", "C#"),
        ('The intent is "C++".', "C++"),
        ("C#\n\nThe customer is asking about", "C#"),
        ("C", None),
        ("It is not card_arrival", None),
        ("C++ or C#", None),
        ("card_arrival card_arrival", None),
        ("", None),
    ],
)
def test_a_reply_must_be_one_label(reply, label):
    assert task(["card_arrival", "C++", "C#"] * 5).label_in(Reply(reply)) == label


def test_the_prompt_names_the_training_labels_and_not_those_of_held_out_rows():
    known = task(["b", "a"] * 5).knowing([Reply("unseen"), Reply("A")])

    assert known.instruction.endswith("\na, b")
    assert [known.answer(Reply(text)) for text in ("A", "unseen")] == ["a", "unseen"]
    assert known.label_in(Reply("Unseen")) == "unseen"


def test_the_prompt_for_json_names_the_fields_and_their_choices():
    texts = [json.dumps({"team": "ab"[number % 2], "items": [{"id": number}]}) for number in ROWS]

    assert task(texts).instruction.splitlines()[1:] == ['- team: one of "a", "b"', "- items[].id"]


def test_the_prompt_for_json_lists_as_many_labels_as_the_one_for_bare_labels():
    texts = [json.dumps({"intent": f"intent_{number % 77}"}) for number in range(1000)]

    assert task(texts).instruction.count('"intent_') == 77


def test_prose_in_json_is_not_scored():
    found = task(
        [json.dumps({"why": {"text": f"{PROSE}{number}"}, "items": [{"n": number, "note": PROSE}]}) for number in ROWS]
    )
    reply = Reply('```json\n{"items": [{"note": "Other words", "n": 1}], "why": {"text": "Mine"}}\n```')

    assert found.as_scored(reply).text == found.answer(reply) == '{"items": [{"n": 1}]}'


def test_the_users_metrics_replace_the_rewards_and_keep_the_prompt():
    given = rewards({"type": "similarity"}, {"type": "contains", "weight": 0})

    labelled, free = task(["a", "b"] * 5, given), task([PROSE], given)

    assert (labelled.kind, labelled.metric, labelled.instruction[-4:]) == ("rewards", "similarity", "a, b")
    assert (free.rewards, free.instruction) == (given, "")


def test_macro_f1_weighs_each_label_alike():
    # F1 is 2/3 for a, 2/3 for b, and 0 for c, which was given but never expected.
    assert macro_f1(["a", "a", "a", "a", "b"], ["a", "a", "b", None, "b"]) == pytest.approx(2 / 3)
    assert macro_f1(["a", "a", "a", "a", "b"], ["a", "a", "b", "c", "b"]) == pytest.approx(4 / 9)
