import os
import subprocess
import sys

import pytest
import torch

from tests.training.jobs import REPOSITORY

COMPARE = """
import sys, torch
from transformers import AutoModelForCausalLM
from tuneyard.spec.job import Tuning
from tuneyard.training.model.loading import with_adapter
from tuneyard.training.sampling.repacking import repacked, repacked_forwards

base = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16)
model = with_adapter(base, Tuning(alpha=32), [name for name, _ in base.named_modules() if name.endswith("_proj")])
tokens = torch.arange(40)[None]
with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
    before = model(tokens).logits.float()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.normal_(std=0.05)
    plain = model(tokens).logits.float()
    with repacked(model, 8):
        packed = model(tokens).logits.float()
    print(len(repacked_forwards(model)), float((packed - plain).norm() / (plain - before).norm()))
"""


@pytest.mark.slow
@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="The processor has no bf16 instructions")
def test_layers_repacked_in_bf16_keep_their_adapter(tiny_model):
    # In a process of its own, since the other tests hide those instructions from oneDNN.
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "ALL"}
    command = [sys.executable, "-c", COMPARE, tiny_model]

    layers, error = subprocess.check_output(command, cwd=REPOSITORY, env=environment).split()

    assert (int(layers), float(error) < 0.1) == (15, True)
