"""The token ids that a loaded model can take."""

import base64
import sys
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from tuneyard.common.errors import UserError
from tuneyard.data.images.decoding import measure
from tuneyard.data.rendering.image_ids import image_id
from tuneyard.data.rendering.render import Renderer
from tuneyard.spec.interactive import Sample
from tuneyard.training.sampling.constraints import Vocabulary
from tuneyard.training.vision.inputs import vision_of
from tuneyard.training.vision.pictures import Picture


class ModelTokens:
    def __init__(self, renderer: Renderer, model: Any) -> None:
        self.renderer, self._model = renderer, model
        # Models without position embeddings name no limit.
        self.context_tokens = renderer.context_tokens or sys.maxsize
        self.vocabulary: int = model.config.get_text_config().vocab_size

    @cached_property
    def grammar_vocabulary(self) -> Vocabulary:
        return Vocabulary(self.renderer, self.vocabulary)

    def token_ids(self, values: Sequence[float], where: str) -> np.ndarray:
        """Checked here, since on a GPU an id that is out of range would break the device for every run."""
        # Whole numbers too large for numpy stay Python's, which compare all the same.
        tokens = np.array(values)
        if len(wrong := np.flatnonzero((tokens < 0) | (tokens >= self.vocabulary) | (tokens % 1 != 0))):
            raise UserError(
                f"{where} has the token id {values[wrong[0]]} at position {wrong[0]}, and this model's ids are the "
                f"whole numbers from 0 to {self.vocabulary - 1}. Encode the text with this model's tokenizer."
            )
        return tokens.astype(np.int64)

    def pictures_of(self, sample: Sample) -> dict[int, Picture]:
        """By their ids. The model can be shown them for as long as the result is kept."""
        tower = vision_of(self._model).tower
        if not (sample.images and tower and (format := self.renderer.with_image_size(sample.image_size).images)):
            return {}
        if sample.prompt_logprobs:
            raise UserError("A prompt with an image has no log-probabilities. Leave them out.")
        files = {image_id(image, format.size): base64.b64decode(text) for image, text in sample.images.items()}
        return {
            id: tower.pictures.lend(id, Picture(format, measure(data), partial(bytes, data)))
            for id, data in files.items()
        }

    def input_ids(self, values: Sequence[int], where: str) -> np.ndarray:
        if not values:
            raise UserError(f"{where} has no tokens. Give it at least one.")
        if len(values) > self.context_tokens:
            raise UserError(
                f"{where} has {len(values):,} tokens, and this model's context holds {self.context_tokens:,}. "
                "Shorten it."
            )
        return self.token_ids(values, where)
