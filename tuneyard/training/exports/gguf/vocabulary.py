"""A tokenizer and its chat template, as GGUF holds them."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from gguf import GGUFWriter, TokenType

from tuneyard.common.errors import UserError
from tuneyard.data.rendering.chat_template import Options
from tuneyard.data.rendering.render import Renderer
from tuneyard.training.exports.gguf import llama_cpp

# GGUF has no room for the rules that split a text into words. It names one of those built into llama.cpp.
_PRE_TOKENIZERS = ("qwen2", "qwen35", "llama-bpe", "smollm", "gpt-2", "tekken", "gpt-4o", "deepseek-v3", "deepseek-llm")
# What those rules disagree on: digits, contractions, case, runs of spaces and punctuation, and combining marks.
SAMPLE = (
    "I'll pay $1,234,567.89 on 2024-03-15, but DON'T y'all   round it!!!\n\n\tdef getHTTPCode(x_1):  # a/b\r\n"
    '    return {"k": [3333333, -0.5]}?\n \n  7 Größe naïve Привет, 你好，世界。こんにちは नमस्ते दुनिया สวัสดีที่นี่ 🙂🚀...\n'
)
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


@dataclass(frozen=True)
class Vocabulary:
    renderer: Renderer
    template: str
    tokens: list[str]
    types: list[int]
    merges: list[list[str]]
    is_sentencepiece: bool
    pre_tokenizer: str = "default"
    adds_space: bool = False

    @classmethod
    def of(cls, renderer: Renderer, options: Options, scratch: Path) -> Self:
        """With the first settings under which llama.cpp splits a sample as the model's own tokenizer does."""
        model = json.loads(renderer.tokenizer.backend_tokenizer.to_str())["model"]
        if model["type"] != "BPE":
            raise _unknown(f"it is a {model['type']} tokenizer, and only BPE is converted")
        is_sentencepiece = bool(model.get("byte_fallback"))
        tokens, types = _tokens(renderer, is_sentencepiece)
        plain = cls(renderer, _template(renderer, options), tokens, types, model["merges"], is_sentencepiece)
        if is_sentencepiece:
            candidates = [plain, replace(plain, adds_space=True)]
        else:
            candidates = [replace(plain, pre_tokenizer=name) for name in _PRE_TOKENIZERS]
        text = renderer.template.write([{"role": "user", "content": SAMPLE}], None, options, as_prompt=True)
        expected, path = renderer.encode(text), scratch / "vocabulary.gguf"
        for candidate in candidates:
            writer = GGUFWriter(path, "llama")
            candidate.add_to(writer)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.close()
            if llama_cpp.tokenize(path, text) == expected:
                return candidate
        raise _unknown("llama.cpp would split a text into other tokens than the model was trained on")

    @property
    def adds_bos(self) -> bool:
        """Whether the runtimes put the opening token in front of a prompt. Templates then must not."""
        return bool(self.renderer.text_prompt("")) and self.renderer.prompt(_HELLO)[:1] == self.renderer.text_prompt("")

    def add_to(self, writer: GGUFWriter) -> None:
        tokenizer = self.renderer.tokenizer
        writer.add_tokenizer_model("llama" if self.is_sentencepiece else "gpt2")
        writer.add_tokenizer_pre(self.pre_tokenizer)
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        if self.is_sentencepiece:
            # llama.cpp joins the pair that makes the token with the highest score.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(self.merges)))}
            writer.add_token_scores([-float(ranks.get(token, len(self.merges))) for token in self.tokens])
            writer.add_add_space_prefix(self.adds_space)
        else:
            # The list may not be empty, and byte-level text holds no control characters for this one to join.
            writer.add_token_merges([" ".join(pair) for pair in self.merges] or ["\x01 \x01"])
        if tokenizer.bos_token_id is not None:
            writer.add_bos_token_id(tokenizer.bos_token_id)
        writer.add_add_bos_token(self.adds_bos)
        writer.add_add_eos_token(False)
        # The first is also the template's `eos_token`. llama.cpp reads three keys, and Ollama a list.
        stops = sorted(self.renderer.stop_token_ids, key=lambda token: token != tokenizer.eos_token_id)
        for add, token in zip(
            (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), stops, strict=False
        ):
            add(token)
        writer.add_array("tokenizer.ggml.eos_token_ids", stops)
        writer.add_chat_template(self.template)


_HELLO = [{"role": "user", "content": "Hello"}]


def _tokens(renderer: Renderer, is_sentencepiece: bool) -> tuple[list[str], list[int]]:
    """One for each row of the embeddings, which are often padded."""
    tokenizer = renderer.tokenizer
    spellings, added = {index: text for text, index in tokenizer.get_vocab().items()}, tokenizer.added_tokens_decoder

    def described(index: int) -> tuple[str, int]:
        if (text := spellings.get(index)) is None:
            return f"[PAD{index}]", TokenType.UNUSED
        if index in renderer.special_token_ids:
            return text, TokenType.CONTROL
        if index in added:
            return text, TokenType.USER_DEFINED
        return text, TokenType.BYTE if is_sentencepiece and _BYTE.fullmatch(text) else TokenType.NORMAL

    found = [described(index) for index in range(renderer.vocabulary)]
    return [text for text, _ in found], [int(kind) for _, kind in found]


def _template(renderer: Renderer, options: Options) -> str:
    """llama.cpp gives some variables values of its own, which would replace those of training. They are unset first."""
    names = {"enable_thinking", "date_string", *["bos_token"] * (renderer.tokenizer.bos_token is None)}
    given = sorted(names & renderer.template.variables())
    unset = [f"{{%- set {name} = tuneyard_undefined -%}}\n" for name in given]
    return "".join([*unset, renderer.template.with_defaults(options)])


def _unknown(cause: str) -> UserError:
    return UserError(
        f"The model's tokenizer cannot be written as GGUF: {cause}. Export the model merged, and give that folder to "
        "llama.cpp's convert_hf_to_gguf.py.",
        code="export_impossible",
    )
