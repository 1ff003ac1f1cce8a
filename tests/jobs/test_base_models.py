import io
import json
import stat
import zipfile

import pytest

from tuneyard.jobs.base_models import description_folder
from tuneyard.jobs.models import ModelVersion
from tuneyard.spec.errors import UserError


def describe(machine, member, content="{}", revision="abc"):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(member, content)
    query = {"source": "folder", "name": "odd", "revision": revision, "parameters": 1}
    return machine.send("PUT", "models", buffer.getvalue(), query_params=query).status_code


def test_a_models_name_is_never_taken_for_a_path(ada, machine, tiny_model):
    spec = ada.spec()

    for name in (str(tiny_model), "../tiny", "./tiny", "~/tiny", "tiny/../tiny", ".."):
        assert "is not a template" in ada.refusal("POST", "jobs", spec | {"model": name})["fields"]["model"]


def test_a_description_stays_inside_its_folder(machine):
    assert {describe(machine, name) for name in ("../config.json", "/config.json", "..\\config.json")} == {400}
    assert describe(machine, "config.json", revision="../up") == 400


def test_a_link_in_a_description_becomes_a_plain_file(ada, machine):
    link = zipfile.ZipInfo("notes.jinja")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    describe(machine, link, "../../secret_key")

    file = description_folder(ModelVersion.objects.get(name="odd"), ada.user) / "notes.jinja"

    assert (file.is_symlink(), file.read_text()) == (False, "../../secret_key")


def test_a_description_that_names_files_elsewhere_is_never_loaded(ada, machine):
    describe(machine, "tokenizer_config.json", json.dumps({"vocab": "../../secret_key"}))

    for _ in range(2):
        with pytest.raises(UserError, match="not beside it"):
            description_folder(ModelVersion.objects.get(name="odd"), ada.user)
