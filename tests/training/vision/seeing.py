"""Tiny random models that read images, with their real processors and chat templates, and jobs on them."""

import io
import json
import struct
from importlib.resources import files
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageTextToText, AutoTokenizer, TokenizersBackend

from tests.training.families import FAMILIES, TEXT, TOWER
from tests.training.jobs import ON_CPU, Job
from tuneyard.data.images.store import ImageWriter, hash_of
from tuneyard.data.tokens import write_token_file
from tuneyard.spec.job import JobSpec
from tuneyard.spec.workfolder import TrainerTask, WorkFolder

SIZE = 64
_TILES = {
    "tokens": "<end_of_utterance> <|im_start|> <image> <fake_token_around_image> <global-img> "
    + " ".join(f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)),
    "outer": {"scale_factor": 2, "vision_config": TOWER | {"image_size": 32, "patch_size": 8}},
    "text": {"model_type": "llama"},
    "pixels": {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 32}},
    "settings": {"image_seq_len": 4},
}
_QWEN_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 4}
_QWEN = {
    "tokens": "<|im_end|> <|im_start|> <|image_pad|> <|vision_start|> <|vision_end|> <|video_pad|> <think> </think>",
    "text": {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 10.0}},
    "pixels": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "min_pixels": 64, "max_pixels": 9000},
}
_WIDTHS = {"hidden_size": 16, "intermediate_size": 32, "out_hidden_size": 32}
_QWEN3_TOWER = _QWEN_TOWER | _WIDTHS | {"num_position_embeddings": 16}
_EXPERTS = {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
_QWEN3 = _QWEN | {
    "processor": "Qwen3VL",
    "template": "qwen3_vl",
    "outer": {"vision_config": _QWEN3_TOWER | {"deepstack_visual_indexes": [0]}},
}
_QWEN3_5 = _QWEN3 | {
    "template": "qwen3_5_nothink",
    "outer": {"vision_config": _QWEN3_TOWER},
    "text": FAMILIES["qwen3_5"].text | {"tie_word_embeddings": False},
}
SEEING = {
    "idefics3": _TILES | {"processor": "Idefics3", "template": "idefics3"},
    "smolvlm": _TILES | {"processor": "SmolVLM", "template": "smolvlm"},
    "qwen2_vl": _QWEN
    | {
        "processor": "Qwen2VL",
        "template": "qwen2_5_vl",
        "outer": {"vision_config": _QWEN_TOWER | {"embed_dim": 16, "hidden_size": 32}},
    },
    "qwen2_5_vl": _QWEN
    | {
        "processor": "Qwen2_5_VL",
        "template": "qwen2_5_vl",
        "outer": {"vision_config": _QWEN_TOWER | _WIDTHS | {"window_size": 16, "fullatt_block_indexes": [1]}},
    },
    "qwen3_vl": _QWEN3,
    "qwen3_vl_moe": _QWEN3 | {"text": _QWEN["text"] | _EXPERTS},
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5 | {"text": _QWEN3_5["text"] | _EXPERTS | {"shared_expert_intermediate_size": 16}},
    "gemma3": {
        "processor": "Gemma3",
        "template": "gemma3",
        "tokens": "<end_of_turn> <start_of_turn> <image_soft_token> <start_of_image> <end_of_image> <bos>",
        "names": {"bos": "<bos>", "boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"},
        # An image is wider than the window.
        "text": FAMILIES["gemma3"].text | {"sliding_window": 12},
        "outer": {
            "mm_tokens_per_image": 16,
            "vision_config": TOWER | {"image_size": 32, "patch_size": 4, "vision_use_head": False},
        },
        "pixels": {"size": {"height": 32, "width": 32}},
        "settings": {"image_seq_length": 16},
    },
}
FILES = {}


def seeing_folder(name, folder):
    family = SEEING[name]
    vocabulary = {piece: index for index, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    stop, _, image, *_ = tokens = family["tokens"].split()
    backend.add_special_tokens([*tokens, "<pad>"])
    tokenizer = TokenizersBackend(
        tokenizer_object=backend,
        chat_template=(files("trl") / "chat_templates" / f"{family['template']}.jinja").read_text(encoding="utf-8"),
        eos_token=stop,
        pad_token="<pad>",
        **{f"{role}_token": token for role, token in family.get("names", {}).items()},
    )
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id, "bos_token_id": None}
    text = TEXT | ids | {"vocab_size": len(tokenizer)} | family["text"]
    config = AutoConfig.for_model(name, text_config=text, **json.loads(json.dumps(family["outer"])))
    config.image_token_id, config.pad_token_id = backend.token_to_id(image), tokenizer.pad_token_id
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for path, weight in model.named_parameters():
        # As they start out, some projectors give every image the same features.
        if weight.ndim > 1 and "embed_tokens" not in path:
            torch.nn.init.normal_(weight, std=0.15)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    named = {"processor_class": f"{family['processor']}Processor"}
    pixels = {"image_processor_type": f"{family['processor']}ImageProcessor"} | family["pixels"]
    (folder / "preprocessor_config.json").write_text(json.dumps(named | pixels))
    (folder / "processor_config.json").write_text(json.dumps(named | family.get("settings", {})))
    return folder


def stock_processor(folder):
    """`AutoProcessor`, without the processor for videos, which needs torchvision."""
    settings = json.loads((folder / "processor_config.json").read_text())
    kind, tokenizer = getattr(transformers, settings.pop("processor_class")), AutoTokenizer.from_pretrained(folder)
    parts = {"image_processor": AutoImageProcessor.from_pretrained(folder, backend="pil"), "tokenizer": tokenizer}
    parts |= {"video_processor": None} if "video_processor" in kind.get_attributes() else {}
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        return kind(**parts, chat_template=tokenizer.chat_template, **settings)


def image(seed, width=40, height=24):
    """A part of a message, with random pixels."""
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)).save(
        file, "PNG"
    )
    FILES[hash_of(file.getvalue())] = file.getvalue()
    return {"type": "image", "image": hash_of(file.getvalue()), "width": width, "height": height}


def user(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": "user", "content": content if any(isinstance(part, dict) for part in parts) else parts[0]}


def reply(text):
    return {"role": "assistant", "content": text}


def opened(messages):
    parts = (part for turn in messages if isinstance(turn["content"], list) for part in turn["content"])
    return [Image.open(io.BytesIO(FILES[part["image"]])) for part in parts if part["type"] == "image"]


def stock_text(processor, messages):
    as_parts = [
        turn | {"content": [{"type": "text", "text": turn["content"]}]} if isinstance(turn["content"], str) else turn
        for turn in messages
    ]
    return processor.tokenizer.apply_chat_template(as_parts, add_generation_prompt=True, tokenize=False)


def stock_inputs(processor, messages, more=""):
    images = {"images": [opened(messages)]} if opened(messages) else {}
    text = stock_text(processor, messages) + more
    return processor(text=[text], **images, add_special_tokens=False, return_tensors="pt")


def write_images(path):
    with ImageWriter(path) as writer:
        for data in FILES.values():
            writer.add(data)


def token_file(root, name, rows, model, method="sft", size=SIZE, rewards=None):
    """Of canonical rows."""
    (root / f"{name}.rows").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (root / f"{name}.lines").write_bytes(struct.pack(f"<{len(rows)}Q", *range(1, len(rows) + 1)))
    paths = (root / f"{name}.{ending}" for ending in ("rows", "lines", "tokens"))
    write_token_file(*paths, model, method, None, rewards=rewards, image_size=size)
    return root / f"{name}.tokens"


def image_job(root, model, rows, method="sft", training=None, **settings):
    root.mkdir(parents=True, exist_ok=True)
    training = {"image_size": SIZE, "precision": "fp32"} | (training or {})
    given = {"model": "acme/tiny", "datasets": ["data"], "evaluation": {"fraction": 0}, "training": training}
    spec = JobSpec.model_validate(given | settings).resolved(method)
    tokens = token_file(root, "train", rows, model, method, spec.training.image_size, spec.grpo and spec.grpo.rewards)
    write_images(root / "images.arrow")
    task = TrainerTask(
        job_id="job-1", spec=spec, model_path=model, train_files=[tokens.name], image_files=["images.arrow"], cpu=ON_CPU
    )
    WorkFolder(root).task.write_text(task.model_dump_json())
    return Job(WorkFolder(root))
