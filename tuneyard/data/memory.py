"""How much memory the trainer needs, and the sizes that the trainer and the estimate must agree on."""

from dataclasses import dataclass
from typing import Self

from tuneyard.data.layers import Layer, adapted_layers
from tuneyard.data.model_config import ModelConfig
from tuneyard.spec.job import JobSpec, Strategy, Tuning

SAMPLING_BATCH = 64
"""The most replies that are sampled at a time."""
MOST_REPACKED_BYTES = 2 * 2**30
"""Up to this size, sampling on the CPU keeps a second copy of the weights."""
VOCABULARY_CHUNK = 16_384
"""How much of the vocabulary the output head works on at a time."""
DEEPSPEED_BUCKET = 50_000_000
"""In numbers. DeepSpeed's default takes 2 GB a bucket, even for a small adapter."""

# The output head works on this many tokens at a time.
_HEAD_TOKENS = 4096
_FRAGMENTATION = 1.2
# The libraries, and on a GPU its context and workspaces.
_RUNTIME_GIB = 1.5
# Four bits, an 8-bit scale for every 64 weights, and an fp32 scale for every 256 of those.
_NF4_BYTES = 1 / 2 + 1 / 64 + 4 / (64 * 256)


def token_budget(longest_row: int, cpu: bool) -> int:
    """The most tokens in one pass, where memory allows."""
    return max(longest_row, 1024 if cpu else 8192)


@dataclass(frozen=True)
class ModelSize:
    config: ModelConfig
    parameters: int
    linear: int
    """How many of the parameters are in the linear layers that QLoRA quantises."""
    adapter: int
    """The parameters of an adapter with the job's rank and target modules."""

    @classmethod
    def of(cls, config: ModelConfig, parameters: int, layers: list[Layer], tuning: Tuning) -> Self:
        adapted = adapted_layers(tuning, config.model_type, layers)
        # The hub gives no count for some models.
        parameters = parameters or sum(layer.rows * layer.columns for layer in layers)
        linear = min(parameters, sum(layer.rows * layer.columns for layer in layers if not layer.is_expert))
        return cls(config, parameters, linear, tuning.rank * sum(layer.rows + layer.columns for layer in adapted))


@dataclass(frozen=True)
class Placement:
    cpu: bool
    gpus: int
    """On the CPU, the slots. Each is a process, and has its own share of the machine's memory."""
    strategy: Strategy


def estimate_gib(spec: JobSpec, model: ModelSize, placement: Placement, longest_row: int) -> float:
    """The peak on each device. `longest_row` is in tokens, and for GRPO includes the longest reply."""
    working = _working_bytes(spec, model.config, placement, longest_row) * _FRAGMENTATION
    return (resident_bytes(spec, model, placement) + working) / 2**30 + _RUNTIME_GIB


def resident_bytes(spec: JobSpec, model: ModelSize, placement: Placement) -> float:
    """What does not grow with the rows: weights, their copies, gradients and the optimizer's state."""
    number_bytes, gpus, strategy = _number_bytes(spec, placement.cpu), placement.gpus, placement.strategy
    trained = _trained_parameters(spec, model)
    quantised = model.linear if spec.tuning.type == "qlora" else 0
    frozen: float = (model.parameters - quantised) * number_bytes + quantised * _NF4_BYTES
    # An adapter's reference is its own base model, and full tuning has frozen weights only for a reference.
    if not spec.tuning.is_adapter and spec.method != "dpo" and not (spec.grpo and spec.grpo.kl_weight):
        frozen = 0
    weights, gradients, moments = 4 * trained, 4 * trained, 8 * trained

    if strategy == "fsdp2":
        # The embeddings and the head stay gathered for a whole pass; of the layers, this one and the next.
        embeddings = min(model.parameters, 2 * (model.config.vocabulary or 0) * (model.config.hidden or 0))
        layer = (model.parameters - embeddings) / model.config.layers if model.config.layers else 0
        gathered = (embeddings + 2 * layer) * (number_bytes if spec.tuning.is_adapter else number_bytes + 4)
        return (frozen + weights + gradients + moments) / gpus + gathered

    autocast = 2 * trained if number_bytes == 2 and not spec.tuning.is_adapter else 0
    whole = frozen + weights + autocast + _sampler_bytes(spec, model.parameters * number_bytes, placement.cpu)
    if strategy == "ddp":
        bucket = gradients if gpus > 1 else 0
        return whole + gradients + moments + bucket
    whole += 4 * min(trained, DEEPSPEED_BUCKET)
    if strategy == "zero0":
        return whole + gradients + moments
    # ZeRO's optimizer steps a copy of its share of the weights.
    state = 0 if spec.resources.offload and not placement.cpu else (weights + moments) / gpus
    return whole + state + gradients / gpus + (gradients if strategy == "zero1" else 0)


def offloaded_gib(spec: JobSpec, model: ModelSize) -> float:
    """What offloading keeps in the machine's memory: fp32 weights and gradients, and AdamW's two moments."""
    return 16 * _trained_parameters(spec, model) / 2**30


def _sampler_bytes(spec: JobSpec, model_bytes: int, cpu: bool) -> int:
    """A second copy of the weights: vLLM's, or the CPU's in the layout that samples fastest."""
    if spec.grpo is None:
        return 0
    repacks = cpu and _number_bytes(spec, cpu) == 4 and model_bytes <= MOST_REPACKED_BYTES
    return model_bytes if repacks or spec.grpo.engine == "vllm" else 0


def _trained_parameters(spec: JobSpec, model: ModelSize) -> int:
    return model.adapter if spec.tuning.is_adapter else model.parameters


def _number_bytes(spec: JobSpec, cpu: bool) -> int:
    precision = spec.training.precision or ("fp32" if cpu else "bf16")
    return 4 if precision == "fp32" else 2


def _working_bytes(spec: JobSpec, config: ModelConfig, placement: Placement, longest_row: int) -> float:
    """A pass, or GRPO's sampling. Nothing where the config hides the model's shape."""
    if not (config.layers and config.hidden and config.heads and config.vocabulary):
        return 0
    layers, hidden, cpu = config.layers, config.hidden, placement.cpu
    head_size = config.head_size or hidden // config.heads
    query, key = config.heads * head_size, (config.key_value_heads or config.heads) * head_size
    inner = (config.intermediate or 4 * hidden) * (config.experts_per_token or 1)
    number_bytes = _number_bytes(spec, cpu)

    together = 2 if spec.method == "dpo" else 1
    sequences = spec.training.batch_size * (spec.grpo.group_size if spec.grpo else together)
    sequences = -(-sequences // placement.gpus)
    # On a GPU the trainer shrinks its passes until they fit, so only the smallest decides whether a job can run.
    budget = spec.training.token_budget or (token_budget(longest_row, cpu=True) if cpu else 0)
    tokens = max(min(budget, sequences * longest_row), together * longest_row)
    # What a layer keeps of each token for the backward pass. The factors are counted from autograd's saved tensors;
    # in bf16, norms and adapters keep converted copies too.
    per_layer = ((5 * hidden + 3 * query if number_bytes == 4 else 10 * hidden + 5 * query) + 4 * inner) * number_bytes
    # With checkpointing, only each layer's input is kept, and one layer at a time is run again with its gradients.
    layer_input = hidden * (number_bytes if spec.tuning.is_adapter else 4)
    kept = layers * per_layer if cpu else layers * layer_input + 2 * per_layer
    logits = min(tokens, _HEAD_TOKENS) * min(config.vocabulary, VOCABULARY_CHUNK) * 4 * 4
    training = tokens * kept + logits
    if not spec.grpo:
        return training

    # The key-value cache, and one layer's keys and values as attention repeats them for each query head.
    sampling = min(SAMPLING_BATCH, sequences) * longest_row * 2 * (layers * key + query) * number_bytes
    # Sampling and training take turns, so they do not add up.
    return max(training, sampling)
