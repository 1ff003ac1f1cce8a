from contextlib import closing

import pytest

from tests.rewards.scoring import python, rewards
from tests.support.environments import COUNTER
from tuneyard.common.addresses import AddressPolicy
from tuneyard.rewards.environments.instances import describe, new_instance
from tuneyard.rewards.process import ScoreError, TimedOutError
from tuneyard.rewards.reply import Episode, Reply
from tuneyard.rewards.scorer import Scorer
from tuneyard.spec.environment import Environment, Turn

pytestmark = pytest.mark.usefixtures("sandbox")


def instance(source=COUNTER, **settings):
    return closing(new_instance(Environment(source=source, **settings), AddressPolicy()))


def test_the_tools_are_those_that_transformers_finds_in_the_class():
    from transformers.utils import get_json_schema

    exec(COUNTER, names := {})

    assert describe(Environment(source=COUNTER), AddressPolicy()) == ([get_json_schema(names["Counter"]().add)], True)


def test_the_model_reads_a_refused_call_as_in_trl_and_the_episode_goes_on():
    calls = [("add", {"amount": -1}), ("add", {"by": 1}), ("reset", {"goal": 0}), ("add", {"amount": 3})]
    with instance() as counter:
        assert counter.reset({"goal": 3, "hint": " Go."}, 0) == " Go."
        results, _ = counter.call_all(calls)

        assert [text for _, text in results] == [
            "{'error': 'Only upwards'}",
            """{'error': "Counter.add() got an unexpected keyword argument 'by'"}""",
            "{'error': 'Tool reset not found.'}",
            "0",
        ]
        assert counter.finish().reward == 1


def test_each_episode_has_a_new_instance_whose_chance_follows_the_seed():
    source = COUNTER.replace("return hint", "self.resets = getattr(self, 'resets', 0) + 1")
    with instance(source) as counter:
        first, again, other = ((counter.reset({"goal": 1}, seed), counter.finish().attributes)[1] for seed in (5, 5, 6))

    assert first == again != other
    assert '"resets": 1' in other


def test_async_methods_are_awaited_and_long_results_are_cut():
    source = COUNTER.replace("    def ", "    async def ").replace("return self.left", "return 'é' * 99")
    with instance(source, result_characters=10) as counter:
        counter.reset({"goal": 1}, 0)

        assert counter.call("add", {"amount": 1}).text == "é" * 10 + "\n[cut off]"
        assert counter.finish().reward == 1


@pytest.mark.parametrize(("amount", "kind"), [(66, ScoreError), (77, TimedOutError)])
def test_a_call_that_crashes_or_hangs_ends_its_episode_and_not_the_next(amount, kind):
    with instance(seconds=0.1) as counter:
        counter.reset({"goal": 1}, 0)
        with pytest.raises(kind):
            counter.call("add", {"amount": amount})

        counter.reset({"goal": 1}, 0)
        assert counter.call("add", {"amount": 1}).text == "0"


def test_a_tool_has_no_network_and_none_of_the_machines_files():
    source = COUNTER.replace(
        "if amount < 0:", f"open({__file__!r}) if amount else __import__('socket').socket()\n        if 0:"
    )
    with instance(source) as counter:
        counter.reset({"goal": 1}, 0)

        assert "not permitted" in counter.call("add", {"amount": 0}).text
        assert "No such file" in counter.call("add", {"amount": 1}).text


@pytest.mark.parametrize(
    ("source", "settings", "words"),
    [
        ("class A(:", {}, "Line 1 is not valid Python"),
        ("x = 1", {}, "no class with a `reset`"),
        (COUNTER + "class B(Counter): pass", {}, "several classes. Set class to one of: Counter, B."),
        (COUNTER, {"class": "Countr"}, "no class Countr"),
        (COUNTER, {}, "`reset` takes `goal`, and the row has no such column"),
        (COUNTER.replace("goal, ", "goal='x', "), {}, "Line 6 raised ValueError"),
    ],
)
def test_a_mistake_in_the_source_is_named(source, settings, words):
    with instance(source, **settings) as broken, pytest.raises(ScoreError, match=words):
        broken.reset({}, 0)


def test_a_trl_reward_gets_the_whole_conversation_and_the_instances_attributes():
    source = """
def reward(completions, environments, **kwargs):
    assert [message["role"] for message in completions[0]] == ["assistant", "tool", "assistant"]
    assert completions[0][0]["tool_calls"][0]["function"]["arguments"] == {"amount": 1}
    return [environment.left for environment in environments]
"""
    turns = Turn("environment", "Go."), Turn("assistant", "<c>"), Turn("tool", "4", "add"), Turn("assistant", "ok")
    replies = Reply("<c>", calls=(("add", '{"amount": 1}'),), calls_opening="<c>"), Reply("ok")
    played = Reply("ok", episode=Episode(turns, replies, 0.5, '{"left": 4}'))

    with Scorer(rewards({"type": "environment"}, python(source))) as scorer:
        broken, whole = scorer.score([{}, {}], [Reply("", episode=Episode(fault="It hung.")), played])

    assert (whole.total, whole.errors) == (4.5, {})
    assert (broken.total, broken.errors["python"]) == (None, "It hung.")
