"""The job form's controls, and the JobSpec that their values make."""

from dataclasses import dataclass
from typing import Any

from django.http import QueryDict

from tuneyard.common.errors import FieldError
from tuneyard.common.schema import Settings, parse
from tuneyard.frontend.settings_form import Control, as_default, as_list, controls, nested, plain
from tuneyard.jobs.submit.model_templates import find_template, model_defaults
from tuneyard.spec.environment import Environment
from tuneyard.spec.job import Evaluation, JobSpec, Resources, Training, Tuning
from tuneyard.spec.methods import METHOD_SECTIONS
from tuneyard.spec.rewards import REWARD_TYPES, BaseReward, Reward
from tuneyard.spec.tracking import Mlflow, Swanlab, Wandb

VERBATIM = ("source", "pattern", "input", "reference", "rubric")
"""The settings of rewards in which white space counts."""
_TRACKER_SETTINGS: dict[str, type[Settings]] = {"wandb": Wandb, "swanlab": Swanlab, "mlflow": Mlflow}


@dataclass(frozen=True)
class Group:
    title: str
    controls: list[Control]
    when: str = ""

    @property
    def is_filled(self) -> bool:
        return any(control.value for control in self.controls)


@dataclass(frozen=True)
class RewardCard:
    path: str
    type: str
    about: str
    common_controls: list[Control]
    own_controls: list[Control]


@dataclass(frozen=True)
class RewardList:
    path: str
    cards: list[RewardCard]
    new_cards: list[RewardCard]


def groups(settings: dict[str, Any]) -> list[Group]:
    """The hyperparameters' controls, filled in from a part of a JobSpec."""

    def of(model: type[Settings], section: str, *without: str, **when: str) -> list[Control]:
        return controls(model, section, without=without, values=settings.get(section), when=when)

    for_images = [
        *controls(Training, "training", only=["image_size"], values=settings.get("training")),
        *controls(Tuning, "tuning", only=["train_vision"], values=settings.get("tuning")),
    ]
    return [
        *(
            Group(name.upper(), of(section, name, "rewards", "environment"), when=f"method={name}")
            for name, section in METHOD_SECTIONS.items()
        ),
        Group("LoRA", of(Tuning, "tuning", "type", "train_vision", dropout="method=sft"), when="tuning.type!=full"),
        Group("Training", of(Training, "training", "image_size")),
        Group("Images", for_images),
        Group("Evaluation", of(Evaluation, "evaluation", "dataset", "metrics", sample_tokens="method!=grpo")),
    ]


def tracker_controls(name: str, values: dict[str, Any] | None) -> list[Control]:
    return controls(_TRACKER_SETTINGS[name], f"tracking.{name}", values=values)


def environment_group(path: str, values: dict[str, Any] | None) -> Group:
    return Group("Environment", controls(Environment, path, values=values))


def sharing_controls(chosen: QueryDict, *, has_networks: bool) -> list[Control]:
    """How several GPUs share the work, and how the job shares the fleet."""
    machines = ["machines"] if has_networks or chosen.get("resources.machines") else []
    several = "|".join(f"resources.{name}!=1," for name in ["gpus", *machines])
    when = {"strategy": several, "offload": f"{several} resources.strategy=,zero1,zero2"}
    shown, values = [*machines, *when, "priority", "preemptible", "max_hours"], nested(chosen, ["resources"])
    return controls(Resources, "resources", only=shown, values=values.get("resources"), when=when)


def reward_list(path: str, rewards: list[Reward], *, with_episodes: bool = True) -> RewardList:
    offered = [kind for kind in REWARD_TYPES if with_episodes or kind != "environment"]
    cards = [_reward_card(f"{path}.{place}", reward) for place, reward in enumerate(rewards)]
    return RewardList(path, cards, [_reward_card(f"{path}.new", kind) for kind in offered])


def _reward_card(path: str, reward: BaseReward | str) -> RewardCard:
    """For a reward that is there, or for a new one of a type."""
    kind, values = (reward, {}) if isinstance(reward, str) else (reward.type, reward.model_dump(exclude_defaults=True))
    model = REWARD_TYPES[kind]
    common = controls(BaseReward, path, without=["type"], values=values)
    own = controls(model, path, without=BaseReward.model_fields, values=values)
    return RewardCard(path, kind, plain(model.__doc__), common, own)


def _given(posted: QueryDict, *sections: str) -> dict[str, Any]:
    return nested(posted, sections, verbatim=VERBATIM)


def scoring_from(posted: QueryDict) -> dict[str, Any]:
    """GRPO's rewards and environment as they were typed, and not validated."""
    grpo = _given(posted, "grpo").get("grpo", {})
    if not (scoring := {name: grpo[name] for name in ("rewards", "environment") if name in grpo}):
        raise FieldError("grpo.rewards", "Add at least one reward.")
    return scoring


def _model_from(posted: QueryDict) -> str:
    return posted.get("model") or posted.get("other_model", "").strip()


def spec_from(posted: QueryDict) -> JobSpec:
    given = _given(posted, *(name for name in JobSpec.model_fields if name != "tracking"))
    given["datasets"], given["model"] = posted.getlist("datasets"), _model_from(posted)
    if not given["datasets"]:
        raise FieldError("datasets", "Add a file, an example or a dataset to train on.", code="incomplete")
    if not given["model"]:
        raise FieldError("other_model", "Type the model's Hugging Face id.", code="incomplete")
    if given.get("method") == "grpo":
        scoring_from(posted)
    if posted.get("no_metrics"):
        given.setdefault("evaluation", {})["metrics"] = []
    if (modules := posted.get("tuning.target_modules", "").strip()) not in ("", "all", "auto"):
        given["tuning"]["target_modules"] = modules.replace(",", " ").split()
    for name in posted.getlist("trackers"):
        tracker = _given(posted, "tracking").get("tracking", {}).get(name, {})
        if "tags" in tracker:
            tracker["tags"] = as_list(tracker["tags"])
        given.setdefault("tracking", {})[name] = tracker
    return parse(JobSpec, given)


def defaults_for(chosen: QueryDict, start: JobSpec | None) -> dict[str, str]:
    """What each empty control stands for, which depends on the model, the method, the tuning and the GPUs."""
    given = _given(chosen, "method", "tuning", "resources")
    if start and start.tuning.is_adapter:
        given["tuning"] = given.get("tuning", {}) | start.tuning.model_dump(exclude={"type", "dropout"})
    spec = parse(JobSpec, {"model": "any", "datasets": ["any"]} | given)
    method, gpus = spec.method or "sft", spec.resources.gpus
    template = find_template(model := _model_from(chosen))
    size, cards = template.parameters if template else 0, 1 if gpus == "all" else gpus
    usual = model_defaults(model, size, method, gpus=cards * spec.resources.machines, is_adapter=spec.tuning.is_adapter)
    resolved = spec.resolved(method, usual).model_dump()
    defaults = {}
    for control in (control for group in groups({}) for control in group.controls):
        section, name = control.name.split(".")
        if resolved[section] and control.name not in chosen:
            defaults[control.name] = as_default(resolved[section][name])
    if "training.max_tokens" in defaults:
        defaults["training.max_tokens"] = "what fits"
    defaults["training.epochs"] = defaults["training.image_size"] = "by the data"
    if template is None:
        defaults["training.learning_rate"] = "by the model's size"
    if method != "grpo":
        defaults["training.batch_size"] = f"up to {defaults['training.batch_size']}"
    if gpus == "all" and template:
        defaults["training.batch_size"] += " for each GPU"
    return defaults
