import hashlib
import html
import json

from tests.support.server import Member
from tuneyard.jobs.models import Checkpoint
from tuneyard.jobs.storage.stores import open_store


def add_config(work, name, config, folder):
    """To the result that the stand-in for a worker has stored."""
    result, file = Checkpoint.objects.get(kind="result", **work), folder / name
    file.write_text(json.dumps(config))
    open_store(result.work.storage.bucket).put_file(f"{result.prefix}/{name}", file)
    entry = {"name": name, "size": file.stat().st_size, "sha256": hashlib.sha256(file.read_bytes()).hexdigest()}
    result.stored_manifest["files"].append(entry)
    result.save()


def test_a_results_commands_follow_its_stored_config_and_are_for_its_team_alone(ada, machine, tmp_path):
    job_id = machine.complete(ada.validated_job())
    browser, url = ada.browser(), f"/jobs/{job_id}/loading"
    assert url in browser.get(f"/jobs/{job_id}").text
    assert "no stored weights with a config" in browser.get(url).text

    config = {"base_model_name_or_path": "<b>", "r": 8, "target_modules": ["model.language_model.layers.0.mlp.up_proj"]}
    add_config({"job": job_id}, "adapter_config.json", config, tmp_path)

    shown = browser.get(url).text
    assert "AutoModelForImageTextToText.from_pretrained('<b>')" in html.unescape(shown)
    assert "&lt;b&gt;" in shown
    assert Member("bo").browser().get(url).status_code == 404


def test_an_export_that_had_to_be_in_fp32_says_so_in_its_row_and_in_its_commands(ada, machine, tmp_path):
    export_id = ada.call("POST", "exports", {"sources": [{"id": machine.complete(ada.validated_job())}]})["id"]
    run = machine.take(export_id)
    messages = ["Rounding to bf16 loses too much. Serve the adapter.", "Something else"]
    run.report(*({"type": "log", "level": "warning", "message": message} for message in messages))
    run.commit("result", 0)
    run.finish("succeeded")
    add_config({"export": export_id}, "config.json", {"model_type": "llama", "dtype": "float32"}, tmp_path)

    row, commands = (ada.browser().get(f"/exports/{export_id}/{part}").text for part in ("row", "loading"))

    assert [message in row for message in messages] == [True, False]
    assert "--dtype float32" in commands


def test_a_gguf_export_shows_what_quantising_cost_and_the_commands_for_its_files(ada, machine, tmp_path):
    job_id = machine.complete(ada.validated_job(name="It's $(mine); <i>--x"))
    export_id = ada.call("POST", "exports", {"sources": [{"id": job_id}], "format": "gguf"})["id"]
    machine.beat(has_llama_cpp=True)
    run = machine.take(export_id)
    score = {"metric": "accuracy", "rows": 50, "is_right_or_wrong": True, "before": 0.96, "after": 0.9, "changed": 4}
    run.report({"type": "exported", "difference": 0.1, "score": score, "notes": ["A <note>"]})
    run.commit("result", 0)
    run.finish("succeeded")
    for name in ("model-q8_0.gguf", "Modelfile"):
        add_config({"export": export_id}, name, {}, tmp_path)

    page, commands = (ada.browser().get(url).text for url in (f"/jobs/{job_id}", f"/exports/{export_id}/loading"))

    assert "got 45 of 50 held-out rows right, against 48 before quantising. Quantising changed 4 replies" in page
    assert "A &lt;note&gt;" in page
    assert "ollama create it-s-mine-i-x-gguf-q8_0 --file PATH_OF_THE_UNZIPPED_FOLDER/Modelfile" in commands
    assert "llama-server --model PATH_OF_THE_UNZIPPED_FOLDER/model-q8_0.gguf" in commands
    assert ada.call("GET", f"exports/{export_id}")["score"] == score
