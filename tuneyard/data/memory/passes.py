"""What a training pass takes beside the weights, their gradients and the optimizer's state.

Each term is a tensor that the uncompiled layers keep for the backward pass, or make during it. Compiled layers and
fused kernels keep less.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from tuneyard.data.memory import (
    LONGEST_WRITTEN_OUT,
    RECURRENT_PADDING,
    SHORTEST_RUN,
    SMALLEST_FLEX_ROW,
    VOCABULARY_CHUNK,
    WIDEST_FLASH_HEAD,
)
from tuneyard.data.memory.size import Block, Matrix, ModelSize
from tuneyard.data.model.layer_names import HEAD
from tuneyard.data.model.layers import adapted_layers
from tuneyard.spec.events import PassLayout
from tuneyard.spec.job import Tuning

FP32, BF16 = 4, 2
# For the small tensors that have no term of their own.
MARGIN = 1.04

_HEAD_TOKENS = 4096
# On the CPU, and on a GPU.
_LOGITS_AT_A_TIME = {True: 2**23, False: 2**27}
# Bytes for each number of its width that a recurrent layer keeps in plain torch, where it works in fp32.
_RECURRENT_BYTES, _RECURRENT_READING_BYTES = 100, 60


def in_whole_chunks(tokens: int) -> int:
    """A row's length after a recurrent layer has padded it."""
    return -(-tokens // 64) * 64


def offloaded_bytes(model: ModelSize, stream: int, tokens: int) -> int:
    """What `offload_activations` keeps in the machine's memory, which torch pins in powers of two."""
    return len(model.blocks) << (tokens * model.hidden * stream - 1).bit_length()


@dataclass(frozen=True)
class Passes:
    model: ModelSize
    tuning: Tuning
    number: int
    """The bytes of a number in the matrix products."""
    stream: int
    """The bytes of a number in the model's own weights, and so between its layers."""
    cpu: bool
    has_whole_head: bool = False
    """True for a model whose logits cannot be made a chunk at a time."""

    @cached_property
    def adapter(self) -> int:
        """The number of the adapter's parameters."""
        sides = sum(one.inputs + one.outputs for block in self.model.blocks for one in self._trained(block))
        sides += (self.model.vocabulary + self.model.hidden) * self.adapts_head
        return self.tuning.rank * sides if self.tuning.is_adapter else 0

    def peak_bytes(self, layout: PassLayout, longest: int) -> float:
        """The peak of a full pass, which has `longest` tokens if that is more than its budget."""
        model, tokens = self.model, max(layout.token_budget, longest)
        casts = [self.cast_bytes(block) for block in model.blocks]
        kept = [self._kept(block) + self._kept_by_mixer(block, tokens, longest) for block in model.blocks]
        whole = [tokens * width + cast for width, cast in zip(kept, casts, strict=True)]
        every = layout.checkpoint_every
        rerun = [layout.checkpoint_activations and number % every == 0 for number in range(len(whole))]
        inputs = tokens * model.hidden * self.stream
        held = [
            inputs * (not layout.offload_activations) if again else size
            for again, size in zip(rerun, whole, strict=True)
        ]
        # Going back, each layer needs all of its own tensors, and those before it still hold theirs.
        # In fp32, the input of a layer that is run again is also what its first norm keeps.
        again_inputs = inputs * (self.stream == BF16)
        in_layers = max(
            (
                before + whole[number] + again_inputs * rerun[number] + self._going_back(model.blocks[number], tokens)
                for number, before in enumerate(accumulate([0, *held][:-1]))
            ),
            default=0,
        )
        # Autocast holds on to every weight that it has rounded until the forward pass ends.
        rounded = sum(cast for again, cast in zip(rerun, casts, strict=True) if again)
        # A tied head's gradient waits for the embedding's.
        waiting = model.head * self.stream * (model.is_tied and not self.tuning.is_adapter)
        last_norm = tokens * self._norm_going_back + waiting
        head = max(rounded + self._head(tokens, backward=False), self._head(tokens, backward=True))
        in_head = sum(held) + max(head, last_norm)
        if any(rerun):
            last = len(rerun) - rerun[::-1].index(True)
            in_layers = max(in_layers, sum(held[:last]) + rounded + self._going_forward(tokens))
        in_embedding = 0
        if not self.tuning.is_adapter:
            # The sum of a tied weight's two gradients is a third tensor.
            in_embedding = max(3 * waiting, waiting + max(model.outside, default=0) * self.stream) + 2 * inputs
        return MARGIN * (max(in_layers + waiting, in_head, in_embedding) + tokens * self._shared_by_layers)

    def scoring_bytes(self, tokens: int) -> float:
        """The peak of a pass without gradients."""
        return MARGIN * (max(self.reading_bytes(tokens), self._head(tokens, backward=False)) + self.all_cast_bytes)

    def reading_bytes(self, tokens: int) -> float:
        """What the layers take in a pass without gradients."""
        return self._going_forward(tokens) + tokens * self._shared_by_layers

    def attending_bytes(self, tokens: int) -> float:
        """The part of `reading_bytes` that is held while attention runs."""
        query = max((block.query for block in self.model.blocks), default=0)
        return tokens * (4 * (self.model.hidden + query) * self.stream + self._shared_by_layers)

    def cast_bytes(self, block: Block) -> int:
        """Autocast's bf16 copies of trained fp32 weights."""
        if self.number == FP32:
            return 0
        if self.tuning.is_adapter:
            return BF16 * self.tuning.rank * sum(one.inputs + one.outputs for one in self._trained(block))
        if self.stream == BF16:
            return 0
        return BF16 * (block.parameters if self._runs_every_expert else sum(a * b for _, a, b in block.matrices))

    @property
    def all_cast_bytes(self) -> int:
        return sum(map(self.cast_bytes, self.model.blocks))

    def _kept(self, block: Block) -> float:
        """The bytes for each token that a layer keeps for the backward pass, apart from attention's."""
        is_full = not self.tuning.is_adapter
        trained = self._trained(block)
        if self.tuning.dropout:
            # Each has a thinned copy of its input, and a mask.
            inputs = sum(2 * one.inputs for one in trained)
        elif self.number != self.stream or self._has_peft_forward:
            # Each rounds its own copy.
            inputs = sum(one.inputs for one in trained)
        else:
            inputs = sum({one.source: one.inputs for one in trained}.values())
        inputs += self.tuning.rank * len(trained) * self.tuning.is_adapter
        # A norm works in fp32. To train its weight, it keeps its result too.
        norms = block.normed * FP32 * (1 + is_full)
        return (inputs + 3 * block.inner) * self.number + norms + self._kept_by_experts(block)

    def _kept_by_mixer(self, block: Block, tokens: int, longest: int) -> float:
        """What attention keeps (queries, keys, values and output), or the recurrent layer in its place."""
        if block.recurrent:
            padding = max(in_whole_chunks(longest) / longest, RECURRENT_PADDING if tokens > longest else 1)
            return block.recurrent * _RECURRENT_BYTES * padding
        numbers: float = 2 * (block.query + block.key)
        if self._uses_flex_attention:
            numbers *= max(SMALLEST_FLEX_ROW, 1 << (tokens - 1).bit_length()) / tokens
            numbers += block.query * block.has_sinks
        elif self.cpu and block.has_sinks:
            # The heads are widened, and there is a mask: as flags, and as numbers.
            numbers = numbers * (1 + 8 / block.head) + 1.5 * min(longest, SHORTEST_RUN if block.window else longest)
        if self.cpu and self.number == BF16:
            numbers += block.query / block.head * min(longest, LONGEST_WRITTEN_OUT)
        if self.cpu and block.window and block.window < longest:
            # A row is cut into runs, each with a mask and a copy of the keys and values in its window.
            numbers += 2 * block.key + block.window + max(block.window, SHORTEST_RUN)
        return (numbers + 2 * block.query * block.has_gated_attention) * self.number

    def _kept_by_experts(self, block: Block) -> int:
        hidden, inner, is_full = self.model.hidden, block.expert_inner, not self.tuning.is_adapter
        if self._runs_every_expert:
            return block.experts * ((3 * inner + is_full * (inner + hidden)) * self.number + hidden * self.stream)
        return (
            self._chosen(block) * (self._expert_steps * inner + 2 * hidden + is_full * (inner + hidden)) * self.stream
        )

    def _going_back(self, block: Block, tokens: int) -> float:
        """The gradients that are alive together in one layer: in its widest part, or in a norm."""
        hidden, chosen = self.model.hidden, self._chosen(block)
        # A trained last matrix has kept its input, which makes way for one of the three gradients.
        ends_trained = any(one.source[1] and one.inputs == block.inner for one in self._trained(block))
        feed_forward = block.inner * self.number * (3 - ends_trained + 2 * self._has_peft_forward)
        experts = chosen * max(2 * hidden, 3 * block.expert_inner) * self._expert_number
        # Gemma's layers end in a norm, which goes back while everything else is still kept.
        norm = self._norm_going_back * self.model.config.model_type.startswith("gemma")
        widest = max(feed_forward, experts, norm, 3 * block.query * self.number)
        return tokens * (widest + 2 * hidden * self.stream) + self._weight_sized

    def _going_forward(self, tokens: int) -> float:
        def widest(block: Block) -> float:
            experts = self._chosen(block) * (2 * self.model.hidden + 4 / 3 * self._expert_steps * block.expert_inner)
            feed_forward = block.inner * self.number * (5 if self._has_peft_forward else 3)
            norm = 3 * FP32 * max(self.model.hidden, block.query)
            return max(feed_forward, experts * self._expert_number, norm, block.recurrent * _RECURRENT_READING_BYTES)

        width = max(map(widest, self.model.blocks), default=0) + 5 * self.model.hidden * self.stream
        return tokens * width + (self._weight_sized if self.tuning.type == "qlora" else 0)

    def _head(self, tokens: int, *, backward: bool) -> float:
        model, is_full = self.model, not self.tuning.is_adapter
        # The last norm's tensors, and the rows that are scored. Going back, their gradient is summed in fp32.
        rows = tokens * model.hidden * (FP32 * (1 + is_full) + 2 * self.stream + FP32 * backward)
        gradient = model.head * (FP32 + BF16 * (self.stream == BF16)) * (is_full and backward)
        if self.has_whole_head:
            return rows + gradient + model.head * BF16 * is_full + tokens * model.vocabulary * 4 * FP32
        logits = model.vocabulary * min(tokens, max(64, _LOGITS_AT_A_TIME[self.cpu] // max(1, model.vocabulary)))
        if self.adapts_head:
            return rows + logits * (3 * FP32 + BF16 * (self.number == BF16))
        if self.cpu and self.number == self.stream and not is_full and not model.config.caps_logits:
            return rows + logits * (FP32 + BF16 * (self.number == BF16))
        chunk = min(model.vocabulary, VOCABULARY_CHUNK)
        # A GPU's kernel works in place, where the CPU takes several steps in fp32.
        tile = (
            min(tokens, _HEAD_TOKENS)
            * chunk
            * (self.number + self.cpu * FP32 * (7 + model.config.caps_logits if backward else 4))
        )
        weights = chunk * model.hidden * 2 * BF16 * (self.number != self.stream)
        return rows + gradient + tile + weights

    @property
    def _norm_going_back(self) -> int:
        """A norm's backward pass, in bytes for each token: its input in fp32, and five tensors like it."""
        return 6 * FP32 * self.model.hidden

    @cached_property
    def _weight_sized(self) -> int:
        """A new gradient before it is added to the old one, or a 4-bit weight while it is in use."""
        if self.tuning.type == "qlora" or self.model.config.quantisation == "bitsandbytes":
            largest = max((layer.rows * layer.columns for layer in self.model.linear), default=0)
            return largest * self.number
        rounded = self.number * (self.number != self.stream)
        return 0 if self.tuning.is_adapter else self.model.largest_in_a_block * (self.stream + rounded)

    @cached_property
    def _shared_by_layers(self) -> int:
        """The bytes for each token that all layers share: the rotary tables, and Gemma 4's input for each layer."""
        own_inputs = sum(
            one.inputs for block in self.model.blocks for one in block.matrices if "per_layer_p" in one.path
        )
        # The balancing loss keeps each router's logits and probabilities, also in a layer that is run again.
        routers = 2 * FP32 * sum(block.experts for block in self.model.blocks) * (not self.tuning.is_adapter)
        return (
            2 * sum({block.head for block in self.model.blocks}) * FP32
            + routers
            + own_inputs * (FP32 + 3 * self.stream)
        )

    def _chosen(self, block: Block) -> int:
        """How many experts a token passes."""
        if self._runs_every_expert:
            return block.experts
        return min(block.experts, self.model.config.experts_per_token or block.experts)

    def _trained(self, block: Block) -> list[Matrix]:
        return [one for one in block.matrices if not self.tuning.is_adapter or one.path in self._adapted]

    @cached_property
    def _adapted(self) -> frozenset[str]:
        model = self.model
        return model.adapted or frozenset(
            layer.path for layer in adapted_layers(self.tuning, model.config.model_type, model.linear)
        )

    @cached_property
    def _uses_flex_attention(self) -> bool:
        """FlexAttention runs where FlashAttention cannot. It pads a pass to a power of two."""
        is_unusual = any(block.has_sinks or block.head > WIDEST_FLASH_HEAD for block in self.model.blocks)
        return not self.cpu and (is_unusual or self.number == FP32)

    @property
    def adapts_head(self) -> bool:
        return self.tuning.is_adapter and HEAD in self.tuning.target_modules

    @property
    def _has_peft_forward(self) -> bool:
        """PEFT's own forward runs on 4-bit layers. Under autocast it widens each input and rounds it again."""
        return self.number == BF16 and (self.tuning.type == "qlora" or self.model.config.quantisation == "bitsandbytes")

    @property
    def _expert_steps(self) -> int:
        """The tensors of an expert's width that its gate makes. gpt-oss clamps and shifts too."""
        return 6 if self.model.config.model_type == "gpt_oss" else 3

    @property
    def _expert_number(self) -> int:
        """The bytes of one number in the experts. Autocast does not reach a grouped matrix product."""
        return self.number if self._runs_every_expert else self.stream

    @property
    def _runs_every_expert(self) -> bool:
        """Llama 4 runs every expert on every token, and scales by zero those that the token has not chosen."""
        return self.model.config.model_type.startswith("llama4")
