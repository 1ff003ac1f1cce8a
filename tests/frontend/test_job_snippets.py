"""That each snippet really submits its job is tested in end_to_end/test_pages."""

import pytest

from tuneyard.cli.files.reading import read_settings
from tuneyard.frontend.job_snippets import snippets
from tuneyard.spec.job import JobSpec


@pytest.mark.parametrize(
    "text", ["no", "1e3", "2026-01-01", " a\n  b \n\n", "a\r\nb\n", "\ta\x1b\n#b", "é\u2028\x85\n", "\n"]
)
def test_text_survives_yaml_and_a_trackers_key_is_left_out(tmp_path, text):
    settings = {"model": "tiny", "datasets": ["data_1"], "grpo": {"rewards": [{"type": "regex", "pattern": text}]}}

    written = snippets(JobSpec(**settings, tracking={"wandb": {"api_key": "hush"}}), "http://127.0.0.1:8000")

    (tmp_path / "job.yaml").write_text(written["YAML"], newline="")
    assert read_settings(tmp_path / "job.yaml") == settings | {"tracking": {"wandb": {}}}
    assert "hush" not in str(written)
