"""The fair prompt: an instruction and a few training rows, put in front of a held-out prompt as earlier turns."""

from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Self

from tuneyard.data.rendering.image_ids import image_ids_in
from tuneyard.data.rendering.render import Renderer
from tuneyard.training.evaluation.samples import EvalPrompt, Turns
from tuneyard.training.loop.session import Session

MOST_EXAMPLES = 4
MOST_SHORT_EXAMPLES = 16
EXAMPLE_TOKENS = 1536


@dataclass(frozen=True)
class BaselinePrompt:
    instruction: str
    examples: int
    prompts: list[list[int]]

    @classmethod
    def of(
        cls, session: Session, instruction: str, examples: Sequence[EvalPrompt], asked: Sequence[EvalPrompt], room: int
    ) -> Self | None:
        """`room` is the most tokens that it may add. None if nothing fits, or the rows are not conversations."""
        turns, renderer = Turns.of(session), session.renderer
        texts = [turns.text_of(prompt.tokens) for prompt in asked]
        if not turns.opening or not all(turns.opening in text for text in texts):
            return None
        # Some templates put the system message into the first user turn. It stays in front, and is not repeated.
        said = [_last_turn(turns, example) for example in examples]
        common = commonprefix([*(text.partition(turns.opening)[2] for text in texts), *said])  # noqa: RUF071
        if (images := renderer.images) and images.opening in common:
            # Different images are spelled alike.
            common = common.partition(images.opening)[0].removesuffix("\n\n")
        shared = "".join(common.rpartition("\n\n")[:2]) if examples else ""
        added, added_ids = [f"{instruction}\n\n" if instruction else ""], []
        if (room := min(room - len(renderer.encode(added[0])), EXAMPLE_TOKENS)) < 0:
            return None
        for example, text in zip(examples, said, strict=True):
            assert example.reference is not None
            exchange = turns.exchange(text.removeprefix(shared), example.reference.content.strip())
            if exchange and (tokens := len(renderer.encode(exchange))) <= room:
                added.append(exchange)
                room -= tokens
                ids = image_ids_in(example.tokens)
                added_ids += ids[len(ids) - _image_tokens(renderer, text) :]
        if not (front := "".join(added)):
            return None
        start = turns.opening + shared
        prompts = []
        for prompt, text in zip(asked, texts, strict=True):
            ids, earlier = image_ids_in(prompt.tokens), _image_tokens(renderer, text.partition(start)[0])
            ids[earlier:earlier] = added_ids
            prompts.append(turns.tokens_of(text.replace(start, start + front, 1), ids))
        return cls(instruction, len(added) - 1, prompts)


def _image_tokens(renderer: Renderer, text: str) -> int:
    return text.count(renderer.images.token) if renderer.images else 0


def _last_turn(turns: Turns, example: EvalPrompt) -> str:
    """With its images, which a person is shown apart from the text."""
    if not example.images:
        return example.text
    return turns.text_of(example.tokens).rpartition(turns.opening)[2].removesuffix(turns.closing)
