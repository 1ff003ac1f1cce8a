"""What to make from which folders. Nothing here needs a job, so a folder from anywhere can be exported."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tuneyard.common.errors import UserError
from tuneyard.data.rendering.chat_template import Options
from tuneyard.spec.export import Format
from tuneyard.spec.gguf import Quantization
from tuneyard.spec.load_commands import ADAPTER_CONFIG
from tuneyard.spec.workfolder import TrainerTask, WorkFolder

OnProgress = Callable[[float, str], None]
"""Takes the share that is done, and what is being done. It may raise, to stop the work."""


@dataclass(frozen=True)
class Source:
    name: str
    """What error messages call this source."""
    folder: Path
    weight: float = 1

    @property
    def is_adapter(self) -> bool:
        return (self.folder / ADAPTER_CONFIG).is_file()


@dataclass(frozen=True)
class Request:
    sources: list[Source]
    model_path: Path
    """The base model, with its tokenizer."""
    model_name: str
    model_revision: str | None = None
    base_weights: Path | None = None
    """A fully tuned model that the sources were trained from, in place of the base model's own weights."""
    format: Format = "merged"
    quantization: Quantization = "q8_0"
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    shard_gib: float = 5
    template_options: Options = None
    title: str = "A fine-tuned model"
    context_tokens: int = 0
    """The longest text that training saw, if that is known."""
    job: tuple[TrainerTask, WorkFolder] | None = None
    """A GGUF file is scored on its held-out rows."""

    @property
    def adapters(self) -> list[Source]:
        return [source for source in self.sources if source.is_adapter]

    @property
    def could_be_adapter(self) -> bool:
        return bool(self.adapters) and not self.base_weights

    @property
    def start(self) -> Path:
        """The weights that training started from."""
        return self.base_weights or self.model_path

    @property
    def weights(self) -> Path:
        """The whole model that is read: the one under the adapters, or the fully tuned one."""
        return self.start if self.adapters else self.sources[0].folder

    def require_possible(self) -> None:
        for source in self.sources:
            if source.is_adapter:
                continue
            if not (source.folder / "config.json").is_file():
                raise unusable(source.name, f"it has neither {ADAPTER_CONFIG} nor config.json")
            if len(self.sources) > 1 or source.weight != 1 or self.format == "adapter":
                raise UserError(
                    f"{source.name} is a fully tuned model and has no adapter. Export it alone, with weight 1, "
                    "in the merged format or as GGUF.",
                    code="export_impossible",
                )
        if self.base_weights and self.format == "adapter":
            raise UserError(
                f"This adapter was trained on a fully tuned model. On {self.model_name} it would load, and give "
                "wrong outputs. Choose the merged format.",
                code="export_impossible",
            )


def unusable(name: str, reason: str | Exception) -> UserError:
    text = " ".join(str(reason).split())[:400].rstrip(". ")
    return UserError(f"{name} cannot be exported: {text}. Choose another source.", code="source_unusable")


def within(progress: OnProgress, start: float, end: float) -> OnProgress:
    """A progress callback for one part of the work, which counts its own share from 0 to 1."""
    return lambda share, doing: progress(start + share * (end - start), doing)
