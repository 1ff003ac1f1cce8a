"""The player, with scripted turns in place of a model."""

import os
from contextlib import closing

import pytest

from tests.support import services
from tests.support.environments import ENVIRONMENT, call
from tests.support.peers import python_of
from tests.support.processes import ROOT, Program, free_ports
from tests.training.jobs import LOOPBACK
from tuneyard.common.addresses import AddressPolicy
from tuneyard.data.rendering.render import Renderer
from tuneyard.rewards.environments.instances import describe
from tuneyard.rewards.process import ScoreError
from tuneyard.spec.environment import Environment
from tuneyard.training.rollouts.episodes import Opening, Player
from tuneyard.training.sampling.requests import Drawn


@pytest.fixture
def play(tiny_model):
    renderer = Renderer.load(tiny_model)

    def play(*scripts, environment=ENVIRONMENT, max_tokens=900, row=None, **settings):
        settings = Environment(**environment, **settings)
        row = {"prompt": [{"role": "user", "content": "Count."}], "goal": 2} | (row or {})
        row["tools"] = describe(settings, LOOPBACK)[0]
        prompt = renderer.prompt(row["prompt"], row["tools"])

        def write(requests):
            play.batches.append([request.seed for request in requests])
            texts = [scripts[request.seed[0]][request.seed[1]] + "<|im_end|>" for request in requests]
            return [
                Drawn(renderer.encode(text)[: one.max_tokens], []) for text, one in zip(texts, requests, strict=True)
            ]

        openings = [Opening(row, prompt, 0, seed=(place,)) for place in range(len(scripts))]
        with closing(Player(settings, LOOPBACK, renderer)) as player:
            return player.play(openings, max_tokens, None, write, lambda: None)

    play.batches, play.decode = [], renderer.tokenizer.decode
    return play


def turns(rollout):
    return [turn.text for turn in rollout.reply.episode.turns]


def rewards(rollouts):
    return [rollout.reply.episode.reward for rollout in rollouts]


@pytest.mark.usefixtures("sandbox")
class TestAClass:
    def test_only_sampled_tokens_are_trained_and_they_stay_as_they_were_drawn(self, play):
        # The template would write this call with other spaces.
        odd = '<tool_call>{"arguments":{"amount":1},  "name":"add"}</tool_call>'
        script = [odd, call(amount=0) + call(amount=1), "ok"]

        [played] = play(script, row={"hint": " Now."})

        tokens, trained = played.sequence.tokens, played.sequence.trained
        assert play.decode(tokens[trained]) == "".join(f"{turn}<|im_end|>" for turn in script)
        assert play.decode(tokens).count("<tool_response>") == 3
        assert "Count. Now.<|im_end|>" in play.decode(tokens)
        assert turns(played) == ["Now.", odd, "1", script[1], "1", "0", "ok"]
        assert (played.reply.text, played.reply.tokens, played.reply.episode.reward) == ("ok", trained.sum(), 1)

    def test_the_last_turns_calls_count_and_nothing_follows_them(self, play):
        [played] = play([call(amount=1)] * 5, max_turns=2)

        assert (len(turns(played)), rewards([played]), played.sequence.trained[-1]) == (4, [1], True)

    @pytest.mark.parametrize(("max_tokens", "count"), [(30, 1), (80, 2), (150, 3)])
    def test_results_count_against_the_tokens(self, play, max_tokens, count):
        [played] = play([call(amount=0)] * 5, max_tokens=max_tokens)

        assert (len(turns(played)), played.reply.cut_off) == (count, True)
        assert len(played.sequence) - played.sequence.trained.argmax() <= max_tokens

    def test_an_observation_that_leaves_no_room_is_a_fault(self, play):
        [played] = play(["ok"], row={"hint": "x" * 50}, max_tokens=50)

        assert "leaves none for the model" in played.reply.episode.fault

    def test_a_crash_or_a_hang_costs_its_own_episode(self, play):
        scripts = [[call(amount=amount), "ok"] for amount in (66, 77, 2, 2, 2)]

        played = play(*scripts, seconds=0.2, concurrency=2)

        assert rewards(played) == [None, None, 1, 1, 1]
        assert played[1].reply.episode.fault.startswith("The episode ended in the call of add. It gave no result in")

    def test_the_others_go_on_while_a_tool_is_slow(self, play):
        play([call(amount=88), "ok"], [call(amount=1), call(amount=1), "ok"])

        assert play.batches[-3:] == [[(1, 1)], [(1, 2)], [(0, 1)]]


@pytest.fixture(scope="module")
def openenv(tmp_path_factory):
    python = python_of("openenv")
    [port] = free_ports(1)
    server = Program(
        [python, ROOT / "tests/openenv/servers.py", port], tmp_path_factory.mktemp("openenv") / "log", os.environ
    )
    try:
        server.wait_until(lambda: services.answers(f"http://127.0.0.1:{port}/steps/health"), "OpenEnv")
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()


@pytest.mark.slow
class TestOpenEnv:
    def test_an_action_is_a_tool_whose_rewards_add_up_until_it_is_done(self, play, openenv):
        script = [call("step", amount="x"), call("step", amount=1), call("step", amount=1), "never"]

        [played] = play(script, environment={"url": f"{openenv}/steps"})

        opening, _, refused, _, *rest = turns(played)
        assert (opening, rest, rewards([played])) == ("Reach 2.", ["1 to go", script[2], "0 to go"], [0.75])
        assert "amount" in refused

    def test_episodes_wait_for_the_servers_two_sessions_and_a_slow_one_is_left_out(self, play, openenv):
        scripts = [[call("step", amount=amount)] for amount in (2, 99, 2, 2, 2, 2)]

        assert rewards(play(*scripts, environment={"url": f"{openenv}/steps/"}, seconds=1)) == [1, None, 1, 1, 1, 1]

    def test_mcp_tools_are_called_by_name(self, play, openenv):
        script = [call("shout", text="hi"), call("shout", text=""), "ok"]

        played, _ = play(script, script, environment={"url": f"{openenv}/tools"})

        assert turns(played)[1] == "HI"
        assert "Say something" in turns(played)[3]

    @pytest.mark.parametrize(
        ("path", "policy", "words"),
        [("steps", AddressPolicy(), "private address"), ("none", LOOPBACK, "Give the address")],
    )
    def test_a_wrong_address_is_named(self, openenv, path, policy, words):
        with pytest.raises(ScoreError, match=words):
            describe(Environment(url=f"{openenv}/{path}"), policy)
