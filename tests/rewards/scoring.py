from contextlib import closing

from pydantic import TypeAdapter

from tuneyard.rewards.reply import Reply
from tuneyard.rewards.scorer import Scorer
from tuneyard.spec.rewards import Reward


def rewards(*settings):
    return TypeAdapter(list[Reward]).validate_python(settings)


def results(reward, *replies, row=None, **options):
    replies = [Reply(reply) if isinstance(reply, str) else reply for reply in replies]
    with closing(Scorer(rewards(reward), **options)) as scorer:
        return scorer.score([row or {}] * len(replies), replies)


def scores(reward, *replies, row=None):
    return [result.total for result in results(reward, *replies, row=row)]


def python(source, **settings):
    return {"type": "python", "source": source, **settings}


# Runs each reply as code, as a reward for programming tasks does.
RUNS_THE_REPLY = python(
    "import os, signal, sys, time\ndef reward(reply, row):\n    exec(reply, globals())\n    return 1"
)
