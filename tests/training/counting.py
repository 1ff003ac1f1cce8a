"""Runs the trainer's own code on fake tensors, which have a real model's shapes and no data, and counts their bytes."""

import weakref
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torchao.optim import subclass_8bit
from trl.kernels import chunked_logprob

from tests.data.real_shapes import skeleton
from tuneyard.data.memory import VOCABULARY_CHUNK
from tuneyard.training.engines import engine_for
from tuneyard.training.logprobs import attention_kernels, head
from tuneyard.training.logprobs.primitive import LogProbs
from tuneyard.training.loop.optimizers import optimizer_for
from tuneyard.training.loop.sizing import apply_layout, fullest_pass
from tuneyard.training.model import loading
from tuneyard.training.model.reference import Reference
from tuneyard.training.runtime.hardware import Hardware
from tuneyard.training.sampling.decoding import Decoding, Reply, draw


class Count(TorchDispatchMode):
    """The bytes that tensors hold now, and the most that they have held."""

    def __init__(self):
        super().__init__()
        self.sizes, self.now, self.peak = {}, 0, 0

    def add(self, tensors):
        for storage in (tensor.untyped_storage() for tensor in tensors if isinstance(tensor, torch.Tensor)):
            if (key := id(storage)) not in self.sizes:
                self.sizes[key] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self._drop, key)
        self.peak = max(self.peak, self.now)

    def add_model(self, model):
        scales = [weight.quant_state for weight in model.parameters() if hasattr(weight, "quant_state")]
        self.add([*model.parameters(), *model.buffers()])
        self.add([part.absmax for scale in scales for part in (scale, scale.state2)])

    def _drop(self, key):
        self.now -= self.sizes.pop(key)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        # A tensor that is set to a storage maps a file, and one on the meta device only has a shape.
        is_new = not operation.is_view and operation.namespace != "prim" and "set_" not in operation.__name__[:4]
        if is_new and (isinstance(result, FakeTensor) or not getattr(result, "is_meta", False)):
            self.add(result if isinstance(result, tuple | list) else [result])
        return result


def fake_model(config, dtype, quantization_config=None, **_):
    """In the place of `read_model`. Call it under `faking`."""
    with unset_fake_temporarily():
        model = skeleton(config, dtype).eval()
    made = {}
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if tensor is not None and tensor not in made:
                    fake = torch.empty(tensor.shape, dtype=tensor.dtype)
                    made[tensor] = torch.nn.Parameter(fake) if tensors is module._parameters else fake
                tensors[name] = made.get(tensor)
    if quantization_config:
        _quantise(model, dtype)
    return model


def _quantise(model, dtype):
    import bitsandbytes as bnb

    for path, layer in list(model.named_modules()):
        if type(layer) is torch.nn.Linear and layer is not model.get_output_embeddings():
            with unset_fake_temporarily():
                sides = layer.in_features, layer.out_features
                small = bnb.nn.Linear4bit(*sides, False, dtype, quant_type="nf4", device="meta")
            # It reads the numbers of its table, which a fake tensor lacks.
            with patch.dict(bnb.functional.name2qmap, dynamic=torch.empty(256)):
                packed, scales = bnb.functional.quantize_4bit(layer.weight, compress_statistics=True, quant_type="nf4")
            weight = torch.nn.Parameter(packed, requires_grad=False)
            weight.quant_state, weight.compress_statistics, weight.quant_type = scales, True, "nf4"
            small.weight, small.bias, small.quant_state = weight, layer.bias, scales
            model.set_submodule(path, small)
    model.is_loaded_in_4bit = True


@contextmanager
def faking(cpu):
    """A card's kernels for the head work in place, where the CPU's stand-ins for them make several copies."""
    with ExitStack() as stack:
        for name in () if cpu else ("_forward_tile", "_backward_tile", "_addmm_fp32"):
            stack.enter_context(patch.object(chunked_logprob, name, lambda *_, **__: None))
        if not cpu:
            # Compiled, the 8-bit update works in place.
            stack.enter_context(patch("torchao.optim.adam.single_param_adam", lambda *_: None))
            stack.enter_context(patch.object(head, "_LOGITS_AT_A_TIME", head._LOGITS_AT_A_TIME_ON_GPU))
            stack.enter_context(patch.object(head._FrozenHead, "apply", _as_on_a_card))
            stack.enter_context(patch.object(attention_kernels, "_compiled_flex", lambda: _like_flex_attention))
        stack.enter_context(patch.object(loading, "read_model", fake_model))
        # PEFT moves each new matrix to where it already is, which fake tensors do not allow.
        stack.enter_context(patch.object(torch.nn.Module, "to", _converted))
        # The fake kernel takes only bf16, and the real ones take fp32 too.
        stack.enter_context(patch("torch._meta_registrations._meta_grouped_mm_common", _grouped_product))
        stack.enter_context(patch("torch.compile", lambda function, **_: function))
        stack.enter_context(patch("transformers.modeling_utils.save_on_cpu", _off_the_device))
        subclass_8bit.get_qmap_signed(), subclass_8bit.get_qmap_unsigned()
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield


def _as_on_a_card(hidden, weight, targets, _):
    """Fake tensors are on the CPU, where a frozen head has a way of its own."""
    settings = 1.0, VOCABULARY_CHUNK, None, 1.0, (), None, None
    return head.ChunkedLogProbFunction.apply(hidden, weight, None, targets, *settings)[0]


def _like_flex_attention(query, key, value, scale, **_):
    """It cannot go back on the CPU. This kernel keeps the same: its inputs, its output and a number for each query."""
    output = torch.nn.functional.scaled_dot_product_attention(query, key, value, scale=scale, enable_gqa=True)
    return output, SimpleNamespace(lse=output[..., 0].float())


def _off_the_device(**_):
    """Everything here is on the CPU, so what would be copied to it is dropped, and made anew."""
    return torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: (tensor.shape, tensor.dtype), lambda kept: torch.empty(kept[0], dtype=kept[1])
    )


def _grouped_product(first, second, offs, **_):
    return first.new_empty([len(offs)] * (second.ndim == 2) + [len(first), second.shape[-1]])


def _converted(module, *arguments, **named):
    for weight in module.parameters():
        weight.data = weight.data.to(*arguments, **named)
    return module


class FakeJob:
    """A job after its first step. Make it and use it under `faking`."""

    def __init__(self, spec, config, packing):
        dtype = torch.float32 if spec.training.precision == "fp32" else torch.bfloat16
        self.spec, self.engine = spec, engine_for(spec, Hardware(torch.device("cpu"), dtype))
        task = SimpleNamespace(spec=spec, model_path=config, base_weights=None, start_adapter=None, resume_step=None)
        self.model = loading.load_model(task, None, self.engine)
        self.log_probs = LogProbs(self.engine.hardware, 1, packing, has_dropout=spec.tuning.dropout > 0)
        self.reference = Reference(task, None, self.engine, self.model, self.log_probs)
        self.trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        kind, settings = optimizer_for(spec)
        self.optimizer = kind(self.trained, **settings)
        self.engine.start(self.model, self.optimizer)
        for weight in self.trained:
            weight.grad = torch.zeros_like(weight)
        self.engine.step()

    def count(self):
        count = Count()
        count.add_model(self.model)
        if self.spec.dpo:
            with self.reference.model() as reference:
                count.add_model(reference)
        moments = [moment for state in self.optimizer.state.values() for moment in state.values()]
        count.add(getattr(moment, "codes", moment) for moment in moments)
        count.add(getattr(moment, "scale", None) for moment in moments)
        count.add(weight.grad for weight in self.trained)
        return count

    def step_bytes(self, layout, longest, rows=None):
        """Of a pass that adds to an earlier one's gradients, and the update."""
        way = self.reference.scoring = apply_layout(layout, self.log_probs, self.model)
        rows = max(([rows[index] for index in part] for part in way.passes(rows)), key=len) if rows else None
        rows = rows or fullest_pass(way, longest, 2 if self.spec.dpo else 1, 1000)
        with self.count() as count:
            if self.spec.dpo:
                self.reference.log_probs(rows)
            self.engine.backward(way(self.model.train(), rows).sum())
            self.engine.step()
        return count.peak

    def sampling_bytes(self, replies, prompt, longest):
        self.model.eval().zero_grad()
        with torch.no_grad(), self.count() as count, self.engine.hardware.autocast():
            count_sampling(count, self.model, replies, prompt, longest)
        return count.peak


def count_sampling(count, model, replies, prompt, longest):
    """The prompts are read, and the last token is drawn. In between, the cache only grows."""

    def started(length):
        different = [Reply([first] * length, 9, 2**30, (), [0]) for first in range(replies)]
        return Decoding(model, different, torch.device("cpu"))

    def choose(logits, growing):
        draw(logits.double() / 0.7, growing)
        tokens = torch.zeros(replies, dtype=torch.long)
        tokens.tolist = lambda: [0] * replies
        return tokens

    # An earlier batch has left autocast's copies of the weights.
    started(1)
    started(prompt).step(choose)
    peak, decoding = count.peak, started(longest - 2)
    decoding.step(choose)
    count.peak = peak
    decoding.step(choose)
