"""Trying a reward before a job depends on it."""

from typing import cast

from django.http import HttpResponse
from drf_spectacular.utils import extend_schema
from rest_framework.exceptions import PermissionDenied
from rest_framework.request import Request

from tuneyard.api.authentication import Caller
from tuneyard.api.base import reply
from tuneyard.api.native.base import TeamView
from tuneyard.jobs.reward_trials import Trial, TrialResult, try_reward
from tuneyard.spec.rewards import PythonReward


class RewardTest(TeamView):
    changes_nothing = True

    @extend_schema(operation_id="test_reward", request=Trial, responses=TrialResult)
    def post(self, request: Request) -> HttpResponse:
        """Score one reply with one reward. If the scorer fails, `score` is null and `error` says why."""
        trial = self.body(Trial)
        if isinstance(trial.reward, PythonReward) and cast(Caller, request.auth).read_only:
            raise PermissionDenied("A read-only API key cannot run code. Use a full one.", "read_only_key")
        return reply(try_reward(trial))
