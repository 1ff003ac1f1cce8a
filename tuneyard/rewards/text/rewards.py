"""The rewards that look at a reply's text or length."""

from tuneyard.rewards.base import RewardFunction, Row
from tuneyard.rewards.process import BuiltInProcess, ScoreError
from tuneyard.rewards.reply import Reply
from tuneyard.rewards.templates import fill, gives_number, reads_reply_json, row_paths, why_missing, written_alike
from tuneyard.spec import rewards as spec


def _text_process(*setup: object, cpu_seconds: float) -> BuiltInProcess:
    return BuiltInProcess("text.child", *setup, cpu_seconds=cpu_seconds, load_seconds=max(cpu_seconds, 5))


class _Templated(RewardFunction):
    def __init__(self, *templates: str) -> None:
        self._templates = templates
        self._row_paths = [path for template in templates for path in row_paths(template)]
        self._compares_json = len(templates) > 1 and any(map(reads_reply_json, templates))

    def needs(self) -> list[str]:
        return self._row_paths

    def why_unreadable(self, row: Row) -> str | None:
        return why_missing(self._row_paths, row)

    def _texts(self, row: Row, reply: Reply, *, ignore_case: bool = False) -> list[str]:
        """Returns no texts if the reply lacks a part that is asked for, which makes the reply wrong."""
        texts = []
        for template in self._templates:
            if (text := fill(template, row, reply)) is None:
                return []
            texts.append(text.casefold() if ignore_case else text)
        # The reply's JSON has lost its spacing and the order of its keys, so the other side must lose them too.
        if self._compares_json:
            return written_alike(texts, any(gives_number(template, reply) for template in self._templates))
        return texts


class TextCheck(_Templated):
    def __init__(self, settings: spec.TextCheck) -> None:
        super().__init__(settings.input, settings.reference)
        self._settings = settings

    def score(self, row: Row, reply: Reply) -> float:
        settings = self._settings
        if not (texts := self._texts(row, reply, ignore_case=settings.ignore_case)):
            return 0.0
        text, reference = map(str.strip, texts) if settings.trim else texts
        holds = reference in text if isinstance(settings, spec.ContainsReward) else reference == text
        return float(holds != settings.negate)


class Similarity(_Templated):
    process: BuiltInProcess

    def __init__(self, settings: spec.SimilarityReward, cpu_seconds: float) -> None:
        super().__init__(settings.input, settings.reference)
        self._settings = settings
        self.process = _text_process(settings.type, settings.metric, cpu_seconds=cpu_seconds)

    def score(self, row: Row, reply: Reply) -> float:
        texts = self._texts(row, reply, ignore_case=self._settings.ignore_case)
        similarity = self.process.call(*texts) if texts else 0
        threshold = self._settings.threshold
        # 1 - 9/10 is a little less than 0.1.
        return float(similarity if threshold is None else round(similarity, 9) >= threshold)


class Regex(_Templated):
    process: BuiltInProcess

    def __init__(self, settings: spec.RegexReward, cpu_seconds: float) -> None:
        super().__init__(settings.input)
        setup = settings.type, settings.pattern, settings.full_match, settings.ignore_case
        self.process = _text_process(*setup, cpu_seconds=cpu_seconds)

    def score(self, row: Row, reply: Reply) -> float:
        return float(self.process.call(*texts)) if (texts := self._texts(row, reply)) else 0.0


class JsonSchema(RewardFunction):
    process: BuiltInProcess

    def __init__(self, settings: spec.JsonSchemaReward, cpu_seconds: float) -> None:
        self.process = _text_process(settings.type, settings.schema, settings.code_fence, cpu_seconds=cpu_seconds)

    def score(self, row: Row, reply: Reply) -> float:
        return float(self.process.call(reply.final))


class Format(RewardFunction):
    def __init__(self, settings: spec.FormatReward) -> None:
        self._settings = settings

    def score(self, row: Row, reply: Reply) -> float:
        return float(reply.reasons_then_answers(answer_tags=self._settings.answer_tags))


class Length(RewardFunction):
    def __init__(self, settings: spec.LengthReward) -> None:
        self._free, self._most = settings.free_tokens, settings.max_tokens

    def score(self, row: Row, reply: Reply) -> float:
        if reply.cut_off:
            return -1.0
        if reply.tokens is None:
            raise ScoreError("The reply's length in tokens is not known.")
        return max(-1.0, min(0.0, (self._free - reply.tokens) / (self._most - self._free)))
