"""A tiny model of each architecture that GGUF export knows, with its publisher's template and way of splitting text."""

from dataclasses import dataclass, field
from importlib.resources import files

import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, TokenizersBackend

from tests.training.families import FAMILIES, TEXT
from tuneyard.training.exports.check import CHAT
from tuneyard.training.exports.gguf.vocabulary import SAMPLE

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN, LLAMA3 = _WORDS.replace("DIGITS", r"\p{N}"), _WORDS.replace("DIGITS", r"\p{N}{1,3}")
SENTENCEPIECE = None


@dataclass(frozen=True)
class Kind:
    model_type: str
    template: str
    split: str | None = QWEN
    stops: str = "<|im_end|> <|endoftext|>"
    markers: str = "<|im_start|>"
    bos: str | None = None
    text: dict = field(default_factory=dict)
    outer: dict | None = None
    adds_space: bool = False

    @property
    def auto_class(self):
        return AutoModelForImageTextToText if self.outer else AutoModelForCausalLM


_LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 64}
_GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
_THINKS = "<|im_start|> <think> </think>"

KINDS = {
    "llama": Kind(
        "llama",
        "llama3_1",
        LLAMA3,
        stops="<|eot_id|> <|end_of_text|> <|eom_id|>",
        markers="<|start_header_id|> <|end_header_id|>",
        bos="<|begin_of_text|>",
        text={"rope_parameters": _LLAMA3_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    "mistral": Kind("mistral", "mistral_v2", SENTENCEPIECE, stops="</s>", markers="", bos="<s>", adds_space=True),
    "qwen2": Kind("qwen2", "qwen2_5", text={"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    "qwen3": Kind("qwen3", "qwen3", markers=_THINKS, text={"tie_word_embeddings": True}),
    "qwen3_moe": Kind("qwen3_moe", "qwen3", markers=_THINKS, text=FAMILIES["qwen3_moe"].text),
    "qwen3_5": Kind(
        "qwen3_5", "qwen3_5_nothink", markers=_THINKS, text=FAMILIES["qwen3_5"].text, outer=FAMILIES["qwen3_5"].outer
    ),
    "gemma3": Kind(
        "gemma3",
        "gemma3",
        SENTENCEPIECE,
        stops="<eos> <end_of_turn>",
        markers="<start_of_turn>",
        bos="<bos>",
        # Ollama's window is a token longer than transformers', which only a tiny one would show.
        text={
            "num_hidden_layers": 6,
            "sliding_window": 512,
            "query_pre_attn_scalar": 8,
            "rope_parameters": _GEMMA_ROPE,
        },
        outer=FAMILIES["gemma3"].outer,
    ),
}


def tokenizer_of(kind):
    """It has merges across digits, quotes and spaces, so that a wrong way of splitting gives other ids."""
    texts = [SAMPLE, "You are a helpful assistant. system user", *(message["content"] for message in CHAT)] * 3
    if kind.split is SENTENCEPIECE:
        backend = Tokenizer(models.BPE(byte_fallback=True))
        backend.normalizer = normalizers.Sequence(
            [*[normalizers.Prepend("▁")] * kind.adds_space, normalizers.Replace(" ", "▁")]
        )
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
        spelled_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
        trainer = trainers.BpeTrainer(
            vocab_size=480, special_tokens=spelled_bytes, max_token_length=6, show_progress=False
        )
        backend.train_from_iterator(texts, trainer)
        # The bytes are ordinary tokens, which only the trainer takes as special ones.
        trained = backend
        backend = Tokenizer(trained.model)
        backend.normalizer, backend.decoder = trained.normalizer, trained.decoder
    else:
        backend = Tokenizer(models.BPE())
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(kind.split), "isolated"), as_bytes])
        backend.decoder = decoders.ByteLevel()
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend.train_from_iterator(
            texts, trainers.BpeTrainer(vocab_size=480, initial_alphabet=alphabet, show_progress=False)
        )
    backend.add_special_tokens(f"{kind.stops} {kind.markers} {kind.bos or ''} <pad>".split())
    if kind.bos:
        opening = (kind.bos, backend.token_to_id(kind.bos))
        backend.post_processor = processors.TemplateProcessing(single=f"{kind.bos} $A", special_tokens=[opening])
    template = (files("trl") / "chat_templates" / f"{kind.template}.jinja").read_text(encoding="utf-8")
    tokens = {"bos_token": kind.bos, "eos_token": kind.stops.split()[0], "pad_token": "<pad>"}
    return TokenizersBackend(tokenizer_object=backend, chat_template=template, **tokens)


def model_folder(folder, kind):
    tokenizer = tokenizer_of(kind)
    stops = tokenizer.convert_tokens_to_ids(kind.stops.split())
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": stops, "pad_token_id": tokenizer.pad_token_id}
    text = TEXT | ids | {"vocab_size": 512} | kind.text
    settings = {"text_config": text, **kind.outer} if kind.outer else text
    torch.manual_seed(0)
    model = kind.auto_class.from_config(AutoConfig.for_model(kind.model_type, **settings))
    for name, weight in model.named_parameters():
        # Norms and biases start all alike, which would hide their being mixed up.
        if weight.ndim == 1 and "A_log" not in name:
            weight.data += 0.2 * torch.randn_like(weight)
    # The runtimes drop a reply that is not text, so only letters are likely.
    spellings = tokenizer.batch_decode([[index] for index in range(512)])
    model.get_output_embeddings().weight.data[[not (text.isascii() and text.isalpha()) for text in spellings]] *= 0.1
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
