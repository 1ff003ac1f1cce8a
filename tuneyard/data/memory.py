"""How much memory the trainer needs, and the sizes that the trainer and the estimate must agree on."""

from dataclasses import dataclass

from tuneyard.data.model_config import ModelConfig
from tuneyard.spec.job import JobSpec

SAMPLING_BATCH = 64
"""The most replies that are sampled at a time."""

# The output head works on tiles of this many tokens and this much of the vocabulary.
_HEAD_TILE = 4096, 16_384
_FRAGMENTATION = 1.2
# The libraries, and on a GPU its context and workspaces.
_RUNTIME_GIB = 1.5


def token_budget(longest_row: int, cpu: bool) -> int:
    """The most tokens in one pass, where memory allows."""
    return max(longest_row, 1024 if cpu else 8192)


@dataclass(frozen=True)
class Hardware:
    parameters: int
    """Of the base model."""
    gpu_type: str
    memory_gib: float
    """Of one device; 0 where that is not known."""
    cpu: bool
    gpus: int
    other_types: dict[str, float]
    """The memory of the fleet's other GPU types, in GiB."""


def estimate_gib(spec: JobSpec, config: ModelConfig, hardware: Hardware, longest_row: int) -> float | None:
    """The peak on each device, or None where the config hides the model's shape.

    `longest_row` is in tokens, and for GRPO includes the longest reply.
    """
    if not (config.layers and config.hidden and config.heads and config.vocabulary):
        return None
    layers, hidden = config.layers, config.hidden
    head_size = config.head_size or hidden // config.heads
    query, key = config.heads * head_size, (config.key_value_heads or config.heads) * head_size
    inner = (config.intermediate or 4 * hidden) * (config.experts_per_token or 1)
    number_bytes = 4 if hardware.cpu else 2

    sides = {"q_proj": query, "o_proj": query, "k_proj": key, "v_proj": key}
    sides |= dict.fromkeys(("gate_proj", "up_proj", "down_proj"), inner)
    targets = sides if spec.tuning.target_modules == "all" else spec.tuning.target_modules
    adapter = layers * spec.tuning.rank * sum(hidden + sides.get(name, inner) for name in targets)
    # Weight, gradient and AdamW's two moments in fp32, and with several GPUs a bucket for the all-reduce.
    resident = hardware.parameters * number_bytes + adapter * 4 * (4 + (hardware.gpus > 1))

    sequences = spec.training.batch_size * (spec.grpo.group_size if spec.grpo else 1)
    # On a GPU the trainer shrinks its passes until they fit, so only the smallest decides whether a job can run.
    budget = spec.training.token_budget or (token_budget(longest_row, cpu=True) if hardware.cpu else longest_row)
    tokens = min(max(budget, longest_row), sequences * longest_row)
    # What a layer keeps of each token for the backward pass. The
    # factors are counted from autograd's saved tensors; in bf16, norms and adapters keep converted copies too.
    per_layer = (5 * hidden + 3 * query if hardware.cpu else 10 * hidden + 5 * query) + 4 * inner
    # With checkpointing, only each layer's input is kept, and one layer at a time is run again with its gradients.
    kept = layers * per_layer if hardware.cpu else layers * hidden + 2 * per_layer
    logits = min(tokens, _HEAD_TILE[0]) * min(config.vocabulary, _HEAD_TILE[1]) * 4 * 4
    working = tokens * kept * number_bytes + logits

    if spec.grpo:
        replies = min(SAMPLING_BATCH, sequences)
        cache = replies * longest_row * layers * 2 * key * number_bytes
        # Attention repeats one layer's keys and values for each query head.
        sampling = cache + replies * longest_row * 2 * query * number_bytes
        # Sampling and training take turns, so they do not add up.
        working = max(working, sampling)

    return (resident + working * _FRAGMENTATION) / 2**30 + _RUNTIME_GIB
