"""How much memory the trainer needs, and the sizes that the trainer and the estimate must agree on."""

SAMPLING_BATCH = 64
"""The most replies that are sampled at a time."""


def token_budget(longest_row: int, cpu: bool) -> int:
    """The most tokens in one micro-batch."""
    return max(longest_row, 1024 if cpu else 8192)
