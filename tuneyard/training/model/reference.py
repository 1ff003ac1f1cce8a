"""The model as the job started with it: what DPO and GRPO's KL term hold to, and what the verdict compares with."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from tuneyard.data.rendering.render import TokenSequence
from tuneyard.spec.workfolder import TrainerTask, WorkFolder
from tuneyard.training.checkpoints.weights import evaluating, trained_slices
from tuneyard.training.engines.base import Engine
from tuneyard.training.logprobs.primitive import LogProbs
from tuneyard.training.loop.sizing import in_fitting_passes
from tuneyard.training.model.loading import load_start
from tuneyard.training.vision.attaching import share_vision


class Reference:
    """Create it before a checkpoint is read, because it copies the adapter that the job started from."""

    def __init__(self, task: TrainerTask, folder: WorkFolder, engine: Engine, model: Any, scoring: LogProbs) -> None:
        self.scoring = scoring
        self._task, self._folder, self._engine, self._model = task, folder, engine, model
        self._first_adapter: list[torch.Tensor] = []
        if task.spec.tuning.is_adapter and task.start_adapter:
            self._first_adapter = [slice_.clone() for slice_ in trained_slices(self._model)]

    def load(self) -> None:
        """Take the memory that it needs now, and not at its first use."""
        with self.model():
            pass

    @contextmanager
    def model(self) -> Iterator[Any]:
        """With an adapter, yields the training model with its adapter switched. All ranks must enter together."""
        if not self._task.spec.tuning.is_adapter:
            yield self._frozen_copy
            return
        switch = self._swap_adapters if self._first_adapter else self._toggle_adapter
        switch()
        try:
            with evaluating(self._model):
                yield self._model
        finally:
            switch()

    def log_probs(self, sequences: Sequence[TokenSequence], temperature: float = 1.0) -> list[torch.Tensor]:
        with self.model() as model, self._engine.out_of_step(model):
            return in_fitting_passes(self.scoring, self._engine, lambda way: way.each(model, sequences, temperature))

    @cached_property
    def _frozen_copy(self) -> Any:
        engine = self._engine
        # FSDP rounds every weight of the training model as it gathers it.
        dtype = engine.hardware.dtype if engine.shards_weights else engine.trained_dtype
        model = load_start(
            self._task, self._folder, engine, dtype if self._task.start_adapter else engine.as_loaded(dtype)
        ).requires_grad_(False)
        # Autocast rounds the training model's linear layers alone. The same here, so that the two start out equal.
        embeddings = model.get_input_embeddings().weight
        for layer in [] if engine.shards_weights else model.modules():
            if isinstance(layer, torch.nn.Linear) and layer.weight is not embeddings:
                layer.weight.data = layer.weight.data.to(engine.hardware.dtype)
        model.parts.compiler.is_proven = self.scoring.compiled
        share_vision(self._model, model, engine.hardware)
        return engine.place(model, narrows_frozen=True).eval()

    def _toggle_adapter(self) -> None:
        # PEFT's own switch also freezes the weights, and FSDP would take that to be for good.
        for layer in self._model.modules():
            if isinstance(layer, BaseTunerLayer):
                layer._disable_adapters = not layer._disable_adapters

    def _swap_adapters(self) -> None:
        for live, aside in zip(trained_slices(self._model), self._first_adapter, strict=True):
            held = live.clone()
            live.copy_(aside)
            aside.copy_(held)
