"""Samples GRPO's replies with TRL's colocated vLLM: a second copy of the model, in this process and on its device."""

import gc
import logging
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch.distributed as dist
from trl.generation.vllm_generation import VLLMGeneration

from tuneyard.training.hardware import Hardware

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    # A job's ranks are on one machine. Otherwise vLLM looks for an address that other machines can reach.
    "VLLM_HOST_IP": "127.0.0.1",
    # That sampler is compiled on first use, with a CUDA toolkit that workers need not have.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
LARGEST_GAP = 0.5
"""From the trainer's log-probabilities, in nats a token. Rounding a merged adapter to 16 bits can alone make 0.1."""
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class VllmSampler:
    def __init__(
        self,
        model: Any,
        folder: Path,
        hardware: Hardware,
        stop_token_ids: Collection[int],
        *,
        longest: int,
        replies: int,
        memory_share: float,
    ) -> None:
        """Takes `memory_share` of the device until `close`. All ranks must call this together."""
        self._stop_token_ids = sorted(stop_token_ids)
        self._longest = longest
        os.environ.update(ENVIRONMENT)
        logging.getLogger("vllm").setLevel(logging.ERROR)
        if not dist.is_initialized():
            # vLLM needs a process group, and would open a port for one of its own.
            backend = dist.get_default_backend_for_device(hardware.device)
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        # vLLM loads this folder, which has a tokenizer. `sample` then replaces the weights.
        model.name_or_path = str(folder)
        with _launcher_variables_kept():
            self._generation: Any = VLLMGeneration(
                model,
                _as_accelerator(hardware),
                processing_class=None,  # type: ignore[arg-type]
                mode="colocate",
                gpu_memory_utilization=memory_share,
                max_model_length=longest,
                max_num_seqs=replies,
            )

    def sample(
        self, prompts: Sequence[Sequence[int]], seeds: Sequence[Sequence[int]], max_tokens: int, temperature: float
    ) -> tuple[list[list[int]], list[list[float]]]:
        """As `Sampler.sample`, from the model's present weights. Also how likely vLLM found each token, as a log."""
        from vllm import SamplingParams

        self._generation.sync_weights()
        # Not through TRL's `generate`, which gives every reply the same seed or none.
        settings = [
            SamplingParams(
                temperature=temperature,
                seed=int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0] >> 1),
                max_tokens=min(max_tokens, self._longest - len(prompt)),
                # The chat template decides what ends a reply, and not the model's generation config.
                ignore_eos=True,
                stop_token_ids=self._stop_token_ids,
                logprobs=0,
                detokenize=False,
            )
            for prompt, seed in zip(prompts, seeds, strict=True)
        ]
        requests = [{"prompt_token_ids": list(prompt)} for prompt in prompts]
        replies = [done.outputs[0] for done in self._generation.llm.generate(requests, settings, use_tqdm=False)]
        return [list(reply.token_ids) for reply in replies], [
            [choices[token].logprob for token, choices in zip(reply.token_ids, reply.logprobs, strict=True)]
            for reply in replies
        ]

    def close(self) -> None:
        """Gives the memory back. The engine's own `shutdown` would also destroy the job's process group."""
        generation, self._generation = self._generation, None
        generation.llm.llm_engine.model_executor.shutdown()
        # vLLM hides everything that exists when it starts from the garbage collector.
        gc.unfreeze()


def _as_accelerator(hardware: Hardware) -> Any:
    """What TRL reads of the Trainer's accelerator, which does not exist yet: vLLM must take its memory first."""
    return SimpleNamespace(
        state=SimpleNamespace(deepspeed_plugin=None),
        device=hardware.device,
        num_processes=hardware.ranks,
        process_index=hardware.rank,
        local_process_index=hardware.rank,
        wait_for_everyone=lambda: None,
    )


@contextmanager
def _launcher_variables_kept() -> Iterator[None]:
    """TRL sets them for vLLM. Left behind, they would make the Trainer take a lone process for one of several."""
    absent = [name for name in _LAUNCHER_VARIABLES if name not in os.environ]
    try:
        yield
    finally:
        for name in absent:
            os.environ.pop(name, None)
