"""What is refused, or left out, with no runtime at hand."""

from tests.training.exports.folders import adapter, base_model, export_job, failure_of, result_of


def test_a_model_that_the_converter_does_not_know_is_refused_with_another_way(tmp_path):
    base = base_model(tmp_path / "base", "gpt2")

    failure = failure_of(export_job(tmp_path / "export", base, adapter(tmp_path / "lora", base), format="gguf"))

    assert failure.code == "export_impossible"
    assert "'gpt2' cannot be exported as GGUF" in failure.message
    assert "convert_hf_to_gguf.py" in failure.message


def test_a_worker_without_llama_cpp_says_what_to_install_and_leaves_it_to_another(tmp_path, base, lora, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))

    failure = failure_of(export_job(tmp_path, base, lora, format="gguf"))

    assert (failure.code, failure.retry) == ("llama_cpp_missing", True)
    assert "micromamba create" in failure.message


def test_a_template_that_go_cannot_follow_gets_no_modelfile_and_no_command(tmp_path, lora):
    base = base_model(tmp_path / "base")
    numbered = "{% for message in messages %}{{ loop.index }}. {{ message.content }}<|im_end|>{% endfor %}"
    (base / "chat_template.jinja").write_text(numbered)

    folder = result_of(export_job(tmp_path / "export", base, lora))

    assert not (folder / "Modelfile").exists()
    assert "ollama create" not in (folder / "README.md").read_text()
