import json
from pathlib import Path

import pytest
import torch

from tests.training.exports.folders import base_model, load, logits
from tuneyard.training.exports.loading import compute_in_fp32, load_whole

MAPS = Path("/proc/self/maps")


@pytest.mark.skipif(not MAPS.exists(), reason="Needs Linux")
def test_a_model_computes_in_fp32_while_its_weights_stay_in_their_file(tmp_path):
    """The memory estimate rests on this."""
    folder = base_model(tmp_path, dtype=torch.bfloat16)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "float16"}))

    model = load_whole(folder)
    compute_in_fp32(model)

    torch.testing.assert_close(logits(model), logits(load(folder)))
    mapped = [line.split()[0].split("-") for line in MAPS.read_text().splitlines() if str(folder) in line]
    for weight in model.parameters():
        assert any(int(start, 16) <= weight.data_ptr() < int(end, 16) for start, end in mapped)
