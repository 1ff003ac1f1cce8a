"""A model's tokenizer: loading it from a folder that can be fine-tuned, and encoding text with it."""

import re
from collections.abc import Iterator
from functools import reduce
from itertools import accumulate, chain, groupby, pairwise
from operator import iadd
from pathlib import Path
from typing import TYPE_CHECKING

from tuneyard.common.model_files import IMAGE_TEXT_MODELS
from tuneyard.data.model.config import ModelConfig, unusable_model

if TYPE_CHECKING:
    from transformers import TokenizersBackend

_GENERATING_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")

# Encoding takes over a hundred times the text's size in memory, and a row may be 16 MiB.
_PART_CHARACTERS = 100_000
_BATCH_CHARACTERS = 1_000_000
_NEIGHBOURS = 200
_WORD_END = re.compile(r"\w(?= \w|[，。])")


class Encoder:
    """Encodes text as `apply_chat_template` does: with no BOS of its own, since templates write theirs."""

    def __init__(self, tokenizer: "TokenizersBackend") -> None:
        self._backend = tokenizer.backend_tokenizer
        # Text is split at these tokens before anything else is done to it, so the parts can be encoded separately.
        self.separators = [
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.special
            and not (token.normalized or token.lstrip or token.single_word or token.content[0].isspace())
            and not self._backend.encode_special_tokens
        ]
        self._boundary = re.compile("|".join(map(re.escape, sorted(self.separators, key=len, reverse=True))) or "(?!)")

    def encode(self, texts: list[str]) -> list[list[int]]:
        """A turn that recurs, as a system prompt does or a conversation's history, is encoded once."""
        # Both are remembered from tokenizer.json, or from the last call that anyone made on the tokenizer.
        if self._backend.truncation or self._backend.padding:
            self._backend.no_truncation()
            self._backend.no_padding()
        parts = [self._split(text) for text in texts]
        distinct = list(dict.fromkeys(chain.from_iterable(parts)))
        ids = dict(zip(distinct, self._encode_parts(distinct), strict=True))
        return [reduce(iadd, map(ids.__getitem__, text), list[int]()) for text in parts]

    def continuation(self, text: str) -> list[int]:
        """The ids of text in the middle of a sequence. Alone, SentencePiece would put a space in front of it."""
        for lead in ("\n", "0"):
            alone, joined = self.encode([lead, lead + text])
            if joined[: len(alone)] == alone:
                return joined[len(alone) :]
        return self.encode([text])[0]

    def _split(self, text: str) -> list[str]:
        cuts = [0, *map(re.Match.start, self._boundary.finditer(text))]
        if len(text) > _PART_CHARACTERS:
            turns = pairwise([*cuts, len(text)])
            cuts = [cut for start, end in turns for cut in (start, *self._cuts_within(text, start, end))]
        return [text[start:end] for start, end in pairwise([*cuts, len(text)]) if start < end]

    def _cuts_within(self, text: str, start: int, end: int) -> Iterator[int]:
        """Breaks up a very long turn between words, where the text around shows that this changes no token."""
        for position in range(start + _PART_CHARACTERS, end - _PART_CHARACTERS, _PART_CHARACTERS):
            if word := _WORD_END.search(text, position, position + _NEIGHBOURS):
                cut = word.end()
                left, right = text[cut - _NEIGHBOURS : cut], text[cut : cut + _NEIGHBOURS]
                first, second, joined = self._encode_parts([left, right, left + right])
                if first + second == joined:
                    yield cut

    def _encode_parts(self, parts: list[str]) -> Iterator[list[int]]:
        sizes = accumulate(map(len, parts))
        for _, batch in groupby(zip(parts, sizes, strict=True), key=lambda entry: entry[1] // _BATCH_CHARACTERS):
            for encoding in self._backend.encode_batch_fast([part for part, _ in batch], add_special_tokens=False):
                yield encoding.ids


def load_tokenizer(folder: Path, config: ModelConfig) -> "TokenizersBackend":
    # Importing these takes seconds, and reading a token file needs none of them.
    from transformers import AutoTokenizer, TokenizersBackend

    _require_causal_model(config)
    try:
        # Where vLLM has brought mistral-common, a Mistral model would get a tokenizer that takes no chat template.
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True, mistral_format=False
        )
    except Exception as error:  # The loaders raise anything from KeyError to a bare Exception.
        cause = str(error).strip().partition("\n")[0][:200].replace(str(folder), "the model")
        raise unusable_model(f"its tokenizer does not load ({cause}). Choose one with a tokenizer.json.") from error
    # With its files missing, a tokenizer class loads anyway and has an empty vocabulary.
    if not isinstance(tokenizer, TokenizersBackend) or tokenizer.vocab_size <= len(tokenizer.all_special_ids):
        raise unusable_model("it has no tokenizer.json. Save the tokenizer into the same folder as the weights.")
    return tokenizer


def _require_causal_model(config: ModelConfig) -> None:
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    )

    if config.model_type not in CONFIG_MAPPING_NAMES:
        raise unusable_model(
            f"transformers does not know the model type '{config.model_type}', and code that comes with a model "
            "is never run. Choose a model that transformers supports."
        )
    causal_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    # BERT and BART have a causal class too, but their published weights were not trained for it.
    generates = not config.architectures or any(
        name == causal_class
        or (name.endswith(_GENERATING_HEADS) and name not in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.values())
        for name in config.architectures
    )
    if not generates or not (causal_class or config.model_type in IMAGE_TEXT_MODELS):
        kind = config.architectures[0] if config.architectures else config.model_type
        raise unusable_model(f"{kind} is not a causal language model. Choose one that writes text, such as Qwen.")
