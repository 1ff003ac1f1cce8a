"""Splits a conversation into what the model is given and what it should write, as text.

Nothing here relies on a template's generation markers. A reply's prompt is exactly what inference would send, and
its text is what the template adds to that prompt once the reply is in the conversation.
"""

import json
import re
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Collection, Iterator
from itertools import takewhile
from os.path import commonprefix
from typing import Any, NamedTuple

from tuneyard.data.rendering.chat_template import ChatTemplate, Messages, Options, Tools, texts_of
from tuneyard.data.rendering.findings import Finding, UnusableRowError, excerpt
from tuneyard.data.rendering.reasoning import END_THINK, Reasoning, reasoning_and_answer

_MARK = "tuneyard0reply0mark"
_MARKED_REPLY = {"role": "assistant", "content": _MARK}
_MARKED_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "look", "arguments": {"key": _MARK}}}],
}
_QUESTION = {"role": "user", "content": "Hello"}
_WINDOW = 4
_OPEN_TAG = re.compile(r"[<\[][^<>\[\]\s]*$")


class Reply(NamedTuple):
    prompt: str
    text: str
    stop_token: int
    continues: bool = False
    """The prompt goes on from the reply before, and `prompt` holds only its rest, from that reply's stop token on."""


class Setting(NamedTuple):
    """What a template is given beside the messages."""

    tools: Tools = None
    options: Options = None


class ReplyWriter:
    def __init__(
        self,
        template: ChatTemplate,
        reasoning: Reasoning,
        stop_tokens: dict[str, int],
        native_stop: str,
        separators: Collection[str],
    ) -> None:
        """`stop_tokens` holds what generation stops on, by spelling. At `separators`, text can be encoded in parts."""
        self._separating_stops = {token: text for text, token in stop_tokens.items() if text in separators}
        self.template, self._reasoning = template, reasoning
        self._stop_tokens = stop_tokens
        self._stop_pattern = re.compile("|".join(map(re.escape, sorted(stop_tokens, key=len, reverse=True))))
        self._ending = template.write([_QUESTION, _MARKED_REPLY]).partition(_MARK)[2]
        self._native_stop = native_stop
        self._stop_before_user = self._opening_stop(_MARKED_REPLY, _QUESTION)
        self._stop_before_result = self._opening_stop(_MARKED_CALL, {"role": "tool", "content": "Done"})
        self._needs_switch = reasoning.state_after(template.write([_QUESTION], as_prompt=True)) == "closed"

    def with_thinking(self, setting: Setting, replies: Messages, findings: list[Finding]) -> Setting:
        """A template that rules reasoning out by default is switched to thinking for replies that have some."""
        switch, options = self._reasoning.switch, setting.options or {}
        if not (self._needs_switch and switch) or switch in options:
            return setting
        if not any(is_trained(reply) and reasoning_and_answer(reply)[0] for reply in replies):
            return setting
        findings.append(Finding("thinking_on", switch))
        return Setting(setting.tools, options | {switch: True})

    def replies(
        self, messages: Messages, setting: Setting, first: int, findings: list[Finding], too_long: Callable[[str], bool]
    ) -> list[Reply]:
        """The replies to train, from `messages[first]` on. After a prompt that is `too_long`, some may be missing."""
        messages = self._prepared(messages, setting, findings)
        if first == 0 and messages and messages[0]["role"] == "assistant":
            findings.append(Finding("opening_reply"))
        places = [index for index in range(max(first, 1), len(messages)) if is_trained(messages[index])]
        if not places:
            raise UnusableRowError("nothing_to_learn", "every reply has `weight: 0` or no prompt before it")
        if len(places) > 2 * _WINDOW and (replies := self._by_window(messages, places, setting, findings)):
            return replies
        return self._in_turn(messages, places, setting, findings, too_long)

    def _in_turn(
        self,
        messages: Messages,
        places: list[int],
        setting: Setting,
        findings: list[Finding],
        too_long: Callable[[str], bool],
    ) -> list[Reply]:
        """Each reply costs a pass over all before it. So once a prompt is too long, only the last one is added."""
        replies: list[Reply] = []
        pending, checked, before, stop = deque(places), 0, "", None
        while pending:
            index = pending.popleft()
            prompt = self.template.write(messages[:index], *setting, as_prompt=True)
            _require_shown(messages[checked:index], prompt)
            reply = self._reply(prompt, messages[:index], messages[index], setting, findings)
            continues = bool(stop and prompt.startswith(before + stop))
            replies.append(reply._replace(prompt=prompt[len(before) :], continues=True) if continues else reply)
            checked, before, stop = index, prompt + reply.text, self._separating_stops.get(reply.stop_token)
            if len(pending) > 1 and too_long(prompt):
                checked = pending[-1]
                pending = deque([checked])
        return replies

    def _by_window(
        self, messages: Messages, places: list[int], setting: Setting, findings: list[Finding]
    ) -> list[Reply]:
        """A long conversation in linear time: a few replies at once, after only the turns that lead up to them.

        Empty unless the parts add up to the template's own prompt for the last reply.
        """
        system = list(takewhile(lambda message: message["role"] == "system", messages))
        asked = [index for index, message in enumerate(messages) if message["role"] == "user"]
        replies: list[Reply] = []
        found: list[Finding] = []
        for start in range(0, len(places) - 1, _WINDOW):
            # Each window opens with the last reply of the one before, to show what comes between the two.
            some = places[start : start + _WINDOW + 1]
            earlier = bisect_left(asked, some[0])
            question = asked[max(0, earlier - 1) : earlier]
            lead = [*system, *(messages[index] for index in question)] if start else messages[: some[0]]
            window, within = lead + messages[some[0] : some[-1] + 1], [len(lead) + index - some[0] for index in some]
            try:
                opening, *others = self._in_turn(window, within, setting, found, lambda prompt: False)
            except UnusableRowError:
                return []
            if not all(reply.continues for reply in others):
                return []
            replies += others if start else [opening, *others]
        whole = self.template.write(messages[: places[-1]], *setting, as_prompt=True)
        if "".join(reply.prompt + reply.text for reply in replies) != whole + replies[-1].text:
            return []
        findings += found
        return replies

    def prompt(self, messages: Messages, setting: Setting, findings: list[Finding]) -> str:
        messages = self._prepared(messages, setting, findings)
        prompt = self.template.write(messages, *setting, as_prompt=True)
        _require_shown(messages, prompt)
        return prompt

    def _prepared(self, messages: Messages, setting: Setting, findings: list[Finding]) -> Messages:
        findings += self.template.changes(messages, setting.tools)
        if not self.template.shows_parallel_calls and any(len(turn.get("tool_calls") or ()) > 1 for turn in messages):
            raise UnusableRowError("parallel_calls")
        return [self._reasoning.in_its_field(message) for message in messages]

    def _reply(
        self, prompt: str, history: Messages, message: dict[str, Any], setting: Setting, findings: list[Finding]
    ) -> Reply:
        reasoning, answer = reasoning_and_answer(message)
        state = self._reasoning.state_after(prompt)
        if state == "closed" and (reasoning or END_THINK in (message.get("content") or "")):
            if reasoning and self._reasoning.switch not in (setting.options or {}):
                raise UnusableRowError("text_lost", f"the reasoning {excerpt(reasoning)}")
            findings += [Finding("thinking_off", str(self._reasoning.switch))] if reasoning else []
            message = {key: value for key, value in message.items() if key != "reasoning_content"}
            reasoning, message["content"] = "", answer.lstrip("\n")
        whole = self.template.write([*history, message], *setting)
        turn = whole[len(prompt) :] if whole.startswith(prompt) else self._turn_alone(message, setting)
        calls = message.get("tool_calls") or []
        text, stop = self._without_ending(turn)
        stop = stop or (self._stop_before_result if calls else self._stop_before_user)
        if stop is None:
            # LoRA leaves embeddings frozen, so a base model could never learn to write an untrained token.
            stop = self._native_stop
            findings.append(Finding("native_stop", stop))
        text = self._with_reasoning(state, text, reasoning, findings)
        for call in calls:
            function = call["function"]
            if not all(_appears(part, text) for part in (function["name"], *strings_in(function.get("arguments")))):
                raise UnusableRowError("text_lost", f"the call of {excerpt(function['name'])}")
        if not _appears(answer, text):
            if not calls:
                raise UnusableRowError("text_lost", f"the reply {excerpt(answer)}")
            findings.append(Finding("text_beside_call"))
        return Reply(prompt, text, self._stop_tokens[stop])

    def _turn_alone(self, message: dict[str, Any], setting: Setting) -> str:
        """For a template whose prompt is not how it writes the same history once the reply is there."""
        lead = self._reasoning.without_block(self.template.write([_QUESTION], *setting, as_prompt=True))
        whole = self.template.write([_QUESTION, message], *setting)
        if not whole.startswith(lead):
            lead = self.template.write([_QUESTION, _MARKED_REPLY], *setting).rpartition(_MARK)[0]
        shared = commonprefix([lead, whole])  # noqa: RUF071 (these are not paths)
        return whole[len(shared if shared == lead else _OPEN_TAG.sub("", shared)) :]

    def _with_reasoning(self, state: str | None, text: str, reasoning: str, findings: list[Finding]) -> str:
        """Goes on from the block that the prompt opened or closed, and puts back reasoning that the template drops."""
        marks = self._reasoning
        opening, closing = marks.opening.strip(), marks.closing.strip()
        if state and text.lstrip().startswith(opening):
            text = text.lstrip().removeprefix(opening).lstrip("\n")
        if state == "closed":
            return text.lstrip().removeprefix(closing).lstrip("\n") if text.lstrip().startswith(closing) else text
        if not state and not reasoning:
            return text
        thought, closed, answer = text.partition(closing)
        if closed and _appears(reasoning, thought):
            return text
        if closed and thought.strip() not in ("", opening):
            raise UnusableRowError("text_lost", f"the reasoning {excerpt(reasoning)}")
        if not marks.is_native:
            findings.append(Finding("reasoning_as_text"))
        return f"{'' if state else marks.opening}{reasoning}{marks.closing}{(answer if closed else text).lstrip()}"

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
            ending = self.template.write([_QUESTION, reply]).partition(_MARK)[2]
            continued = self.template.write([_QUESTION, reply, following], as_prompt=True).partition(_MARK)[2]
        except UnusableRowError:
            return None
        stop = self._stop_pattern.match(continued.removeprefix(ending).lstrip())
        return stop[0] if stop and continued.startswith(ending) else None


def is_trained(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _require_shown(messages: Messages, prompt: str) -> None:
    for message in messages:
        for text in texts_of(message) if message["role"] != "assistant" else ():
            if not _appears(text, prompt):
                raise UnusableRowError("text_lost", f"the {message['role']} message {excerpt(text)}")


def _appears(part: str, text: str) -> bool:
    """Templates trim text, and some write it as a JSON or a Python string."""
    part = part.strip()
    if part in text:
        return True
    python = part.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n").replace("\r", "\\r")
    return python in text or any(json.dumps(part, ensure_ascii=escaped)[1:-1] in text for escaped in (False, True))


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)
