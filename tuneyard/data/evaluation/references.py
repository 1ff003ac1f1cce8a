"""The replies that a tokenised row teaches, read back as a model's own would be."""

from collections.abc import Iterable, Sequence

import numpy as np

from tuneyard.data.chat.reader import ReplyReader
from tuneyard.data.chat.reply_format import reply_format
from tuneyard.data.evaluation.tasks import if_telling
from tuneyard.data.rendering.chat_template import Tools
from tuneyard.data.rendering.render import Renderer, TokenSequence
from tuneyard.data.tokens import TokenRow
from tuneyard.rewards.reply import Reply

# Calls are read only where there are tools, and a row that has given replies is stored without its own.
_ANY_TOOLS = [{"type": "function", "function": {"name": "Zq7MARK", "parameters": {}}}]

Exchange = tuple[list[int], Reply]


def read_with_calls(
    renderer: Renderer, prompt: Sequence[int], reply: Sequence[int], tools: Tools, wanted: bool
) -> Reply:
    return ReplyReader(reply_format(renderer), prompt, tools=tools or (_ANY_TOOLS if wanted else None)).for_rewards(
        reply
    )


def last_exchange(sequences: Iterable[TokenSequence], renderer: Renderer, *, prefer_calls: bool) -> Exchange | None:
    """The last reply with its prompt, or the last that calls a tool. None for plain text."""
    last = None
    for sequence in reversed(list(sequences)):
        for start, end in reversed(_reply_spans(sequence)):
            if start == 1:
                return last
            prompt = sequence.tokens[:start].tolist()
            reply = read_with_calls(renderer, prompt, sequence.tokens[start:end].tolist(), None, prefer_calls)
            if reply.calls or not prefer_calls:
                return prompt, reply
            last = last or (prompt, reply)
    return last


def telling_reply(reference: Reply | None, row: TokenRow) -> Reply:
    if reference is None:
        return Reply("")
    longest = max(end - start for sequence in row.sequences for start, end in _reply_spans(sequence))
    return if_telling(reference, len(reference.token_ids), longest)


def _reply_spans(sequence: TokenSequence) -> list[list[int]]:
    return np.flatnonzero(np.diff(sequence.trained, prepend=False, append=False)).reshape(-1, 2).tolist()
