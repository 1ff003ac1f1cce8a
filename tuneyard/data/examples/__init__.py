"""Small datasets that ship with Tuneyard, by file name. A language model wrote and labelled them."""

from pathlib import Path

EXAMPLES: dict[str, Path] = {path.name: path for path in sorted(Path(__file__).parent.glob("*.jsonl"))}
