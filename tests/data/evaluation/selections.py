"""Reads rows and selects from them, as the server does for an evaluation."""

import json

import numpy as np

from tuneyard.data.evaluation.selection import Candidate, StoredRows, select
from tuneyard.data.reading.validate import validate
from tuneyard.data.rendering.render import Renderer
from tuneyard.data.seen_prompts import NONE_SEEN
from tuneyard.spec.dataset import ReadOptions
from tuneyard.spec.evaluation import EvaluationSpec


def candidate(model, name="tiny", *, seen=NONE_SEEN, system_prompt=None, options=None, has_record=True):
    return Candidate(name, Renderer.load(model), system_prompt, options, len(seen) > 0, seen, has_record)


def selected(folder, rows, candidates, *, read=None, **settings):
    source, canonical, offsets, lines = (folder / name for name in ("source.jsonl", "rows", "offsets", "lines"))
    source.write_text("".join(json.dumps(row) + "\n" for row in rows))
    with canonical.open("wb") as row_file, lines.open("wb") as line_file:
        report = validate(source, ReadOptions(**read or {}), rows=row_file, lines=line_file)
    assert report.usable, report.problems
    np.cumsum([0, *map(len, canonical.read_bytes().splitlines(keepends=True))]).astype("<u8").tofile(offsets)
    spec = EvaluationSpec.model_validate({"models": ["any"], "dataset": "any"} | settings)
    return select(StoredRows(canonical, offsets, lines, report.method), spec, candidates, lambda share: None)
