"""Rendering and tokenising chat rows into a token file, against `apply_chat_template` on batches of the same rows.

    python -m benchmarks.tokenising --gsm8k train.jsonl

Exits with 1 when the target is missed.
"""

import json
import struct
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import models, rows
from benchmarks.options import make_parser, positive
from benchmarks.report import Report, spread
from tuneyard.data.rendering.render import Renderer
from tuneyard.data.tokens import TokenFile, import_writers, write_token_file
from tuneyard.platform.web.garbage import shorten_collections

LEAST_ROWS_A_SECOND = 3000
PEER_BATCH = 1000


def ours(folder: Path, model: Path) -> int:
    write_token_file(folder / "rows", folder / "lines", folder / "tokens", model, "sft", None)
    return len(TokenFile(folder / "tokens"))


def peer(folder: Path, model: Path) -> int:
    """It makes no loss mask, checks nothing and writes nothing."""
    tokenizer: Any = Renderer.load(model).tokenizer
    chats = [row["messages"] for row in rows.read_jsonl(folder / "rows")]
    batches = (chats[start : start + PEER_BATCH] for start in range(0, len(chats), PEER_BATCH))
    return sum(len(tokenizer.apply_chat_template(batch)["input_ids"]) for batch in batches)


def main() -> None:
    parser = make_parser("tokenising", __doc__)
    parser.add_argument("--rows", type=positive, default=20_000)
    arguments = parser.parse_args()
    model, count = arguments.model or models.smollm2_folder(), arguments.rows
    report = Report(arguments.json, ("transformers",), rows=f"{count} {rows.describe_source(arguments.gsm8k)}")
    import_writers()
    Renderer.load(model)
    # As the process that validates jobs does.
    shorten_collections()
    # Numbered, since a turn that recurs is encoded once.
    problems = enumerate(rows.problems(arguments.gsm8k, count))
    chats = rows.solved_chats([rows.Problem(*(f"{number}. {text}" for text in one)) for number, one in problems])
    rates = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "rows").write_text("".join(f"{json.dumps(chat)}\n" for chat in chats))
        Path(scratch, "lines").write_bytes(struct.pack(f"<{count}Q", *range(1, count + 1)))
        for side in [ours, peer] * arguments.repeats:
            started = time.perf_counter()
            rates[side].append(side(Path(scratch), model) / (time.perf_counter() - started))
    for side, found in rates.items():
        report.add("rates", f"{side.__name__}: {spread(found)} rows a second", side=side.__name__, rates=found)
    report.target("rows a second", median(rates[ours]), "at least", LEAST_ROWS_A_SECOND, "")
    report.finish()


if __name__ == "__main__":
    main()
