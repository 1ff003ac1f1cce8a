"""Trying a reward or an environment before a job depends on it."""

from django.http import HttpResponse
from rest_framework.request import Request

from tuneyard.api.base import reply
from tuneyard.api.native.base import TeamView
from tuneyard.api.native.openapi import route
from tuneyard.jobs.submit.environments import EpisodeTrial, try_episode
from tuneyard.jobs.submit.reward_trials import Trial, TrialResult, try_reward
from tuneyard.spec.environment import EpisodeResult
from tuneyard.spec.rewards import JudgeReward, SandboxedReward


class RewardTest(TeamView):
    changes_nothing = True

    @route("test_reward", TrialResult, request=Trial)
    def post(self, request: Request) -> HttpResponse:
        """Score one reply with one reward. If the scorer fails, `score` is null and `error` says why."""
        trial = self.body(Trial)
        if isinstance(trial.reward, SandboxedReward | JudgeReward):
            self.caller.require_change()
        return reply(try_reward(self.actor, trial))


class EnvironmentTest(TeamView):
    @route("test_environment", EpisodeResult, request=EpisodeTrial)
    def post(self, request: Request) -> HttpResponse:
        """Play one episode, with your own calls in place of a model's. If it breaks off, `error` says why."""
        return reply(try_episode(self.body(EpisodeTrial)))
