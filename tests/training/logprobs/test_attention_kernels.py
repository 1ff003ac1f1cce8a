from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tests.training.architectures import random_model, random_tree
from tests.training.jobs import ON_CPU
from tests.training.pretend_gpu import gpu_kernels, listed
from tuneyard.data.rendering.render import TokenSequence
from tuneyard.training.logprobs import attention_kernels
from tuneyard.training.logprobs.attention_check import ROUNDING, Shape, kernel_error, probe_tree
from tuneyard.training.logprobs.attention_kernels import Reach, by_block, by_branch, by_varlen, tree_block_mask
from tuneyard.training.logprobs.packing import Pack
from tuneyard.training.logprobs.primitive import LogProbs, Packing
from tuneyard.training.runtime.hardware import Hardware

CPU = Hardware(torch.device("cpu"))
BF16 = Hardware.detect(ON_CPU, "bf16")
REACHES = [Reach(), Reach(100), Reach(300), Reach(200, is_chunked=True)]
SHAPE = Shape((4, 16), (2, 16), (2, 16), 0.25, Reach(), has_sinks=False)


def blocks_of(mask):
    return listed(mask.kv_num_blocks, mask.kv_indices), listed(mask.full_kv_num_blocks, mask.full_kv_indices)


@pytest.mark.parametrize("reach", REACHES)
@pytest.mark.parametrize("seed", range(2))
def test_the_block_lists_hold_the_blocks_that_torch_finds_for_the_same_rule(seed, reach):
    ours = tree_block_mask(Pack.of(random_tree(seed, count=9, longest=700), share=True), CPU, reach)

    size = ours.shape[-1]
    partial, whole = blocks_of(ours)
    their_partial, their_whole = blocks_of(create_block_mask(ours.mask_mod, None, None, size, size, "cpu"))
    assert size in (1024, 2048, 4096)
    assert not (whole & ~their_whole).any()
    assert not ((their_partial | their_whole) & ~(partial | whole)).any()
    if reach == Reach():
        assert torch.equal(partial, their_partial)
        assert torch.equal(whole, their_whole)


def test_a_window_skips_the_blocks_behind_it():
    pack = Pack.of(random_tree(0, count=1, longest=4000), share=True)

    partial, whole = blocks_of(tree_block_mask(pack, CPU, Reach(128)))

    assert (partial | whole).sum(dim=1)[:-1].max() == 2


def test_the_self_checks_tree_has_whole_partial_and_skipped_blocks():
    pack = probe_tree(Reach())

    partial, whole = blocks_of(tree_block_mask(pack, CPU, Reach()))

    before = torch.ones_like(whole).tril(-1)
    before[-(-len(pack.tokens) // 128) :] = False
    assert all((kind & before).any() for kind in (partial, whole, ~(partial | whole)))


@pytest.mark.parametrize("reach", REACHES)
@pytest.mark.parametrize(("kernel", "has_sinks"), [(by_varlen, False), (by_block, False), (by_block, True)])
def test_the_gpus_kernels_attend_as_attention_by_branch_does(kernel, has_sinks, reach):
    with gpu_kernels():
        error = kernel_error(kernel, replace(SHAPE, reach=reach, has_sinks=has_sinks), BF16)

    assert 0 < error < ROUNDING[torch.bfloat16] / 2


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_torchs_own_flex_attention_takes_our_call(monkeypatch):
    monkeypatch.setattr(attention_kernels, "_compiled_flex", lambda: flex_attention)
    pack = Pack.of(random_tree(0), share=True)
    inputs = [torch.randn(1, heads, len(pack.tokens), 256) for heads in (4, 2, 2)]

    found, expected = (kernel(pack, CPU)(*inputs, 0.1, Reach(7), torch.arange(4.0)) for kernel in (by_block, by_branch))

    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_torchs_own_varlen_attention_takes_our_call_forward_and_backward():
    pack = Pack.of(random_tree(0), share=True)

    with FakeTensorMode(allow_non_fake_inputs=True):
        inputs = [torch.empty(1, heads, len(pack.tokens), 64, requires_grad=True) for heads in (4, 2, 2)]
        output = by_varlen(pack, replace(CPU, dtype=torch.bfloat16))(*inputs, 0.1, Reach(7), None)
        gradients = torch.autograd.grad(output.sum(), inputs)

    assert output.shape == (1, len(pack.tokens), 4, 64)
    assert [gradient.shape for gradient in gradients] == [part.shape for part in inputs]


def test_flex_attention_is_still_compiled_though_compiled_layers_stop_at_it(monkeypatch):
    """Uncompiled, it would quietly make the whole square of scores."""
    graphs = []
    compiled = torch.compile(flex_attention, backend=lambda graph, inputs: graphs.append(graph) or graph)
    monkeypatch.setattr(attention_kernels, "_compiled_flex", lambda: compiled)

    with torch.no_grad():
        LogProbs(CPU, 1000, Packing.TREE_BY_BLOCK)(random_model("llama").cpu(), random_tree(0))

    assert len(graphs) == 1


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_long_branches_keep_no_mask_of_their_square_on_the_cpu(monkeypatch, precision):
    hardware, shared = Hardware.detect(True, precision), np.arange(40)
    rows = [np.concatenate([shared, np.full(1500, token)]) for token in (50, 60)]
    pack = Pack.of([TokenSequence(row, row > 0) for row in rows], share=True)
    inputs = [torch.randn(1, heads, len(pack.tokens), 8, requires_grad=True) for heads in (2, 1, 1)]

    def run():
        kept = []
        noting = torch.autograd.graph.saved_tensors_hooks(lambda one: kept.append(one) or one, lambda one: one)
        with noting, hardware.autocast():
            output = by_branch(pack, hardware)(*inputs, 0.3, Reach(), None).float()
        largest = max(one.untyped_storage().nbytes() for one in kept)
        return largest, [output, *torch.autograd.grad(output.square().sum(), inputs)]

    largest, found = run()
    monkeypatch.setattr(attention_kernels, "LONGEST_WRITTEN_OUT", 10_000)
    with_mask, expected = run()

    assert largest < 500_000 < 1500 * 1500 < with_mask
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() / theirs.norm() < (1e-5 if precision == "fp32" else 2e-2)


@pytest.mark.parametrize("reach", REACHES)
@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("bias", [0, 10], ids=["small scores", "scores in the hundreds"])
def test_short_runs_in_bf16_on_the_cpu_are_about_as_exact_as_with_sdpa(monkeypatch, reach, has_sinks, bias):
    torch.manual_seed(0)
    pack, shift = Pack.of(random_tree(0, count=5, longest=400), share=True), bias * torch.randn(64)
    inputs = [(torch.randn(1, heads, len(pack.tokens), 64) + by).bfloat16() for heads, by in [(4, shift), (2, shift)]]
    inputs.append(torch.randn_like(inputs[1]))

    def run(dtype):
        parts = [part.to(dtype, copy=True).requires_grad_() for part in inputs]
        sinks = torch.arange(4.0) if has_sinks else None
        output = by_branch(pack, replace(CPU, dtype=dtype))(*parts, 0.125, reach, sinks).float()
        return [output, *torch.autograd.grad(output.square().sum(), parts)]

    exact, ours = run(torch.float32), run(torch.bfloat16)
    monkeypatch.setattr(attention_kernels, "_written_out", attention_kernels._attend_run)

    for right, found, sdpa in zip(exact, ours, run(torch.bfloat16), strict=True):
        assert not torch.equal(found, sdpa)
        assert (found - right).norm() < 3 * (sdpa - right).norm()
