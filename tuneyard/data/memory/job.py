"""What a job takes on each of its devices."""

from dataclasses import dataclass
from functools import cached_property

from tuneyard.common.model_files import DEQUANTISED
from tuneyard.data.memory import DEEPSPEED_BUCKET, MOST_REPACKED_BYTES
from tuneyard.data.memory.layouts import Ladder
from tuneyard.data.memory.passes import BF16, FP32, Passes, offloaded_bytes
from tuneyard.data.memory.sampling import VLLM_FEWEST_REPLIES, sampling_bytes, vllm_bytes
from tuneyard.data.memory.size import ModelSize
from tuneyard.data.memory.tower import TowerMemory
from tuneyard.spec.events import PassLayout
from tuneyard.spec.job import JobSpec, Precision

# Four bits, an 8-bit scale for every 64 weights, and an fp32 scale for every 256 of those.
_NF4_BYTES = 1 / 2 + 1 / 64 + 4 / (64 * 256)
# A byte, and an fp32 scale for every 256. The rest is for the tensors that are too small or odd to be quantised.
_8_BIT_MOMENT_BYTES = 1 + 4 / 256 + 0.002
_8_BIT_UPDATE_BYTES = 48
_CHECKED_TOKENS = 256


@dataclass(frozen=True)
class JobMemory:
    """Counts the bytes of a job's tensors. A spec that names no strategy or optimizer has `ddp` and `adamw`."""

    spec: JobSpec
    model: ModelSize
    precision: Precision
    cpu: bool
    gpus: int = 1
    """On all machines. On the CPU, the number of slots, each a process with its own share of the memory."""
    has_whole_head: bool = False

    @cached_property
    def passes(self) -> Passes:
        number = FP32 if self.precision == "fp32" else BF16
        is_widened = not self.spec.tuning.is_adapter and not self._has_8_bit_moments and self._strategy != "fsdp2"
        stream = FP32 if is_widened else number
        return Passes(self.model, self.spec.tuning, number, stream, self.cpu, self.has_whole_head)

    def step_bytes(self, layout: PassLayout, longest: int) -> float:
        """The peak of a step whose passes are full. `longest` is the most tokens that no pass can split."""
        passes = self.passes.peak_bytes(layout, longest)
        if tower := self._tower:
            number, is_trained = self.passes.number, self.spec.tuning.train_vision
            # It runs before the language model, and goes back after it.
            alone = (tower.going_back_bytes if is_trained else tower.reading_bytes)(number, longest)
            kept = tower.kept_bytes(self.passes.stream, max(layout.token_budget, longest), is_trained=is_trained)
            passes = max(passes, alone) + kept
        working = max(passes + self.gathered_bytes, self._update_bytes)
        return self.loaded_bytes + self.state_bytes + working

    def sampling_bytes(self, replies: int, longest: int) -> float:
        """The peak of the built-in sampler, between two steps. For GRPO, the `longest` row includes its reply."""
        grpo = self.spec.grpo
        prompt = max(1, longest - grpo.max_completion_tokens) if grpo else longest
        longest += 0 if grpo else self.spec.evaluation.sample_tokens
        weights = self.passes.number * self.model.parameters
        copy = weights if self.cpu and weights <= MOST_REPACKED_BYTES else 0
        sampling = sampling_bytes(self.passes, replies, prompt, longest)
        if tower := self._tower:
            features = tower.kept_bytes(self.passes.stream, replies * prompt, is_trained=False)
            sampling = max(sampling, tower.reading_bytes(self.passes.number, prompt)) + features
        return self.loaded_bytes + self.idle_state_bytes + self.gathered_bytes + copy + sampling

    def vllm_bytes(self, longest: int, replies: int | None = None) -> float:
        """What vLLM takes while it is awake, by default with the smallest cache that is worth having."""
        if replies is None:
            assert self.spec.grpo is not None, "Only GRPO samples with vLLM."
            replies = min(VLLM_FEWEST_REPLIES, self.spec.training.batch_size * self.spec.grpo.group_size // self.gpus)
        return vllm_bytes(self.passes, replies, longest)

    @property
    def beside_vllm_bytes(self) -> float:
        """What the trainer needs while vLLM is awake: to hand over a weight in bf16, and to check vLLM's replies."""
        return BF16 * self.model.largest_tensor + self.passes.scoring_bytes(_CHECKED_TOKENS)

    def least_bytes(self, longest_row: int, ram: float) -> float:
        """The need with the smallest passes and one reply at a time. `ram` is what the machine has to offload to."""
        spec = self.spec
        longest = longest_row * spec.sequences_together
        offloaded = self.offloaded_bytes + self._gpus_here * offloaded_bytes(self.model, self.passes.stream, longest)
        needs = [self.step_bytes(Ladder(longest, can_offload=not self.cpu and offloaded <= ram).smallest, longest)]
        if spec.grpo and spec.grpo.engine == "vllm":
            held = self.loaded_bytes + self.idle_state_bytes + self.beside_vllm_bytes
            needs.append(held + self.vllm_bytes(longest_row))
        elif spec.grpo or spec.evaluation.samples or spec.evaluation.metrics != []:
            needs.append(self.sampling_bytes(1, longest_row))
        return max(needs)

    @property
    def loaded_bytes(self) -> float:
        """The weights, and any copy of them that is the reference."""
        spec, model, number = self.spec, self.model, self.passes.number
        if spec.tuning.is_adapter:
            is_quantised = spec.tuning.type == "qlora" or model.config.quantisation == "bitsandbytes"
            quantised = sum(layer.rows * layer.columns for layer in model.linear) * is_quantised
            nf4 = 1 if model.config.is_8_bit else _NF4_BYTES
            # An adapter's reference is its own base model, with the adapter that the job started from.
            weights = (model.parameters - quantised) * number + quantised * nf4
            weights += FP32 * self._trained * (2 if spec.start_from else 1)
            if self._strategy == "fsdp2":
                # Every rank has all of the scales.
                weights += quantised * (_NF4_BYTES - 1 / 2) * (self.gpus - 1)
        else:
            weights = model.parameters * self._trained_number
            if spec.needs_reference:
                # It rounds what autocast rounds, which is neither the embedding nor the routed experts.
                rounded = sum(layer.rows * layer.columns for layer in model.linear) + model.head * (not model.is_tied)
                weights += rounded * number + (model.parameters - rounded) * self.passes.stream
        return weights / self.gpus if self._strategy == "fsdp2" else weights

    @property
    def state_bytes(self) -> float:
        """What training adds: the gradients, and all that stays between steps."""
        gradients = self._trained * self._trained_number
        share = {"fsdp2": 1 / self.gpus, "zero2": 0}.get(self._strategy, 1)
        return self.idle_state_bytes + gradients * share

    @property
    def idle_state_bytes(self) -> float:
        """The optimizer's moments, and the engine's buffers."""
        weights = self._trained * self._trained_number
        moments = 2 * self._trained * (_8_BIT_MOMENT_BYTES if self._has_8_bit_moments else FP32)
        if self._strategy == "ddp":
            return moments + weights * (self.gpus > 1)
        if self._strategy == "fsdp2":
            return moments / self.gpus
        bucket = FP32 * min(self._trained, DEEPSPEED_BUCKET)
        if self._strategy == "zero0":
            return bucket + moments
        # ZeRO's optimizer steps a copy of its share of the weights, with its share of the gradients.
        is_offloaded = self.spec.resources.offload and not self.cpu
        return bucket + (weights + (0 if is_offloaded else weights + moments)) / self.gpus

    @property
    def offloaded_bytes(self) -> int:
        """What `resources.offload` keeps in the machine's memory: weights, gradients and two moments, in fp32."""
        return 4 * FP32 * self._trained * self.spec.resources.offload // self.spec.resources.machines

    @property
    def _update_bytes(self) -> float:
        """An update works in place, except the 8-bit one on the CPU, where it is not compiled."""
        if not (self.cpu and self._has_8_bit_moments):
            return 0
        model = self.model
        largest = self.spec.tuning.rank * model.vocabulary if self.spec.tuning.is_adapter else model.largest_tensor
        return largest * _8_BIT_UPDATE_BYTES

    @property
    def loading_bytes(self) -> int:
        """The RAM that loading takes. Weights that need no conversion are only mapped, and all ranks share them."""
        is_widened = self.model.config.quantisation in DEQUANTISED
        on_cpu = self._strategy == "fsdp2" or (self.spec.tuning.type == "qlora" and is_widened)
        is_converted = on_cpu and (is_widened or self.model.has_split_experts)
        return BF16 * self.model.parameters * self._gpus_here * is_converted

    @property
    def _gpus_here(self) -> int:
        return max(1, self.gpus // self.spec.resources.machines)

    @property
    def gathered_bytes(self) -> float:
        """FSDP keeps the embeddings and the head whole for a pass, and of the layers this one and the next."""
        if self._strategy != "fsdp2":
            return 0
        layer = max((block.parameters for block in self.model.blocks), default=0)
        gradients = FP32 * (not self.spec.tuning.is_adapter)
        return (sum(self.model.outside) + 2 * layer) * (self.passes.number + gradients)

    @property
    def _trained(self) -> int:
        tuning = self.spec.tuning
        if not tuning.is_adapter:
            return self.model.parameters - self.model.idle * (not tuning.train_vision)
        in_tower = self._tower.layers if self._tower and tuning.train_vision else []
        return self.passes.adapter + tuning.rank * sum(layer.rows + layer.columns for layer in in_tower)

    @cached_property
    def _tower(self) -> TowerMemory | None:
        size = self.spec.training.image_size
        return TowerMemory.of(self.model, size) if size else None

    @property
    def _trained_number(self) -> int:
        """The bytes of one trained number. The 8-bit optimizer rounds at random, so a whole model can be bf16."""
        return self.passes.number if self._has_8_bit_moments and not self.spec.tuning.is_adapter else FP32

    @property
    def _has_8_bit_moments(self) -> bool:
        return self.spec.training.optimizer == "adamw_8bit"

    @property
    def _strategy(self) -> str:
        return (self.gpus > 1 and self.spec.resources.strategy) or "ddp"
