import pytest

from tests.support.processes import ROOT
from tuneyard.cli.files.sweep_file import read_sweep
from tuneyard.common.errors import UserError


def test_an_id_takes_its_search_from_the_command_line():
    settings, job = read_sweep("job_abc", ["trials=4", "search.tuning.rank=[4, 8]"])

    assert (settings, job) == ({"job": "job_abc", "trials": 4, "search": {"tuning.rank": [4, 8]}}, None)


@pytest.mark.parametrize("name", ["sweep", "classify"])
def test_a_file_has_its_job_under_a_key_or_is_a_job_file(name, monkeypatch):
    monkeypatch.chdir(ROOT)

    settings, job = read_sweep(f"examples/{name}.yaml", ["trials=3", "job.training.epochs=4"])

    assert (settings["trials"], job.settings["training"]["epochs"]) == (3, 4)
    assert job.datasets[0].path == ROOT / "examples/tickets.csv"


def test_a_mistake_is_found_before_any_server_is_asked():
    with pytest.raises(UserError, match="Did you mean 'trials'"):
        read_sweep("job_abc", ["trails=4"])
