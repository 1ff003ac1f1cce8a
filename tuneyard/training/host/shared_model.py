"""The loaded model that a host's runs and samples share. Nothing ever changes its weights."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property

import torch
from trl.trainer.utils import disable_dropout_in_model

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
from tuneyard.training.sampling.model_tokens import ModelTokens
from tuneyard.training.sampling.repacking import repacked_forwards
from tuneyard.training.vision.attaching import show_requests


class SharedModel(ModelTokens):
    """The model stays in evaluation mode. With no dropout, one run's random draws cannot disturb another's."""

    def __init__(self, task: HostTask, folder: WorkFolder, events: EventLog, hardware: Hardware) -> None:
        self.hardware = hardware
        self.name, self.revision = adapter_base(
            task.model_name, task.model_revision, task.model_path, is_tuned=bool(task.base_weights)
        )
        weights = folder.root / task.base_weights if task.base_weights else task.model_path
        self.model = read_model(weights, dtype=hardware.dtype, device_map={"": hardware.device})
        # The self-check tries training mode, and would take dropout for a reason not to share prefixes.
        disable_dropout_in_model(self.model)
        add_scoring(self.model.eval().requires_grad_(False))
        super().__init__(Renderer.load(task.model_path), self.model)
        if self.renderer.images:
            show_requests(self.model, hardware)
        self.targets = Targets(self.model)

        with self._trial_adapter():
            plain = LogProbs(hardware, 1)
            self.scoring = checked(plain, self.model, self.renderer.tokenizer, self.context_tokens, events.warning)
            self.room = Room(self.model, self.scoring)

    def checkpointing(self, enabled: bool) -> AbstractContextManager[None]:
        return checkpointed(self.model.parts.layers if enabled else [])

    @cached_property
    def sampling_forwards(self) -> Forwards:
        """Faster forward functions for sampling, if there is room for the copy of the weights that they hold."""
        size = sum(weight.nbytes for weight in self.model.parameters())
        forwards = repacked_forwards(self.model) if self.room.has(2 * size) else {}
        self.room.claim(self, size if forwards else 0)
        return forwards

    @contextmanager
    def _trial_adapter(self) -> Iterator[None]:
        """The self-check compares gradients, and the sizing counts what they need. Both look among the parameters."""
        trial = LoraWeights.new(Adapter(rank=8), self.targets, self.hardware.device)
        self.model.trial_adapter = torch.nn.ParameterList(trial.matrices.values())
        with trial.applied():
            yield
        del self.model.trial_adapter
