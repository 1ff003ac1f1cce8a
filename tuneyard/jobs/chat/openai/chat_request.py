"""The body of a chat completion."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from tuneyard.common.errors import FieldError
from tuneyard.common.schema import Message
from tuneyard.data.chat.grammar import Constraint, Schema, require_enforceable
from tuneyard.jobs.chat.completions import ChatRequest
from tuneyard.jobs.chat.images import RequestImages
from tuneyard.jobs.chat.openai.sampling_request import Lacking, SamplingBody
from tuneyard.spec.fields import one_message
from tuneyard.spec.template_options import TemplateOptions

_AN_OBJECT = {"type": "object"}
_TOOL_CHOICES = 'Give "auto", "none", "required", or {"type": "function", "function": {"name": NAME}}'
_CONTENT = "Give text, or a list of parts"
_LACKING: Lacking = {
    "audio": ([], "Replies are text."),
    "function_call": ([], "Use tools."),
    "functions": ([[]], "Use tools."),
    "modalities": ([["text"]], "Replies are text."),
    "moderation": ([], "Leave it out."),
    "reasoning_effort": ([], "Give the template's own option in chat_template_kwargs."),
    "verbosity": (["medium"], "Ask for the length in the messages."),
    "web_search_options": ([], "Leave it out."),
}


class ChatMessage(Message):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | list[dict[str, str]] | None, one_message(_CONTENT)] = None
    """With images, a list of `text` and `url`."""
    refusal: str | None = None
    reasoning_content: str | None = None
    name: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    function_call: None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        parts = list(map(_read_part, content))
        return parts if any("url" in part for part in parts) else "".join(part["text"] for part in parts)

    @field_validator("function_call", mode="before")
    @classmethod
    def _refuse_function_call(cls, call: Any) -> None:
        if call is not None:
            raise ValueError("This is not supported. Use tool_calls")

    def with_images(self, images: RequestImages, field: str) -> dict[str, Any]:
        """Moves its images to `images`, and names them by their hashes."""
        message = self.model_dump(exclude_none=True)
        if isinstance(self.content, list):
            if self.role == "assistant":
                raise FieldError(field, "A model writes only text. Move the image to a message of the user.")
            message["content"] = [
                images.from_url(part["url"], f"{field}.{place}") if "url" in part else {"type": "text"} | part
                for place, part in enumerate(self.content)
            ]
        return message


def _read_part(part: Any) -> dict[str, str]:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return {"text": text}
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return {"url": url}
        case {"type": "image_url"}:
            raise ValueError('Write an image as {"type": "image_url", "image_url": {"url": "data:…"}}')
        case {"type": kind} if kind not in ("text", "refusal"):
            raise ValueError(f"A part of type '{kind}' is not supported. Send text and image_url parts")
    raise ValueError('Write each part as {"type": "text", "text": "…"}')


class Tool(Message):
    type: Literal["function"]
    function: dict[str, Any]


class Named(Message):
    name: str


class NamedTool(Message):
    type: Literal["function"]
    function: Named


class JsonSchema(Message):
    schema_: Schema = Field({}, alias="schema")


class ResponseFormat(Message):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


class ChatBody(SamplingBody):
    lacking = _LACKING

    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[Tool] = []
    tool_choice: Annotated[Literal["auto", "none", "required"] | NamedTool, one_message(_TOOL_CHOICES)] = "auto"
    response_format: ResponseFormat = ResponseFormat()
    parallel_tool_calls: bool = True
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**31)
    max_tokens: int | None = Field(None, ge=1, lt=2**31)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    chat_template_kwargs: TemplateOptions | None = None

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", "top_logprobs needs logprobs. Set logprobs to true.")
        if self.max_tokens and self.max_completion_tokens not in (None, self.max_tokens):
            raise FieldError("max_tokens", "max_tokens and max_completion_tokens differ. Give only one.")
        return self

    def as_request(self) -> ChatRequest:
        sample = self.sample(self.max_completion_tokens or self.max_tokens, self.top_logprobs)
        images = RequestImages()
        messages = [one.with_images(images, f"messages.{place}.content") for place, one in enumerate(self.messages)]
        sample.images = images.files
        tools = None if self.tool_choice == "none" else [tool.model_dump() for tool in self.tools]
        return ChatRequest(
            messages, sample, tools, self.stop, self.logprobs, self.chat_template_kwargs, self._constraint()
        )

    def _constraint(self) -> Constraint | None:
        answer, must_call = self._answer_schema(), self.tool_choice not in ("auto", "none")
        allowed = {} if self.tool_choice == "none" else dict(enumerate(tool.function for tool in self.tools))
        if isinstance(chosen := self.tool_choice, NamedTool):
            allowed = {place: tool for place, tool in allowed.items() if tool.get("name") == chosen.function.name}
        if must_call and not allowed:
            raise FieldError("tool_choice", "tool_choice asks for a call, and tools has no such tool. Add it there.")
        if answer is None and not must_call and not any(tool.get("strict") for tool in allowed.values()):
            return None
        arguments = {str(tool.get("name")): _arguments(tool, place, must_call) for place, tool in allowed.items()}
        return Constraint(answer, arguments, must_call, self.parallel_tool_calls and not isinstance(chosen, NamedTool))

    def _answer_schema(self) -> Schema | None:
        asked = self.response_format
        if asked.type != "json_schema":
            return None if asked.type == "text" else _AN_OBJECT
        if asked.json_schema is None:
            raise FieldError("response_format", 'Give the schema as "json_schema": {"name": NAME, "schema": {…}}.')
        require_enforceable(asked.json_schema.schema_, "response_format")
        return asked.json_schema.schema_


def _arguments(function: dict[str, Any], place: int, must_call: bool) -> Schema:
    """A tool that is neither strict nor forced takes any object, so that its schema cannot refuse the request."""
    if not (must_call or function.get("strict")):
        return _AN_OBJECT
    if not isinstance(given := function.get("parameters") or {"additionalProperties": False}, dict):
        raise FieldError(f"tools.{place}.function.parameters", "Give the parameters as a JSON schema.")
    require_enforceable(schema := given | _AN_OBJECT, f"tools.{place}.function.parameters")
    return schema
