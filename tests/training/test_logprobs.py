import numpy as np
import pytest
import torch

from tests.training.architectures import TOKENIZER, random_model
from tests.training.jobs import full_precision
from tuneyard.data.render import TokenSequence
from tuneyard.training.logprobs import LogProbs
from tuneyard.training.packing import Pack, fill_passes, share_out
from tuneyard.training.selfcheck import checked


def random_sequences(*lengths):
    random = np.random.default_rng(0)
    return [
        TokenSequence(random.integers(256, size=length), np.r_[False, True, random.random(length - 2) < 0.6])
        for length in lengths
    ]


def plain_log_probs(model, sequence, temperature):
    tokens = torch.tensor(sequence.tokens, device=model.device)
    every = (model(input_ids=tokens[None]).logits[0, :-1] / temperature).log_softmax(dim=-1)
    return every.gather(1, tokens[1:, None])[:, 0][sequence.trained[1:]]


@pytest.mark.parametrize(
    ("kind", "packed", "chunked_head"),
    [
        ("llama", True, True),
        ("qwen3", True, True),
        ("gemma2", True, True),
        ("granite", True, True),
        ("cohere", True, True),
        ("gpt2", True, True),
        ("bloom", False, True),
        ("lfm2", False, True),
        ("bert", True, False),
    ],
)
def test_log_probs_equal_the_plain_model_with_every_shortcut_that_it_allows(kind, packed, chunked_head):
    model, sequences = random_model(kind), random_sequences(19, 2, 11, 30)

    log_probs = checked(LogProbs(full_precision(), token_budget=100), model, TOKENIZER)

    assert (log_probs.packed, log_probs.chunked_head) == (packed, chunked_head)
    passes = log_probs.passes(sequences)
    assert len(passes) == (1 if packed else 4)
    for members in ([sequences[index] for index in group] for group in passes):
        expected = torch.cat([plain_log_probs(model, sequence, 0.7) for sequence in members])
        torch.testing.assert_close(log_probs(model, members, 0.7), expected, atol=1e-4, rtol=1e-4)


def test_a_pack_has_no_padding_and_nothing_after_a_last_scored_token():
    first = TokenSequence(np.array([10, 11, 12, 13, 14]), np.array([0, 0, 1, 1, 0], dtype=bool))
    second = TokenSequence(np.array([20, 21, 22]), np.array([1, 0, 1], dtype=bool))

    pack = Pack.of([first, second], torch.device("cpu"))

    assert pack.tokens.tolist() == [10, 11, 12, 20, 21]
    assert pack.positions.tolist() == [0, 1, 2, 0, 1]
    assert list(zip(pack.sources.tolist(), pack.targets.tolist(), strict=True)) == [(1, 12), (2, 13), (4, 22)]


def test_passes_keep_to_the_budget_and_a_longer_sequence_goes_alone():
    assert fill_passes([4, 25, 6, 0, 7, 3], token_budget=10) == [[1], [4, 5], [2, 0]]


def test_ranks_get_equal_loads_and_may_get_nothing():
    assert share_out([5, 9, 4], ranks=2) == [[1], [0, 2]]
    assert share_out([5], ranks=2) == [[0], []]
