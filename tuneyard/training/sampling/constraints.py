"""Holding replies to a grammar, with llguidance."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from tuneyard.common.errors import UserError
from tuneyard.data.chat.grammar import Constraint, grammar_for
from tuneyard.data.chat.reply_format import reply_format
from tuneyard.data.rendering.render import Renderer

# JSON may have any white space, so a model that does not want to go on would write it until its tokens ran out.
_MOST_BLANKS = 24


class _Spellings:
    """Each token as a reply's reader sees it. So a grammar is of text alone, though its marks may be special tokens."""

    bos_token_id = None

    def __init__(self, renderer: Renderer, size: int) -> None:
        shown = list(map(reply_format(renderer).shown, range(size)))
        self.special_token_ids = [token for token, spelling in enumerate(shown) if not spelling]
        self.tokens = [spelling or f"<{token}>".encode() for token, spelling in enumerate(shown)]
        self.eos_token_id = renderer.stop_token_ids[0]
        self._encode = renderer.encode

    def __call__(self, text: str) -> list[int]:
        return self._encode(text)


class Vocabulary:
    def __init__(self, renderer: Renderer, size: int) -> None:
        """It takes a second or two. `size` is that of the model's output."""
        spellings = _Spellings(renderer, size)
        self.tokenizer = LLTokenizer(TokenizerWrapper(spellings), eos_token=list(renderer.stop_token_ids))
        self.is_blank = torch.tensor([spelling.isspace() for spelling in spellings.tokens])


class Matcher:
    """Follows one reply."""

    def __init__(self, vocabulary: Vocabulary, grammar: str) -> None:
        self._matcher, self._read = LLMatcher(vocabulary.tokenizer, grammar, log_level=0), 0
        self._is_blank = vocabulary.is_blank
        self._require_sound()

    def forbidden_after(self, tokens: Sequence[int]) -> torch.Tensor:
        """A flag for each token of the vocabulary. Asking twice gives the same, so a step may be taken again."""
        self._matcher.consume_tokens(list(tokens[self._read :]))
        self._read = len(tokens)
        forbidden = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8) == 0
        self._require_sound()
        is_stalling = int(self._is_blank[list(tokens[-_MOST_BLANKS:])].sum()) == _MOST_BLANKS
        return stricter if is_stalling and not (stricter := forbidden | self._is_blank).all() else forbidden

    def _require_sound(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0][:300]
            raise UserError(f"The reply could not be held to its schema: {cause}. Simplify the schema.")


class JsonReplies:
    """Holds the answer to any prompt to one schema, as a chat's `response_format` does."""

    def __init__(self, schema: str, renderer: Renderer, model: Any) -> None:
        self._constraint, self._form = Constraint(json.loads(schema)), reply_format(renderer)
        self._vocabulary = Vocabulary(renderer, model.config.get_text_config().vocab_size)

    def matcher(self, prompt: Sequence[int]) -> Matcher:
        grammar = grammar_for(self._constraint, self._form, self._form.state_after(prompt))
        assert grammar is not None
        return Matcher(self._vocabulary, grammar.text)
