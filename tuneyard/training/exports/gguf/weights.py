"""Writing a language model as GGUF in f16. The names come from the gguf library; towers are left out."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from tuneyard.common.errors import UserError
from tuneyard.spec.gguf import ARCHITECTURES, why_not_gguf
from tuneyard.training.exports.adapters import Layers
from tuneyard.training.exports.gguf.vocabulary import Vocabulary
from tuneyard.training.exports.merging import WholeModel
from tuneyard.training.exports.request import OnProgress

Named = Iterator[tuple[str, torch.Tensor]]

_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_TOWERS = ("model.visual.", "model.vision_tower.", "model.multi_modal_projector.")
# llama.cpp computes with these only in fp32.
_KEPT_WIDE = ("ffn_gate_inp.weight", "ssm_conv1d.weight")


def require_convertible(config: Any) -> None:
    if why := why_not_gguf(config.model_type):
        raise UserError(why, code="export_impossible")
    if (kind := _rope(config.get_text_config())["rope_type"]) not in _ROPE_TYPES:
        cause = f"This model scales its positions by the method '{kind}', which is not converted to GGUF."
        raise UserError(f"{cause} Export it merged.", code="export_impossible")


class GgufModel:
    """Create this before attaching adapters, as with `WholeModel`."""

    def __init__(self, model: Any) -> None:
        self._whole, self._config = WholeModel(model), model.config.get_text_config()
        self._decoder = model.get_decoder()
        self._architecture = ARCHITECTURES[model.config.model_type]
        kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == self._architecture)
        self._names = gguf.get_tensor_name_map(kind, self._config.num_hidden_layers)

    def write(self, path: Path, title: str, layers: Layers, vocabulary: Vocabulary, progress: OnProgress) -> None:
        writer = gguf.GGUFWriter(path, self._architecture)
        writer.add_name(title)
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
        self._describe(writer)
        vocabulary.add_to(writer)
        shapes = {name: shape for name, shape in self._whole.shapes(layers).items() if not name.startswith(_TOWERS)}
        # The header lists every tensor before any is written, so a first pass converts their shapes alone.
        for name, tensor in self._converted(
            (name, torch.empty(shape, device="meta")) for name, shape in shapes.items()
        ):
            dtype = np.dtype(np.float16 if tensor.dtype == torch.float16 else np.float32)
            writer.add_tensor_info(name, tuple(tensor.shape), dtype, tensor.nbytes)

        def merged() -> Named:
            for done, name in enumerate(shapes):
                if done % 16 == 0:
                    progress(done / len(shapes), "Writing the model")
                yield name, self._whole.merge(name, layers.get(name, []), torch.float32)

        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for _, tensor in self._converted(merged()):
                writer.write_tensor_data(tensor.contiguous().numpy())
        finally:
            writer.close()

    def _describe(self, writer: gguf.GGUFWriter) -> None:
        config, rope = self._config, _rope(self._config)
        writer.add_block_count(config.num_hidden_layers)
        # llama.cpp gives only Gemma a window. The others are right for as long as a text fits in theirs.
        window = self._architecture != "gemma3" and getattr(config, "sliding_window", None)
        writer.add_context_length(min(config.max_position_embeddings, window or config.max_position_embeddings))
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(rope["rope_theta"])
        writer.add_rope_dimension_count(int(self._head_size * rope.get("partial_rotary_factor", 1)))
        if rope["rope_type"] in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
            writer.add_rope_scaling_factor(rope["factor"])
        if rope["rope_type"] == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        match self._architecture:
            case "qwen3moe":
                writer.add_expert_count(config.num_experts)
                writer.add_expert_used_count(config.num_experts_per_tok)
                writer.add_expert_feed_forward_length(config.moe_intermediate_size)
            case "gemma3":
                writer.add_sliding_window(config.sliding_window)
                writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
            case "qwen35":
                writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
                writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
                writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
                writer.add_ssm_state_size(config.linear_key_head_dim)
                writer.add_ssm_group_count(config.linear_num_key_heads)
                writer.add_ssm_time_step_rank(config.linear_num_value_heads)
                writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)

    @property
    def _head_size(self) -> int:
        config = self._config
        return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

    def _converted(self, tensors: Named) -> Named:
        if (rope := _rope(self._config))["rope_type"] == "llama3":
            # llama.cpp takes this scaling as a divisor for each frequency.
            usual = rope["rope_theta"] ** -(torch.arange(0, self._head_size, 2) / self._head_size)
            yield "rope_freqs.weight", usual / self._decoder.rotary_emb.inv_freq
        for stored, whole in tensors:
            for name, tensor in self._laid_out(stored.replace("language_model.", ""), whole.float()):
                if (renamed := self._names.get_name(name, try_suffixes=(".weight", ".bias"))) is None:
                    cause = f"The model has a weight that llama.cpp's {self._architecture} lacks, {stored}."
                    raise UserError(f"{cause} Export it merged.", code="export_impossible")
                yield renamed, tensor if tensor.ndim == 1 or renamed.endswith(_KEPT_WIDE) else tensor.half()

    def _laid_out(self, name: str, tensor: torch.Tensor) -> Named:
        """Where llama.cpp keeps a weight in another form than transformers does."""
        architecture = self._architecture
        if ".experts." in name:
            parts = ["gate_proj", "up_proj"] if name.endswith("gate_up_proj") else ["down_proj"]
            for part, weight in zip(parts, tensor.chunk(len(parts), 1), strict=True):
                yield f"{name.rpartition('.')[0]}.{part}.weight", weight
        elif ".linear_attn." in name:
            yield _linear_attention(self._config, name, tensor)
        elif architecture == "llama" and (".q_proj." in name or ".k_proj." in name):
            # It rotates neighbouring values together, where transformers pairs the halves of a head.
            yield name, tensor.unflatten(0, (-1, 2, self._head_size // 2)).transpose(1, 2).flatten(0, 2)
        elif architecture in ("gemma3", "qwen35") and name.endswith("norm.weight"):
            yield name, tensor + 1
        else:
            yield name, tensor


def _linear_attention(config: Any, name: str, tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
    """transformers groups the value heads by their key head, and llama.cpp takes one from each group in turn."""
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads

    def in_turn(rows: torch.Tensor) -> torch.Tensor:
        return rows.unflatten(0, (keys, values // keys, -1)).transpose(0, 1).flatten(0, 2)

    match name.partition(".linear_attn.")[2].removesuffix(".weight"):
        case "norm":
            return name, tensor
        case "in_proj_qkv" | "conv1d":
            start = 2 * keys * config.linear_key_head_dim
            return name, torch.cat([tensor[:start], in_turn(tensor[start:])]).flatten(1)
        case "out_proj":
            return name, in_turn(tensor.T).T
        case "A_log":
            return name, -in_turn(tensor).exp()
        case _:
            return name.replace("dt_bias", "dt_proj.bias"), in_turn(tensor)


def _rope(config: Any) -> dict[str, Any]:
    return config.rope_parameters.get("full_attention", config.rope_parameters)
