"""From a user's file to canonical rows."""

import shutil
import struct
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from tuneyard.spec.dataset import DataPreview, DataReport, Method, Problem, ReadOptions


def _read(record: dict[str, Any]) -> tuple[str, Method, dict[str, Any]]:
    if "instruction" in record:
        prompt = "\n\n".join(filter(None, [record["instruction"], record.get("input")]))
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": record["output"]}]
        return "alpaca", "sft", {"messages": turns}
    turns = record["messages"] if isinstance(record["messages"], list) else [record["messages"]]
    turns = [{"role": turn["role"], "content": turn["content"]} for turn in turns]
    if "gt_answer" in record:
        return "prompt_answer", "grpo", {"prompt": turns, "answer": str(record["gt_answer"])}
    if turns[-1]["role"] != "assistant":
        raise ValueError("no assistant reply to learn")
    return "chat", "sft", {"messages": turns}


def validate(
    source: Path,
    options: ReadOptions,
    *,
    rows: BinaryIO | None = None,
    lines: BinaryIO | None = None,
    problems: BinaryIO | None = None,
    progress: Callable[[float], None] | None = None,
    limit: int | None = None,
) -> DataReport:
    report = DataReport(container="jsonl")
    with source.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            if report.rows == limit:
                report.complete = False
                break
            report.rows += 1
            try:
                record = orjson.loads(line)
                report.format, method, row = _read(record)
            except (ValueError, LookupError, TypeError) as error:
                problem = Problem(line=number, level="error", message=f"The row cannot be read: {error!r:.200}.")
                report.problems = [*report.problems, problem][:100]
                if problems:
                    problems.write(problem.model_dump_json().encode() + b"\n")
                continue
            report.method, report.methods, report.columns = method, [method], list(record)
            report.valid += 1
            if rows:
                rows.write(orjson.dumps(row) + b"\n")
            if lines:
                lines.write(struct.pack("<Q", number))
    if progress:
        progress(1.0)
    return report


def preview(source: Path, options: ReadOptions, count: int = 5) -> DataPreview:
    report = validate(source, options, limit=count)
    with source.open("rb") as file:
        records = [orjson.loads(line) for line in islice(file, count)] if report.valid == report.rows else []
    return DataPreview(report=report, records=records, rows=[_read(record)[2] for record in records])


def write_sample(source: Path, target: Path, options: ReadOptions) -> None:
    shutil.copyfile(source, target)
