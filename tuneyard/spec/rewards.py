"""The rewards that a GRPO job can score its replies with."""

import json
import re
import warnings
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from tuneyard.common.errors import FieldError
from tuneyard.common.schema import Settings, parse, suggest
from tuneyard.spec.fields import ApiKey, Name
from tuneyard.spec.formulas import Formula

UNSANDBOXED_VARIABLE = "TUNEYARD_UNSANDBOXED_REWARDS"
PLACEHOLDER = re.compile(r"\{\{([^{}]*)\}\}")
TEMPLATE_CHARACTERS = 20_000

_STEPS = r"(?:\.[^.\[\]]+|\[-?[0-9]{1,9}\])*"
GRADER_PATH = re.compile(rf"(?:item(?=\.)|sample\.(?:output_json|output_tools|choices)){_STEPS}|sample\.output_text")
_PATH = re.compile(rf"(?:row(?=\.)|reply\.json){_STEPS}|reply\.(?:text|final|answer)|{GRADER_PATH.pattern}")
_PATH_CHARACTERS = 500
_MOST_PLACEHOLDERS = 16
_SCHEMA_CHARACTERS = 100_000
_JSON_DEPTH = 64


def read_object(value: Any, example: str, most_characters: int) -> dict[str, Any]:
    """A JSON object that can be stored and sent on, from a dict or from the text of a form."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        text.encode()
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"This is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"Give a JSON object, such as {example}")
    if len(text) > most_characters or is_deeper(value, _JSON_DEPTH):
        raise ValueError(f"Keep it within {most_characters:,} characters and {_JSON_DEPTH} levels")
    if r"\u0000" in text.replace(r"\\", ""):
        raise ValueError("It holds a NUL. Remove it")
    return json.loads(text)


def is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(is_deeper(item, levels - 1) for item in inner)


def placeholder_paths(template: str) -> list[str]:
    return [path.strip() for path in PLACEHOLDER.findall(template)]


def check_placeholders(template: str, allowed: re.Pattern[str], known: str) -> str:
    # Each may stand for a whole reply, and filling them in must not use up the memory.
    if len(paths := placeholder_paths(template)) > _MOST_PLACEHOLDERS:
        raise ValueError(f"Use at most {_MOST_PLACEHOLDERS} placeholders")
    for path in paths:
        if len(path) > _PATH_CHARACTERS or not allowed.fullmatch(path):
            raise ValueError(f"{{{{ {path[:80]} }}}} stands for nothing. Between the braces, write {known}")
    return template


def _check_template(template: str) -> str:
    return check_placeholders(template, _PATH, "row.COLUMN, reply.text, reply.final, reply.answer or reply.json.KEY")


def _check_formula(text: str) -> str:
    Formula(text)
    return text


def _check_function(name: str) -> str:
    if not name.isidentifier() or len(name) > 100:
        raise ValueError("Give the name of a function in the source, such as accuracy_reward")
    return name


Template = Annotated[str, Field(min_length=1, max_length=TEMPLATE_CHARACTERS), AfterValidator(_check_template)]
FormulaText = Annotated[str, Field(min_length=1, max_length=2000), AfterValidator(_check_formula)]
SimilarityMetric = Literal["fuzzy", "bleu", "gleu", "rouge_1", "rouge_2", "rouge_3", "rouge_4", "rouge_5", "rouge_l"]
SIMILARITY_METRICS: tuple[str, ...] = get_args(SimilarityMetric)


class BaseReward(Settings):
    type: str
    name: str | None = Field(None, max_length=64, pattern=r"^\w[\w .-]*$")
    """What its chart is called: letters, digits, spaces, dots and dashes. Default: its type."""
    weight: float = Field(1, ge=-1000, le=1000)
    """Its score is multiplied by this. With 0 it is only charted."""


class MathReward(BaseReward):
    """1 if the reply's final answer equals the row's `answer` as a number or a formula, else 0."""

    type: Literal["math"]


class Comparison(BaseReward):
    input: Template = "{{ reply.final }}"
    """What is compared: `{{ reply.text }}` is the whole reply, and `{{ reply.final }}` leaves out its reasoning."""
    reference: Template = "{{ row.answer }}"
    """What it is compared with: fixed text, a column such as `{{ row.answer }}`, or both."""
    ignore_case: bool = False
    """Take upper and lower case as equal."""


class TextCheck(Comparison):
    trim: bool = True
    """Leave out white space at the start and the end of both texts."""
    negate: bool = False
    """Give 1 where the check fails, and 0 where it holds."""


class ExactMatchReward(TextCheck):
    """1 if the reply's answer is the same text as the row's, else 0."""

    type: Literal["exact_match"]
    input: Template = "{{ reply.answer }}"
    """What is compared: `{{ reply.answer }}` is the boxed or stated answer, and `{{ reply.text }}` the whole reply."""


class ContainsReward(TextCheck):
    """1 if the reply contains the row's answer, or a text that you give, else 0."""

    type: Literal["contains"]


class SimilarityReward(Comparison):
    """From 0 to 1, by how alike the reply and the row's answer are."""

    type: Literal["similarity"]
    metric: SimilarityMetric = "fuzzy"
    """`fuzzy` compares characters, and the others compare words."""
    ignore_case: bool = True
    """Take upper and lower case as equal."""
    threshold: float | None = Field(None, gt=0, le=1)
    """Give 1 from this similarity up, and 0 below it. Default: give the similarity itself."""


class RegexReward(BaseReward):
    """1 if a regular expression matches the reply, else 0."""

    type: Literal["regex"]
    pattern: str = Field(min_length=1, max_length=10_000)
    """In Python's syntax. A dot also matches a line break."""
    input: Template = "{{ reply.text }}"
    """What is searched: `{{ reply.text }}` is the whole reply, and `{{ reply.final }}` leaves out its reasoning."""
    full_match: bool = False
    """The pattern must match all of the text, and not only a part."""
    ignore_case: bool = False
    """Take upper and lower case as equal."""


class FormatReward(BaseReward):
    """1 if the reply reasons between `<think>` and `</think>` and then answers, else 0."""

    type: Literal["format"]
    answer_tags: bool = False
    """The answer must also stand between `<answer>` and `</answer>`."""


with warnings.catch_warnings():
    # `schema` is the name that users expect, and it hides only a deprecated method of pydantic's.
    warnings.filterwarnings("ignore", 'Field name "schema"')

    class JsonSchemaReward(BaseReward):
        """1 if the reply, after any reasoning, is JSON that fits a schema, else 0."""

        type: Literal["json_schema"]
        schema: dict[str, Any] = Field({"type": "object"}, json_schema_extra={"multiline": True})  # type: ignore[assignment]
        """A JSON Schema. A `$ref` may point only inside it."""
        code_fence: bool = Field(False, title="Allow a code fence")
        """Also accept JSON inside a Markdown code block."""

        @field_validator("schema", mode="before")
        @classmethod
        def _read_schema(cls, value: Any) -> dict[str, Any]:
            return read_object(value, '{"type": "object", "required": ["city"]}', _SCHEMA_CHARACTERS)


class JsonFieldsReward(BaseReward):
    """The share of fields in which the reply's JSON equals the row's `answer`. A missing or extra one is wrong."""

    type: Literal["json_fields"]


class ToolCallsReward(BaseReward):
    """1 if the reply makes just the calls that the row's `answer` lists, each a `name` and `arguments`, else 0."""

    type: Literal["tool_calls"]
    arguments: bool = True
    """Compare the arguments too, and not only the tools' names."""


class LengthReward(BaseReward):
    """A penalty: 0 for a short reply, falling evenly to -1 for a long one or one that was cut off."""

    type: Literal["length"]
    free_tokens: int = Field(0, ge=0, le=131_072, title="No penalty up to, in tokens")
    """A reply of up to this many tokens scores 0."""
    max_tokens: int = Field(1024, ge=1, le=131_072, validate_default=True, title="Full penalty from, in tokens")
    """A reply of this many tokens or more scores -1."""

    @field_validator("max_tokens")
    @classmethod
    def _follows_the_free_tokens(cls, tokens: int, info: ValidationInfo) -> int:
        if tokens <= (free := info.data.get("free_tokens", 0)):
            raise ValueError(f"It is {tokens}, and must be more than free_tokens, which is {free}")
        return tokens


class PythonReward(BaseReward):
    """The number that your own function returns. It runs in a sandbox, with no network and none of the host's data."""

    type: Literal["python"]
    source: str = Field(
        min_length=1,
        max_length=300_000,
        examples=['def reward(reply, row):\n    return float(row["answer"] in reply)\n'],
        json_schema_extra={"multiline": True},
    )
    """Python that defines `reward(reply, row)`, on text and a dict. A function for TRL or verl works as it is."""
    function: Annotated[str, AfterValidator(_check_function)] = "reward"
    """Its name, where the source has several. `grade` is OpenAI's `grade(sample, item)`, whose exceptions score 0."""
    seconds: float = Field(5, ge=0.1, le=120, title="Time limit, in seconds")
    """Of CPU time, for one reply. A reply that takes longer is a scorer error."""


class CodeReward(BaseReward):
    """1 if the reply's Python passes all of the row's tests, in a sandbox. A crash or a time-out scores 0."""

    type: Literal["code"]
    seconds: int = Field(5, ge=1, le=120, title="Time limit, in seconds")
    """Of CPU time: for all of a row's asserts, or for each run of a whole program."""


class JudgeReward(BaseReward):
    """The score that a model gives the reply by your rubric. The model runs here, or on an OpenAI-style server."""

    type: Literal["judge"]
    rubric: Template = Field(
        examples=["Give 1 to a reply that is correct, polite and brief, and 0 to one that is none of those."],
        json_schema_extra={"multiline": True},
    )
    """The judge also sees the conversation and the reply. `{{ row.answer }}` shows it a column."""
    model: Name
    """A base model, a job, a checkpoint or an endpoint. With `url`, the model's name on that server."""
    url: str | None = Field(None, min_length=1, max_length=2000, title="Server's URL")
    """Such as https://api.example.com/v1. Prompts and replies are sent there."""
    api_key: ApiKey = Field(None, title="API key", exclude=True)
    """Stored encrypted and never shown. Default: the one that you last gave for this URL in this team."""
    min_score: float = Field(0, ge=-1e6, le=1e6, title="Lowest score")
    """Of the rubric's scale."""
    max_score: float = Field(1, ge=-1e6, le=1e6, title="Highest score")
    """A score outside the scale is a scorer error."""
    labels: dict[Name, Annotated[float, Field(ge=-1e6, le=1e6)]] | None = Field(None, min_length=2, max_length=50)
    """The judge chooses one of these in place of a number, such as `{"good": 1, "bad": 0}`."""
    temperature: float = Field(0, ge=0, le=2)
    """OpenAI's reasoning models take only 1."""
    max_tokens: int = Field(2048, ge=16, le=131_072, title="Longest answer, in tokens")
    """Of the judge's own answer, with any reasoning."""
    max_calls: int = Field(100_000, ge=1, le=100_000_000, title="Most calls")
    """For the whole job, which ends early with its result and its verdict rather than make more."""
    concurrency: int = Field(8, ge=1, le=64, title="Requests at a time")
    """To the server at `url`, from each GPU."""
    requests_per_minute: float | None = Field(None, ge=1, le=1_000_000)
    """From each GPU. Default: as many as that server takes. Its `Retry-After` is always obeyed."""

    @field_validator("labels", mode="before")
    @classmethod
    def _read_labels(cls, value: Any) -> Any:
        return None if value is None else read_object(value, '{"good": 1, "bad": 0}', TEMPLATE_CHARACTERS)

    @model_validator(mode="after")
    def _can_be_asked(self) -> Self:
        if self.max_score <= self.min_score:
            raise ValueError(f"max_score is {self.max_score:g}, and must be above min_score, {self.min_score:g}")
        if self.api_key and not self.url:
            raise ValueError("api_key is for a judge on another server. Give its url, or leave api_key out")
        return self

    @property
    def places_the_reply(self) -> bool:
        return any(path.startswith(("reply.", "sample.")) for path in placeholder_paths(self.rubric))


class EnvironmentReward(BaseReward):
    """What the environment's `get_reward` gives the episode. Work with an environment always has this reward."""

    type: Literal["environment"]


class FormulaReward(BaseReward):
    """A formula over the scores of the rewards before it. Give those weight 0, unless they are to count twice."""

    type: Literal["formula"]
    formula: FormulaText
    """Such as `math * (1 + format) / 2`. It may use + - * / ^, min, max, abs, floor, ceil, exp, sqrt and log."""


ReplyReward = (
    MathReward
    | ExactMatchReward
    | ContainsReward
    | RegexReward
    | FormatReward
    | JsonSchemaReward
    | JsonFieldsReward
    | ToolCallsReward
    | SimilarityReward
    | LengthReward
    | PythonReward
    | CodeReward
    | JudgeReward
    | EnvironmentReward
)
SandboxedReward = PythonReward | CodeReward
"""These run code that a user has sent."""
AnyReward = ReplyReward | FormulaReward
REWARD_TYPES: dict[str, type[BaseReward]] = {
    get_args(model.model_fields["type"].annotation)[0]: model for model in get_args(AnyReward)
}


def _as_its_type(value: Any) -> BaseReward:
    """Left to pydantic, an error's path would hold the type, as in `rewards.0.regex.pattern`."""
    if isinstance(value, BaseReward):
        return value
    kind = value.get("type") if isinstance(value, dict) else None
    if not isinstance(kind, str):
        raise ValueError(f"Give a reward with its type, such as {{type: math}}. Choose from: {', '.join(REWARD_TYPES)}")
    if kind not in REWARD_TYPES:
        raise ValueError(f"There is no reward of type {kind[:80]!a}. {suggest(kind[:80], REWARD_TYPES)}")
    return REWARD_TYPES[kind].model_validate(value)


Reward = Annotated[AnyReward, Field(discriminator="type"), BeforeValidator(_as_its_type)]


class _Listed(Settings):
    rewards: list[Reward]


def read_rewards(settings: list[dict[str, Any]]) -> list[Reward]:
    return parse(_Listed, {"rewards": settings}).rewards


def default_rewards() -> list[Reward]:
    return [MathReward(type="math")]


def judges_in(rewards: list[Reward]) -> list[JudgeReward]:
    return [reward for reward in rewards if isinstance(reward, JudgeReward)]


def plays_episodes(rewards: list[Reward] | None) -> bool:
    return any(isinstance(reward, EnvironmentReward) for reward in rewards or [])


def refuse_episodes(rewards: list[Reward] | None, path: str, cause: str) -> None:
    for place, reward in enumerate(rewards or []):
        if isinstance(reward, EnvironmentReward):
            raise FieldError(f"{path}.{place}", f"{cause} Remove the environment reward from {path}.")


def with_episodes_scored(settings: Any, name: str) -> Any:
    """As in TRL, an environment's own reward counts beside those that the settings list under `name`."""
    if not (isinstance(settings, dict) and settings.get("environment")):
        return settings
    if not isinstance(listed := settings.get(name) or [], list):
        return settings
    kinds = [one.get("type") if isinstance(one, dict) else getattr(one, "type", None) for one in listed]
    return settings if "environment" in kinds else settings | {name: [*listed, {"type": "environment"}]}


def reward_names(rewards: list[Reward]) -> list[str]:
    """What each is called in metrics and rollouts. No two are alike."""
    names = [reward.name or reward.type for reward in rewards]
    while len(set(names)) < len(names):
        names = [name if names.count(name) == 1 else f"{name}_{place + 1}" for place, name in enumerate(names)]
    return names
