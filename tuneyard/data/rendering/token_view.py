"""One row as the model will see it, token by token."""

from typing import Any

from tuneyard.data.rendering.chat_template import Options
from tuneyard.data.rendering.image_ids import image_id
from tuneyard.data.rendering.render import Renderer, TokenSequence
from tuneyard.data.rendering.rows import fit, length_limit
from tuneyard.spec.dataset import Problem
from tuneyard.spec.methods import Method
from tuneyard.spec.preflight import TokenSpan, TokenView

# A character is at most four bytes, so a run longer than this is not one that is still incomplete.
_LONGEST_CHARACTER_RUN = 16
_SHOWN_PAST_CUT = 1000
_SHOWN_PIECES = 3


def token_view(
    renderer: Renderer, row: dict[str, Any], method: Method, max_tokens: int | None, options: Options = None
) -> TokenView:
    """A span is one token, or the few that spell one character between them, or a run of an image's.

    Whether a GRPO row can be scored depends on a job's rewards, so that is left to the preflight.
    """
    limit = length_limit(max_tokens, renderer.context_tokens, method)
    (rendered,) = renderer.tokenize([draft := renderer.draft(row, method, limit, options)])
    first, *others = fit(rendered, method, max_tokens, limit)
    problems = [Problem(level=finding.level, message=finding.message()) for finding in first.findings]
    shown = [sequence for piece in [first, *others][:_SHOWN_PIECES] for sequence in piece.sequences]
    if others:
        message = f"The text is split into {len(others) + 1:,} pieces, with nothing lost. {len(shown)} are shown."
        problems.append(Problem(level="notice", message=message))
    images = {image_id(image, renderer.images.size): image for image in draft.image_hashes} if renderer.images else {}
    spans = [_spans(renderer, sequence, images, limit, bool(shown)) for sequence in shown or rendered.sequences]
    return TokenView(sequences=spans, problems=problems)


def _spans(
    renderer: Renderer, sequence: TokenSequence, images: dict[int, str], limit: int, used: bool
) -> list[TokenSpan]:
    ids = sequence.tokens[: limit + _SHOWN_PAST_CUT].tolist()
    tokens = renderer.in_vocabulary(ids)
    decode = renderer.tokenizer.backend_tokenizer.decode
    spans: list[TokenSpan] = []
    previous = start = 0
    for end in range(1, len(tokens) + 1):
        image = images.get(ids[end - 1])
        if image and spans and spans[-1].image == image:
            spans[-1].tokens, spans[-1].cut = spans[-1].tokens + 1, end > limit
            previous, start = start, end
            continue
        # Decoded after the last span, because SentencePiece drops the space that a text starts with.
        before = decode(tokens[previous:start], skip_special_tokens=False)
        text = decode(tokens[previous:end], skip_special_tokens=False)
        incomplete = text.endswith("\ufffd") and end - start < _LONGEST_CHARACTER_RUN
        if incomplete and end < len(tokens) and tokens[end] not in renderer.special_token_ids:
            continue
        spans.append(
            TokenSpan(
                text=text[len(before) :],
                trained=used and bool(sequence.trained[end - 1]),
                special=tokens[end - 1] in renderer.special_token_ids,
                cut=end > limit,
                image=image,
            )
        )
        previous, start = start, end
    if hidden := len(sequence) - len(tokens):
        spans.append(TokenSpan(text=f" … {hidden:,} more tokens", trained=False, special=False, cut=True))
    return spans
