import dataclasses
import json
from dataclasses import MISSING
from io import BytesIO
from pathlib import Path

import pytest

from tests.cli.files.writing import written
from tuneyard.cli.files.flat_job import read_job_file
from tuneyard.cli.files.flat_job_keys import FlatJob
from tuneyard.common.errors import UserError
from tuneyard.data.reading.validate import validate

FLAT = """\
### model
model_id: Qwen2-7B
stage: sft
do_train: true
finetuning_type: lora
dataset: rows.jsonl, alpaca
learning_rate: 1e-5
"""


def flat(*overrides):
    return read_job_file(written(FLAT), list(overrides))


def test_a_flat_file_keeps_its_own_defaults(folder):
    job = flat()

    assert job.settings == {
        "method": "sft",
        "model": "Qwen2-7B",
        "resources": {"gpus": "all"},
        "tuning": {"type": "lora", "rank": 8, "dropout": 0, "target_modules": "all"},
        "training": {
            **{"epochs": 3, "learning_rate": 1e-5, "scheduler": "linear", "warmup_steps": 0, "weight_decay": 0},
            **{"max_grad_norm": 1, "logging_steps": 1, "seed": 42},
        },
        "evaluation": {"fraction": 0},
        "tracking": {},
    }
    assert (job.datasets[0].path, job.datasets[1]) == (folder / "rows.jsonl", "alpaca")
    assert (job.rows_per_card, job.on_earlier_weights) == (8, "continue")


@pytest.mark.parametrize(
    ("given", "setting", "value"),
    [
        ("lora_rank=4", "tuning.rank", 4),
        ("lora_alpha=32", "tuning.alpha", 32),
        ("lora_dropout=0.05", "tuning.dropout", 0.05),
        ("lora_target=q_proj, v_proj", "tuning.target_modules", ["q_proj", "v_proj"]),
        ("lora_target_modules=[q_proj]", "tuning.target_modules", ["q_proj"]),
        ("load_in_4bit=True", "tuning.type", "qlora"),
        ("quantization_bit=4", "tuning.type", "qlora"),
        ("finetuning_type=full", "tuning", {"type": "full"}),
        ("bf16=yes", "training.precision", "bf16"),
        ("bf16=false", "training.precision", "fp32"),
        ("cutoff_len=512", "training.max_tokens", 512),
        ("enable_thinking=false", "training.template_options", {"enable_thinking": False}),
        ("reasoning_effort=low", "training.template_options", {"reasoning_effort": "low"}),
        ("chat_template_kwargs={persona: null}", "training.template_options", {"persona": None}),
        ("max_length=2048", "training.pad_tokens", 2048),
        ("max_steps=5000", "training.max_steps", 5000),
        ("num_train_epochs=2.5", "training.epochs", 2.5),
        ("lr_scheduler_type=constant_with_warmup", "training.scheduler", "constant"),
        ("warmup_steps=10", "training.warmup_steps", 10),
        ("weight_decay=1.e-1", "training.weight_decay", 0.1),
        ("logging_steps=10", "training.logging_steps", 10),
        ("save_steps=500", "training.save_steps", 500),
        ("val_size=0.1", "evaluation.fraction", 0.1),
        ("report_to=tensorboard,wandb", "tracking", {"wandb": {}}),
        ("run_name=2024", "name", "2024"),
        ("use_swanlab=true", "tracking", {"swanlab": {}}),
        ("resources.gpus=", "resources", {"gpus": "all"}),
        ("stage=kto", "kto", {"beta": 0.1, "desirable_weight": 1, "undesirable_weight": 1}),
        ("stage=dpo", "dpo", {"beta": 0.1}),
        ("resources.region=far", "resources", {"gpus": "all", "region": "far"}),
    ],
)
def test_each_flat_key_becomes_its_setting(given, setting, value):
    found = flat(given).settings
    for part in setting.split("."):
        found = found[part]
    assert found == value


def test_the_batch_the_warm_up_and_the_folders_are_left_for_the_command():
    job = flat(
        *("per_device_train_batch_size=2", "gradient_accumulation_steps=3", "warmup_ratio=0.1", "val_size=20"),
        *("eval_steps=0.25", "ovewrite_output_dir=true", "output_dir=saves/a", "logging_dir=logs", "cache_dir=cache"),
    )

    assert (job.rows_per_card, job.held_out_rows, job.on_earlier_weights) == (6, 20, "overwrite")
    assert job.step_shares == {("training", "warmup_steps"): 0.1, ("evaluation", "steps"): 0.25}
    assert list(map(str, (job.output_dir, job.logging_dir, job.cache_dir))) == ["saves/a", "logs", "cache"]


@pytest.mark.parametrize(
    ("zero", "resources"),
    [
        ({"stage": 0}, {"strategy": "zero0", "offload": False}),
        ({"stage": 2, "offload_optimizer": {"device": "cpu"}}, {"strategy": "zero2", "offload": True}),
        ({"stage": 2, "offload_optimizer": {"device": "none"}}, {"strategy": "zero2", "offload": False}),
        ({"stage": 3}, {"strategy": "fsdp2"}),
    ],
)
def test_a_deepspeed_file_gives_its_stage_and_offload(zero, resources):
    written(json.dumps({"train_batch_size": "auto", "zero_optimization": zero}), "ds.json")
    assert flat("deepspeed=ds.json").settings["resources"] == {"gpus": "all"} | resources


def test_every_key_without_effect_is_named():
    idle = ["template=qwen", "plot_loss=true", "packing=no", "use_mystery=false", "resume_from_checkpoint=null"]
    warnings = " ".join(flat(*idle, "report_to=tensorboard", "fp16=true").warnings)

    for name in [*(given.partition("=")[0] for given in idle), "tensorboard", "fp16"]:
        assert name in warnings


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("model_name_or_path=a/b", "both name the model"),
        ("use_dora=true", "use_dora: true would change the result"),
        ("adam_beta2=0.95", "set it to 0.999"),
        ("lora_rnak=4", "Did you mean 'lora_rank'"),
        ("stage=ppo", "stage: Tuneyard has sft, pt, dpo and kto"),
        ("lr_scheduler_type=polynomial", "lr_scheduler_type: Tuneyard has only"),
        ("max_length=512|cutoff_len=600", "Raise max_length"),
        ("dataloader_drop_last=true", "would change the result"),
        ("default_system=Be brief", "set it to null"),
        ("adapter_name_or_path=saves/a", "cannot start from an adapter"),
        ("dataset=~nobody-here/rows.jsonl", "there is no file"),
        ("do_train=false", "nothing to do"),
        ("deepspeed=gone.json", "no file gone.json"),
    ],
)
def test_what_would_change_the_result_is_an_error(given, said):
    with pytest.raises(UserError, match=said):
        flat(*given.split("|"))


def test_harmless_keys_share_one_short_warning_and_change_nothing():
    harmless = ["dataloader_persistent_workers=true", "eval_delay=5", "video_max_pixels=4096", "hub_token=hush"]
    job = flat(*harmless, "freeze_vision_tower=true", "galore_rank=8", "val_size=0.1")

    (warning,) = job.warnings
    assert job.settings == flat("val_size=0.1").settings
    assert len(warning) < 160
    assert "hush" not in warning


def test_each_default_of_transformers_trainer_is_accepted():
    from transformers import Seq2SeqTrainingArguments

    fields = [field for field in dataclasses.fields(Seq2SeqTrainingArguments) if field.default is not MISSING]
    defaults = {field.name: field.default for field in fields if field.name not in FlatJob.model_fields}

    assert len(defaults) > 80
    assert flat(*(f"{name}={json.dumps(value)}" for name, value in defaults.items())).settings == flat().settings


def test_a_refusal_names_every_key_at_once_and_stays_short():
    with pytest.raises(UserError) as refusal:
        flat("use_dora=true", "packing=true", "first_mystery=1", "second_mystery=2", "warmup_stpes=3")

    for words in ("use_dora: true, packing: true", "first_mystery, second_mystery", "Did you mean 'warmup_steps'"):
        assert words in refusal.value.message
    assert len(refusal.value.message) < 300


@pytest.mark.parametrize("name", ["data/tides.txt", "tides.txt", "tides"])
def test_pretraining_reads_a_text_file_by_lines(folder, name):
    lines = ["Spring tides, twice a month, run highest.", "text", '{"neap": "lowest"}']
    written("\n".join(lines), "data/tides.txt")
    written(json.dumps({"tides": {"file_name": "tides.txt", "columns": {"prompt": "text"}}}), "data/dataset_info.json")
    (data,), rows = flat("stage=pt", f"dataset={name}").datasets, BytesIO()

    assert validate(data.path, data.options, rows=rows).usable
    assert [json.loads(row)["text"] for row in rows.getvalue().splitlines()] == lines


def test_usual_names_in_dataset_info_settle_what_else_a_file_has(folder):
    columns = {"prompt": "instruction", "response": "output", "history": "history"}
    row = {"instruction": "Add", "input": "2 and 3", "output": "5", "history": [["Hi", "Hello"]], "body": "Of a page"}
    written(json.dumps([row]), "data/sums.json")
    written(json.dumps({"sums": {"file_name": "sums.json", "columns": columns}}), "data/dataset_info.json")
    (data,), rows = flat("dataset=sums").datasets, BytesIO()

    assert validate(data.path, data.options, rows=rows).usable
    assert [turn["content"].split() for turn in json.loads(rows.getvalue())["messages"]] == [
        ["Hi"],
        ["Hello"],
        ["Add", "2", "and", "3"],
        ["5"],
    ]


def test_a_kto_tag_in_dataset_info_is_the_label(folder):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Go"}]
    entry = {"file_name": "votes.json", "formatting": "sharegpt", "columns": {"messages": "messages", "kto_tag": "ok"}}
    written(json.dumps([{"messages": turns, "ok": False}]), "data/votes.json")
    written(json.dumps({"votes": entry}), "data/dataset_info.json")
    (data,), rows = flat("dataset=votes", "stage=kto").datasets, BytesIO()

    assert validate(data.path, data.options, rows=rows).usable
    assert json.loads(rows.getvalue()) == {"prompt": turns[:1], "completion": turns[1:], "label": False}


def test_a_model_folder_goes_by_its_name(folder):
    written("{}", "my-model/config.json")
    here, there = (flat("model_id=", f"model_name_or_path={path}") for path in ("./my-model/", "/models/big"))

    assert (here.settings["model"], here.model_folder) == ("my-model", folder / "my-model")
    assert (there.settings["model"], there.model_folder) == ("big", Path("/models/big"))
    with pytest.raises(UserError, match="is the model, which would be overwritten"):
        flat("model_id=", "model_name_or_path=my-model", "output_dir=./my-model", "overwrite_output_dir=true")


def test_dataset_names_are_looked_up_in_dataset_info(folder):
    index = {
        "mine": {"file_name": "mine.json", "columns": {"prompt": "q", "query": "context", "response": "a"}},
        "theirs": {"hf_hub_url": "a/b", "subset": "en", "formatting": "sharegpt"},
        "pictures": {"file_name": "mine.json", "columns": {"images": "photos"}},
        "films": {"file_name": "mine.json", "columns": {"videos": "videos"}},
    }
    written(json.dumps(index), "data/dataset_info.json")
    written("[]", "data/mine.json")

    mine, theirs = flat("dataset=mine,theirs", "max_samples=100").datasets

    assert (mine.path, theirs.hub, theirs.config) == (folder / "data/mine.json", "a/b", "en")
    assert mine.options.model_dump(exclude_defaults=True) == {
        "columns": {"prompt": "q", "input": "context", "completion": "a"},
        "max_rows": 100,
    }
    assert flat("dataset=owner/Hermes-2.5").datasets[0].hub == "owner/Hermes-2.5"
    assert flat("dataset=pictures").datasets[0].options.columns.images == "photos"
    with pytest.raises(UserError, match="has videos"):
        flat("dataset=films")
