"""The model, the adapter's settings and the token ids, as the baselines take them."""

from typing import Any

import numpy as np
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from benchmarks.device import working_dtype
from benchmarks.trial import Trial

IGNORED_LABEL = -100


def load_base(trial: Trial, device: torch.device) -> Any:
    torch.manual_seed(trial.spec.training.seed)
    return AutoModelForCausalLM.from_pretrained(trial.model, dtype=working_dtype(device), device_map={"": device})


def lora_config(trial: Trial) -> LoraConfig:
    tuning = trial.spec.tuning
    targets = "all-linear" if tuning.target_modules == "all" else tuning.target_modules
    return LoraConfig(task_type="CAUSAL_LM", r=tuning.rank, lora_alpha=tuning.alpha, target_modules=targets)


def labelled_ids(trial: Trial) -> list[dict[str, list[int]]]:
    # Imported here, so that it is no part of a cold TRL script's start.
    from tuneyard.data.tokens import TokenFile

    return [
        {"input_ids": one.tokens.tolist(), "labels": np.where(one.trained, one.tokens, IGNORED_LABEL).tolist()}
        for row in TokenFile(trial.tokens)
        for one in row.sequences
    ]


def pair_ids(trial: Trial) -> list[dict[str, list[int]]]:
    from tuneyard.data.tokens import TokenFile

    return [
        {
            "prompt_ids": chosen.tokens[~chosen.trained].tolist(),
            "chosen_ids": chosen.tokens[chosen.trained].tolist(),
            "rejected_ids": rejected.tokens[rejected.trained].tolist(),
        }
        for chosen, rejected in (row.sequences for row in TokenFile(trial.tokens))
    ]
