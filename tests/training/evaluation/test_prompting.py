"""The baseline's prompt is spliced into text, and must come out as each family's template would write it."""

from types import SimpleNamespace

import pytest

from tests.data.model_folders import assistant, family_folder, job_spec, system, user
from tuneyard.data.rendering.render import Renderer
from tuneyard.rewards.reply import Reply
from tuneyard.training.evaluation.prompting import BaselinePrompt
from tuneyard.training.evaluation.samples import EvalPrompt, Turns


def session_of(folder, name):
    return SimpleNamespace(renderer=Renderer.load(family_folder(folder, name)), spec=job_spec())


def asked(session, messages, reply=None, options=None):
    tokens = session.renderer.prompt(messages, None, options)
    text = Turns.of(session).last_user_text(tokens)
    return EvalPrompt(tokens, text, reply, Reply(reply) if reply else None)


@pytest.mark.parametrize("front", [[], [system("Sort the tickets.")]], ids=["plain", "system"])
@pytest.mark.parametrize("name", ["qwen3", "llama3", "gemma3", "deepseek_r1_distill", "deepseekv3", "gptoss"])
def test_examples_become_earlier_turns(tmp_path, name, front):
    session = session_of(tmp_path, name)
    examples = [asked(session, [*front, user(text)], label) for text, label in [("One", "red"), ("Two", "blue")]]

    baseline = BaselinePrompt.of(session, "Choose.", examples, [asked(session, [*front, user("Three")])], room=1000)

    turns = [user("Choose.\n\nOne"), assistant("red"), user("Two"), assistant("blue"), user("Three")]
    assert baseline.prompts == [session.renderer.prompt([*front, *turns])]


def test_the_users_words_are_found_in_a_row_that_switches_thinking_on(tmp_path):
    session = session_of(tmp_path, "qwen3_5_nothink")

    assert asked(session, [user("One")], options={"enable_thinking": True}).text == "One"
