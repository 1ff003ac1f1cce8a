"""The rewards that a GRPO job can score its replies with."""

from typing import Literal

from pydantic import Field

from tuneyard.spec.base import Settings


class Reward(Settings):
    type: Literal["math"]
    """`math` gives 1 to a reply whose final answer equals the row's, and 0 to any other."""
    weight: float = Field(1, ge=-1000, le=1000)


def default_rewards() -> list[Reward]:
    return [Reward(type="math")]


def reward_names(rewards: list[Reward]) -> list[str]:
    """What each is called in metrics and rollouts. No two are alike."""
    types = [reward.type for reward in rewards]
    return [kind if types.count(kind) == 1 else f"{kind}_{place + 1}" for place, kind in enumerate(types)]
