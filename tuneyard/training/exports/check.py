"""Loading an export as its user will, and comparing its outputs with those of its sources."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoTokenizer, GenerationConfig

from tuneyard.common.errors import TuneyardError, UserError
from tuneyard.data.rendering.chat_template import Options
from tuneyard.data.rendering.render import Renderer
from tuneyard.spec.gguf import QuantizedScore
from tuneyard.training.checkpoints.rounding import MOST_LOST_SHARE
from tuneyard.training.exports.loading import compute_in_fp32, load_whole
from tuneyard.training.exports.request import Request

# What an unrounded export's outputs may differ by, as a share of the change that training made to them.
EXACT_SHARE = 0.01
# Two orders of the same fp32 sums differ by less than this.
NOISE = 1e-4
# Rounding is judged more finely, since a few steps at a low rate change the outputs by less than `NOISE`.
_NO_CHANGE = 1e-5

CHAT = [
    {"role": "user", "content": "Pens cost $3 each. What do 12 cost? Answer in JSON."},
    {"role": "assistant", "content": 'Twelve pens cost 12 * 3 = 36 dollars.\n\n{"answer": 36}'},
    {"role": "user", "content": "Thanks! Why is the sky blue?"},
]
_MOST_TOKENS = 192


@dataclass(frozen=True)
class Comparison:
    difference: float
    """How far the export's outputs are from those of its sources."""
    change: float
    """How far the sources' outputs are from those of the weights that training started from."""

    @property
    def is_exact(self) -> bool:
        return self.difference <= max(NOISE, EXACT_SHARE * self.change)

    @property
    def keeps_change(self) -> bool:
        return self.difference <= max(_NO_CHANGE, MOST_LOST_SHARE * self.change)


@dataclass(frozen=True)
class Built:
    comparison: Comparison
    precision: str | None
    """The precision that a merged model was written in, or a GGUF file's quantization."""
    adapted: list[str]
    """The weights that adapters change."""
    warning: str | None = None
    """Why `auto` gave fp32 and not the base model's precision, and what to do about it."""
    notes: list[str] = field(default_factory=list)
    """What else the user should know before relying on the files."""
    score: QuantizedScore | None = None


class Probe:
    """Every model runs in fp32 on one short chat, so that only its weights make a difference."""

    def __init__(self, renderer: Renderer, options: Options = None) -> None:
        self._renderer = renderer
        self._prompt = renderer.prompt(CHAT, None, options)
        self.tokens = self._prompt[-min(_MOST_TOKENS, renderer.context_tokens or _MOST_TOKENS) :]

    def outputs(self, model: Any) -> torch.Tensor:
        """Each position's log-probabilities of every token."""
        compute_in_fp32(model)
        return model(input_ids=torch.tensor([self.tokens]), use_cache=False).logits[0].float().log_softmax(-1)

    def outputs_of_export(self, folder: Path, request: Request) -> torch.Tensor:
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True)
            prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
            stop_token_ids = GenerationConfig.from_pretrained(folder, local_files_only=True).eos_token_id
            if request.format == "merged":
                model = load_whole(folder)
            else:
                model = PeftModel.from_pretrained(load_whole(request.model_path), folder, torch_device="cpu")
        except Exception as error:  # The loaders raise anything from KeyError to a bare Exception.
            raise mismatch(f"it does not load ({type(error).__name__})") from error
        if prompt != self._prompt:
            raise mismatch("its tokenizer and chat template do not write the prompt that training did")
        if stop_token_ids != self._renderer.stop_token_ids:
            raise mismatch("it would not stop on the tokens that it was trained to stop on")
        return self.outputs(model)


def distance(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """The mean difference in a token's log-probability, with each token counted by how likely it is."""
    likelihood = expected.exp()
    return (likelihood * (expected - actual).abs()).where(likelihood > 0, 0).sum(-1).mean().item()


def require_numbers(outputs: torch.Tensor) -> None:
    if outputs.isnan().any():
        raise UserError(
            "The tuned model's outputs are not numbers. Choose an earlier checkpoint, or smaller weights.",
            code="source_unusable",
        )


def mismatch(reason: str) -> TuneyardError:
    return TuneyardError(
        f"The export failed its check and was discarded: {reason}. Report this with the traceback.",
        code="export_mismatch",
    )
