"""Reading and writing what a job trains: an adapter as PEFT stores it, or a model as transformers does."""

import copy
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from tuneyard.common.errors import TuneyardError, UserError
from tuneyard.common.model_files import IMAGE_TEXT_MODELS
from tuneyard.spec.load_commands import ADAPTER_CONFIG, TUNED_BASE
from tuneyard.training.engines.base import has_experts
from tuneyard.training.model.towers import ADAPTED, as_named_in, renamed, text_only_names
from tuneyard.training.runtime.hardware import Hardware

ADAPTER_WEIGHTS = "adapter_model.safetensors"
SHARD_SIZE = "5GB"

# With any of these, an adapter's change is more than the product of its two matrices.
_BEYOND_LORA = ("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "layer_replication")
# The other initialisations, such as PiSSA, rewrite the base model's weights.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "orthogonal", "eva")
_DEQUANTISING = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}


class UnusableAdapterError(Exception):
    """The message is a clause that says why, for the caller to put into a sentence."""


def read_config(path: Path) -> Any:
    return AutoConfig.from_pretrained(path, trust_remote_code=False, local_files_only=True)


def auto_class(config: Any) -> Any:
    """The transformers class that loads a model as it is published, with any image or audio towers."""
    return AutoModelForImageTextToText if config.model_type in IMAGE_TEXT_MODELS else AutoModelForCausalLM


def stored_quantisation(config: Any) -> str | None:
    settings = getattr(config, "quantization_config", None)
    return settings.get("quant_method", "bitsandbytes") if settings else None


def read_model(path: Path, **settings: Any) -> Any:
    """MXFP4 and FP8 weights are widened: their kernels come from the hub, and MXFP4's give no gradient."""
    try:
        config = read_config(path)
        widening = _DEQUANTISING.get(stored_quantisation(config) or "")
        if widening and "quantization_config" in settings:
            # transformers applies one method in a load, so the way to NF4 leads through the machine's memory.
            plain = read_model(path, dtype=settings["dtype"])
            return type(plain).from_pretrained(
                None, config=plain.config, state_dict=plain.state_dict(), use_kernels=False, **settings
            )
        if widening:
            # vLLM's tools store the same factor under another name.
            renamed_scales = {r"\.weight_scale$": ".weight_scale_inv"}
            settings |= {"quantization_config": widening(dequantize=True), "key_mapping": renamed_scales}
        loaded = auto_class(config).from_pretrained(
            path,
            use_safetensors=True,
            trust_remote_code=False,
            local_files_only=True,
            # On a GPU, transformers would otherwise fetch kernels from the hub, and fail without a network.
            use_kernels=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **settings,
        )
    except (OSError, ValueError, SafetensorError) as error:
        reason = str(error).partition("\n")[0].rstrip(". ")
        raise UserError(
            f"The model could not be loaded: {reason}. Choose a causal language model that transformers supports "
            "without custom code, with its weights in safetensors.",
            code="model_unusable",
        ) from error
    model, loading = loaded
    # transformers fills these with random numbers and carries on.
    if missing := sorted({*loading["missing_keys"], *(name for name, *_ in loading["mismatched_keys"])}):
        raise UserError(
            f"The model's files lack {len(missing)} of its weights, such as {missing[0]}. "
            "Choose a complete causal language model.",
            code="model_unusable",
        )
    if unused := sorted(name for name in loading["unexpected_keys"] if widening and "weight_scale" in name):
        raise UserError(
            f"The model's weights are stored with scales that transformers does not apply, such as {unused[0]}. "
            "Choose the unquantised model.",
            code="model_unusable",
        )
    if widening:
        # transformers has dropped its note of the stored names, and cannot work them out once FSDP renames the class.
        steps = get_model_conversion_mapping(model, add_legacy=False)
        model._weight_conversions = [step for step in steps if not isinstance(step, PrefixChange)]
    return model


@contextmanager
def evaluating(model: Any) -> Iterator[Any]:
    was_training = model.training
    try:
        yield model.eval()
    finally:
        model.train(was_training)


def put_away(model: Any) -> None:
    """Under FSDP, a pass without gradients leaves gathered copies in the place of some of this rank's slices."""
    if isinstance(model, FSDPModule):
        model.reshard()


def trained_weights(model: Any) -> dict[str, torch.nn.Parameter]:
    """The trainable weights, by the names that they are stored under. With FSDP they are this rank's slices."""
    put_away(model)
    return {
        name.replace(".default.", ".") if isinstance(model, PeftModel) else name: weight
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }


def own_slice(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def trained_slices(model: Any) -> list[torch.Tensor]:
    """Writing to them changes the model."""
    return [own_slice(weight.detach()) for weight in trained_weights(model).values()]


@contextmanager
def gradients_dropped(model: Any, look: Callable[[str, torch.Tensor], None] = lambda *_: None) -> Iterator[None]:
    """For trial passes. Each gradient goes as soon as it is made, since under ZeRO-2 they never fit all at once."""

    def drop(name: str, weight: torch.Tensor) -> None:
        assert weight.grad is not None
        look(name, own_slice(weight.grad))
        weight.grad = None

    with ExitStack() as hooks:
        for name, weight in trained_weights(model).items():
            hooks.enter_context(weight.register_post_accumulate_grad_hook(partial(drop, name)))
        yield


def stored_tensors(model: Any) -> dict[str, torch.Tensor]:
    """All that a checkpoint holds of the model. With FSDP they are this rank's slices."""
    tensors: dict[str, torch.Tensor] = {**trained_weights(model)}
    if not isinstance(model, PeftModel):
        # Buffers and frozen towers.
        tensors |= {name: value for name, value in model.state_dict(keep_vars=True).items() if not value.requires_grad}
    return tensors


@torch.no_grad()
def gather_weights(model: Any, dtype: torch.dtype, keep: Container[str]) -> dict[str, torch.Tensor]:
    """The `stored_tensors` of those names, whole and on the CPU. All ranks must call this together."""
    gathered = {}
    for name, tensor in stored_tensors(model).items():
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        if name in keep:
            stored_as = dtype if isinstance(tensor, torch.nn.Parameter) else tensor.dtype
            gathered[name] = whole.detach().to("cpu", stored_as).contiguous()
    return gathered


def adapter_base(name: str, revision: str | None, folder: Path, *, is_tuned: bool) -> tuple[str, str | None]:
    """The base model and revision that an adapter's config names."""
    if is_tuned:
        # On the original model it would load without complaint, and answer wrongly.
        return f"./{TUNED_BASE}", None
    # An operator's folder has no name on the hub, so only its path lets PEFT find the base model.
    return (name if revision else str(folder)), revision


def save_adapter(model: Any, weights: dict[str, torch.Tensor], folder: Path, base: str, revision: str | None) -> None:
    """As PEFT's `save_pretrained`, without its model card, its look-up on the hub, or the worker's cache path."""
    # Under ZeRO they are views of one buffer, which safetensors refuses.
    save_file({name: weight.clone() for name, weight in weights.items()}, folder / ADAPTER_WEIGHTS, {"format": "pt"})
    save_adapter_config(model.active_peft_config, folder, base, revision)


def save_adapter_config(config: Any, folder: Path, base: str, revision: str | None) -> None:
    config = copy.copy(config)
    config.base_model_name_or_path, config.revision, config.inference_mode = base, revision, True
    # A set's order differs from process to process.
    if isinstance(config.target_modules, set):
        config.target_modules = sorted(config.target_modules)
    config.save_pretrained(str(folder))


def read_adapter_config(folder: Path) -> LoraConfig:
    # Without these files, PEFT would look for a pickle, or on the hub.
    for name in (ADAPTER_WEIGHTS, ADAPTER_CONFIG):
        if not (folder / name).is_file():
            raise UnusableAdapterError(f"it has no {name}")
    try:
        config = PeftConfig.from_pretrained(str(folder))
    except (ValueError, TypeError, KeyError) as error:
        raise UnusableAdapterError(f"its {ADAPTER_CONFIG} is not one that PEFT reads ({error})") from error
    if not isinstance(config, LoraConfig):
        raise UnusableAdapterError("it is not a LoRA adapter")
    beyond = [name for name in _BEYOND_LORA if getattr(config, name)]
    beyond += ["bias"] * (config.bias != "none")
    beyond += ["init_lora_weights"] * (config.init_lora_weights not in _PLAIN_INITIALISATIONS)
    if beyond:
        raise UnusableAdapterError(f"it sets {beyond[0]}, and only plain LoRA is supported")
    return config


def adapted_paths(model: Any, adapter: Path) -> list[str]:
    """The paths of the layers that a stored adapter applies to."""
    names, ending = text_only_names(model), ".lora_A.weight"
    with safe_open(adapter / ADAPTER_WEIGHTS, "pt") as file:
        downs = filter(lambda name: name.endswith(ending), file.keys())
    return [renamed(name.removeprefix(ADAPTED).removesuffix(ending), names) for name in downs]


def adapter_config_for(model: Any, adapter: Path) -> LoraConfig:
    """The adapter's config for PEFT, which must also be given `text_only_names` as its `key_mapping`."""
    config, paths = read_adapter_config(adapter), adapted_paths(model, adapter)
    if text_only_names(model) and not config.target_parameters:
        config.target_modules = set(paths)  # type: ignore[assignment]
    return config


def save_model(model: Any, weights: dict[str, torch.Tensor], folder: Path) -> None:
    """`weights` is from `gather_weights`. This reads none of the model's own tensors."""
    dtype = next(iter(weights.values())).dtype
    model.save_pretrained(folder, state_dict=dict(weights), max_shard_size=SHARD_SIZE)
    # transformers records the type of the weights in memory, and not of those that it wrote.
    config_to_store(model, dtype).save_pretrained(folder)


def config_to_store(model: Any, dtype: torch.dtype, *, untie: bool = False) -> Any:
    config = copy.deepcopy(model.config)
    for part in (config, *filter(None, (getattr(config, name, None) for name in config.sub_configs))):
        part.dtype = dtype
        if untie:
            part.tie_word_embeddings = False
        # Training turns the cache off, which would make generation many times slower.
        if hasattr(part, "use_cache"):
            part.use_cache = True
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    return config


def load_weights_in_turn(model: Any, folder: Path, hardware: Hardware) -> None:
    """All ranks call this together. Stored experts are joined in RAM, which a machine has for one model at a time."""
    turns = hardware.ranks_here if has_experts(model) and not isinstance(model, PeftModel) else 1
    for turn in range(turns):
        if hardware.rank % turns == turn:
            load_weights(model, folder)
        if turns > 1:
            hardware.meet()


@torch.no_grad()
def load_weights(model: Any, folder: Path) -> None:
    """Copies into the existing tensors, so that an engine's views and slices stay valid."""
    if isinstance(model, PeftModel):
        stored = load_file(folder / ADAPTER_WEIGHTS)
    else:
        # Only transformers knows how a family's stored names and shapes map to its modules.
        stored = read_model(folder, dtype="auto").state_dict()
    stored, weights = as_named_in(model, stored), trained_weights(model)
    extra = stored.keys() - weights.keys() if isinstance(model, PeftModel) else set()
    unlike = {name for name, weight in weights.items() if name not in stored or stored[name].shape != weight.shape}
    if differing := extra | unlike:
        raise TuneyardError(
            f"The weights in {folder.name} do not fit this job's model and tuning settings, at {min(differing)}. "
            "Give the job the tuning settings that they were trained with.",
            code="weights_do_not_fit",
        )
    for name, weight in weights.items():
        value = stored[name]
        if isinstance(weight, DTensor):
            value = distribute_tensor(value.to(weight.dtype), weight.device_mesh, weight.placements, src_data_rank=None)
        weight.copy_(value)
