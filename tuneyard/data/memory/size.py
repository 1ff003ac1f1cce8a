"""A model's shape. Its tensors tell most of it, since a config leaves out whatever is its family's default."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from tuneyard.common.model_files import Shapes, read_described_shapes
from tuneyard.data.model.config import ModelConfig
from tuneyard.data.model.layer_names import ATTENTION, MLP, group_of, is_idle
from tuneyard.data.model.layers import Layer, linear_layers

_BLOCK = re.compile(r".*?\.(\d+)\.")
_EXPERT = re.compile(r"\.experts\.(\d+)?")
_HEAD = re.compile(r"(.*\.)?(lm_head|embed_out)\.weight")
_ENDS_A_PART = re.compile(r".*\.(o_proj|out_proj|down_proj|dense|c_proj|fc2|dense_4h_to_h|wo|w2|per_layer_projection)")
_NORM = re.compile(r".*(norm|ln)[^.]*\.weight")
_RECURRENT = re.compile(r".*\.(conv1d\.weight|A_log)")


class Matrix(NamedTuple):
    path: str
    inputs: int
    outputs: int

    @property
    def source(self) -> tuple[str, bool]:
        """Equal for layers that read the same tensor, as the query, key and value projections do."""
        return self.path.rpartition(".")[0], bool(_ENDS_A_PART.fullmatch(self.path))


@dataclass(frozen=True)
class Block:
    """One of the repeated layers. Widths are in numbers a token."""

    parameters: int
    matrices: list[Matrix]
    """Its linear layers, without a mixture's router and routed experts."""
    normed: int
    """The width of all that it normalises."""
    query: int
    key: int
    head: int
    has_sinks: bool
    has_gated_attention: bool
    has_own_keys: bool
    """False for Gemma 4's last layers, which read an earlier layer's keys."""
    window: int | None
    """How many tokens its cache holds at most."""
    recurrent: int
    """The width of a recurrent layer, which it has in the place of attention."""
    inner: int
    """The inner width of the feed-forward layers that every token passes."""
    experts: int
    expert_inner: int


@dataclass(frozen=True)
class ModelSize:
    config: ModelConfig
    parameters: int
    idle: int
    """How many of the parameters are in image or audio towers, which text does not pass through."""
    hidden: int
    vocabulary: int
    is_tied: bool
    """Whether the output head is the embedding."""
    outside: list[int]
    """The sizes of the tensors that are in no block or tower: the embeddings, the head and the last norm."""
    blocks: list[Block]
    linear: list[Layer]
    """The layers that QLoRA quantises. Routed experts are not among them."""
    has_split_experts: bool
    """Whether each expert is stored by itself, so that loading must join them."""
    adapted: frozenset[str] = frozenset()
    """The layers that have an adapter, where the model is a loaded one."""

    @classmethod
    def described(cls, description_folder: Path) -> Self:
        return cls.of(ModelConfig.read(description_folder), read_described_shapes(description_folder))

    @classmethod
    def of(cls, config: ModelConfig, shapes: Shapes) -> Self:
        """`shapes` are those of its files, or of the loaded model."""
        is_tied = config.ties_embeddings or not any(map(_HEAD.fullmatch, shapes))
        embeddings = (shape for name, shape in shapes.items() if "embed" in name and len(shape) == 2)
        embedding = max(embeddings, key=math.prod, default=[0, 0])
        hidden = config.hidden or embedding[1] or 1
        shapes = _as_loaded(shapes, hidden, is_tied)
        by_block: dict[str, Shapes] = defaultdict(dict)
        idle, outside = 0, []
        for name, shape in shapes.items():
            if is_idle(name):
                idle += math.prod(shape)
            elif block := _BLOCK.match(name):
                by_block[block[0]][name] = shape
            else:
                outside.append(math.prod(shape))
        numbered = sorted((int(path.split(".")[-2]), path) for path in by_block)
        linear = linear_layers(shapes)
        return cls(
            config=config,
            parameters=sum(map(math.prod, shapes.values())),
            idle=idle,
            hidden=hidden,
            vocabulary=config.vocabulary or embedding[0],
            is_tied=is_tied,
            outside=outside,
            blocks=[_block(config, hidden, number, by_block[path]) for number, path in numbered],
            linear=[layer for layer in linear if not layer.is_expert],
            has_split_experts=any(layer.is_expert for layer in linear),
        )

    @property
    def head(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def largest_in_a_block(self) -> int:
        """The size of a tensor. A mixture's experts have their first two matrices in one."""
        sizes = [2 * block.experts * block.expert_inner * self.hidden for block in self.blocks]
        return max(sizes + [one.inputs * one.outputs for block in self.blocks for one in block.matrices], default=0)

    @property
    def largest_tensor(self) -> int:
        return max([self.largest_in_a_block, *self.outside])


def _as_loaded(shapes: Shapes, hidden: int, is_tied: bool) -> Shapes:
    loaded = {}
    for name, shape in shapes.items():
        # Some files hold a tied head a second time, or layers that predict further tokens.
        if ".weight." in name or name.startswith("mtp.") or (is_tied and _HEAD.fullmatch(name)):
            continue
        # bitsandbytes stores a matrix as one column, with two weights in each byte.
        loaded[name] = [2 * shape[0] // hidden, hidden] if f"{name}.absmax" in shapes else shape
    return loaded


def _block(config: ModelConfig, hidden: int, number: int, shapes: Shapes) -> Block:
    routed = {name: found for name in shapes if shapes[name] and (found := _EXPERT.search(name))}
    experts = max((int(found[1]) + 1 if found[1] else shapes[name][0] for name, found in routed.items()), default=0)
    routed_parameters = sum(math.prod(shapes[name]) for name in routed)
    dense = {name: shape for name, shape in shapes.items() if name not in routed}
    matrices = [_matrix(layer, hidden) for layer in linear_layers(dense)]
    widths = {matrix.path.rpartition(".")[2]: matrix.inputs * matrix.outputs // hidden for matrix in matrices}

    def ends(group: str) -> int:
        return sum(matrix.inputs for matrix in matrices if matrix.source[1] and group_of(matrix.path) == group)

    is_recurrent = any(map(_RECURRENT.fullmatch, dense))
    query = 0 if is_recurrent else ends(ATTENTION) or hidden
    grouped = query * (config.key_value_heads or config.heads or 1) // (config.heads or config.key_value_heads or 1)
    key = widths.get("k_proj", grouped)
    norms = {name.split(".")[-2]: math.prod(shape) for name, shape in dense.items() if _NORM.fullmatch(name)}
    normed = sum(width for width in norms.values() if width >= hidden) + (query + key) * ("q_norm" in norms)
    return Block(
        parameters=sum(map(math.prod, shapes.values())),
        matrices=matrices,
        normed=normed,
        query=query,
        key=key,
        head=norms.get("q_norm") or query // (config.heads or 1) or 1,
        has_sinks=any(name.endswith(".sinks") for name in dense),
        has_gated_attention=widths.get("q_proj") == 2 * query,
        has_own_keys="k_proj" in widths or "q_proj" not in widths,
        window=config.window if number in config.windowed_layers else None,
        recurrent=(ends(ATTENTION) or 2 * hidden) if is_recurrent else 0,
        inner=ends(MLP) or max((one.outputs for one in matrices if group_of(one.path) == MLP), default=0),
        experts=experts,
        expert_inner=experts and routed_parameters // (3 * hidden * experts),
    )


def _matrix(layer: Layer, hidden: int) -> Matrix:
    """GPT-2 and its kin store theirs the other way round, so the name tells which side is the model's width."""
    if hidden not in (layer.rows, layer.columns):
        return Matrix(layer.path, layer.columns, layer.rows)
    other = layer.rows * layer.columns // hidden
    return (
        Matrix(layer.path, other, hidden) if _ENDS_A_PART.fullmatch(layer.path) else Matrix(layer.path, hidden, other)
    )
