"""The one renderer: a canonical row in, token ids and the positions to train out."""

import copy
import re
import shutil
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tuneyard.common.model_files import is_description_file
from tuneyard.data.model.config import ModelConfig, unusable_model
from tuneyard.data.rendering.chat_template import ChatTemplate, Messages, Options, Tools, image_parts
from tuneyard.data.rendering.findings import Finding, UnusableRowError, excerpt
from tuneyard.data.rendering.image_formats import IMAGE_FORMATS, PROCESSOR_FILES, ImageFormat
from tuneyard.data.rendering.image_ids import FIRST_IMAGE_ID, image_id
from tuneyard.data.rendering.reasoning import END_THINK, THINK, Reasoning
from tuneyard.data.rendering.replies import Reply, ReplyWriter, Setting, strings_in
from tuneyard.data.rendering.tokenizer import Encoder, load_tokenizer
from tuneyard.spec.methods import METHODS, Method

if TYPE_CHECKING:
    from transformers import TokenizersBackend

# transformers imports its parts at their first use, and a second thread would find them half imported.
_loading = threading.Lock()
_FileVersions = tuple[tuple[str, int, int], ...]


@dataclass(frozen=True, eq=False)
class TokenSequence:
    tokens: NDArray[np.int64]
    trained: NDArray[np.bool_]
    """Whether each token is a target. The first never is, since nothing predicts it."""

    def __len__(self) -> int:
        return len(self.tokens)


@dataclass
class Draft:
    """A row as text. Templates hold the GIL and tokenizers do not, so the two stages can overlap."""

    conversations: list[list[Reply]] = field(default_factory=list)
    prompt: str | None = None
    document: str | None = None
    findings: list[Finding] = field(default_factory=list)
    images: list[list[dict[str, Any]]] = field(default_factory=list)
    """The image parts of the prompt, or of each conversation."""

    @property
    def characters(self) -> int:
        replies = (reply for conversation in self.conversations for reply in conversation)
        return len(self.prompt or self.document or "") + sum(2 * len(one.prompt) + len(one.text) for one in replies)

    @property
    def image_hashes(self) -> list[str]:
        """Each once."""
        return list(dict.fromkeys(part["image"] for parts in self.images for part in parts)) if any(self.images) else []

    def texts(self) -> list[str]:
        whole = [text for text in (self.prompt, self.document) if text is not None]
        replies = (reply for conversation in self.conversations for reply in conversation)
        return whole + [text for reply in replies for text in (reply.prompt, reply.prompt + reply.text)]


@dataclass
class Rendered:
    sequences: list[TokenSequence]
    """Empty for a row that cannot be used, and then the last finding says why."""
    findings: list[Finding]
    text_opening: list[int] | None = None
    """Only for plain text: what the model needs in front of any text, and so of each piece of a long one."""


class Renderer:
    def __init__(self, tokenizer: "TokenizersBackend", config: ModelConfig, folder: Path | None = None) -> None:
        self.tokenizer, self._config, self._folder = tokenizer, config, folder
        self.context_tokens: int | None = config.context_tokens
        self.vocabulary = config.vocabulary or len(tokenizer)
        self._encoder = Encoder(tokenizer)
        backend = tokenizer.backend_tokenizer
        candidates = [*config.stop_token_ids, *[tokenizer.eos_token_id] * (not config.has_generation_stops)]
        known = [token for token in candidates if token is not None and token < len(tokenizer)]
        stop_tokens = {spelling: token for token in known if (spelling := backend.id_to_token(token))}
        if not stop_tokens:
            raise unusable_model("it names no stop token. Set eos_token_id in its generation_config.json.")
        self.stop_token_ids: list[int] = list(stop_tokens.values())
        native_stop = tokenizer.eos_token if tokenizer.eos_token in stop_tokens else next(iter(stop_tokens))
        self._native_stop = stop_tokens[native_stop]

        bos = tokenizer.bos_token_id
        self._opening = [bos] if bos is not None and tokenizer.encode("a")[:1] == [bos] else []
        self.template = ChatTemplate(tokenizer, tokenizer.bos_token if self._opening else "", native_stop)
        tokenizer.chat_template = self.template.source
        self.reasoning = Reasoning.of(self.template)
        self._writer = ReplyWriter(self.template, self.reasoning, stop_tokens, native_stop, self._encoder.separators)

        special = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.special_token_ids = frozenset(special) | frozenset(self.stop_token_ids)
        # Some models mark their reasoning tags as special, and data is meant to spell those.
        spellings = {*special.values(), native_stop} - {THINK, END_THINK}
        self._special_pattern = re.compile("|".join(re.escape(text) for text in sorted(spellings) if text.strip()))
        # Byte-level tokenizers know every character, and often name another special token as their unknown one.
        unknown = tokenizer.unk_token_id
        self._unknown = unknown if unknown in self._encoder.encode(["\U0010fffd"])[0] else None
        self._take_images(None)

    @staticmethod
    def load(folder: Path, image_size: int | None = None) -> "Renderer":
        """Loading the same unchanged folder again returns the same renderer."""
        stats = ((path.name, path.stat()) for path in description_files(folder))
        loaded = _load(folder.resolve(), tuple((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats))
        return loaded.with_image_size(image_size)

    @property
    def images(self) -> ImageFormat | None:
        """None for a model that is not shown any."""
        return self.template.images

    def with_image_size(self, size: int | None) -> "Renderer":
        return _sized(self, size) if self.images and size != self.images.size else self

    def _copy(self, size: int | None) -> "Renderer":
        other = copy.copy(self)
        other.template, other._writer = copy.copy(self.template), copy.copy(self._writer)
        other._writer.template = other.template
        other._take_images(size)
        return other

    def _take_images(self, size: int | None) -> None:
        kind = IMAGE_FORMATS.get(self._config.model_type)
        self.image_token: int | None = self.tokenizer.backend_tokenizer.token_to_id(kind.token) if kind else None
        if kind and self._folder and self.image_token is not None:
            self.template.images = kind(self._folder, size)

    def prompt(self, messages: Messages, tools: Tools = None, options: Options = None) -> list[int]:
        """The ids that a reply is sampled after."""
        return self.encode(self.template.write(messages, tools, options, as_prompt=True))

    def encode(self, text: str) -> list[int]:
        return self._encoder.encode([text])[0]

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return str(self.tokenizer.decode(self.in_vocabulary(tokens), skip_special_tokens=skip_special_tokens))

    def in_vocabulary(self, tokens: Sequence[int]) -> list[int]:
        """With the model's own token for an image in the place of each image's id."""
        return [token if token < FIRST_IMAGE_ID else self.image_token or 0 for token in tokens]

    def with_image_ids(self, tokens: Any, ids: Sequence[int]) -> NDArray[np.int64]:
        """The reverse. `ids` has an entry for each of those tokens, and may go on past their end."""
        tokens = np.array(tokens, np.int64)
        places = np.flatnonzero(tokens == self.image_token)[: len(ids)]
        tokens[places] = ids[: len(places)]
        return tokens

    def as_text(self, text: str) -> str:
        """With a space in whatever spells a control token, so that it cannot end its turn."""
        return self._special_pattern.sub(lambda token: f"{token[0][0]} {token[0][1:]}", text)

    def text_prompt(self, text: str) -> list[int]:
        """The ids of plain text that is to be continued. They open as a document does in training."""
        return self._opened(self.encode(text))

    def save_tokenizer(self, folder: Path, options: Options) -> None:
        """Saves the template that training used, which may not be the model's own, with `options` as its defaults.

        The processor goes with it, since vLLM and `AutoProcessor` load no model with a tower without one.
        """
        for path in self._folder.glob(PROCESSOR_FILES) if self._folder else []:
            shutil.copyfile(path, folder / path.name)
        if self.images:
            self.images.write_size(folder)
        self.tokenizer.save_pretrained(folder)
        (folder / "chat_template.jinja").write_text(self.template.with_defaults(options), encoding="utf-8")

    def render(self, row: dict[str, Any]) -> list[TokenSequence]:
        """Renders with no length limit. A GRPO row gives its prompt, and a DPO row a sequence for each reply."""
        suited = (name for name, method in METHODS.items() if method.replies and row.keys() >= {*method.replies})
        method: Method = next(suited, "grpo") if "prompt" in row else "sft"
        (rendered,) = self.tokenize([self.draft(row, method)])
        if not rendered.sequences:
            raise UnusableRowError(*rendered.findings[-1])
        return rendered.sequences

    def draft(self, row: dict[str, Any], method: Method, limit: int | None = None, options: Options = None) -> Draft:
        """With a `limit` in tokens, replies far past it may be missing, though never the last.

        The row's own options win over `options`.
        """

        def too_long(prompt: str) -> bool:
            # Counting characters first spares most prompts from being encoded an extra time.
            return limit is not None and len(prompt) > 6 * limit and len(self._encoder.encode([prompt])[0]) >= limit

        draft = Draft()
        setting = Setting(row.get("tools"), (options or {}) | (row.get("chat_template_kwargs") or {}))
        if method == "sft" and "messages" not in row:
            if not row["text"].strip():
                return Draft(findings=[Finding("nothing_to_learn", "the text is empty")])
            draft.document = row["text"]
            return draft
        try:
            draft.images = self._images_of(row, method)
            if method == "grpo":
                messages = row["prompt"]
                draft.prompt = self._writer.prompt(messages, setting, draft.findings)
            elif sides := METHODS[method].replies:
                prompt, replies = row["prompt"], [turn for side in sides for turn in row[side]]
                messages = prompt + replies
                setting = self._writer.with_thinking(setting, replies, draft.findings)
                draft.conversations = [
                    self._writer.replies(prompt + row[side], setting, len(prompt), draft.findings, too_long)
                    for side in sides
                ]
            else:
                messages = row["messages"]
                setting = self._writer.with_thinking(setting, messages, draft.findings)
                draft.conversations = [self._writer.replies(messages, setting, 0, draft.findings, too_long)]
        except UnusableRowError as error:
            return Draft(findings=[error.finding])
        if spelled := self._special_pattern.search("\n".join(strings_in([messages, setting.tools]))):
            draft.findings.append(Finding("special_token", spelled[0]))
        return draft

    def _images_of(self, row: dict[str, Any], method: Method) -> list[list[dict[str, Any]]]:
        sides = [row["prompt"] + row[side] for side in METHODS[method].replies]
        conversations = sides or [row["prompt" if method == "grpo" else "messages"]]
        images = list(map(image_parts, conversations))
        if self.images and any(images):
            text = "\n".join(strings_in([conversations, row.get("tools")]))
            if spelled := next((mark for mark in (self.images.placeholder, self.images.token) if mark in text), None):
                raise UnusableRowError("image_token", spelled)
        return images

    def _shown(self, sequence: TokenSequence, parts: list[dict[str, Any]]) -> TokenSequence:
        if not parts or (images := self.images) is None:
            return sequence
        ids = [image_id(part["image"], images.size) for part in parts]
        each = np.repeat(ids, [images.count(part["width"], part["height"]) for part in parts])
        return TokenSequence(self.with_image_ids(sequence.tokens, each.tolist()), sequence.trained)

    def tokenize(self, drafts: list[Draft]) -> list[Rendered]:
        encoded = iter(self._encoder.encode([text for draft in drafts for text in draft.texts()]))
        return [self._assemble(draft, encoded) for draft in drafts]

    def _assemble(self, draft: Draft, encoded: Iterator[list[int]]) -> Rendered:
        findings = list(draft.findings)
        sequences, images = [], draft.images[:1] * (draft.prompt is not None)
        if draft.prompt is not None:
            sequences.append(_sequence(next(encoded), []))
        if draft.document is not None:
            sequences.append(self._document(next(encoded)))
            if len(sequences[0]) < 2:
                return Rendered([], [Finding("nothing_to_learn", "the text is only a stop token")])
        for conversation, parts in zip(draft.conversations, draft.images, strict=False):
            sequences += self._conversation(conversation, encoded)
            images += [parts] * (len(sequences) - len(images))
        if draft.conversations and len(sequences) > len(draft.conversations):
            findings.append(Finding("split"))
        for sequence in sequences:
            if (highest := int(sequence.tokens.max(initial=0))) >= self.vocabulary:
                return Rendered([], [Finding("unknown_token", excerpt(str(self.tokenizer.decode([highest]))))])
            if self._unknown is not None and self._unknown in sequence.tokens:
                findings.append(Finding("unknown_characters", str(self.tokenizer.unk_token)))
        sequences = list(map(self._shown, sequences, images)) if any(images) else sequences
        return Rendered(sequences, list(dict.fromkeys(findings)), None if draft.document is None else self._opening)

    def _opened(self, tokens: list[int]) -> list[int]:
        return tokens if tokens[:1] == self._opening else self._opening + tokens

    def _document(self, tokens: list[int]) -> TokenSequence:
        tokens = self._opened(tokens)
        if not tokens or tokens[-1] not in self.stop_token_ids:
            tokens = [*tokens, self._native_stop]
        return _sequence(tokens, [(1, len(tokens))])

    def _conversation(self, replies: list[Reply], encoded: Iterator[list[int]]) -> Iterator[TokenSequence]:
        """Each reply follows exactly its prompt's own ids. Replies share a sequence for as long as that holds."""
        tokens: list[int] = []
        spans: list[tuple[int, int]] = []
        # Where the last reply had to be encoded apart from its prompt, the ids that a later prompt has for the two.
        as_history: list[int] = []
        for reply in replies:
            prompt, whole = next(encoded), next(encoded)
            if reply.continues and as_history:
                prompt, whole = as_history + prompt, as_history + whole
            start = len(tokens) - 1 if reply.continues and not as_history else 0
            if not start and prompt[: len(tokens)] != tokens:
                yield _sequence(tokens, spans)
                spans = []
            as_history = []
            if whole[: len(prompt)] != prompt:
                as_history, whole = tokens[:start] + whole, prompt + self._encoder.continuation(reply.text)
            tokens[start:] = [*whole, reply.stop_token]
            spans.append((start + len(prompt), len(tokens)))
        yield _sequence(tokens, spans)


def description_files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise unusable_model("its folder does not exist. Check the name.")
    return sorted(path for path in folder.iterdir() if is_description_file(path.name) and path.is_file())


@lru_cache(maxsize=4)
def _load(folder: Path, file_versions: _FileVersions) -> Renderer:
    """A loaded model waits for no lock. Those who wait for the same new one find it in the second cache."""
    with _loading:
        return _load_once(folder, file_versions)


@lru_cache(maxsize=4)
def _load_once(folder: Path, _file_versions: _FileVersions) -> Renderer:
    config = ModelConfig.read(folder)
    return Renderer(load_tokenizer(folder, config), config, folder)


_sized = lru_cache(maxsize=8)(Renderer._copy)


def _sequence(tokens: list[int], spans: list[tuple[int, int]]) -> TokenSequence:
    trained = np.zeros(len(tokens), dtype=np.bool_)
    for start, end in spans:
        trained[max(start, 1) : end] = True
    return TokenSequence(np.array(tokens, dtype=np.int64), trained)
