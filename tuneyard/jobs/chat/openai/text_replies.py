"""A text completion as OpenAI writes it, whole or in chunks."""

import time

from tuneyard.common.schema import Json
from tuneyard.jobs.chat.completions import TokenLogprob
from tuneyard.jobs.chat.openai.chat_replies import usage
from tuneyard.jobs.chat.openai.text_request import TextBody
from tuneyard.jobs.chat.text_completions import TextCompletion, TextDelta
from tuneyard.platform.tokens import new_id


class TextWriter:
    def __init__(self, body: TextBody, completion: TextCompletion) -> None:
        self._body, self._completion = body, completion
        id = new_id("cmpl").replace("_", "-")
        self._head = {"id": id, "object": "text_completion", "created": int(time.time()), "model": body.model}

    def whole(self, deltas: list[TextDelta]) -> Json:
        by_choice: list[list[TextDelta]] = [[] for _ in range(len(self._body.prompt) * self._body.n)]
        for delta in deltas:
            by_choice[delta.choice].append(delta)
        return self._head | {"choices": list(map(self._choice, by_choice)), "usage": self._usage()}

    def first_chunks(self) -> list[Json]:
        return []

    def chunks(self, delta: TextDelta) -> list[Json]:
        return [self._head | {"choices": [self._choice([delta])]}]

    def last_chunks(self) -> list[Json]:
        return [self._head | {"choices": [], "usage": self._usage()}] if self._body.stream_options.include_usage else []

    def _choice(self, deltas: list[TextDelta]) -> Json:
        text, last = "".join(delta.text for delta in deltas), deltas[-1]
        logprobs = None if self._body.logprobs is None else _logprobs(deltas)
        return {"index": last.choice, "text": text, "logprobs": logprobs, "finish_reason": last.finish}

    def _usage(self) -> Json:
        return usage(self._completion.prompt_tokens, self._completion.reply_tokens)


def _logprobs(deltas: list[TextDelta]) -> Json:
    tokens = [token for delta in deltas for token in delta.token_logprobs]
    return {
        "tokens": list(map(_name, tokens)),
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [None if token.logprob is None else _likeliest(token) for token in tokens],
        "text_offset": [offset for delta in deltas for offset in delta.offsets],
    }


def _likeliest(token: TokenLogprob) -> Json:
    """With the token itself. Of two tokens that spell the same, the likelier keeps the name."""
    by_name: Json = {}
    for each in (*token.likeliest, token):
        by_name.setdefault(_name(each), each.logprob)
    return by_name


def _name(token: TokenLogprob) -> str:
    try:
        return token.spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.spelling)
