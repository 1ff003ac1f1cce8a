"""The names that people give to columns, and finding a column whatever its case and spacing."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

MESSAGES = ("messages", "conversations", "conversation", "dialog", "dialogue", "chat", "turns")
# Gemini's name for the conversation, which other files give to plain text.
CONTENTS = ("contents",)
PROMPT = ("instruction", "prompt", "question", "problem", "query", "user", "human", "user_message", "user_prompt")
# These go after the prompt. With no other prompt, `input` is the prompt.
INPUT = ("input", "inputs", "input_text")
CONTEXT = ("context", "passage")
# These hold more of the task, but may go before the prompt or after it.
BODY = (
    *("body", "details", "description", "background", "scenario", "story", "article", "document", "documents"),
    *("paragraph", "contexts", "passages", "evidence", "content", "code", "table", "schema", "premise", "hypothesis"),
    *("instructions", "selftext", "sentence", "hint", "facts", "knowledge", "transcript", "data", "text"),
)
CHOICES = ("choices", "options", "endings", "answer_choices", "answer_options", "alternatives", "candidates")
# The right one of the choices.
PICK = ("answerkey", "answer_key", "answer_idx", "answer_index", "correct", "correct_option", "correct_choice", "cop")
REASONING = (
    *("reasoning_content", "reasoning", "thinking", "think", "thought", "thoughts", "cot", "complex_cot"),
    *("chain_of_thought", "reasoning_trace", "thinking_process", "thought_process", "scratchpad"),
)
# With a label and no prompt, one of these is the prompt.
LABELLED = (
    *("text", "sentence", "review", "review_text", "review_body", "tweet", "tweet_text", "comment", "comment_text"),
    *("content", "body", "message", "sms", "utterance", "headline", "ticket", "email", "phrase", "post", "document"),
)
LABEL = ("label_text", "label_name", "label", "labels")
CLASS = ("class", "intent", "sentiment", "emotion", "polarity", "target")
# These are the label of a short text, and may be only a note on a document.
CATEGORY = ("category", "topic", "tag")
COMPLETION = ("output", "outputs", "output_text", "completion", "response", "reply", "assistant", "targets")
SOLUTION = ("solution",)
# These can be a reply to learn or an answer to check.
ANSWER = ("answer", "target")
# These are the answer only where a row has no other reply or answer.
LAST_RESORT_ANSWER = ("label", "reference", "expected", "expected_output")
GOLD = (
    "gt_answer",
    "ground_truth",
    "groundtruth",
    "ground_truth_answer",
    "gold",
    "gold_answer",
    "golden_answer",
    "final_answer",
    "expected_answer",
    "reference_answer",
    "correct_answer",
)
CHOSEN = ("chosen", "chosen_response", "response_chosen", "preferred_output", "preferred")
REJECTED = ("rejected", "rejected_response", "response_rejected", "non_preferred_output", "non_preferred")
# Whether a reply is good, as TRL and LLaMA-Factory name it.
KTO_LABEL = ("label", "kto_tag", "kto_label", "desirable", "is_desirable", "thumbs_up")
# ms-swift's name, where `messages` is the chosen conversation.
REJECTED_MESSAGES = ("rejected_messages",)
SYSTEM = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
HISTORY = ("history",)
TOOLS = ("tools", "functions")
TEXT = ("text",)
# Beside an image and no prompt, one of these is the reply.
CAPTION = ("caption", "text", "description", "transcription", "transcript", "alt_text", "sentence", "latex", "markdown")
TEMPLATE_OPTIONS = ("chat_template_kwargs", "template_options")
TEMPLATE_OPTION = ("enable_thinking", "reasoning_effort")

KNOWN = frozenset(
    MESSAGES + PROMPT + INPUT + CONTEXT + COMPLETION + SOLUTION + ANSWER + GOLD + CHOSEN + REJECTED + SYSTEM + TEXT
)

_MEDIA = re.compile(
    r"(?:input_|decoded_)?(?:image|img|picture|photo|screenshot|audio|video|wav)s?(?:_(?:url|path|file|bytes|base|b|data)s?)*"
)
_IDS = frozenset(
    ("", "id", "ids", "idx", "ind", "uid", "uuid", "guid", "qid", "ref", "no", "nr", "number", "key", "hash", "row")
)
_METADATA = frozenset(
    (
        *("source", "sources", "origin", "url", "uri", "link", "path", "file", "filename", "dataset", "corpus", "dump"),
        *("split", "subset", "set", "domain", "license", "licence", "citation", "copyright", "version", "format"),
        *("date", "time", "timestamp", "at", "created", "updated", "year", "language", "lang", "locale", "model"),
        *("author", "authors", "annotator", "by", "publisher", "book", "page", "chapter", "section", "chunk"),
        *("score", "scores", "count", "length", "len", "size", "tokens", "words", "chars", "perplexity", "quality"),
        *("note", "notes", "comment", "comments", "remarks", "feedback", "critique", "meta", "metadata"),
        *("category", "categories", "subcategory", "topic", "topics", "tags", "keywords", "difficulty", "level"),
    )
)
# These start the name of a note on the row, or of an earlier form of it.
_ABOUT = ("meta", "metadata", "original", "orig", "raw", "seed", "num", "n", "judge", "annotator")

_REPEAT_NUMBER = re.compile(r" \(\d+\)$")
_SEPARATORS = re.compile(r"[\s_\-\ufeff\u200b]+")
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_WORD = re.compile(r"[^\W\d_]+")


def plain(name: str) -> str:
    """`Ground Truth ` and `ground_truth` are the same name. So are a table's `answer` and its `answer (2)`."""
    return _plain(name) if len(name) <= 200 else name


@lru_cache(maxsize=4096)
def _plain(name: str) -> str:
    name = _REPEAT_NUMBER.sub("", unicodedata.normalize("NFKC", name))
    return _SEPARATORS.sub("_", name).strip("_").lower()


def words(name: str) -> tuple[str, ...]:
    """`lossMask` and `Loss mask` are both `loss` and `mask`."""
    return _words(name[:200])


@lru_cache(maxsize=4096)
def _words(name: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(_plain(_HUMP.sub("_", name.replace("CoT", "Cot"))))) or ("",)


def is_id(name: str) -> bool:
    return words(name)[-1] in _IDS or words(name)[0] in ("id", "unnamed") or "index" in words(name)


def is_media(name: str) -> bool:
    return bool(_MEDIA.fullmatch("_".join(words(name))))


def is_image(name: str) -> bool:
    return is_media(name) and not any(word.startswith(("audio", "video", "wav")) for word in words(name))


def is_metadata(name: str) -> bool:
    """Judges a name by its last word, so that `text_source` is metadata and `source_text` is not."""
    return is_id(name) or words(name)[-1] in _METADATA or words(name)[0] in _ABOUT or plain(name) == "extra_info"


def find(name: str, keys: Iterable[str]) -> str | None:
    """The key that `name` means: itself if it is there, else the first that is spelt like it."""
    if name in keys:
        return name
    wanted = plain(name)
    return next((key for key in keys if plain(key) == wanted), None)
