"""Drawing tied groups again, and skipping solved prompts."""

from collections import Counter
from dataclasses import replace

from tests.support.environments import ENVIRONMENT
from tests.training.jobs import Job, problem
from tuneyard.training.rollouts.groups import draw_groups

REPLIES = {"easy": "7777", "hard": "0000", "open": "7070"}


class ByPrompt:
    def __init__(self, tokenizer):
        self.tokenizer, self.asked = tokenizer, Counter()

    def sample(self, prompts, seeds, *settings):
        kinds = [next(kind for kind in REPLIES if kind in self.tokenizer.decode(prompt)) for prompt in prompts]
        self.asked.update(kinds)
        return [self.tokenizer.encode(REPLIES[kind][seed[-1]]) for kind, seed in zip(kinds, seeds, strict=True)]


def steps(root, model, kinds, count, **grpo):
    rows = [problem(f"{kind} {number}", "7") for number, kind in enumerate(kinds)]
    grpo |= {"group_size": 4, "rewards": [{"type": "exact_match"}]}
    session = Job.create(
        root, model, rows, method="grpo", training={"batch_size": 2, "shuffle": False}, grpo=grpo
    ).session()
    session = replace(session, sampler=ByPrompt(session.renderer.tokenizer))
    train = session.split.train
    drawn = [
        draw_groups(session, step, [train[row] for row in session.plan.rows(step)]) for step in range(1, count + 1)
    ]
    return drawn, session.sampler.asked


def test_tied_groups_give_way_and_the_reward_stays_that_of_the_planned_prompts(tmp_path, tiny_model):
    [step], _ = steps(tmp_path, tiny_model, ["easy", "easy", "hard", "open", "open"], 1, redraws=3)

    assert sorted(group.prompt for group in step.groups) == ["open 3", "open 4"]
    assert [rollout.reply.text for rollout in step.rollouts] == list("70707070")
    assert (step.metrics["reward"], step.metrics["signal_share"]) == (1, 1)
    assert step.metrics["redrawn_share"] in (1, 1.5)


def test_by_default_only_a_step_with_no_signal_at_all_draws_again(tmp_path, tiny_model):
    (some, none), _ = steps(tmp_path, tiny_model, ["open", "hard", "hard", "hard", *["open"] * 4], 2)

    assert (some.metrics["redrawn_share"], some.metrics["signal_share"]) == (0, 0.5)
    assert (none.metrics["redrawn_share"], none.metrics["signal_share"] > 0) == (1, True)


def test_redraws_are_bounded(tmp_path, tiny_model):
    [step], asked = steps(tmp_path, tiny_model, ["hard"] * 20, 1, redraws=2)

    assert (asked["hard"], step.metrics["signal_share"]) == (3 * 8, 0)


def test_a_prompt_that_is_always_solved_is_drawn_no_more_and_one_that_always_fails_is(tmp_path, tiny_model):
    drawn, asked = steps(tmp_path, tiny_model, ["easy", "hard", "open", "open"], 20, redraws=0)

    assert (asked["easy"], asked["hard"] >= 40) == (16, True)
    assert {step.metrics["reward"] for step in drawn} == {0.5}
    assert drawn[-1].metrics["solved_share"] == 0.25


def test_prompts_that_all_tie_are_not_taken_for_solved(tmp_path, tiny_model):
    drawn, _ = steps(tmp_path, tiny_model, ["hard"] * 2, 6, redraws=0)

    assert drawn[-1].metrics["solved_share"] == 0


def test_a_running_number_does_not_put_a_trained_prompt_among_the_held_out(tmp_path, tiny_model, sandbox):
    rows = [{"prompt": f"Count to {number % 20}.", "goal": 2, "id": number} for number in range(200)]
    job = Job.create(
        tmp_path, tiny_model, rows, method="grpo", grpo={"environment": ENVIRONMENT}, evaluation={"fraction": 0.2}
    )

    split = job.session().split

    trained, held_out = ({str(row.row["prompt"]) for row in some} for some in (split.train, split.test))
    assert (len(trained), len(held_out), trained & held_out) == (16, 4, set())
