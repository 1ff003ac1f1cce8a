import torch

from tests.training.architectures import random_model
from tuneyard.training.logprobs.head import target_log_probs


def test_under_autocast_a_frozen_fp32_head_scores_as_a_trained_one_does():
    model = random_model("gemma").cpu()
    hidden, targets = torch.randn(20, model.config.hidden_size), torch.arange(20)

    with torch.no_grad(), torch.autocast("cpu", dtype=torch.bfloat16):
        trained = target_log_probs(model, hidden, targets, 0.7)
        frozen = target_log_probs(model.requires_grad_(False), hidden, targets, 0.7)

    assert frozen.dtype == torch.float32
    assert torch.equal(frozen, trained)


def test_a_frozen_bf16_head_gives_the_scores_and_the_gradient_of_a_trained_one():
    model = random_model("llama").cpu().bfloat16()
    hidden, targets = torch.randn(20, model.config.hidden_size, requires_grad=True), torch.arange(20)

    def run(model):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            scores = target_log_probs(model, hidden, targets, 0.7)
        return scores, *torch.autograd.grad(scores @ torch.linspace(-1, 2, 20), hidden)

    (trained, expected), (frozen, found) = run(model), run(model.requires_grad_(False))

    assert "FrozenHead" in frozen.grad_fn.name()
    torch.testing.assert_close(frozen, trained, atol=1e-5, rtol=1e-5)
    assert (found - expected).norm() / expected.norm() < 1e-2
