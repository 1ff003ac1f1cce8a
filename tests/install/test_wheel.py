"""What is cheap to check of an install. `python -m tests.install` does the rest."""

import zipfile

import pytest

from tests.install.environments import Environment, build_wheel, package_files
from tests.support.processes import clean_environment


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("wheel"))


def test_the_wheel_holds_every_file_of_the_package_and_no_other(wheel):
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == package_files()


@pytest.mark.slow
def test_the_bare_package_is_a_client_and_says_what_the_other_commands_need(wheel, tmp_path):
    bare, alone = Environment(tmp_path / "bare"), clean_environment(TUNEYARD_HOME=tmp_path, XDG_CONFIG_HOME=tmp_path)
    bare.install(wheel)

    assert not bare.has("torch", "django", "numpy")
    bare.imports("client")
    assert "train" in bare.tuneyard("--help").stdout
    assert "No server is set" in bare.tuneyard("jobs", env=alone, check=False).stderr
    assert {line.split()[0] for line in bare.tuneyard("doctor", env=alone).stdout.splitlines()} == {"skipped"}
    for extras, command in {"server,worker": ["up"], "server": ["server"], "data": ["data", "check", "-"]}.items():
        refusal = bare.tuneyard(*command, env=alone, check=False)
        assert refusal.returncode == 1
        assert refusal.stderr.endswith(f"Run: pip install 'tuneyard[{extras}] @ {wheel.as_uri()}'\n")
