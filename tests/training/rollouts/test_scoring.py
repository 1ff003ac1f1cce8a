import shutil
from dataclasses import replace

import numpy as np
import pytest

from tests.training.families import family_folder
from tests.training.jobs import SEVENS, Job
from tuneyard.data.rendering.render import TokenSequence
from tuneyard.training.rollouts.scoring import score_replies

TOOLS = [{"type": "function", "function": {"name": "go", "description": "Goes", "parameters": {"type": "object"}}}]


def score_tokens(session, row, replies):
    prompt, tools = row.sequences[0].tokens.tolist(), row.row.get("tools")
    return score_replies(session, [row] * len(replies), [session.read_reply(prompt, one, tools) for one in replies])


def scored(tmp_path, tiny_model, replies, prompt_end=""):
    """With a tokenizer that counts the reasoning tags among its special tokens."""
    # A copy, since a process loads each folder's tokenizer once and this test adds tokens to it.
    model = shutil.copytree(tiny_model, tmp_path / "model")
    session = Job.create(tmp_path, model, SEVENS, method="grpo", grpo={"rewards": [{"type": "format"}]}).session()
    tokenizer, row = session.renderer.tokenizer, session.split.train[0]
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<think>", "</think>"]})
    prompt = row.sequences[0]
    ending = tokenizer.encode(prompt_end)
    tokens = np.concatenate([prompt.tokens, ending]).astype(int)
    row = replace(row, sequences=[TokenSequence(tokens, np.zeros(len(tokens), bool))])
    with session.scorer:
        return score_tokens(session, row, [tokenizer.encode(reply) for reply in replies])


def test_rewards_see_the_reasoning_tags_but_no_other_special_token(tmp_path, tiny_model):
    whole, unopened, cut = scored(
        tmp_path, tiny_model, ["<think>a</think>7<|im_end|>", "a</think>7<|im_end|>", "<think>a<|endoftext|>b"]
    )

    assert (whole.text, whole.tokens, whole.cut_off, whole.reward) == ("<think>a</think>7", 5, False, 1)
    assert unopened.reward == 0
    assert (cut.text, cut.cut_off, cut.reward) == ("<think>ab", True, 0)


def test_a_tag_that_the_template_wrote_counts(tmp_path, tiny_model):
    [reply] = scored(tmp_path, tiny_model, ["a</think>7<|im_end|>"], prompt_end="<think>\n")

    assert reply.reward == 1


def test_rewards_see_the_calls_that_a_reply_makes_in_the_models_own_way(tmp_path, tiny_model):
    rows = [{"prompt": [{"role": "user", "content": "Where?"}], "answer": "go", "tools": TOOLS}] * 4
    reward = {"type": "exact_match", "input": "{{ sample.output_tools[0].function.name }}"}
    session = Job.create(tmp_path, tiny_model, rows, method="grpo", grpo={"rewards": [reward]}).session()
    replies = [f'<tool_call>\n{{"name": "{name}", "arguments": {{}}}}\n</tool_call><|im_end|>' for name in ("go", "no")]

    tokens = [session.renderer.tokenizer.encode(reply) for reply in [*replies, "go<|im_end|>"]]

    assert [reply.reward for reply in score_tokens(session, session.split.train[0], tokens)] == [1, 0, 0]


@pytest.mark.parametrize(
    ("family", "reply"),
    [
        ("gpt_oss", "<|channel|>analysis<|message|>9?<|end|><|start|>assistant<|channel|>final<|message|>7<|return|>"),
        ("gpt_oss", "<|channel|>final<|message|>7<|return|>"),
        ("gemma4", "<|channel>thought\n9?\n<channel|>7<turn|>"),
        ("mistral3", "[THINK]9?[/THINK]7</s>"),
    ],
)
def test_a_reply_is_scored_on_its_answer_however_its_family_marks_reasoning(tmp_path, family, reply):
    model, rewards = family_folder(family, tmp_path / "model"), [{"type": "exact_match"}]
    session = Job.create(tmp_path, model, SEVENS, method="grpo", grpo={"rewards": rewards}).session()
    tokens = session.renderer.tokenizer.encode(reply, add_special_tokens=False)

    with session.scorer:
        [found] = score_tokens(session, session.split.train[0], [tokens])

    assert found.reward == 1
    assert "".join(found.text.split()) == ("<think>9?</think>7" if "9" in reply else "7")
