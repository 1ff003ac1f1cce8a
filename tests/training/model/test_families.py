"""Today's families, as they are published: against stock TRL, and from the first step to an export and a chat."""

import gc
import re
import shutil
from dataclasses import replace
from functools import cache

import kernels
import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM
from transformers.integrations import hub_kernels
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

from tests.training.exports.folders import TOKENS, export_job, logits, result_of
from tests.training.families import FAMILIES, WINDOW, family_folder, family_model, family_tokenizer, stock_load
from tests.training.host.hosts import Driver, shared_model
from tests.training.jobs import Job, chat, full_precision, relative_error, same_weights
from tests.training.methods.test_parity import (
    ScriptedSampler,
    assert_same_step,
    grpo_job,
    one_step,
    randomise,
    stock_dpo,
    stock_grpo,
    stock_sft,
    tokenizer_of,
)
from tuneyard.common.errors import UserError
from tuneyard.common.model_files import count_parameters, read_shapes
from tuneyard.data.chat.reader import ReplyReader
from tuneyard.data.chat.reply_format import reply_format
from tuneyard.data.model.config import ModelConfig
from tuneyard.data.model.layers import adapted_layers, linear_layers
from tuneyard.data.preflight.report import preflight
from tuneyard.data.rendering.render import Renderer
from tuneyard.data.tokens import TokenFile
from tuneyard.spec.events import Evaluated, PassLayout
from tuneyard.spec.interactive import Sample
from tuneyard.spec.job import Tuning
from tuneyard.spec.load_commands import ADAPTER_CONFIG, MODEL_CONFIG, commands_for
from tuneyard.training.checkpoints import weights
from tuneyard.training.checkpoints.weights import read_model
from tuneyard.training.methods.dpo import DpoTrainer
from tuneyard.training.methods.grpo import GrpoTrainer
from tuneyard.training.methods.sft import SftTrainer
from tuneyard.training.model import loading, towers
from tuneyard.training.model.targets import Targets
from tuneyard.training.sampling import decoding

# Mistral's template would otherwise write a system prompt of its own, which is thousands of these tokens.
OPENING = [{"role": "system", "content": "Be brief."}]
CHATS = [
    {"messages": OPENING + row["messages"]}
    for row in (chat("Hi", "Hello"), chat("Hi", "Help is on its way to you"), chat("Why?", "So", "And?", "No more"))
]
PAIRS = [
    {"prompt": [*OPENING, {"role": "user", "content": question}], "chosen": "Yes, it is as you say", "rejected": "No"}
    for question in ("So?", "Is it so?")
]
TRAINING = {"max_steps": 2, "save_steps": 1, "batch_size": 2, "learning_rate": 0.01}
# The linear layers of the language model's blocks, without routers.
TEXT_LAYERS = r"(model|model\.language_model|language_model\.model)\.layers\.\d+\..*(_proj\w*|per_layer_input_gate)"
# FP8 changes only how these two are loaded.
ARCHITECTURES = [name for name in FAMILIES if name not in ("mistral3", "qwen3_moe_fp8")]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return cache(lambda name: family_folder(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(autouse=True)
def _quick_collections():
    gc.freeze()
    yield
    gc.unfreeze()


def stock_lora(name, folder):
    base = stock_load(name, folder)
    if name == "llama4":
        # TRL's own head looks for the backbone under this name, which Llama 4 gets wrong.
        vars(base).update(base_model_prefix="backbone", backbone=base.language_model.model)
    paths = [path for path, _ in base.named_modules() if re.fullmatch(TEXT_LAYERS, path)]
    config = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules=paths)
    return get_peft_model(base, config)


def succeeded(job):
    ended = job.run()
    assert ended.failure is None, ended.failure.traceback
    return job


def commands(folder, config):
    return commands_for(config, (folder / config).read_bytes(), str(folder))


def run_commands(folder, config):
    """The model that the Python on a job's page or an export's card gives."""
    names = {}
    exec(commands(folder, config).python, names)
    return names["model"]


def adapter_of(model):
    return {name: weight for name, weight in model.named_parameters() if "lora_" in name}


def sft_job(root, folder, **settings):
    return Job.create(root, folder, CHATS, **{"training": TRAINING | {"precision": "fp32"}, "cpu": True} | settings)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_headers_give_the_loaded_models_sizes_and_the_adapters_layers(published, name):
    folder = published(name)
    model = read_model(folder, dtype=torch.float32)
    layers = linear_layers(read_shapes(folder))

    assert type(model).__name__ == ModelConfig.read(folder).architectures[0]
    assert count_parameters(folder) == sum(map(torch.numel, set(model.state_dict(keep_vars=True).values())))
    for names in ("all", ["q_proj", "o_proj"]):
        described = adapted_layers(Tuning(target_modules=names), model.config.model_type, layers)
        loaded = Targets(model).select(names).values()
        assert sorted(layer[1:] for layer in described) == sorted(tuple(layer.weight.shape) for layer in loaded)


@pytest.mark.parametrize("name", ["mistral3", "qwen3_moe"])
def test_fp8_weights_are_widened_to_what_was_quantised(published, name):
    plain, widened = (read_model(published(kind), dtype=torch.float32).state_dict() for kind in (name, f"{name}_fp8"))

    errors = [((widened[key] - weight).norm() / weight.norm()).nan_to_num() for key, weight in plain.items()]

    assert 0.01 < max(errors) < 0.04


@pytest.mark.parametrize("name", ["mistral3_fp8", "qwen3_moe_fp8", "gpt_oss"])
def test_a_widened_model_is_stored_under_its_published_names_also_from_fsdps_class(tmp_path, published, name):
    model = read_model(published(name), dtype=torch.float32)
    model.__class__ = type(f"FSDP{type(model).__name__}", (type(model),), {})

    weights.save_model(model, weights.gather_weights(model, torch.float32, weights.stored_tensors(model)), tmp_path)

    assert read_shapes(tmp_path) == read_shapes(published(name))
    assert ModelConfig.read(tmp_path) == replace(ModelConfig.read(published(name)), quantisation=None)


@pytest.mark.parametrize(("name", "layer"), [("llama4", "router"), ("gemma3", "fc1"), ("qwen3_5", "qkv")])
def test_a_router_or_a_towers_layer_cannot_be_named(published, name, layer):
    with pytest.raises(UserError, match="not a layer of this model that can take an adapter"):
        Targets(family_model(name)).select(["q_proj", layer])
    with pytest.raises(UserError, match="not a layer of this model that can take an adapter"):
        adapted_layers(Tuning(target_modules=["q_proj", layer]), name, linear_layers(read_shapes(published(name))))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_loads_for_a_gpu_without_the_hubs_kernels(published, monkeypatch, name):
    folder = published(name)
    expected = logits(stock_load(name, folder))
    pretend_cuda(monkeypatch)

    model = read_model(folder, dtype=torch.float32).train()

    assert not model.use_kernels
    assert not getattr(model, "is_quantized", False)
    assert torch.allclose(logits(model.eval()), expected)


def test_an_export_and_a_host_load_without_them_too(tmp_path, published, monkeypatch):
    base = published("qwen3_moe_fp8")
    result = succeeded(sft_job(tmp_path / "job", base)).folder.result
    pretend_cuda(monkeypatch)

    result_of(export_job(tmp_path / "export", base, result, format="adapter"))

    assert not shared_model(base).model.use_kernels


def test_mistrals_own_tokenizer_is_passed_over_where_its_library_is_installed(tmp_path, published, monkeypatch):
    folder = shutil.copytree(published("mistral3"), tmp_path / "model")
    (folder / "tekken.json").write_text("{}")
    monkeypatch.setattr("transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True)
    monkeypatch.setitem(TOKENIZER_MAPPING_NAMES, "mistral3", "MistralCommonBackend")

    assert "[INST]" in Renderer.load(folder).tokenizer.chat_template


def test_the_pretended_gpu_would_stop_a_plain_load(published, monkeypatch):
    folder = published("qwen3_moe")
    pretend_cuda(monkeypatch)

    with pytest.raises(ConnectionError, match="kernels-community"):
        AutoModelForCausalLM.from_pretrained(folder)


def pretend_cuda(monkeypatch):
    """As far as transformers' choice of kernels can tell. The hub is away."""

    def refuse(kernel, *_, **__):
        raise ConnectionError(f"{kernel} was asked for")

    monkeypatch.setattr(hub_kernels, "get_device_type", lambda *_: "cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_, **__: (9, 0))
    for repository in (kernels.LayerRepository, kernels.FuncRepository):
        monkeypatch.setattr(repository, "load", refuse)
    monkeypatch.setattr(hub_kernels, "get_kernel", refuse)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_sft_equals_stock_trl_and_every_adapted_layer_learns(tmp_path, published, name):
    job = Job.create(tmp_path, published(name), CHATS, training={"batch_size": len(CHATS)})
    tokens = TokenFile(tmp_path / "train.tokens")
    assert preflight(job.task.spec, published(name), [("train", tokens)], None, None).errors == []
    assert min(len(sequence) for row in tokens for sequence in row.sequences) > WINDOW

    expected = one_step(stock_sft(job, stock_lora(name, published(name))))

    assert all(gradient.any() for gradient in expected[1].values())
    assert_same_step(SftTrainer, job.session(full_precision()), 10_000, expected)


@pytest.mark.parametrize(("name", "checkpointed"), [("qwen3_moe", False), ("qwen3_moe", True), ("gpt_oss", False)])
def test_full_tuning_adds_the_routers_balancing_loss_as_transformers_does(tmp_path, published, name, checkpointed):
    job = Job.create(tmp_path, published(name), CHATS, training={"batch_size": len(CHATS)}, tuning={"type": "full"})
    session = job.session(full_precision())
    session.model.config.router_aux_loss_coef, session.engine.max_grad_norm = 0.5, 0
    stock, sequences = stock_load(name, published(name)), [one for row in session.split.train for one in row.sequences]
    randomise(stock)
    # A sequence's last token is a target, and is never read.
    read, labels = (
        pad_sequence([torch.tensor(part) for part in parts], batch_first=True, padding_value=-100)
        for parts in zip(
            *((one.tokens[:-1], np.where(one.trained, one.tokens, -100)[1:]) for one in sequences), strict=True
        )
    )
    output = stock(input_ids=read.clamp(min=0), attention_mask=read >= 0, output_router_logits=True)
    expected = cross_entropy(output.logits.flatten(0, 1), labels.flatten()) + 0.5 * output.aux_loss
    expected.backward()

    loss, gradients = one_step(
        SftTrainer(session.with_layout(PassLayout(token_budget=10_000, checkpoint_activations=checkpointed)))
    )

    assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert relative_error(gradients, {name: weight.grad for name, weight in stock.named_parameters()}) < 1e-4


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_dpo_equals_stock_trl(tmp_path, published, name):
    job = Job.create(tmp_path, published(name), PAIRS, method="dpo", training={"batch_size": len(PAIRS)})

    expected = one_step(stock_dpo(job, stock_lora(name, published(name))))

    assert_same_step(DpoTrainer, job.session(full_precision()), 10_000, expected)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_grpo_equals_stock_trl(tmp_path, published, name):
    job = grpo_job(tmp_path, published(name), OPENING)

    expected = one_step(stock_grpo(job, stock_lora(name, published(name)), OPENING))

    session = replace(job.session(full_precision()), sampler=ScriptedSampler(tokenizer_of(job)))
    with session.scorer:
        assert_same_step(GrpoTrainer, session, 10_000, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_adapter_samples_resumes_exports_and_chats(tmp_path, published, name):
    base = published(name)
    rows = [{"messages": [*OPENING, {"role": "user", "content": "Hi" * size}], "gt_answer": "7"} for size in (1, 4)]
    grpo = {"group_size": 8, "max_completion_tokens": 4, "rewards": [{"type": "regex", "pattern": "^[a-zA-Z]"}]}
    training = TRAINING | {"precision": "fp32"}
    job = succeeded(Job.create(tmp_path / "job", base, rows, method="grpo", training=training, grpo=grpo, cpu=True))
    unbroken = job.weights()
    assert same_weights(succeeded(job.resume_from(1)).weights(), unbroken)

    tuned = PeftModel.from_pretrained(stock_load(name, base), job.folder.result)
    shown = run_commands(job.folder.result, ADAPTER_CONFIG)
    assert same_weights(adapter_of(shown), adapter_of(tuned))
    assert (commands(job.folder.result, ADAPTER_CONFIG).vllm is None) == (name == "llama4")
    expected = logits(tuned)
    assert (expected - logits(stock_load(name, base))).abs().max() > 0.1

    merged = result_of(export_job(tmp_path / "merged", base, job.folder.result, precision="fp32"))
    assert torch.allclose(logits(stock_load(name, merged)), expected, atol=0.02 if "fp8" in name else 1e-4)
    assert_laid_out_like(merged, base)
    assert torch.equal(logits(run_commands(merged, MODEL_CONFIG)), logits(stock_load(name, merged)))

    renderer = Renderer.load(base)
    prompt = renderer.prompt(rows[0]["messages"])
    host = Driver(shared_model(base), job.folder.root)
    [reply] = host.do(Sample(folder="result", prompt=prompt, max_tokens=4, temperature=0, stop_tokens=[])).sequences
    with torch.no_grad():
        every = tuned(input_ids=torch.tensor([prompt + reply.tokens[:-1]])).logits[0, -4:].log_softmax(-1)
    assert reply.logprobs == pytest.approx(every.max(-1).values.tolist(), abs=1e-3)


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_replies_of_unlike_lengths_grow_and_join_as_each_would_alone(monkeypatch, name):
    monkeypatch.setattr(decoding, "EAGER_PROMPT_TOKENS", 8)
    model, errors = family_model(name), []

    def choose(rows, replies):
        for row, reply in zip(rows, replies, strict=True):
            alone = model(input_ids=torch.tensor([[*reply.prompt, *reply.tokens]])).logits[0, -1]
            errors.append((row - alone).abs().max())
        return rows.argmax(-1)

    def started(*sizes):
        replies = [decoding.Reply(range(50, 50 + prompt), reply, 999, [], None) for prompt, reply in sizes]
        return decoding.Decoding(model, replies, torch.device("cpu"))

    batch = started((3, 4), (WINDOW + 5, 2), (WINDOW - 4, 7))
    for _ in range(3):
        batch.step(choose)
    assert batch.can_join or name in ("qwen3_5", "gemma4")
    if batch.can_join:
        batch.join(started((5, 3), (2 * WINDOW + 3, 2)))
    while batch.replies:
        batch.step(choose)

    assert max(errors) < 1e-4


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_chat_reads_back_the_reply_that_was_trained(published, name):
    renderer, messages = Renderer.load(published(name)), CHATS[0]["messages"]
    [sequence], prompt = renderer.render({"messages": messages}), renderer.prompt(messages[:-1])

    piece = ReplyReader(reply_format(renderer), prompt).read(sequence.tokens[sequence.trained].tolist())

    assert sequence.tokens[~sequence.trained].tolist() == prompt
    assert (piece.reasoning, piece.answer, piece.finish) == ("", "Hello", "stop")


def assert_laid_out_like(folder, base):
    assert read_shapes(folder) == read_shapes(base)
    assert {path.name for path in base.glob("*processor*")} <= {path.name for path in folder.iterdir()}
    assert ModelConfig.read(folder).architectures == ModelConfig.read(base).architectures


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_full_tuning_resumes_and_leaves_the_towers_as_they_were(tmp_path, published, name):
    base = published(name)
    job = succeeded(sft_job(tmp_path / "job", base, tuning={"type": "full"}))
    unbroken = job.weights()
    assert same_weights(succeeded(job.resume_from(1)).weights(), unbroken)

    merged = result_of(export_job(tmp_path / "merged", base, job.folder.result))

    assert_laid_out_like(job.folder.result, base)
    assert_laid_out_like(merged, base)
    before, after = (dict(stock_load(name, folder).named_parameters()) for folder in (base, job.folder.result))
    changed = {key for key, weight in before.items() if not torch.equal(weight, after[key])}
    assert changed == {key for key in before if not FAMILIES[name].outer or "language_model" in key or "lm_head" in key}
    assert f"Training {sum(before[key].numel() for key in changed):,} of" in job.log()


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_qlora_learns_in_bf16_on_four_bit_layers_and_loads_on_the_published_model(tmp_path, published, name):
    training = TRAINING | {"batch_size": 3, "precision": "bf16"}
    job = sft_job(tmp_path, published(name), tuning={"type": "qlora"}, training=training)
    adapted = [layer for layer in job.session().model.modules() if hasattr(layer, "lora_A")]
    assert {type(layer.base_layer).__name__ for layer in adapted} == {"Linear4bit"}

    first, second = succeeded(job).metric("loss")

    assert second < first
    plain = stock_load(name, published(name))
    before = logits(plain)
    assert (logits(PeftModel.from_pretrained(plain, job.folder.result)) - before).abs().max() > 0.1


def as_in_the_first_release(patch):
    """Text-only classes where transformers has them, adapters on all linear layers, and towers in the optimizer."""
    for module in (weights, towers):
        patch.setattr(module, "IMAGE_TEXT_MODELS", ())
    patch.setattr(loading, "freeze_towers", lambda model: None)
    patch.setattr(Targets, "select", lambda self, _: {k: layer for k, layer in self.layers.items() if k != "lm_head"})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lora", "full"])
@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_what_the_first_release_stored_resumes_and_is_started_from(tmp_path, published, name, kind):
    base, settings = published(name), {"evaluation_rows": CHATS[:1], "evaluation": {"samples": 0}}
    with pytest.MonkeyPatch.context() as patch:
        as_in_the_first_release(patch)
        old = succeeded(sft_job(tmp_path / "old", base, tuning={"type": kind}, **settings))
    [verdict], stored = old.events(Evaluated), shutil.copytree(old.folder.result, tmp_path / "stored")

    assert succeeded(old.resume_from(1)).events(Evaluated)[0].tuned == pytest.approx(verdict.tuned, rel=1e-5)

    for after in ("lora", "full"):
        job = sft_job(tmp_path / after, base, tuning={"type": after}, **settings)
        shutil.copytree(stored, job.folder.root / "start")
        succeeded(job.change(**{"start_adapter" if kind == "lora" else "base_weights": "start"}))
        assert job.events(Evaluated)[0].base == pytest.approx(verdict.tuned, rel=1e-4)
    if kind == "lora":
        expected = logits(run_commands(stored, ADAPTER_CONFIG).float())
        exported = result_of(export_job(tmp_path / "export", base, stored, format="adapter"))
        renamed = PeftModel.from_pretrained(stock_load(name, base), exported)
        assert torch.allclose(logits(renamed), expected, atol=0.02)
        host = Driver(shared_model(base), tmp_path)
        sampled = host.do(Sample(folder="stored", prompt=TOKENS[0].tolist(), max_tokens=1, temperature=0))
        assert sampled.sequences[0].logprobs == pytest.approx([expected[0, -1].log_softmax(-1).max().item()], abs=0.02)


@pytest.mark.parametrize("family", ["mistral3_fp8", "qwen3_moe_fp8"])
def test_fp8_scales_are_applied_under_the_name_that_vllms_tools_give_them(tmp_path, family):
    folder = family_folder(family, tmp_path)
    expected, shapes = read_model(folder, dtype=torch.float32).state_dict(), read_shapes(folder)
    stored = load_file(folder / "model.safetensors")
    renamed = {name.replace("weight_scale_inv", "weight_scale"): weight.clone() for name, weight in stored.items()}
    (folder / "model.safetensors").unlink()
    save_file(renamed, folder / "model.safetensors", {"format": "pt"})

    assert same_weights(read_model(folder, dtype=torch.float32).state_dict(), expected)
    assert read_shapes(folder) == shapes


def test_qwen3_5_stops_at_the_end_of_its_turn_though_its_config_names_only_that_of_a_document():
    tokenizer = family_tokenizer("qwen3_5")
    config = {
        "model_type": "qwen3_5",
        "text_config": {"eos_token_id": tokenizer.convert_tokens_to_ids("<|endoftext|>")},
    }

    [sequence] = Renderer(tokenizer, ModelConfig.of(config, {})).render(chat("Hi", "Hello"))

    assert tokenizer.decode(sequence.tokens[sequence.trained]) == "Hello<|im_end|>"
