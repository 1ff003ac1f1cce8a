"""A chat completion as OpenAI writes it, whole or in chunks."""

import json
import time

from tuneyard.common.schema import Json
from tuneyard.data.chat.reader import Piece
from tuneyard.jobs.chat.completions import Chat, Delta, TokenLogprob
from tuneyard.jobs.chat.openai.chat_request import ChatBody
from tuneyard.platform.tokens import new_id


class ChatWriter:
    def __init__(self, body: ChatBody, chat: Chat) -> None:
        self._body, self._chat = body, chat
        self._head = {"id": new_id("chatcmpl").replace("_", "-"), "created": int(time.time()), "model": body.model}

    def whole(self, deltas: list[Delta]) -> Json:
        by_reply: list[list[Delta]] = [[] for _ in range(self._body.n)]
        for delta in deltas:
            by_reply[delta.reply].append(delta)
        choices = [self._choice(reply) for reply in by_reply]
        return self._head | {"object": "chat.completion", "choices": choices, "usage": self._usage()}

    def first_chunks(self) -> list[Json]:
        return [self._chunk(reply, {"role": "assistant", "content": ""}) for reply in range(self._body.n)]

    def chunks(self, delta: Delta) -> list[Json]:
        reply, piece, token_logprobs = delta
        calls = [call | {"index": index} for index, call in enumerate(self._calls(piece))]
        parts = {"reasoning_content": piece.reasoning, "content": piece.answer, "tool_calls": calls}
        gained = {key: value for key, value in parts.items() if value}
        chunks = (
            [self._chunk(reply, gained, logprobs=self._logprobs(token_logprobs))] if gained or token_logprobs else []
        )
        return [*chunks, self._chunk(reply, {}, finish_reason=piece.finish)] if piece.finish else chunks

    def last_chunks(self) -> list[Json]:
        last = self._head | {"object": "chat.completion.chunk", "choices": [], "usage": self._usage()}
        return [last] if self._body.stream_options.include_usage else []

    def _choice(self, deltas: list[Delta]) -> Json:
        last = deltas[-1]
        answer = "".join(delta.piece.answer for delta in deltas)
        message: Json = {"role": "assistant", "content": answer, "refusal": None}
        if reasoning := "".join(delta.piece.reasoning for delta in deltas):
            message["reasoning_content"] = reasoning
        if calls := self._calls(last.piece):
            message |= {"content": answer or None, "tool_calls": calls}
        logprobs = self._logprobs([chance for delta in deltas for chance in delta.token_logprobs])
        return {"index": last.reply, "message": message, "logprobs": logprobs, "finish_reason": last.piece.finish}

    def _chunk(self, reply: int, delta: Json, **fields: object) -> Json:
        choice = {"index": reply, "delta": delta, "logprobs": None, "finish_reason": None, **fields}
        return self._head | {"object": "chat.completion.chunk", "choices": [choice]}

    def _calls(self, piece: Piece) -> list[Json]:
        return [
            {
                "id": new_id("call"),
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
            }
            for name, arguments in piece.calls[: None if self._body.parallel_tool_calls else 1]
        ]

    def _logprobs(self, token_logprobs: list[TokenLogprob]) -> Json | None:
        content = [_token(chance) | {"top_logprobs": list(map(_token, chance.likeliest))} for chance in token_logprobs]
        return {"content": content, "refusal": None} if self._body.logprobs else None

    def _usage(self) -> Json:
        return usage(len(self._chat.prompt), self._chat.reply_tokens)


def usage(prompt: int, replies: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": replies, "total_tokens": prompt + replies}


def _token(chance: TokenLogprob) -> Json:
    text = chance.spelling.decode(errors="backslashreplace")
    return {"token": text, "logprob": chance.logprob, "bytes": list(chance.spelling)}
