"""What is trained, and the stock settings that it can be trained with."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from benchmarks import rows
from tuneyard.spec.methods import Method

GROUP_SIZE = 8


@dataclass(frozen=True)
class Workload:
    make_rows: Callable[[list[Any], Any], list[rows.Row]]
    least_speedup: float
    method: Method = "sft"
    batch_size: int = 8
    rank: int = 16
    target_modules: tuple[str, ...] | None = None
    """Default: all linear layers."""
    reply_tokens: int = 48
    compile: bool | None = None
    """The benchmark is too short for the trainer to find it worthwhile, as it does for a real job."""
    stock: tuple[str, ...] = ()
    """The settings to beat. Default: the method's usual ones."""
    share_of_peak: float | None = None
    """The least on a GPU."""


WORKLOADS = {
    "sft-gsm8k": Workload(rows.solved_chats, least_speedup=2),
    "sft-system-prompt": Workload(rows.tickets, least_speedup=8),
    "grpo-gsm8k": Workload(rows.questions, least_speedup=5, method="grpo", batch_size=2),
    "dpo-alpaca": Workload(rows.pairs, least_speedup=4, method="dpo"),
    "spdl-recipe": Workload(
        rows.alpaca_length_chats, least_speedup=4, batch_size=32, rank=8, target_modules=("q_proj", "v_proj")
    ),
}
GPU_WORKLOADS = {
    "gpu-sft": Workload(
        rows.solved_chats, 2, batch_size=64, compile=True, stock=("tuned", "tuned-padded"), share_of_peak=0.45
    ),
    "gpu-system-prompt": Workload(rows.tickets, 6, batch_size=64, compile=True, stock=("tuned",)),
    "gpu-grpo": Workload(rows.questions, 2, "grpo", batch_size=8, reply_tokens=96, stock=("tuned-padded",)),
}
ALL_WORKLOADS = WORKLOADS | GPU_WORKLOADS


@dataclass(frozen=True)
class StockSetting:
    """No setting changes which sequences make up a step. That rules out `packing`; padding-free is its equal here."""

    micro_batch: int | None = None
    """Default: the whole batch in one pass."""
    padding_free: bool = False
    rounds_up: bool = False
    """TRL's default of padding to a multiple of 128, which spares a GPU new attention plans and only slows a CPU."""
    checkpoint_activations: bool = False
    compiles: bool = False
    always_bf16: bool = False
    """Otherwise where Tuneyard takes it: on a GPU, and on a CPU that has the instructions."""
    gpu_packages: bool = False
    """Liger, FlashAttention and vLLM, each where it is installed."""
    renders_text: bool = False
    """Gives TRL prompt and completion messages, where it also trains on whatever the template puts after the stop
    token. Otherwise it gets our token ids and labels, so that both sides do exactly the same work."""

    def uses(self, package: str, cpu: bool) -> bool:
        return self.gpu_packages and not cpu and find_spec(package) is not None

    def attention(self, cpu: bool) -> str:
        if self.uses("flash_attn", cpu):
            return "flash_attention_2"
        # SDPA would take a dense mask for a row of several sequences.
        return "flex_attention" if self.gpu_packages and self.padding_free and not cpu else "sdpa"


STOCK_SETTINGS = {
    "micro-1": StockSetting(micro_batch=1),
    "micro-2": StockSetting(micro_batch=2),
    "micro-4": StockSetting(micro_batch=4),
    "micro-1-rounded": StockSetting(micro_batch=1, rounds_up=True),
    "micro-8": StockSetting(micro_batch=8),
    "padded": StockSetting(),
    "padded-rounded": StockSetting(rounds_up=True),
    "padding-free": StockSetting(padding_free=True),
    "padding-free-2": StockSetting(padding_free=True, micro_batch=2),
    "micro-2-compiled": StockSetting(micro_batch=2, compiles=True),
    "micro-1-text": StockSetting(micro_batch=1, renders_text=True),
    "padded-checkpointed": StockSetting(checkpoint_activations=True),
    "tuned": StockSetting(micro_batch=16, padding_free=True, gpu_packages=True),
    "tuned-padded": StockSetting(micro_batch=16, rounds_up=True, gpu_packages=True),
    "defaults": StockSetting(rounds_up=True, checkpoint_activations=True, always_bf16=True, renders_text=True),
}
# The fastest that have been found on a CPU, and the likeliest on a GPU.
CPU_STOCK = {"sft": ("micro-1", "padding-free-2"), "grpo": ("micro-4",), "dpo": ("micro-1",)}
GPU_STOCK = ("padded-rounded", "padding-free")


def text_reward(reply: str) -> float:
    """Differs within every group. A small model gets no sum right, and we would skip the tied groups' backward pass."""
    return zlib.crc32(reply.encode()) / 2**32
