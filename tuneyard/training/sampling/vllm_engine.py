"""All contact with vLLM: a second copy of the model, in this process and on its device, that exists only to sample.

It never reads the model's files. Asleep it holds nothing, and each waking copies the trainer's weights, which are on
the same device. So it cannot sample from old ones, and needs none of the machine's memory.
"""

import gc
import json
import logging
import math
import os
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from peft import PeftModel
from safetensors.torch import save_file
from transformers import CONFIG_MAPPING

from tuneyard.spec.vllm import LORA_RANKS
from tuneyard.training.checkpoints.weights import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tuneyard.training.loop.sizing import release_memory
from tuneyard.training.runtime.hardware import Hardware
from tuneyard.training.sampling.requests import Drawn, Request
from tuneyard.training.sampling.vllm_weights import (
    adapted_layers,
    adapter_matrices,
    language_config,
    weights_below_adapter,
)

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    # A job's ranks are on one machine. Otherwise vLLM looks for an address that other machines can reach.
    "VLLM_HOST_IP": "127.0.0.1",
    # That sampler is compiled on first use, with a CUDA toolkit that workers need not have.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    # The runner that the tests can run. The other keeps more state in the memory that sleep discards.
    "VLLM_USE_V2_MODEL_RUNNER": "0",
}
_MOST_TOKENS_A_PASS = 4096
_DISCARD_EVERYTHING = 2
_GIVEN_UP: list[Any] = []


class VllmError(Exception):
    """Its text is a clause that says why vLLM cannot be used."""


class AdapterShape(NamedTuple):
    rank: int
    layers: Collection[str]
    """Their paths."""


class VllmEngine:
    LOG_PROBS = "processed_logprobs"
    ADAPTERS_AT_A_TIME = 1

    def __init__(
        self,
        model: Any,
        hardware: Hardware,
        stop_token_ids: Collection[int],
        *,
        longest: int,
        replies: int,
        memory_share: float,
        adapters: Sequence[AdapterShape] = (),
    ) -> None:
        """Takes `memory_share` of the device during each `generate`. All ranks must call this together.

        It makes room for the model's own adapter, or for any one of `adapters`.
        """
        os.environ.update(ENVIRONMENT)
        from vllm import LLM
        from vllm.platforms import current_platform

        self._hardware, self._stop_token_ids, self._longest = hardware, sorted(stop_token_ids), longest
        logging.getLogger("vllm").setLevel(logging.ERROR)
        if not dist.is_initialized():
            # vLLM needs a process group, and would open a port for one of its own.
            backend = dist.get_default_backend_for_device(hardware.device)
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        self._folder = TemporaryDirectory(prefix="vllm-")
        language_config(model).save_pretrained(self._folder.name)
        with _as_launched(hardware), _config_classes_kept(), _memory_discarded_on_error():
            self._llm = LLM(
                model=self._folder.name,
                load_format="dummy",
                dtype="bfloat16",
                skip_tokenizer_init=True,
                # The other kernels re-lay the experts' weights once, and need a CUDA toolkit.
                moe_backend="triton",
                gdn_prefill_backend="triton",
                distributed_executor_backend="external_launcher",
                seed=hardware.rank,
                enable_sleep_mode=current_platform.is_sleep_mode_available(),
                gpu_memory_utilization=memory_share,
                max_model_len=longest,
                max_num_seqs=replies,
                max_num_batched_tokens=min(_MOST_TOKENS_A_PASS, replies * longest),
                logprobs_mode=self.LOG_PROBS,
                **_adapter_settings(adapters or _shapes_of(model), self.ADAPTERS_AT_A_TIME),
            )
        self._llm.sleep(_DISCARD_EVERYTHING)

    def generate(self, model: Any, requests: Sequence[Request], between_tokens: Callable[[], None]) -> list[Drawn]:
        """Samples from `model`'s present weights. If `between_tokens` raises, the engine can only be closed."""
        drawn = self.draw(requests, self.take_weights(model), between_tokens)
        self.sleep()
        return drawn

    def take_weights(self, model: Any) -> Any:
        """Wakes it, and returns what `draw` needs to know of the model's adapter."""
        self.wake(model)
        matrices = adapter_matrices(model)
        return self.load_adapter(1, matrices, model.active_peft_config.r) if matrices else None

    def draw(self, requests: Sequence[Request], adapter: Any, between_tokens: Callable[[], None]) -> list[Drawn]:
        engine = self._llm.llm_engine
        replies: dict[int, Any] = {}
        for number, request in enumerate(requests):
            self._add(str(number), request, adapter)
        while engine.has_unfinished_requests():
            between_tokens()
            replies |= {int(done.request_id): done.outputs[0] for done in engine.step() if done.finished}
        return [_drawn(replies[number]) for number in range(len(requests))]

    def sleep(self) -> None:
        """This also forgets the cached prefixes, which are of these weights."""
        self._llm.sleep(_DISCARD_EVERYTHING)

    def wake(self, model: Any) -> None:
        release_memory(self._hardware)
        self._llm.wake_up()
        self._load_weights(model)
        # Sleep leaves anything in the adapters' slots, and the CPU's kernels read one even for a reply with no adapter.
        with torch.inference_mode():
            for matrix in _held_up_matrices(self._their_model()):
                matrix.zero_()

    def close(self) -> None:
        if _discard_pooled_memory():
            # Freeing a tensor whose memory has been discarded would release that a second time.
            _GIVEN_UP.append(self._llm)
        else:
            # The engine's own `shutdown` would also destroy the job's process group.
            self._llm.llm_engine.model_executor.shutdown()
        del self._llm
        # vLLM hides everything that exists when it starts from the garbage collector.
        gc.unfreeze()
        self._folder.cleanup()

    def _their_model(self) -> Any:
        return self._llm.apply_model(lambda theirs: theirs)[0]

    @torch.no_grad()
    def _load_weights(self, model: Any) -> None:
        # Not through its `reload_weights`, which loses gpt-oss's experts.
        with _adapters_lifted(theirs := self._their_model()):
            theirs.load_weights(weights_below_adapter(model))
        # FlashInfer's attention keeps a copy of gpt-oss's sinks.
        for attention in (layer.impl for layer in theirs.modules() if hasattr(layer, "impl")):
            if getattr(attention, "sinks", None) is not None:
                attention.process_weights_after_loading(torch.bfloat16)

    def load_adapter(self, number: int, matrices: dict[str, torch.Tensor], rank: int) -> Any:
        """Loads the adapter beside the weights. Merging it in bf16 would lose nearly all of a small update."""
        from vllm.lora.request import LoRARequest

        # Its Llama 4 reorders the rows of queries and keys, and would leave an adapter's as they are.
        if reorder := getattr(self._their_model(), "permute_qk_weight_for_rotary", None):
            matrices |= dict(reorder(name, matrix) for name, matrix in matrices.items() if ".lora_B." in name)
        folder = Path(self._folder.name, f"adapter-{number}")
        folder.mkdir(exist_ok=True)
        # The last file may still be mapped.
        (folder / ADAPTER_WEIGHTS).unlink(missing_ok=True)
        save_file(matrices, folder / ADAPTER_WEIGHTS)
        (folder / ADAPTER_CONFIG).write_text(json.dumps({"r": rank, "lora_alpha": rank, "target_modules": []}))
        self._llm.llm_engine.add_lora(LoRARequest(folder.name, number, str(folder), load_inplace=True))

        # One step changes log-probabilities by less than rounding does, so only the weights can show that it arrived.
        # vLLM also passes over any matrix whose layer it has under another name.
        held = _held_up_matrices(self._their_model())
        sent = _magnitude([matrix for name, matrix in matrices.items() if ".lora_B." in name])
        slots = (_magnitude([matrix[slot] for matrix in held]) for slot in range(self.ADAPTERS_AT_A_TIME))
        if not any(math.isclose(slot, sent, rel_tol=1e-10) for slot in slots):
            raise VllmError("the adapter that it holds is not the one that it was sent")
        return LoRARequest(folder.name, number, str(folder))

    def _add(self, id: str, request: Request, adapter: Any, **more: Any) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        settings = SamplingParams(
            temperature=request.temperature,
            top_p=request.top_p,
            seed=int(np.random.SeedSequence(list(request.seed)).generate_state(1, np.uint64)[0] >> 1),
            max_tokens=min(request.max_tokens, self._longest - len(request.prompt)),
            # The chat template decides what ends a reply, and not the model's generation config.
            ignore_eos=True,
            detokenize=False,
            **{"stop_token_ids": self._stop_token_ids, "logprobs": 0, "output_kind": RequestOutputKind.FINAL_ONLY}
            | more,
        )
        prompt = {"type": "token", "prompt_token_ids": list(request.prompt)}
        self._llm.llm_engine.add_request(id, prompt, settings, lora_request=adapter)


def _discard_pooled_memory() -> bool:
    """As sleep does, whatever state the engine is in. Returns whether there is such a pool, which only a GPU has."""
    pools = sys.modules.get("vllm.device_allocator.cumem")
    if allocator := pools and pools.CuMemAllocator.instance:
        # A step returns with the next batch already running.
        with suppress(RuntimeError):
            torch.accelerator.synchronize()
        allocator.sleep(offload_tags=())
    return bool(allocator)


@contextmanager
def _memory_discarded_on_error() -> Iterator[None]:
    """The pool outlives an engine that fails to start, and the built-in sampler needs its room."""
    try:
        yield
    except Exception:
        _discard_pooled_memory()
        raise


def _drawn(reply: Any) -> Drawn:
    tokens = list(reply.token_ids)
    return Drawn(tokens, [choices[token].logprob for token, choices in zip(tokens, reply.logprobs, strict=True)])


def _shapes_of(model: Any) -> list[AdapterShape]:
    return [AdapterShape(model.active_peft_config.r, adapted_layers(model))] if isinstance(model, PeftModel) else []


def _adapter_settings(adapters: Sequence[AdapterShape], at_a_time: int) -> dict[str, Any]:
    if not adapters:
        return {}
    return {
        "enable_lora": True,
        "max_loras": at_a_time,
        "max_lora_rank": min(rank for rank in LORA_RANKS if rank >= max(one.rank for one in adapters)),
        # Otherwise every layer gets an adapter of zeros, a mixture's experts too.
        "lora_target_modules": sorted({name.rpartition(".")[2] for one in adapters for name in one.layers}),
    }


def _held_up_matrices(theirs: Any) -> list[torch.Tensor]:
    """The up matrices as vLLM holds them: cut, joined and padded with zeros, and with a slot for each adapter."""
    stacks = [vars(layer).get("lora_b_stacked", ()) for layer in theirs.modules()]
    return [matrix for stack in stacks for matrix in stack]


def _magnitude(matrices: list[torch.Tensor]) -> float:
    return float(sum(matrix.abs().sum(dtype=torch.float64) for matrix in matrices))


@contextmanager
def _adapters_lifted(theirs: Any) -> Iterator[None]:
    """Some of vLLM's models, such as Gemma 4, pass over the weights of a layer that has room for an adapter."""
    layers = theirs.named_modules(remove_duplicate=False)
    wrapped = {name: layer for name, layer in layers if "lora_b_stacked" in vars(layer)}
    for name, layer in wrapped.items():
        theirs.set_submodule(name, layer.base_layer)
    yield
    for name, layer in wrapped.items():
        theirs.set_submodule(name, layer)


@contextmanager
def _config_classes_kept() -> Iterator[None]:
    """vLLM registers its own for some models, such as Qwen3.5, with which transformers can no longer load them."""
    registered = dict(CONFIG_MAPPING._extra_content)
    try:
        yield
    finally:
        CONFIG_MAPPING._extra_content = registered


@contextmanager
def _as_launched(hardware: Hardware) -> Iterator[None]:
    """Sets torchrun's variables for a while. Left behind, they would make the Trainer expect other ranks."""
    variables = {"RANK": hardware.rank, "LOCAL_RANK": hardware.device.index or 0, "WORLD_SIZE": hardware.ranks}
    absent = {name: str(value) for name, value in variables.items() if name not in os.environ}
    os.environ.update(absent)
    try:
        yield
    finally:
        for name in absent:
            del os.environ[name]
