"""The one place where an image's ids become features, with the positions and the attention that its family gives it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from tuneyard.common.errors import UserError
from tuneyard.data.rendering.image_ids import FIRST_IMAGE_ID, is_image
from tuneyard.training.logprobs.attention import carrying
from tuneyard.training.logprobs.attention_kernels import by_branch
from tuneyard.training.logprobs.packing import Pack
from tuneyard.training.model.patching import replaced
from tuneyard.training.runtime.hardware import Hardware
from tuneyard.training.vision.tower import Tower

Inputs = dict[str, Any]
"""The arguments of a model's forward."""


class Vision:
    """What a model that is shown no images has: it leaves the inputs as they are."""

    tower: Tower | None = None

    @contextmanager
    def in_pass(self, inputs: Inputs, pack: Pack) -> Iterator[Inputs]:
        yield inputs

    @contextmanager
    def in_rows(self, inputs: Inputs, texts: Sequence[Sequence[int]]) -> Iterator[Inputs]:
        """Each row of the inputs is the end of one of `texts`, after any padding."""
        yield inputs

    def shift(self, text: Sequence[int]) -> int:
        """How far the position of the token after `text` is from its index."""
        return 0


def vision_of(model: Any) -> Vision:
    return getattr(model, "vision", None) or Vision()


class ImageVision(Vision):
    tower: Tower

    def __init__(self, model: Any, hardware: Hardware, tower: Tower) -> None:
        """`model` is one that `add_scoring` has prepared."""
        self._backbone, self._hardware, self.tower = model.parts.backbone, hardware, tower

    @contextmanager
    def in_pass(self, inputs: Inputs, pack: Pack) -> Iterator[Inputs]:
        if not is_image(pack.tokens).any():
            yield inputs
            return
        is_tree, (rows, width) = inputs["attention_mask"] is not None, inputs["input_ids"].shape
        tokens = pack.tokens[None] if (rows, width) == (1, len(pack.tokens)) else pack.as_rows(width)[0]
        changes = {}
        if self._attends_within(pack.tokens):
            if not is_tree:
                cause = "This model's attention within an image needs packed rows"
                raise UserError(f"{cause}. Leave training.pad_tokens out.", code="model_unusable")
            attend = by_branch(pack, self._hardware, whole_images=True)
            changes["attention_mask"] = carrying(attend, inputs["position_ids"][0])
        if self._has_grids(pack.tokens):
            shifts = [self._shifts(pack.tokens[path])[:, -count:] for count, path in pack.branches]
            if rows > 1 or width > len(pack.tokens):
                shifts = [np.pad(part, ((0, 0), (0, width - part.shape[1]))) for part in shifts]
            changes["position_ids"] = self._positions(inputs, np.concatenate(shifts, axis=1))
        with self._embedded(inputs | changes, tokens) as embedded:
            yield embedded

    @contextmanager
    def in_rows(self, inputs: Inputs, texts: Sequence[Sequence[int]]) -> Iterator[Inputs]:
        if not any(max(text) >= FIRST_IMAGE_ID for text in texts):
            yield inputs
            return
        tokens, whole = inputs["input_ids"].cpu().numpy(), np.concatenate(texts)
        width, changes = tokens.shape[1], {}
        if self._attends_within(whole):
            earlier = inputs["attention_mask"].shape[1] - width
            kinds = np.pad(is_image(tokens), ((0, 0), (earlier, 0))).astype(np.int64)
            changes["token_type_ids"] = self._hardware.upload(kinds)
        if self._has_grids(whole):
            shifts = [np.pad(self._shifts(np.array(text)), ((0, 0), (width, 0)))[:, -width:] for text in texts]
            changes["position_ids"] = self._positions(inputs, np.concatenate(shifts, axis=1))
        with self._embedded(inputs | changes, tokens) as embedded:
            yield embedded

    def shift(self, text: Sequence[int]) -> int:
        return int(self._shifts(np.array([*text, 0]))[0, -1]) if max(text) >= FIRST_IMAGE_ID else 0

    @contextmanager
    def _embedded(self, inputs: Inputs, tokens: np.ndarray) -> Iterator[Inputs]:
        upload, shown = self._hardware.upload, is_image(tokens)
        if not shown.any():
            yield inputs
            return
        ids, which = np.unique(tokens[shown], return_inverse=True)
        features = self.tower.features(ids.tolist())
        # No pass holds a part of an image, so the tokens with one id go through its features in turn.
        rows, start = np.empty(len(which), np.int64), 0
        for number, some in enumerate(features):
            places = np.flatnonzero(which == number)
            assert len(places) % len(some) == 0, "A pass holds each of its images whole."
            rows[places], start = start + np.arange(len(places)) % len(some), start + len(some)
        embeddings = self._backbone.get_input_embeddings()(upload(np.where(shown, 0, tokens)))
        first, *deeper = torch.cat(features).index_select(0, upload(rows)).to(embeddings.dtype).unbind(1)
        merged = embeddings.flatten(0, 1).index_copy(0, upload(np.flatnonzero(shown)), first).view_as(embeddings)
        plain, more = self._backbone.forward, {"visual_pos_masks": upload(shown), "deepstack_visual_embeds": deeper}
        with replaced({self._backbone: lambda **given: plain(**given | more)} if deeper else {}):
            yield inputs | {"input_ids": None, "inputs_embeds": merged}

    def _attends_within(self, tokens: np.ndarray) -> bool:
        return self.tower.pictures[int(tokens.max())].format.attends_within

    def _has_grids(self, tokens: np.ndarray) -> bool:
        picture = self.tower.pictures[int(tokens.max())]
        return picture.format.grid(*picture.size) is not None

    def _shifts(self, text: np.ndarray) -> np.ndarray:
        """Qwen's positions in time, height and width, less each token's index. An image takes its longer side's."""
        shifts = np.zeros((3, len(text)), np.int64)
        for start in np.flatnonzero(np.diff(is_image(text).astype(int), prepend=0) > 0):
            picture = self.tower.pictures[int(text[start])]
            if grid := picture.format.grid(*picture.size):
                places = np.arange(grid[0] * grid[1])
                end = start + len(places)
                shifts[:, start:end] += np.stack([0 * places, *divmod(places, grid[1])]) - places
                shifts[:, end:] += max(grid) - len(places)
        return shifts

    def _positions(self, inputs: Inputs, shifts: np.ndarray) -> torch.Tensor:
        """The plain ones come first, since the model tells packed sequences apart by them."""
        plain = inputs["position_ids"][None]
        return torch.cat([plain, plain + self._hardware.upload(shifts).view(3, *plain.shape[1:])])
