"""Splits a conversation into what the model is given and what it should write, as text.

Nothing here relies on a template's generation markers. A reply's prompt is exactly what inference would send, and
its text is what the template adds to that prompt once the reply is in the conversation.
"""

import json
import re
from collections import deque
from collections.abc import Callable, Iterator
from os.path import commonprefix
from typing import Any, NamedTuple

from tuneyard.data.chat_template import ChatTemplate, Messages, Tools
from tuneyard.data.findings import Finding, UnusableRowError, excerpt

_MARK = "tuneyard0reply0mark"
_MARKED_REPLY = {"role": "assistant", "content": _MARK}
_REASONING_MARK = "tuneyard0reasoning0mark"
_MARKED_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "look", "arguments": {"key": _MARK}}}],
}
_QUESTION = {"role": "user", "content": "Hello"}
_OPEN_TAG = re.compile(r"[<\[][^<>\[\]\s]*$")
THINK, END_THINK = "<think>", "</think>"


class Reply(NamedTuple):
    prompt: str
    text: str
    stop_token: int


class ReplyWriter:
    def __init__(self, template: ChatTemplate, stop_tokens: dict[str, int], native_stop: str) -> None:
        """`stop_tokens` holds what generation stops on, by spelling."""
        self._template = template
        self._stop_tokens = stop_tokens
        self._stop_pattern = re.compile("|".join(map(re.escape, sorted(stop_tokens, key=len, reverse=True))))
        self._ending = template.write([_QUESTION, _MARKED_REPLY]).partition(_MARK)[2]
        self._native_stop = native_stop
        self._stop_before_user = self._opening_stop(_MARKED_REPLY, _QUESTION)
        self._stop_before_result = self._opening_stop(_MARKED_CALL, {"role": "tool", "content": "Done"})
        thinking = template.write([_QUESTION, _MARKED_REPLY | {"reasoning_content": _REASONING_MARK}])
        self._writes_think_tags = END_THINK in thinking.partition(_REASONING_MARK)[2]

    def replies(
        self, messages: Messages, tools: Tools, first: int, findings: list[Finding], too_long: Callable[[str], bool]
    ) -> list[Reply]:
        """The replies to train, from `messages[first]` on.

        Each costs a pass over all before it. So once a prompt is `too_long` to train after, only the last reply is
        added, which gives the row its length.
        """
        findings += self._template.changes(messages, tools)
        if first == 0 and messages and messages[0]["role"] == "assistant":
            findings.append(Finding("opening_reply"))
        pending = deque(index for index in range(max(first, 1), len(messages)) if is_trained(messages[index]))
        if not pending:
            raise UnusableRowError("nothing_to_learn", "every reply has `weight: 0` or no prompt before it")
        replies = []
        checked = 0
        while pending:
            index = pending.popleft()
            prompt = self._template.write(messages[:index], tools, as_prompt=True)
            _require_shown(messages[checked:index], prompt)
            checked = index
            replies.append(self._reply(prompt, messages[:index], messages[index], tools, findings))
            if len(pending) > 1 and too_long(prompt):
                checked = pending[-1]
                pending = deque([checked])
        return replies

    def prompt(self, messages: Messages, tools: Tools, findings: list[Finding]) -> str:
        findings += self._template.changes(messages, tools)
        prompt = self._template.write(messages, tools, as_prompt=True)
        _require_shown(messages, prompt)
        return prompt

    def _reply(
        self, prompt: str, history: Messages, message: dict[str, Any], tools: Tools, findings: list[Finding]
    ) -> Reply:
        reasoning, answer = _reasoning_and_answer(message)
        # Some templates that have a place for reasoning would put an empty one in front of the reply's own tags.
        if self._writes_think_tags and (message.get("content") or "").lstrip().startswith(THINK):
            message = message | {"reasoning_content": reasoning, "content": answer.lstrip("\n")}
        whole = self._template.write([*history, message], tools)
        turn = whole[len(prompt) :] if whole.startswith(prompt) else self._last_turn(whole, history, tools)
        calls = message.get("tool_calls") or []
        text, stop = self._without_ending(turn)
        stop = stop or (self._stop_before_result if calls else self._stop_before_user)
        if stop is None:
            # LoRA leaves embeddings frozen, so a base model could never learn to write an untrained token.
            stop = self._native_stop
            findings.append(Finding("native_stop", stop))
        text = _with_reasoning(prompt, text, reasoning, findings)
        for call in calls:
            function = call["function"]
            if not all(_appears(part, text) for part in (function["name"], *strings_in(function.get("arguments")))):
                raise UnusableRowError("text_lost", f"the call of {excerpt(function['name'])}")
        if not _appears(answer, text):
            if not calls:
                raise UnusableRowError("text_lost", f"the reply {excerpt(answer)}")
            findings.append(Finding("text_beside_call"))
        return Reply(prompt, text, self._stop_tokens[stop])

    def _last_turn(self, whole: str, history: Messages, tools: Tools) -> str:
        """For a template whose prompt is not how it writes the same history once the reply is there."""
        lead = self._template.write([*history, _MARKED_REPLY], tools).rpartition(_MARK)[0]
        shared = commonprefix([lead, whole])  # noqa: RUF071 (these are not paths)
        if shared != lead:
            shared = _OPEN_TAG.sub("", shared)
        return whole[len(shared) :]

    def _without_ending(self, turn: str) -> tuple[str, str | None]:
        # The text itself may spell a stop token, so the search starts at the template's own ending.
        if turn.endswith(self._ending):
            end = len(turn) - len(self._ending)
            stop = self._stop_pattern.search(turn, end)
        else:
            end = len(turn.rstrip())
            stop = max(self._stop_pattern.finditer(turn), key=re.Match.start, default=None)
        return (turn[: stop.start()], stop[0]) if stop else (turn[:end], None)

    def _opening_stop(self, reply: dict[str, Any], following: dict[str, Any]) -> str | None:
        """GLM's template ends a reply with nothing, and the model stops on the token that opens the next turn."""
        try:
            ending = self._template.write([_QUESTION, reply]).partition(_MARK)[2]
            continued = self._template.write([_QUESTION, reply, following], as_prompt=True).partition(_MARK)[2]
        except UnusableRowError:
            return None
        stop = self._stop_pattern.match(continued.removeprefix(ending).lstrip())
        return stop[0] if stop and continued.startswith(ending) else None


def is_trained(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _reasoning_and_answer(message: dict[str, Any]) -> tuple[str, str]:
    content = message.get("content") or ""
    if message.get("reasoning_content") or END_THINK not in content:
        return (message.get("reasoning_content") or "").strip(), content
    reasoning, _, answer = content.partition(END_THINK)
    return reasoning.strip().removeprefix(THINK).strip(), answer


def _with_reasoning(prompt: str, text: str, reasoning: str, findings: list[Finding]) -> str:
    """Puts back reasoning that the template dropped, and closes a <think> that the prompt opened."""
    opened = prompt[-64:].rstrip().endswith(THINK)
    if opened and text.lstrip().startswith(THINK):
        text = text.lstrip().removeprefix(THINK).lstrip("\n")
    thought, closed, _ = text.partition(END_THINK)
    if not _appears(reasoning, thought):
        if closed:
            raise UnusableRowError("text_lost", f"the reasoning {excerpt(reasoning)}")
        findings.append(Finding("reasoning_as_text"))
    elif closed or not opened:
        return text
    opening = "" if opened else f"{THINK}\n"
    return f"{opening}{reasoning}\n{END_THINK}\n\n{text.lstrip()}"


def _require_shown(messages: Messages, prompt: str) -> None:
    for message in messages:
        if message["role"] != "assistant" and not _appears(message.get("content") or "", prompt):
            raise UnusableRowError("text_lost", f"the {message['role']} message {excerpt(message['content'])}")


def _appears(part: str, text: str) -> bool:
    """Templates trim text, and some write it as a JSON string."""
    part = part.strip()
    return part in text or any(json.dumps(part, ensure_ascii=escaped)[1:-1] in text for escaped in (False, True))


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)
