"""What rendering can find in a row. Token files store the kind, and the words are chosen when it is shown."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from tuneyard.common.errors import UserError
from tuneyard.data.reading.problems import quote


@dataclass(frozen=True)
class Kind:
    level: Literal["warning", "notice"]
    """A warning is listed by line. A notice is given once, with the number of rows."""
    message: str
    summary: str = ""
    """Completes "N rows are …"."""


NO_VISION = (
    "Tuneyard cannot show images to this model. Choose SmolVLM, Idefics3, Qwen2-VL, Qwen2.5-VL, Qwen3-VL, Qwen3.5, "
    "or a Gemma 3 of 4B or more."
)

KINDS = {
    "template_refused": Kind(
        "warning",
        "Left out: the model's chat template refuses this row ({detail}). Change the row, or choose another model.",
        "left out because the chat template refuses them",
    ),
    "text_lost": Kind(
        "warning",
        "Left out: the model's chat template drops or changes {detail}. Change the row, or choose another model.",
        "left out because the chat template drops part of them",
    ),
    "parallel_calls": Kind(
        "warning",
        "Left out: the model's chat template writes one tool call in a reply, and this row has a reply with several. "
        "Give each call a reply and a result of its own, or choose another model.",
        "left out because the chat template writes only one of a reply's tool calls",
    ),
    "thinking_off": Kind(
        "warning",
        "The reply's reasoning is not trained, since the template option {detail} is off. Turn it on to train that.",
        "trained without their reasoning, since thinking is off",
    ),
    "no_vision": Kind(
        "warning",
        f"Left out: the row has an image, and {NO_VISION}",
        "left out because they have images",
    ),
    "image_shape": Kind(
        "warning",
        "Left out: an image of {detail} is too narrow for this model. Crop it, or give it a margin.",
        "left out because an image is too narrow",
    ),
    "image_token": Kind(
        "warning",
        "Left out: the text spells {detail}, which this model takes for one more image. Remove that text.",
        "left out because their text spells the token for an image",
    ),
    "nothing_to_learn": Kind(
        "warning",
        "Left out: there is nothing to learn, because {detail}.",
        "left out with nothing to learn",
    ),
    "unknown_token": Kind(
        "warning",
        "Left out: the tokenizer makes the token {detail}, which the model has no embedding for. Remove that text.",
        "left out for a token that the model has no embedding for",
    ),
    "too_long": Kind(
        "warning",
        "Left out: the row is too long ({detail}), and a cut one would teach something else. "
        "Shorten it, or allow longer rows.",
        "left out because they are too long",
    ),
    "pair_equal": Kind(
        "warning",
        "Left out: the chosen and the rejected reply are the same tokens, so there is no preference to learn. "
        "Change one, or remove the pair.",
        "left out because their two replies are the same",
    ),
    "pair_split": Kind(
        "warning",
        "Left out: the prompt is followed by several replies, and the model's chat template rewrites the earlier ones, "
        "so they cannot be scored as one sequence. Give one reply, or choose another model.",
        "left out because several replies cannot be scored as one sequence",
    ),
    "unscorable": Kind("warning", "Left out: {detail}", "left out because the rewards cannot score replies to them"),
    "special_token": Kind(
        "warning",
        "The text spells {detail}, which the model reads as a control token and not as text. "
        "Remove it unless that is meant: the template adds its own.",
        "affected by a control token in their text",
    ),
    "unknown_characters": Kind(
        "warning",
        "The tokenizer does not know some characters of this row, and reads them as {detail}. "
        "Choose a model made for this language.",
        "written with characters that the tokenizer does not know",
    ),
    "text_beside_call": Kind(
        "warning",
        "The model's chat template writes a tool call without the text beside it, so only the call is learned. "
        "Put the text in a reply of its own, or choose another model.",
        "trained without the text beside a tool call",
    ),
    "system_as_user": Kind(
        "notice", "The model's chat template has no system turn, so the system text opens the user's turn in {rows}."
    ),
    "late_system_as_user": Kind(
        "notice",
        "The model's chat template takes a system turn only at the start, so later ones are the user's in {rows}.",
    ),
    "join_user_turns": Kind(
        "notice", "The model's chat template needs turns to alternate, so user turns in a row are joined in {rows}."
    ),
    "tools_as_text": Kind(
        "notice",
        "The model's chat template cannot show tools, so tools, calls and results are written as text in {rows}.",
    ),
    "list_tools": Kind(
        "notice", "The model's chat template does not list tools, so they are added to the system text in {rows}."
    ),
    "thinking_on": Kind(
        "notice", "Replies have reasoning, so the template option {detail}, off by default, is on in {rows}."
    ),
    "number_tool_calls": Kind(
        "notice", "The model's chat template needs ids of its own form, so tool calls are renumbered in {rows}."
    ),
    "plain_template": Kind(
        "notice",
        "The model has no chat template that shows text messages, so a plain one (User: … Assistant: …) "
        "is used for {rows} and saved with the result.",
    ),
    "native_stop": Kind(
        "notice",
        "The model does not stop on its chat template's end-of-turn token, so replies end with {detail} in {rows}.",
    ),
    "reasoning_as_text": Kind(
        "notice", "The model's chat template drops reasoning, so it is trained between <think> tags in {rows}."
    ),
    "opening_reply": Kind(
        "notice", "A reply that opens a conversation has no prompt, so it is context and not trained in {rows}."
    ),
    "piece": Kind(
        "notice", "Long text is split into pieces, with nothing lost. The further pieces count as rows: {rows}."
    ),
    "split": Kind(
        "notice",
        "The model reads earlier replies differently from how it writes them (without reasoning, for example), "
        "so later replies get a sequence of their own in {rows}.",
    ),
}


class Finding(NamedTuple):
    kind: str
    detail: str = ""

    @property
    def level(self) -> Literal["warning", "notice"]:
        return KINDS[self.kind].level

    def message(self, rows: str = "this row") -> str:
        return KINDS[self.kind].message.format(detail=self.detail, rows=rows)


class UnusableRowError(UserError):
    code = "row_unusable"

    def __init__(self, kind: str, detail: str = "") -> None:
        self.finding = Finding(kind, detail)
        super().__init__(self.finding.message())


def excerpt(text: str, characters: int = 60) -> str:
    """The start of a text, on one line."""
    return quote(" ".join(text[: 4 * characters].split()), characters)
