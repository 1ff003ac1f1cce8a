"""The loaded model that a host's runs and samples share. Nothing ever changes its weights."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property

import numpy as np
import torch
from trl.trainer.utils import disable_dropout_in_model

from tuneyard.common.errors import UserError
from tuneyard.data.rendering.render import Renderer
from tuneyard.spec.interactive import Adapter, HostTask
from tuneyard.spec.workfolder import WorkFolder
from tuneyard.training.checkpoints.weights import adapter_base, read_model
from tuneyard.training.host.free_memory import Room
from tuneyard.training.host.lora_weights import LoraWeights
from tuneyard.training.logprobs.primitive import LogProbs, add_scoring
from tuneyard.training.logprobs.selfcheck import checked
from tuneyard.training.model.patching import Forwards, checkpointed
from tuneyard.training.model.targets import Targets
from tuneyard.training.runtime.eventlog import EventLog
from tuneyard.training.runtime.hardware import Hardware
from tuneyard.training.sampling.constraints import Vocabulary
from tuneyard.training.sampling.repacking import repacked_forwards


class SharedModel:
    """The model stays in evaluation mode. With no dropout, one run's random draws cannot disturb another's."""

    def __init__(self, task: HostTask, folder: WorkFolder, events: EventLog, hardware: Hardware) -> None:
        self.hardware = hardware
        self.name, self.revision = adapter_base(
            task.model_name, task.model_revision, task.model_path, is_tuned=bool(task.base_weights)
        )
        self.renderer = Renderer.load(task.model_path)
        # Models without position embeddings name no limit.
        self.context_tokens = self.renderer.context_tokens or sys.maxsize
        weights = folder.root / task.base_weights if task.base_weights else task.model_path
        self.model = read_model(weights, dtype=hardware.dtype, device_map={"": hardware.device})
        # The self-check tries training mode, and would take dropout for a reason not to share prefixes.
        disable_dropout_in_model(self.model)
        add_scoring(self.model.eval().requires_grad_(False))
        self.vocabulary = self.model.config.get_text_config().vocab_size
        self.targets = Targets(self.model)

        with self._trial_adapter():
            plain = LogProbs(hardware, 1)
            self.scoring = checked(plain, self.model, self.renderer.tokenizer, self.context_tokens, events.warning)
            self.room = Room(self.model, self.scoring)

    def checkpointing(self, enabled: bool) -> AbstractContextManager[None]:
        return checkpointed(self.model.parts.layers if enabled else [])

    @cached_property
    def grammar_vocabulary(self) -> Vocabulary:
        return Vocabulary(self.renderer, self.vocabulary)

    @cached_property
    def sampling_forwards(self) -> Forwards:
        """Faster forward functions for sampling, if there is room for the copy of the weights that they hold."""
        size = sum(weight.nbytes for weight in self.model.parameters())
        forwards = repacked_forwards(self.model) if self.room.has(2 * size) else {}
        self.room.claim(self, size if forwards else 0)
        return forwards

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

    def input_ids(self, values: Sequence[int], where: str) -> np.ndarray:
        if not values:
            raise UserError(f"{where} has no tokens. Give it at least one.")
        if len(values) > self.context_tokens:
            raise UserError(
                f"{where} has {len(values):,} tokens, and this model's context holds {self.context_tokens:,}. "
                "Shorten it."
            )
        return self.token_ids(values, where)

    @contextmanager
    def _trial_adapter(self) -> Iterator[None]:
        """The self-check compares gradients, and the sizing counts what they need. Both look among the parameters."""
        trial = LoraWeights.new(Adapter(rank=8), self.targets, self.hardware.device)
        self.model.trial_adapter = torch.nn.ParameterList(trial.matrices.values())
        with trial.applied():
            yield
        del self.model.trial_adapter
