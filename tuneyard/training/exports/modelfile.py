"""Ollama's Modelfile. Ollama does not run a model's Jinja template, and without one of its own it sends the bare text.

So the training template writes a few chats, and what it puts around their words becomes a Go template.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tuneyard.data.rendering.chat_template import Messages, Options
from tuneyard.data.rendering.findings import UnusableRowError
from tuneyard.data.rendering.render import Renderer
from tuneyard.spec.load_commands import MODELFILE
from tuneyard.training.exports.request import Request

# Ollama's own on a small machine. It cuts a longer prompt short without a word.
_USUAL_CONTEXT_TOKENS = 4096
_MARK = re.compile(r"Zq7MARK\d")


@dataclass(frozen=True)
class _Frame:
    """What a template writes before, between and after the messages' words."""

    opening: str
    """Where no system message is given. It holds the template's default one, if there is any."""
    before_system: str
    after_system: str
    before_reply: str
    after_reply: str
    closing: str

    @classmethod
    def of(cls, renderer: Renderer, options: Options) -> Self | None:
        def write(messages: Messages) -> str:
            return renderer.template.write(messages, None, options, as_prompt=True)

        try:
            opening, closing = _MARK.split(write(_chat(1)))
            before_system, after_system, before_reply, after_reply, _ = _MARK.split(write(_chat(3, system=True)))
            frame = cls(opening, before_system, after_system, before_reply, after_reply, closing)
            chats = [_chat(turns, system=system) for turns in (1, 3, 5) for system in (False, True)]
            return frame if all(frame._write(chat) == write(chat) for chat in chats) else None
        except (ValueError, UnusableRowError):
            return None

    def _write(self, messages: Messages) -> str:
        words = [message["content"] for message in messages]
        has_system = messages[0]["role"] == "system"
        text = self.before_system + words.pop(0) + self.after_system if has_system else self.opening
        for place, said in enumerate(words):
            text += (self.before_reply if place % 2 else self.after_reply if place else "") + said
        return text + self.closing

    def as_go(self, bos: str) -> str:
        """As `_write`, less the `bos` that Ollama adds. A last message from the assistant is continued."""
        before_system, opening = (_literal(text.removeprefix(bos)) for text in (self.before_system, self.opening))
        return "\n".join(
            [
                "{{- if .System }}" + before_system + "{{ .System }}" + _literal(self.after_system),
                "{{- else }}" + opening,
                "{{- end }}",
                "{{- $last := `` }}",
                "{{- range .Messages }}",
                "{{- if eq .Role `assistant` }}" + _literal(self.before_reply) + "{{ .Content }}{{ $last = .Role }}",
                "{{- else if ne .Role `system` }}",
                "{{- if eq $last `assistant` }}" + _literal(self.after_reply),
                "{{- else if $last }}" + _literal("\n\n"),
                "{{- end }}{{ .Content }}{{ $last = .Role }}",
                "{{- end }}",
                "{{- end }}",
                "{{- if ne $last `assistant` }}" + _literal(self.closing) + "{{ end }}",
            ]
        )


def write_modelfile(folder: Path, weights: str, renderer: Renderer, request: Request, *, adds_bos: bool) -> None:
    """`weights` is a file in the folder, or `.` for all of it. Writes nothing if the template cannot be rewritten."""
    if (frame := _Frame.of(renderer, request.template_options)) is None:
        return
    stops = renderer.tokenizer.convert_ids_to_tokens(renderer.stop_token_ids)
    lines = [
        f"FROM {weights}",
        "# The chat template that the model was trained with.",
        f'TEMPLATE """{frame.as_go(renderer.tokenizer.bos_token if adds_bos else "")}"""',
        # A Modelfile has no escapes. Any other stop token is left to the ids in the model itself.
        *(f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop),
        "# The likeliest reply, as in the playground and the verdict. Ollama would sample, and penalise repeats.",
        "PARAMETER temperature 0",
        "PARAMETER repeat_penalty 1",
    ]
    if (
        tokens := min(request.context_tokens, renderer.context_tokens or request.context_tokens)
    ) > _USUAL_CONTEXT_TOKENS:
        lines.append(f"PARAMETER num_ctx {tokens}")
    (folder / MODELFILE).write_text("\n".join(lines) + "\n", encoding="utf-8")


def _chat(turns: int, *, system: bool = False) -> Messages:
    roles = ["system"] * system + [("user", "assistant")[turn % 2] for turn in range(turns)]
    return [{"role": role, "content": f"Zq7MARK{place}"} for place, role in enumerate(roles)]


def _literal(text: str) -> str:
    """A Go string, so that no text becomes template code. It holds no bare quote, which could end the TEMPLATE."""

    def escaped(character: str) -> str:
        if character == "\n":
            return "\\n"
        is_plain = character.isascii() and character.isprintable() and character not in '"\\'
        return character if is_plain else f"\\U{ord(character):08x}"

    return '{{ "' + "".join(map(escaped, text)) + '" }}' if text else ""
