"""A column that could change what is learnt is used for what it is, or asked about. Notes on a row are not."""

import json

import pytest

from tests.data.reading.helpers import assistant, canonical, chat, parquet, question, read, system, table, user

PAIR = {"question": "Why is it late?", "answer": "Fog."}
ROW = chat(user("Why is it late?"), assistant("Fog."))
STORY = "The morning ferry has not left the quay yet."
BIRDS = ["gull", "seal", "crab"]


class TestTextAndLabel:
    @pytest.mark.parametrize("text", ["text", "Sentence", "review", "tweet"])
    @pytest.mark.parametrize("name", ["label", "category", "Intent", "sentiment", "target"])
    def test_the_label_is_the_reply(self, text, name):
        data = table([{"id": "7", name: "delay", text: STORY, "created_at": "2024-05-01"}])
        assert canonical(data) == [chat(user(STORY), assistant("delay"))]

    @pytest.mark.parametrize(("labels", "replies"), [([0, 3], ["0", "3"]), ([False, True], ["false", "true"])])
    def test_a_label_may_be_a_number_or_false(self, labels, replies):
        records = [{"text": STORY, "label": label} for label in labels]
        assert read(records).replies == replies
        assert [row["answer"] for row in canonical(records, method="grpo")] == replies

    def test_a_name_is_preferred_to_a_number(self):
        assert read([{"text": STORY, "label": 2, "label_text": "delay"}]).replies == ["delay"]

    def test_a_template_for_the_prompt_keeps_the_label(self):
        rows = canonical([{"text": STORY, "category": "delay"}], templates={"prompt": "Sort: {text}"})
        assert rows == [chat(user(f"Sort: {STORY}"), assistant("delay"))]

    @pytest.mark.parametrize(
        "record",
        [
            {"text": STORY, "desk": "harbour"},
            {"text": STORY, "category_id": 412},
            {"text": STORY, "queue": "boats/late"},
            {"text": STORY, "tags": ["boats", "late"]},
            {"text": STORY, "found": {"boat": "ferry"}},
            {"text": STORY, "german": "Die Fähre hat noch nicht abgelegt."},
            {"text": STORY * 50, "category": "travel"},
        ],
    )
    def test_what_may_be_a_reply_to_a_text_is_a_question(self, record):
        other = list(record)[1]
        assert f"prompt=text, completion={other}" in question([record])
        for answer in ({"ignore": [other]}, {"columns": {"text": "text"}}):
            assert canonical([record], **answer) == [{"text": record["text"]}]

    @pytest.mark.parametrize("cells", [[4, 1], ["harbour"] * 300 + ["office"]])
    def test_a_column_is_judged_when_it_first_varies(self, cells):
        assert "'desk'" in question([{"text": STORY, "desk": cell} for cell in cells])

    def test_documents_keep_their_notes(self):
        notes = {"id": "a1", "title": "How the ferry came to be", "url": "https://example.org/a", "lang": "en"}
        notes |= {"source": "almanac", "score": 3, "token_count": 9, "added": "2024-05-01", "doc_name": "Tides"}
        assert canonical([{"text": STORY, **notes}]) == [{"text": STORY}]


class TestMoreOfTheTask:
    @pytest.mark.parametrize("name", ["body", "Details", "text", "what_they_saw", "source_text"])
    @pytest.mark.parametrize(
        ("record", "method"),
        [(PAIR, "sft"), (PAIR, "grpo"), ({"question": "Why is it late?", "chosen": "Fog.", "rejected": "Eh."}, "dpo")],
    )
    def test_it_is_a_question_that_a_template_or_ignore_settles(self, name, record, method):
        records = [record | {name: STORY}] * 3
        assert f"prompt={{question}} {{{name}}}" in question(records, method=method)
        for answer, prompt in [
            ({"templates": {"prompt": f"{{question}} {{{name}}}"}}, f"Why is it late? {STORY}"),
            ({"columns": {"input": name}}, f"Why is it late?\n\n{STORY}"),
            ({"columns": {"prompt": "question"}}, "Why is it late?"),
            ({"ignore": [name.upper()]}, "Why is it late?"),
        ]:
            row = canonical(records, method=method, **answer)[0]
            assert (row.get("messages") or row["prompt"])[0] == user(prompt)

    def test_one_question_names_all_and_its_template_loses_nothing(self):
        record = PAIR | {"context": "At sea", "body": STORY, "hint": "Look up"}
        assert "prompt={question} {context} {body} {hint}" in question([record])

    @pytest.mark.parametrize("before", [PAIR, PAIR | {"body": ""}, PAIR | {"body": "n/a"}])
    def test_a_late_row_does_not_slip_through(self, before):
        result = read([before] * 400 + [PAIR | {"body": STORY}, PAIR])
        assert (result.only("error").line, result.report.complete) == (401, False)

    def test_a_short_column_that_tells_equal_prompts_apart(self):
        records = [{"instruction": "Count its legs.", "animal": name, "output": "Some"} for name in BIRDS]
        assert "'animal'" in question(records)

    def test_context_beside_a_conversation(self):
        assert "'context'" in question([ROW | {"context": STORY}])

    def test_a_second_system_text(self):
        record = chat(system("Be brief"), *ROW["messages"])
        assert "'system'" in question([record | {"system": "Be rude"}])
        assert canonical([record | {"system": "Be brief"}]) == [record]

    @pytest.mark.parametrize("record", [PAIR, ROW])
    def test_notes_on_a_row_need_no_answer(self, record):
        notes = {"id": 4, "source": "The harbour office's log of the year", "created": "2024-05-01 10:00", "score": 0}
        notes |= {"language": "en", "category": "travel", "tags": ["sea", "fog"], "notes": STORY, "reviewer": "Ann Lee"}
        notes |= {"original_question": STORY, "in_train_set": False, "skip_formatting": True, "loss": 0.53}
        notes |= {"body": "Why is it late?", "images": [], "reasoning": "off", "weight": "2 kg", "label": "weather"}
        assert canonical([record | notes]) == [ROW]

    def test_what_rewards_read_needs_no_answer(self):
        record = PAIR | {"rubric": STORY, "explanation": STORY, "worked_solution": STORY}
        assert canonical([record], method="grpo")[0]["rubric"] == STORY
        assert canonical([PAIR | {"wish": STORY}], method="grpo", answers="optional")[0]["wish"] == STORY


class TestChoices:
    LETTERED = "Which flies?\n\nA. gull\nB. seal\nC. crab"

    @pytest.mark.parametrize(
        "options",
        [
            dict(zip("ABC", BIRDS, strict=True)),
            dict(zip(["opa", "opb", "opc"], BIRDS, strict=True)),
            dict(zip(["Option 1", "Option 2", "Option 3", "Option 4"], [*BIRDS, ""], strict=True)),
            {"choices": BIRDS},
            {"options": json.dumps(BIRDS)},
            {"options": dict(zip("ABC", BIRDS, strict=True))},
            {"choices": {"text": BIRDS, "label": list("ABC")}},
            {"choices": [{"label": label, "text": text} for label, text in zip("ABC", BIRDS, strict=True)]},
            {"options": ["A. gull", "B. seal", "C. crab"]},
        ],
    )
    @pytest.mark.parametrize("answer", ["A", "gull"])
    def test_they_are_listed_in_the_prompt(self, options, answer):
        records = [{"question": "Which flies?", **options, "answer": answer}]
        assert canonical(records) == [chat(user(self.LETTERED), assistant(answer))]
        assert canonical(records, method="grpo")[0]["prompt"] == [user(self.LETTERED)]

    @pytest.mark.parametrize(("answers", "first"), [([0, 2], "0. gull"), ([1, 3], "1. gull")])
    def test_they_are_numbered_as_the_answers_count(self, answers, first):
        rows = canonical([{"question": "Which?", "choices": BIRDS, "answer": answer} for answer in answers])
        assert rows[0]["messages"][0]["content"].splitlines()[2] == first

    def test_answers_that_may_count_from_0_or_1_are_a_question(self):
        assert "'choices'" in question([{"question": "Which?", "choices": BIRDS, "answer": 1}])

    def test_a_prompt_that_lists_them_stays_as_it_is(self):
        assert canonical([{"question": self.LETTERED, "choices": BIRDS, "answerKey": "A"}]) == [
            chat(user(self.LETTERED), assistant("A"))
        ]

    def test_a_conversation_that_lacks_them_is_a_question(self):
        assert "'choices'" in question([chat(user("Which flies?"), assistant("A")) | {"choices": BIRDS}])

    def test_the_figures_of_a_sum_are_not_choices(self):
        assert canonical([{"question": "3+4?", "a": 3, "b": 4, "answer": 7}]) == [chat(user("3+4?"), assistant("7"))]


class TestReasoning:
    THOUGHT = chat(user("Why is it late?"), assistant("Fog.", reasoning_content=STORY))

    @pytest.mark.parametrize("name", ["reasoning", "Thinking", "Complex_CoT", "chain of thought"])
    def test_it_is_found_by_name(self, name):
        assert canonical([PAIR | {name: STORY}, PAIR | {name: None}]) == [self.THOUGHT, ROW]
        assert canonical([PAIR | {name: STORY}], ignore=[name]) == [ROW]
        assert canonical([PAIR | {name: STORY}], method="grpo")[0]["prompt"] == ROW["messages"][:1]

    @pytest.mark.parametrize(
        "record", [PAIR | {"rationale": STORY}, PAIR | {"teacher_thinking": [STORY]}, ROW | {"reasoning": STORY}]
    )
    def test_what_may_be_reasoning_is_a_question(self, record):
        name = list(record)[-1]
        assert f"reasoning={name}" in question([record])
        assert canonical([record], columns={"reasoning": name}) == [self.THOUGHT]

    @pytest.mark.parametrize("columns", [{"steps": ["3*3=9", "9+1=10"]}, {"solution": STORY}])
    def test_the_work_behind_a_bare_reply_is_a_question(self, columns):
        assert repr(next(iter(columns))) in question([{"question": "How many?", "output": "10", **columns}])

    def test_a_reply_cannot_have_two(self):
        assert "Keep one" in question([PAIR | {"answer": "<think>Hmm</think>Fog.", "reasoning": STORY}])

    def test_beside_a_pair_it_is_a_question(self):
        assert "'chosen_reasoning'" in question(
            [{"prompt": "?", "chosen": "a", "rejected": "b", "chosen_reasoning": STORY}]
        )


class TestRowsThatAreNotLearnt:
    def marked(self, name, good, bad):
        return [
            {"prompt": "Help?", "completion": "Go away.", name: bad},
            {"prompt": "Help?", "completion": "Gladly.", name: good},
        ]

    @pytest.mark.parametrize(
        "marks",
        [
            *(("label", *pair) for pair in [(True, False), ("TRUE", "FALSE"), (1, 0), ("yes", "no"), ("good", "bad")]),
            *((name, True, False) for name in ("kto_tag", "is_correct", "Desirable", "train")),
            *((name, 1.0, 0.0) for name in ("weight", "sample_weight", "loss_weight")),
        ],
    )
    @pytest.mark.parametrize("write", [list, table, parquet])
    def test_the_row_is_left_out_and_the_file_stays_usable(self, marks, write):
        result = read(write(self.marked(*marks)), method="sft")
        assert (result.replies, result.report.usable) == (["Gladly."], True)
        assert "left out" in result.only("warning").message
        assert len(read(write(self.marked(*marks)), ignore=[marks[0]]).rows) == 2

    def test_a_late_row_and_a_conversation(self):
        assert read([ROW] * 300 + [ROW | {"label": False}]).report.valid == 300

    def test_grpo_takes_no_answer_from_a_bad_reply(self):
        assert [row["answer"] for row in canonical(self.marked("label", True, False), method="grpo")] == ["Gladly."]

    def test_beside_a_pair_a_verdict_is_a_question(self):
        assert "'label'" in question([{"prompt": "?", "chosen": "a", "rejected": "b", "label": 0}])

    def test_a_file_of_only_such_rows(self):
        assert "Every row is marked" in question([ROW | {"label": False}], method="sft")

    @pytest.mark.parametrize(
        "cells",
        [[("sad", 0), ("glad", 1)] * 3, [("false", False), ("true", True)], [("Go", 0), ("Stay", 1), ("Wait", 2)]],
    )
    def test_a_class_is_no_verdict(self, cells):
        assert len(canonical([{"prompt": "?", "completion": reply, "label": label} for reply, label in cells])) == len(
            cells
        )

    @pytest.mark.parametrize(
        "marks",
        [
            {"weight": 0.5},
            {"loss_mask": [0, 1]},
            {"skip": True},
            {"exclude_from_training": 1},
            {"mask": 0},
            {"user_feedback": "Thumbs down"},
        ],
    )
    def test_other_marks_are_a_question(self, marks):
        assert "`ignore`" in question([ROW, ROW | marks])
        assert canonical([ROW | marks], ignore=list(marks)) == [ROW]

    @pytest.mark.parametrize(
        "media",
        [
            {"images": ["quay/1.jpg"]},
            {"Image URL": "https://example.org/1"},
            {"audio": {"bytes": "AA==", "path": None}},
            {"video": "clip one.mp4"},
            {"file_name": "1.png"},
        ],
    )
    @pytest.mark.parametrize("method", ["sft", "grpo"])
    def test_media_that_are_not_at_hand_are_an_error(self, media, method):
        assert "`ignore`" in question([PAIR | media], method=method)
        assert canonical([PAIR | media], method=method, ignore=list(media))

    @pytest.mark.parametrize(
        "pairs",
        [
            [("We can post it.", "We lost it.")],
            [("I am very sorry.", "I am very busy.")],
            [("Yes.", "No."), ("It is on its way.", "It is on fire.")],
        ],
    )
    def test_pairs_with_no_prompt_are_an_error(self, pairs):
        assert "no prompt" in question([{"chosen": good, "rejected": bad} for good, bad in pairs])


class TestAdvice:
    @pytest.mark.parametrize(
        ("record", "advice"),
        [
            ({"no": 1, "mood": "calm", "entry": STORY}, "such as prompt=entry, completion=mood,"),
            ({"label": "calm", "entry": STORY, "id": 1}, "such as prompt=entry, completion=label,"),
            ({"summary": "It is very late today.", "article": STORY}, "such as prompt=article, completion=summary,"),
            (
                {"uuid": "a1", "said": "It is the fog again.", "asked": "Why is it so late?"},
                "prompt=asked, completion=said,",
            ),
            ({"subject": "Ferry times", "body": STORY, "reply": "Sorry."}, "prompt={subject} {body}."),
            ({"entry": STORY, "id": 1041}, "such as text=entry,"),
            ({"question": "Why?", "ref": "T-1041", "url": "https://example.org"}, "Give a column mapping, or"),
            (
                {"premise": STORY, "hypothesis": "It left.", "label": 2},
                "prompt={premise} {hypothesis}, and the column mapping completion=label",
            ),
            ({"dialogue": f"Ann: {STORY}", "summary": "It is late."}, "such as prompt=dialogue, completion=summary,"),
        ],
    )
    def test_the_mapping_goes_by_the_cells(self, record, advice):
        assert advice in question([record])

    def test_the_better_reply_is_never_guessed(self):
        assert "such as" not in question([{"prompt": "?", "first": STORY, "second": "No."}], method="dpo")
        assert "chosen=good, rejected=bad" in question([{"prompt": "?", "bad": "No.", "good": STORY}], method="dpo")


class TestColumnsThatAgree:
    @pytest.mark.parametrize("other", [12, 12.0, " 12", ["12"]])
    def test_a_number_agrees_with_its_text(self, other):
        assert canonical([{"question": "3*4?", "gold": "12", "final_answer": other}])[0]["answer"] == "12"

    def test_a_late_disagreement_is_a_question(self):
        records = [{"question": "3*4?", "gold": "12", "final_answer": other} for other in [12] * 300 + [13]]
        assert "ambiguous" in question(records)


class TestTemplateOptions:
    OFF = {"enable_thinking": False}

    @pytest.mark.parametrize(
        "columns",
        [{"chat_template_kwargs": OFF}, {"chat_template_kwargs": json.dumps(OFF)}, OFF, {"Enable thinking": "FALSE"}],
    )
    @pytest.mark.parametrize("method", ["sft", "grpo", "dpo"])
    def test_every_method_keeps_them(self, columns, method):
        record = {"prompt": "?", "chosen": "a", "rejected": "b"} if method == "dpo" else PAIR
        assert canonical([record | columns], method=method)[0]["chat_template_kwargs"] == self.OFF

    def test_a_row_with_none_has_no_key(self):
        assert canonical([ROW | {"chat_template_kwargs": {"enable_thinking": None}, "reasoning_effort": ""}]) == [ROW]

    @pytest.mark.parametrize(
        ("columns", "words"),
        [
            ({"chat_template_kwargs": {"messages": []}}, "cannot be set"),
            ({"chat_template_kwargs": "off"}, "Give an object"),
            ({"chat_template_kwargs": OFF, "enable_thinking": True}, "two different"),
        ],
    )
    def test_bad_ones_are_refused(self, columns, words):
        assert words in read([ROW | columns]).only("error").message


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("feedback", "positive", "negative"),
        ("reward", 1.0, -1.0),
        ("metadata", {"approved": True}, {"approved": False}),
        ("target_language", "Welsh", "Manx"),
    ],
)
def test_a_mark_against_a_reply_or_a_direction_for_it_is_asked_about(name, first, second):
    records = [PAIR | {name: first}, {"question": "Who is at the helm?", "answer": "Nobody.", name: second}]

    found = read(records)

    assert not found.report.usable
    assert f"add '{name}' to the read option `ignore`" in found.only("error").message
    assert len(canonical(records, ignore=[name])) == 2
