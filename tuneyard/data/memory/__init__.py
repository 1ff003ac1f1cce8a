"""The model of memory: how many bytes the tensors of a job, a host or an export take. It needs no torch.

`size` reads a model's shape, `passes` and `sampling` count what grows with the tokens, and `job`, `host` and `export`
add those up. Tests hold the sums to the tensors that the real code makes. Here are the sizes that both must agree on.
"""

GIB = 2**30

SAMPLING_BATCH = 64
"""The most replies that are sampled at a time."""
EAGER_PROMPT_TOKENS = 256
"""Attention that makes all of its scores at once reads a prompt in pieces of this many tokens."""
MOST_REPACKED_BYTES = 2 * GIB
"""Up to this size, sampling on the CPU keeps a second copy of the weights."""
VOCABULARY_CHUNK = 16_384
"""How much of the vocabulary the output head works on at a time."""
WIDEST_FLASH_HEAD = 256
"""FlashAttention's limit."""
SMALLEST_FLEX_ROW = 1024
"""FlexAttention pads a pass to a power of two, and to at least this many tokens."""
SHORTEST_RUN = 512
"""Attention by branch cuts a row by its window, into runs of at least this many queries."""
LONGEST_WRITTEN_OUT = 512
"""Up to this many keys, attention on the CPU keeps a run's mask, and in bf16 its probabilities."""
RECURRENT_PADDING = 1.3
"""A recurrent layer runs rows of like lengths together, padded to at most this many times their tokens."""
DEEPSPEED_BUCKET = 50_000_000
"""In numbers. DeepSpeed's default takes 2 GB a bucket, even for a small adapter."""
RUNTIME_BYTES = 3 * GIB // 2
"""What a process takes besides its tensors: the libraries, and on a GPU its context and workspaces."""


def token_budget(longest_row: int, cpu: bool) -> int:
    """The most tokens in one pass, where memory allows."""
    return max(longest_row, 1024 if cpu else 8192)
