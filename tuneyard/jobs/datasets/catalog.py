"""Public datasets that a job can name directly."""

from dataclasses import dataclass, field
from typing import Any

from tuneyard.spec.job import HubDataset


@dataclass(frozen=True)
class BuiltIn:
    name: str
    hub: str
    licence: str
    note: str
    config: str | None = None
    split: str = "train"
    options: dict[str, Any] = field(default_factory=dict)


BUILT_IN = [
    BuiltIn("alpaca", "tatsu-lab/alpaca", "CC BY-NC 4.0", "52,000 English instructions, for SFT"),
    BuiltIn("alpaca_zh_51k", "hfl/alpaca_zh_51k", "Apache-2.0", "51,000 instructions translated from Alpaca, for SFT"),
    BuiltIn("dolly", "databricks/databricks-dolly-15k", "CC BY-SA 3.0", "15,000 instructions by people, for SFT"),
    BuiltIn("gsm8k", "openai/gsm8k", "MIT", "7,500 school maths problems, for SFT or GRPO", config="main"),
    BuiltIn(
        "knights_and_knaves",
        "K-and-K/knights-and-knaves",
        "CC BY-NC-SA 4.0",
        "Logic puzzles with three people, for SFT",
        config="train",
        split="3ppl",
        options={"columns": {"prompt": "quiz", "completion": "solution_text"}},
    ),
]


def find_built_in(name: str) -> BuiltIn | None:
    return next((item for item in BUILT_IN if name in (item.name, item.hub)), None)


def complete(source: HubDataset) -> HubDataset:
    """With a built-in name spelt out, and its config and split filled in."""
    if built_in := find_built_in(source.hub):
        config, split = source.config or built_in.config, source.split or built_in.split
        return HubDataset(hub=built_in.hub, config=config, split=split)
    return HubDataset(hub=source.hub, config=source.config, split=source.split or "train")
