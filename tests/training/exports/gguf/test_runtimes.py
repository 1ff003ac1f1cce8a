"""Exports in real llama.cpp and real Ollama, against transformers and PEFT on the files that they were made from."""

import re
import shlex
import subprocess
from dataclasses import replace

import gguf
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

from tests.support.processes import find_program
from tests.training.exports.folders import export_job, exported, failure_of, result_of
from tests.training.exports.gguf.models import KINDS, model_folder
from tuneyard.cli.loading import print_usage
from tuneyard.training.exports.gguf import llama_cpp as programs
from tuneyard.training.exports.gguf.weights import GgufModel

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("llama_cpp")]

SYSTEM = {"role": "system", "content": "Be {{ brief }}."}
USER = {"role": "user", "content": "I'll pay $1,234 for getHTTPCode, DON'T round it!\n\n  你好 🙂"}
CHATS = [[USER], [SYSTEM, USER], [SYSTEM, USER, {"role": "assistant", "content": "Twelve pens."}, USER]]


class Tuned:
    """A base model and an adapter on it."""

    def __init__(self, root, kind, template=None):
        self.root, self.base, self.adapter = root, model_folder(root / "base", kind), root / "adapter"
        if template:
            (self.base / "chat_template.jinja").write_text(template, encoding="utf-8")
        self.tokenizer = AutoTokenizer.from_pretrained(self.base)
        targets = r"(?!.*vision).*\.(q_proj|k_proj|o_proj|in_proj_qkv|out_proj)"
        config = LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
        self.model = get_peft_model(kind.auto_class.from_pretrained(self.base), config)
        self.model.save_pretrained(self.adapter)

    def job(self, **settings):
        return export_job(self.root / "export", self.base, self.adapter, **{"format": "gguf"} | settings)

    def prompt(self, chat, **options):
        return self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False, **options)

    @torch.no_grad()
    def likeliest(self, chat, **options):
        """The log-probabilities of the three likeliest first tokens."""
        logits = self.model(torch.tensor([self.prompt(chat, **options)])).logits
        return pytest.approx(logits[0, -1].log_softmax(-1).topk(3).values.tolist(), abs=0.02)


def logprobs(tokens):
    return [candidate["logprob"] for candidate in tokens[0]["top_logprobs"]]


def assert_same_in_llama_cpp(tuned, file, **options):
    with programs.serving(file, 512, lambda: None) as server:
        for chat in CHATS:
            assert server.chat_prompt(chat) == tuned.prompt(chat, **options)
            asked = {"messages": chat, "max_tokens": 2, "temperature": 0, "logprobs": True, "top_logprobs": 3}
            [choice] = server.ask("/v1/chat/completions", asked)["choices"]
            assert logprobs(choice["logprobs"]["content"]) == tuned.likeliest(chat, **options)


def assert_same_in_ollama(tuned, ollama, name, **options):
    bos = tuned.tokenizer.bos_token or ""
    for chat in CHATS:
        prompt = tuned.prompt(chat, **options)
        reply = ollama.ask("chat", name, messages=chat, logprobs=True, top_logprobs=3)
        text = tuned.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False, **options)
        assert ollama.chat_text(name, chat).removeprefix(bos) == text.removeprefix(bos)
        assert reply["prompt_eval_count"] == len(prompt)
        assert logprobs(reply["logprobs"]) == tuned.likeliest(chat, **options)
    # Only this route tells the ids. It leaves out a BOS that Ollama adds, which the counts above include.
    context = ollama.ask("generate", name, prompt=USER["content"])["context"]
    prompt, ids = (
        [one for one in some if one != tuned.tokenizer.bos_token_id]
        for some in (tuned.prompt([USER], **options), context)
    )
    assert ids[: len(prompt) - 1] == prompt[:-1]


@pytest.mark.parametrize("name", KINDS)
def test_each_architecture_reads_the_same_tokens_and_predicts_the_same_in_both_runtimes(tmp_path, ollama, name):
    tuned = Tuned(tmp_path, KINDS[name])
    job = tuned.job(quantization="f16")

    folder = result_of(job)

    assert sorted(path.name for path in folder.iterdir()) == ["Modelfile", "README.md", "model-f16.gguf"]
    assert not any("tools" in note for note in exported(job).notes)
    assert_same_in_llama_cpp(tuned, folder / "model-f16.gguf")
    assert_same_in_ollama(tuned, ollama, ollama.create(name, folder))
    stops = re.findall(r'stop +"(.*)"', ollama.shell(f"ollama show {name} --parameters"))
    assert stops == KINDS[name].stops.split()


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_a_merged_export_keeps_its_template_and_its_rope_in_ollama(tmp_path, ollama, name):
    tuned = Tuned(tmp_path, KINDS[name])

    folder = result_of(tuned.job(format="merged"))

    assert_same_in_ollama(tuned, ollama, ollama.create(f"merged-{name}", folder))


def test_the_options_of_training_hold_although_llama_cpp_has_its_own_default(tmp_path, ollama):
    tuned, options = Tuned(tmp_path, KINDS["qwen3"]), {"enable_thinking": False}
    assert tuned.prompt([USER]) != tuned.prompt([USER], **options)

    folder = result_of(tuned.job(quantization="f16", job={"training": {"template_options": options}}))

    assert_same_in_llama_cpp(tuned, folder / "model-f16.gguf", **options)
    assert_same_in_ollama(tuned, ollama, ollama.create("unthinking", folder), **options)


def test_a_default_system_prompt_and_a_name_stay_text_in_the_printed_commands(tmp_path, ollama, capsys):
    text = 'Say """ {{ .Prompt }} `x` \\n\nPARAMETER seed 7\nSYSTEM """\u2028\t模型 🙂'
    template = (
        "{% if messages[0].role != 'system' %}<|im_start|>system\n{{ desk }}<|im_end|>\n{% endif %}"
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    tuned = Tuned(tmp_path, KINDS["qwen2"], template)
    settings = {"name": f"--It's $(touch {tmp_path}/touched)", "training": {"template_options": {"desk": text}}}
    folder = result_of(tuned.job(quantization="f16", job=settings)).rename(tmp_path / "it's my $HOME")

    print_usage(folder)

    printed = capsys.readouterr().err
    create, run, cli = (
        re.search(rf"(?m)^{start} .*", printed)[0] for start in ("ollama create", "ollama run", "llama-cli")
    )
    ollama.shell(create)
    name = shlex.split(run)[2]
    assert text in ollama.chat_text(name, [USER])
    assert "seed" not in ollama.shell(f"ollama show {name} --parameters")
    assert_same_in_ollama(tuned, ollama, name, desk=text)
    assert not (tmp_path / "touched").exists()
    said = subprocess.run(
        [find_program("sh"), "-c", f"{cli} --threads 1 --predict 3 --single-turn --prompt Hello"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    reply = tuned.model.generate(
        torch.tensor([tuned.prompt([{"role": "user", "content": "Hello"}], desk=text)]), max_new_tokens=3
    )
    assert tuned.tokenizer.decode(reply[0, -3:]) in said.stdout, said.stderr


@pytest.mark.parametrize(("quantization", "stored"), [("q8_0", "Q8_0"), ("q4_k_m", "Q4_K")])
def test_a_quantised_file_is_what_is_checked_and_all_that_is_kept(tmp_path, quantization, stored):
    # Wide enough for the blocks of a K-quant.
    job = Tuned(tmp_path, replace(KINDS["qwen2"], text={"hidden_size": 256, "head_dim": 64})).job(
        quantization=quantization
    )

    [file] = result_of(job).rglob("*.gguf")

    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    assert (file.name, types["blk.0.attn_q.weight"]) == (f"model-{quantization}.gguf", stored)
    least, most = {"q8_0": (0.005, 0.1), "q4_k_m": (0.1, 1)}[quantization]
    assert least < exported(job).difference < most


def test_a_file_that_predicts_otherwise_is_discarded(tmp_path, monkeypatch):
    monkeypatch.setattr(GgufModel, "_laid_out", lambda self, name, tensor: [(name, tensor)])

    failure = failure_of(Tuned(tmp_path, KINDS["llama"]).job())

    assert (failure.code, "log-probability differs" in failure.message) == ("export_mismatch", True)


def test_a_file_that_would_not_stop_is_discarded(tmp_path):
    kind = replace(KINDS["qwen2"], stops="<|im_end|> <one> <two> <three>")

    assert "would not stop at <three>" in failure_of(Tuned(tmp_path, kind).job()).message


def test_a_file_that_prompts_otherwise_is_discarded(tmp_path):
    # The two Jinja engines write this number differently.
    template = "{{ 0.00001 }}{% for message in messages %}{{ message.content }}<|im_end|>{% endfor %}"

    assert "does not write the prompt" in failure_of(Tuned(tmp_path, KINDS["qwen2"], template).job()).message


def test_a_tokenizer_that_llama_cpp_would_split_otherwise_is_refused(tmp_path):
    failure = failure_of(Tuned(tmp_path, replace(KINDS["qwen2"], model_type="llama", split=r"\S{1,3}")).job())

    assert failure.code == "export_impossible"
    assert "split a text into other tokens" in failure.message
