"""What the flat files of openMind and LLaMA-Factory share, whether they train or export."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, model_validator

from tuneyard.cli.files.reading import Folder
from tuneyard.spec.base import Model, Settings, parse
from tuneyard.spec.errors import UserError
from tuneyard.spec.fields import Name

_MODEL_KEYS = {"model_id", "model_name_or_path"}
_MISSPELT = {"ovewrite_output_dir": "overwrite_output_dir"}

NO_EFFECT = {
    "template": "the model's own chat template is used",
    "trust_remote_code": "a repository's code never runs",
    "use_fast_tokenizer": "",
    "low_cpu_mem_usage": "",
    "device_map": "",
}


def _split(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


Names = Annotated[list[str], BeforeValidator(_split)]


class FlatFile(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    model_id: Name | None = None
    model_name_or_path: str | None = None
    cache_dir: Folder | None = None
    output_dir: Folder | None = None
    overwrite_output_dir: bool = False

    @model_validator(mode="after")
    def _names_one_model(self) -> Self:
        if self.model_id and self.model_name_or_path:
            raise ValueError("model_id and model_name_or_path both name the model. Remove one of them")
        return self

    @property
    def model(self) -> str | None:
        return self.model_id or self.model_name_or_path


def is_flat(settings: Mapping[str, Any], telltale_keys: Collection[str]) -> bool:
    return bool(settings.keys() & _MODEL_KEYS) or ("model" not in settings and bool(settings.keys() & {*telltale_keys}))


def parse_flat(
    kind: type[Model], settings: dict[str, Any], no_effect: Mapping[str, str], only: Mapping[str, Collection[Any]]
) -> tuple[Model, list[str]]:
    """With the warnings. `no_effect` gives a reason or none; `only` gives the values that mean what we do anyway."""
    given: dict[str, Any] = {}
    idle, warnings = [], []
    for written, value in settings.items():
        key = _MISSPELT.get(written, written)
        if key in given and given[key] != value:
            raise UserError(f"{key} is set twice, in two spellings. Keep one of them.")
        if key in kind.model_fields:
            given |= {} if value is None else {key: value}
        elif no_effect.get(key):
            warnings.append(f"{key} has no effect here: {no_effect[key]}.")
        elif key in no_effect or value is None or _as_in_yaml_1_1(value) in only.get(key, ()):
            idle.append(key)
        elif key in only:
            fix = f"Remove it, or set it to {_spelt(next(iter(only[key])))}."
            raise UserError(f"{key}: {_spelt(value)} would change the result, and Tuneyard does not have it. {fix}")
        elif _as_in_yaml_1_1(value) is False and key.startswith("use_"):
            idle.append(key)
        else:
            given[key] = value
    if idle:
        warnings.append(f"These have no effect here: {', '.join(idle)}.")
    try:
        return parse(kind, given), warnings
    except UserError as error:
        if given.keys() <= kind.model_fields.keys():
            raise
        cause = "A setting that Tuneyard does not know could change the result, so it is not passed over."
        raise UserError(f"{error.message} {cause} Correct it, or remove it.", fields=error.fields) from None


def _as_in_yaml_1_1(value: Any) -> Any:
    words = {"yes": True, "on": True, "no": False, "off": False}
    return words.get(value.lower(), value) if isinstance(value, str) else value


def _spelt(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else "null" if value is None else str(value)
