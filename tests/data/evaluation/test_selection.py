"""Which rows an evaluation scores, and by what."""

import json

import numpy as np
import pytest

from tests.data.evaluation.selections import candidate, selected
from tuneyard.common.errors import UserError
from tuneyard.data.rendering.rows import prompt_hashes


def chat(prompt, reply, *front):
    return {"messages": [*front, {"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]}


def hashes(rows):
    return np.array([prompt_hashes(row)[1] for row in rows], np.uint64)


LABELLED = [chat(f"Ticket {number}", ["red", "blue"][number % 2]) for number in range(20)]
SYSTEM = {"role": "system", "content": "Sort."}


@pytest.fixture
def select(tmp_path, tiny_model):
    def select(rows, *candidates, **settings):
        return selected(tmp_path, rows, list(candidates) or [candidate(tiny_model)], **settings)

    return select


def lines(selection):
    return [question.line for question in selection.questions]


def test_labels_are_scored_by_accuracy_and_a_base_model_that_is_not_told_them_is_pointed_out(select, tiny_model):
    found = select(LABELLED, candidate(tiny_model), candidate(tiny_model, "told", system_prompt="red or blue?"))

    assert (found.task.metric, lines(found), found.max_tokens) == ("accuracy", list(range(1, 21)), [16, 16])
    assert found.prompts[1].asked == {"prompt": LABELLED[1]["messages"][:1]}
    assert (found.questions[1].prompt, found.questions[1].reference) == ("Ticket 1", "blue")
    assert [note.partition(".")[0] for note in found.notes] == ["tiny is not told the labels"]


@pytest.mark.parametrize(
    ("rows", "system_prompt", "trained"),
    [
        (LABELLED, None, LABELLED[:15]),
        ([{"messages": [SYSTEM, *row["messages"]]} for row in LABELLED], None, LABELLED[:15]),
        (LABELLED, "Sort.", [{"messages": [SYSTEM, *row["messages"]]} for row in LABELLED[:15]]),
    ],
    ids=["same", "system message added", "system message given by the evaluation"],
)
def test_rows_that_one_model_was_trained_on_are_left_out_for_all(select, tiny_model, rows, system_prompt, trained):
    tuned = candidate(tiny_model, "Tuned", seen=hashes(trained), system_prompt=system_prompt)

    found = select(rows, candidate(tiny_model), tuned)

    assert lines(found) == [16, 17, 18, 19, 20]
    assert found.notes[0] == "15 rows are left out for every model, since Tuned was trained on the same prompt."


def test_trained_rows_are_scored_only_on_request_and_then_with_a_note(select, tiny_model):
    tuned = candidate(tiny_model, "Tuned", seen=hashes(LABELLED))
    with pytest.raises(UserError, match=r"No row is left to score. 20 rows .* set include_trained"):
        select(LABELLED, tuned)

    found = select(LABELLED, tuned, include_trained=True)

    assert found.notes == ["Tuned was trained on 20 of the scored rows, which flatters its score."]


def test_weights_with_no_record_of_their_prompts_get_a_note(select, tiny_model):
    assert "Old has no record" in select(LABELLED, candidate(tiny_model, "Old", has_record=False)).notes[0]


def test_a_system_prompt_that_replaces_the_rows_own_gets_a_note(select, tiny_model):
    rows = [{"messages": [SYSTEM, *row["messages"]]} for row in LABELLED]

    assert "in place of the rows' own" in select(rows, candidate(tiny_model, system_prompt="Other.")).notes[0]
    assert select(rows, candidate(tiny_model, system_prompt="{{ row.system }} More.")).notes == []


def test_a_large_dataset_is_sampled_from_end_to_end_and_alike_each_time(select):
    first, second = (select(LABELLED, max_rows=6) for _ in range(2))

    assert lines(first) == lines(second) == sorted(lines(first))
    assert (len(lines(first)), max(lines(first)) > 10) == (6, True)
    assert "6 of them are drawn at random" in first.notes[0]


def test_a_row_that_is_too_long_for_a_model_is_left_out_by_its_line(select):
    found = select([*LABELLED, chat("a" * 3000, "red")])

    assert 21 not in lines(found)
    assert "since tiny cannot read it. For example, line 21: it is too long" in found.notes[0]


def test_a_tool_row_is_asked_for_its_call_with_its_tools(select):
    tools = [{"type": "function", "function": {"name": "f", "description": "F", "parameters": {"type": "object"}}}]
    call = {"type": "function", "function": {"name": "f", "arguments": {"n": 1}}}
    user, last = chat("Go", "Two.")["messages"]
    turns = [user, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "2"}, last]

    found = select([{"messages": turns, "tools": tools}])

    assert (found.task.kind, found.prompts[0].asked) == ("tools", {"prompt": [user], "tools": tools})
    assert json.loads(found.questions[0].row["answer"]) == [call["function"]]


def test_bare_answers_that_are_few_numbers_are_maths_with_room_to_work(select):
    found = select([{"prompt": f"{number} mod 2?", "answer": str(number % 2)} for number in range(20)], read=GRPO)

    assert (found.task.kind, found.max_tokens) == ("math", [1024])


GRPO = {"method": "grpo"}
PAIRS = [{"prompt": f"Ticket {number}", "chosen": ["yes", "no"][number % 2], "rejected": "eh"} for number in range(8)]
VOTES = [{"prompt": f"Ticket {number}", "completion": "Fine.", "label": number < 3} for number in range(8)]


@pytest.mark.parametrize(
    ("rows", "settings", "count"),
    [(LABELLED, {"metrics": []}, 20), (PAIRS, {}, 8), (VOTES, {}, 3), ([{"text": "a b c"}] * 4, {}, 4)],
    ids=["asked for", "pairs", "votes", "plain text"],
)
def test_the_loss_is_the_score_where_no_reply_is_the_only_right_one(select, rows, settings, count):
    found = select(rows, **settings)

    assert (found.task, len([prompt for prompt in found.prompts if prompt.given])) == (None, count)


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([{"text": "a b c"}], {"metrics": [{"type": "contains"}]}, "plain text.* Leave metrics out"),
        ([{"prompt": "1+1?", "answer": "2"}], {"read": GRPO, "metrics": []}, "have no loss"),
        ([{"prompt": "1+1?"}], {"read": GRPO | {"answers": "optional"}}, "no answers .* give metrics that need none"),
        (LABELLED, {"metrics": [{"type": "json_fields"}]}, "No row is left.* line 1: .*JSON"),
    ],
)
def test_rows_that_cannot_be_scored_are_refused_with_the_cause(select, rows, settings, message):
    with pytest.raises(UserError, match=message):
        select(rows, **settings)
