"""A judge that runs here: its questions as samples, for a host or a trainer to draw."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tuneyard.common.errors import TuneyardError
from tuneyard.data.chat.grammar import Constraint, grammar_for
from tuneyard.data.chat.prompts import prompt_tokens
from tuneyard.data.chat.reader import ReplyReader
from tuneyard.data.chat.reply_format import reply_format
from tuneyard.data.rendering.chat_template import Options
from tuneyard.data.rendering.render import Renderer
from tuneyard.rewards.judge.questions import Question
from tuneyard.rewards.process import ScoreError
from tuneyard.spec.interactive import Sample
from tuneyard.spec.rewards import JudgeReward

Draw = Callable[[list[Sample]], Sequence[list[int] | str]]
"""Gives each sample's tokens, or why it has none."""


@dataclass(frozen=True)
class ModelJudge:
    settings: JudgeReward
    renderer: Renderer
    options: Options
    draw: Draw

    def start(self) -> None:
        pass

    def answer(self, questions: Sequence[Question], *, strictly: bool) -> list[str | ScoreError]:
        samples = [self._sample(question) for question in questions]
        asked = [sample for sample in samples if isinstance(sample, Sample)]
        drawn = iter(self.draw(asked) if asked else [])
        return [self._read(sample, next(drawn)) if isinstance(sample, Sample) else sample for sample in samples]

    def _sample(self, question: Question) -> Sample | ScoreError:
        form = reply_format(self.renderer)
        try:
            prompt = prompt_tokens(self.renderer, question.messages, None, self.options)
            grammar = grammar_for(Constraint(question.schema), form, form.state_after(prompt))
        except TuneyardError as error:
            return ScoreError(f"The judge cannot read the reply. {error.message}")
        return Sample(
            prompt=prompt,
            max_tokens=self.settings.max_tokens,
            temperature=self.settings.temperature,
            seed=zlib.crc32(question.material.encode(errors="replace")),
            grammar=grammar and grammar.text,
        )

    def _read(self, sample: Sample, tokens: list[int] | str) -> str | ScoreError:
        if isinstance(tokens, str):
            return ScoreError(f"The judge gave no answer. {tokens}")
        return ReplyReader(reply_format(self.renderer), sample.prompt).for_rewards(tokens).whole
