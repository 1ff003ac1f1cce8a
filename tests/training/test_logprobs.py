from dataclasses import replace

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tests.training.architectures import TOKENIZER, random_model, random_tree
from tests.training.jobs import full_precision, relative_error
from tuneyard.training import attention
from tuneyard.training.logprobs import _TREE_KERNELS, LogProbs, Packing
from tuneyard.training.packing import Pack
from tuneyard.training.selfcheck import checked

TREE, UNSHARED, ALONE = Packing.TREE_BY_BRANCH, Packing.UNSHARED, Packing.ROW_EACH


def checked_for(model, budget=100, try_blocks=False):
    warnings = []
    return checked(
        LogProbs(full_precision(), budget), model, TOKENIZER, 30, warnings.append, try_blocks=try_blocks
    ), warnings


def plain_log_probs(model, sequence):
    tokens = torch.tensor(sequence.tokens, device=model.device)
    every = (model(input_ids=tokens[None]).logits[0, :-1] / 0.7).log_softmax(dim=-1)
    return every.gather(1, tokens[1:, None])[:, 0][sequence.trained[1:]]


def assert_equals_plain_model(log_probs, model, sequences):
    groups = [[sequences[index] for index in group] for group in log_probs.passes(sequences)]
    ours = torch.cat([log_probs(model, members, 0.7) for members in groups])
    plain = torch.cat([plain_log_probs(model, sequence) for members in groups for sequence in members])
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4)

    # Unequal weights, so that a gradient sent to the wrong token cannot cancel out.
    weights = torch.linspace(-1, 2, len(ours), device=ours.device)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = (torch.autograd.grad(scores @ weights, trained, materialize_grads=True) for scores in (ours, plain))
    assert relative_error(*(dict(enumerate(gradient)) for gradient in gradients)) < 1e-4


@pytest.mark.parametrize(
    ("kind", "settings", "packing", "chunked_head"),
    [
        ("llama", {}, TREE, True),
        ("qwen3", {}, TREE, True),
        ("mistral", {}, TREE, True),
        ("granite", {}, TREE, True),
        ("cohere", {}, TREE, True),
        ("gpt2", {}, TREE, True),
        ("mistral", {"sliding_window": 20}, UNSHARED, True),
        ("llama", {"attention_dropout": 0.1}, UNSHARED, True),
        ("gemma2", {}, UNSHARED, True),
        ("bloom", {}, ALONE, True),
        ("lfm2", {}, ALONE, True),
        ("bert", {}, UNSHARED, False),
    ],
)
def test_each_model_gets_every_shortcut_that_is_exact_for_it(kind, settings, packing, chunked_head):
    model = random_model(kind, **settings)

    log_probs, _ = checked_for(model)

    assert (log_probs.packing, log_probs.chunked_head) == (packing, chunked_head)
    assert_equals_plain_model(log_probs, model, random_tree(0, count=5))


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "gemma", "gpt2"])
@pytest.mark.parametrize(("seed", "budget"), [(1, 1), (2, 35), (3, 80), (4, 10_000)])
def test_random_trees_give_the_plain_models_scores_and_gradients(kind, seed, budget):
    model = random_model(kind)
    model.get_output_embeddings().requires_grad_(False)

    assert_equals_plain_model(LogProbs(full_precision(), budget, TREE), model, random_tree(seed))


@pytest.mark.parametrize("seed", range(3))
def test_the_block_mask_lists_the_blocks_that_torch_finds_for_the_same_rule(seed):
    pack = Pack.of(random_tree(seed, count=9, longest=700), share=True)

    ours = attention.tree_block_mask(pack, torch.device("cpu"))

    size = ours.shape[-1]
    theirs = create_block_mask(ours.mask_mod, None, None, size, size, "cpu")
    assert size in (1024, 2048, 4096)
    assert ours.full_kv_num_blocks.sum() > 0
    assert torch.equal(ours.to_dense(), theirs.to_dense())
    assert torch.equal(ours.full_kv_num_blocks, theirs.full_kv_num_blocks)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_attention_by_block_equals_attention_by_branch(monkeypatch):
    monkeypatch.setattr(attention, "_compiled_flex", lambda: flex_attention)
    model, sequences = random_model("llama"), random_tree(0)
    by_branch = LogProbs(full_precision(), 10_000, TREE)

    with torch.no_grad():
        by_block = replace(by_branch, packing=Packing.TREE_BY_BLOCK)(model, sequences)

        torch.testing.assert_close(by_block, by_branch(model, sequences), atol=1e-4, rtol=1e-4)


def gives_wrong_gradients(pack, device):
    attend = attention.by_branch(pack, device)
    return lambda query, key, value, scale: attend(query, key, value.detach(), scale)


def fails(pack, device):
    raise RuntimeError("no compiler")


@pytest.mark.parametrize(
    ("kernel", "packing", "words"),
    [
        (attention.by_branch, Packing.TREE_BY_BLOCK, None),
        (gives_wrong_gradients, TREE, "disagreed"),
        (fails, TREE, "no compiler"),
    ],
)
def test_a_fast_kernel_is_used_only_if_it_passes_on_this_device(monkeypatch, kernel, packing, words):
    monkeypatch.setitem(_TREE_KERNELS, Packing.TREE_BY_BLOCK, kernel)

    log_probs, warnings = checked_for(random_model("llama"), try_blocks=True)

    assert log_probs.packing is packing
    assert [words in warning for warning in warnings] == ([True] if words else [])


@pytest.mark.skipif(full_precision().cpu, reason="FlexAttention has no backward pass on the CPU")
def test_on_a_gpu_flex_attention_passes_its_check_and_holds_on_long_trees():
    model = random_model("llama", hidden_size=128, head_dim=32)

    log_probs, warnings = checked_for(model, budget=4096, try_blocks=True)

    assert warnings == []
    assert_equals_plain_model(log_probs, model, random_tree(0, longest=700))
