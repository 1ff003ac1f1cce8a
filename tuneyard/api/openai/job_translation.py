"""From OpenAI's request for a fine-tuning job to a JobSpec, and from the spec's errors back to that request's names."""

import hashlib
import re
import secrets
from copy import deepcopy
from typing import Any

from tuneyard.api.openai.graders import grader_rewards, without_keys
from tuneyard.api.openai.job_request import OWN_SECTIONS, Hyperparameters, JobRequest, MethodName
from tuneyard.common.errors import FieldError, UserError
from tuneyard.common.schema import Json, parse
from tuneyard.jobs.chat.names import trained_id
from tuneyard.jobs.history import events
from tuneyard.jobs.models import Job
from tuneyard.jobs.storage.sources import find_source
from tuneyard.jobs.submit import auto_settings
from tuneyard.jobs.submit.model_templates import model_defaults
from tuneyard.jobs.submit.submission import Extras, submit
from tuneyard.platform.models import Membership
from tuneyard.spec.job import JobSpec
from tuneyard.spec.methods import Method

METHODS: dict[MethodName, Method] = {"supervised": "sft", "dpo": "dpo", "reinforcement": "grpo"}
SETTINGS = {
    "n_epochs": auto_settings.EPOCHS,
    "batch_size": auto_settings.BATCH_SIZE,
    "eval_interval": auto_settings.EVALUATION_STEPS,
    "beta": "dpo.beta",
    "learning_rate_multiplier": "training.learning_rate",
    "compute_multiplier": "grpo.group_size",
}

_GRADER = "method.reinforcement.grader"
# OpenAI keeps a checkpoint of each of the last three epochs, and cuts far fewer rows than our own default would.
_KEPT_EPOCHS = 3


def usual_values(model: str, method: Method, *, is_adapter: bool) -> dict[str, float]:
    """By multiplier, the value of its setting at 1. The model's size counts only where the multiplier is `auto`."""
    bare = {"model": model, "datasets": ["any"], "tuning": {"type": "lora" if is_adapter else "full"}}
    usual = parse(JobSpec, bare).resolved(method, model_defaults(model, 0, method, is_adapter=is_adapter))
    assert usual.training.learning_rate is not None
    group = {"compute_multiplier": usual.grpo.group_size} if usual.grpo else {}
    return {"learning_rate_multiplier": usual.training.learning_rate, **group}


def create_job(actor: Membership, request: JobRequest, idempotency_key: str) -> Job:
    translation = _Translation(request)
    try:
        spec, extras = translation.finish(actor, idempotency_key)
        return submit(actor, spec, idempotency_key, extras)
    except UserError as error:
        raise translation.in_its_words(error) from None


class _Translation:
    def __init__(self, request: JobRequest) -> None:
        self._request, self._method = request, METHODS[request.method.type]
        self._spec: Json = {name: deepcopy(values) for name in OWN_SECTIONS if (values := getattr(request, name))}
        self._spec["method"] = self._method
        self._origins: dict[str, str] = {}
        """By setting, the parameter that it came from."""

    def finish(self, actor: Membership, idempotency_key: str) -> tuple[JobSpec, Extras]:
        request = self._request
        self._add_model(actor)
        self._set("datasets", [request.training_file], "training_file")
        self._set("evaluation.dataset", request.validation_file, "validation_file")
        self._set("name", request.suffix or None, "suffix")
        self._set("training.seed", request.seed, "seed")
        self._add_hyperparameters(request.method.hyperparameters, f"method.{request.method.type}.hyperparameters")
        self._add_hyperparameters(request.hyperparameters, "hyperparameters")
        if self._method == "grpo":
            self._add_grader(request.method.reinforcement.grader)
        for integration in request.integrations:
            for name, value in integration.wandb:
                self._set(f"tracking.wandb.{name}", value, f"integrations.0.wandb.{name}")
        auto = self._add_defaults(idempotency_key)
        sent = events.storable({"model": request.model, "suffix": request.suffix or None})
        sent["grader"] = events.storable(without_keys(request.method.reinforcement.grader))
        warnings = request.method.reinforcement.warnings
        extras = Extras(metadata=request.metadata, auto_settings=auto, openai_request=sent, warnings=warnings)
        return parse(JobSpec, self._spec), extras

    def _add_model(self, actor: Membership) -> None:
        """A tuned model's name means going on from its weights."""
        name = self._request.model
        if (start := trained_id(name)) is not None:
            name = find_source(actor.team, start, "model").job.model.name
        self._set("start_from", start, "model")
        self._set("model", name, "model")

    def _add_hyperparameters(self, given: Hyperparameters, path: str) -> None:
        is_adapter = str(self._get("tuning.type")).lower() != "full"
        usual = usual_values(self._spec["model"], self._method, is_adapter=is_adapter)
        for name, value in given:
            if name not in SETTINGS or value == "auto":
                continue
            if name == "n_epochs" and self._get("training.max_steps"):
                message = "n_epochs has no effect with training.max_steps. Remove one of the two."
                raise FieldError(f"{path}.{name}", message)
            scaled = float(f"{value * usual[name]:.12g}") if name in usual else value
            if name == "compute_multiplier":
                scaled = max(2, round(scaled))  # It takes two replies to learn from a difference.
            self._set(SETTINGS[name], scaled, f"{path}.{name}")

    def _add_grader(self, grader: Json | None) -> None:
        if grader is not None:
            self._set("grpo.rewards", grader_rewards(grader, _GRADER), _GRADER)
        elif not (self._get("grpo.rewards") or self._get("grpo.environment")):
            raise FieldError(_GRADER, "Reinforcement needs a grader. Give one, or give grpo.rewards in extra_body.")

    def _add_defaults(self, idempotency_key: str) -> list[str]:
        """Returns what is left to the size of the data, beyond what is for any job."""
        # Every try of one call must come to the same spec.
        drawn = hashlib.sha256((idempotency_key or secrets.token_hex()).encode()).digest()
        defaults = {"training.seed": int.from_bytes(drawn[:4]) // 2, "training.keep_epochs": _KEPT_EPOCHS}
        if not (self._get("evaluation.dataset") or self._get("evaluation.steps")):
            defaults["evaluation.fraction"] = 0
        for setting, value in defaults.items():
            if self._get(setting) is None:
                self._set(setting, value, setting)
        is_open = self._get("evaluation.dataset") and self._get("evaluation.steps") is None
        return [auto_settings.EVALUATION_STEPS] if is_open else []

    def _get(self, setting: str) -> Any:
        value: Any = self._spec
        for name in setting.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def _set(self, setting: str, value: Any, parameter: str) -> None:
        if value is None:
            return
        if self._get(setting) not in (None, value):
            other = self._origins.get(setting, setting)
            raise FieldError(parameter, f"{parameter} and {other} set the same thing differently. Remove one of them.")
        *sections, name = setting.split(".")
        values = self._spec
        for section in sections:
            if not isinstance(values := values.setdefault(section, {}), dict):
                raise FieldError(".".join(sections), f"{'.'.join(sections)}: Give a group of settings.")
        values[name], self._origins[setting] = value, parameter

    def in_its_words(self, error: UserError) -> UserError:
        message, fields = error.message, {}
        for setting, text in error.fields.items():
            covering = (known for known in self._origins if f"{setting}.".startswith(f"{known}."))
            parameter = self._origins.get(next(covering, ""), setting)
            fields[parameter] = text
            if parameter != setting:
                message = re.sub(rf"(?<![\w.]){re.escape(setting)}: ", f"{parameter} (which sets {setting}): ", message)
        return UserError(message, code=error.code, fields=fields)
