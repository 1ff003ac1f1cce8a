"""The token file: a dataset rendered once for one model, as an Arrow IPC file that is read by memory map.

It has a record for every canonical row, left-out ones included, so that preflight needs nothing else. A long text
has one for each of its pieces.
"""

import hashlib
import json
import os
import struct
import uuid
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tuneyard.common.errors import TuneyardError
from tuneyard.common.model_files import SHAPES_FILE
from tuneyard.data.rendering.chat_template import Options, Tools
from tuneyard.data.rendering.findings import Finding
from tuneyard.data.rendering.image_ids import image_id, is_image
from tuneyard.data.rendering.render import Draft, Renderer, TokenSequence, description_files
from tuneyard.data.rendering.rows import (
    FittedRow,
    episode_hash,
    fit,
    kept_fields,
    length_limit,
    prompt_hashes,
    row_hash,
)
from tuneyard.rewards.scorer import Scorer, row_needs
from tuneyard.spec.methods import Method
from tuneyard.spec.rewards import Reward, default_rewards

FORMAT_VERSION = 3
# Raise this when a row would be rendered differently. New jobs then make new files, and running ones keep theirs.
_RENDERING_VERSION = 2

SCHEMA = pa.schema(
    [
        ("line", pa.uint64()),
        ("length", pa.uint32()),  # Of the longest sequence.
        ("longest", pa.uint32()),  # The same, but 0 for a row that is left out.
        ("token_count", pa.uint32()),
        ("trained_count", pa.uint32()),
        ("image_token_count", pa.uint32()),  # This and the next are new in version 3.
        ("images", pa.list_(pa.string())),  # Hashes. In `tokens`, the first one's id is `_FIRST_IMAGE`, and so on.
        ("row_hash", pa.uint64()),
        ("prompt_hash", pa.uint64()),
        ("whole_prompt_hash", pa.uint64()),  # Version 1 has only the other.
        ("tokens", pa.list_(pa.list_(pa.uint32()))),
        ("trained", pa.list_(pa.list_(pa.bool_()))),
        ("row", pa.binary()),  # The row's `kept_fields`, as JSON.
        ("findings", pa.list_(pa.struct([("kind", pa.string()), ("detail", pa.string())]))),
    ]
)

_FIRST_IMAGE = 2**31
_BATCH_ROWS = 1024
_BATCH_CHARACTERS = 1_000_000
# The tokenizer's threads then have one batch to work on while Python, which holds the GIL, finishes the other.
_BATCHES_AT_ONCE = 2


class TokenFileError(TuneyardError):
    code = "token_file_unreadable"


@dataclass(frozen=True)
class TokenRow:
    line: int
    sequences: list[TokenSequence]
    row: dict[str, Any] | None
    images: dict[int, str] = field(default_factory=dict)
    """Their hashes, by their ids in `sequences`."""


class TokenFile(Sequence[TokenRow]):
    """The rows that can be trained on, in the dataset's order."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            reader = pa.ipc.open_file(pa.memory_map(str(path)))
            metadata = reader.schema.metadata or {}
            if (found := int(metadata[b"version"])) not in range(1, FORMAT_VERSION + 1):
                raise TokenFileError(
                    f"{path.name} is a token file of version {found}, and this Tuneyard reads up to version "
                    f"{FORMAT_VERSION}. Run the same Tuneyard version on the server and its workers."
                )
            self._version = found
            self.limit = int(metadata[b"limit"])
            self.image_size = int(metadata.get(b"image_size", 0)) or None
            self._batches = [reader.get_batch(index) for index in range(reader.num_record_batches)]
        except (pa.ArrowException, OSError, KeyError, ValueError) as error:
            raise TokenFileError(f"{path.name} is not a whole token file ({error}). Submit the job again.") from error
        self._starts = [0, *accumulate(batch.num_rows for batch in self._batches)]
        self.source_rows: int = self._starts[-1]
        self._usable = np.flatnonzero(self.source_column("longest"))
        self.has_images = bool(self.source_column("image_token_count").any())

    def __len__(self) -> int:
        return len(self._usable)

    @overload
    def __getitem__(self, index: int) -> TokenRow: ...
    @overload
    def __getitem__(self, index: slice) -> list[TokenRow]: ...
    def __getitem__(self, index: int | slice) -> TokenRow | list[TokenRow]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        record = int(self._usable[index])
        number = bisect_right(self._starts, record) - 1
        batch, offset = self._batches[number], record - self._starts[number]
        sequences = [
            TokenSequence(tokens.values.to_numpy().astype(np.int64), trained.values.to_numpy(zero_copy_only=False))
            for tokens, trained in zip(batch["tokens"][offset], batch["trained"][offset], strict=True)
        ]
        row, hashes = batch["row"][offset].as_py(), batch["images"][offset].as_py() if self.has_images else []
        images = {image_id(image, self.image_size): image for image in hashes}
        for stored, id in enumerate(images, _FIRST_IMAGE):
            for sequence in sequences:
                sequence.tokens[sequence.tokens == stored] = id
        return TokenRow(batch["line"][offset].as_py(), sequences, json.loads(row) if row else None, images)

    def __reduce__(self) -> tuple[type["TokenFile"], tuple[Path]]:
        """A data loader's process maps the file again, where Arrow would copy all of it."""
        return TokenFile, (self.path,)

    def column(self, name: str) -> NDArray[Any]:
        """A number column of `SCHEMA`, indexed like the file."""
        return self.source_column(name)[self._usable]

    def source_column(self, name: str) -> NDArray[Any]:
        """Like `column`, but with the left-out rows too."""
        if self._version == 1:
            name = name.removeprefix("whole_")
        if self._version < 3 and name == "image_token_count":
            return np.zeros(self.source_rows, np.uint32)
        return pa.chunked_array([batch[name] for batch in self._batches], SCHEMA.field(name).type).to_numpy()

    def count(self, kind: str) -> int:
        """The number of rows that have this finding."""
        return self.findings(0).get(kind, (0,))[0]

    def findings(self, listed: int) -> dict[str, tuple[int, list[tuple[int, Finding]]]]:
        """For each kind, how many rows have it, and the first `listed` of them with their lines."""
        found: dict[str, tuple[int, list[tuple[int, Finding]]]] = {}
        for batch in self._batches:
            kinds, details = batch["findings"].flatten().flatten()
            lines = batch["line"].take(pc.list_parent_indices(batch["findings"]))
            for kind in kinds.unique().to_pylist():
                count, first = found.get(kind, (0, []))
                positions = pc.indices_nonzero(pc.equal(kinds, kind))
                for position in positions[: listed - len(first)].to_pylist():
                    first.append((lines[position].as_py(), Finding(kind, details[position].as_py())))
                found[kind] = count + len(positions), first
        return found


def token_file_key(
    rows_sha256: str,
    model_folder: Path,
    method: Method,
    max_tokens: int | None,
    rewards: list[Reward] | None = None,
    options: Options = None,
    tools: Tools = None,
    image_size: int | None = None,
) -> str:
    """Equal keys mean equal token files. It reads the model's small files, and loads no tokenizer."""
    model = {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest()
        for path in [*description_files(model_folder), *model_folder.glob("additional_chat_templates/*.jinja")]
        if not path.name.endswith((".index.json", SHAPES_FILE))
    }
    # Tokenizer classes rebuild parts of tokenizer.json, so the library's version matters too.
    facts = [
        FORMAT_VERSION,
        _RENDERING_VERSION,
        version("transformers"),
        rows_sha256,
        model,
        method,
        max_tokens,
        options or {},
        image_size,
    ]
    if method == "grpo":
        facts += [row_needs(rewards or default_rewards()), *[tools] * (tools is not None)]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def import_writers() -> None:
    """Does the seconds of importing that the first token file would wait for. A fork may follow."""
    # Every model's config class imports the same base, and the first Arrow array imports pandas if it is there.
    from transformers import AutoTokenizer, LlamaConfig  # noqa: F401

    pa.array([0])


class _Source(NamedTuple):
    line: int
    row: dict[str, Any]
    draft: Draft


def write_token_file(
    rows: Path,
    lines: Path,
    target: Path,
    model_folder: Path,
    method: Method,
    max_tokens: int | None,
    progress: Callable[[float], None] | None = None,
    rewards: list[Reward] | None = None,
    options: Options = None,
    tools: Tools = None,
    image_size: int | None = None,
) -> None:
    """`target` is whole or absent. GRPO rows that `rewards` cannot score are left out. `tools` are an environment's.

    `progress` gets the share done, on the calling thread, and may raise to cancel.
    """
    renderer = Renderer.load(model_folder, image_size)
    limit = length_limit(max_tokens, renderer.context_tokens, method)
    metadata = {"version": FORMAT_VERSION, "method": method, "limit": limit, "image_size": image_size or 0}
    schema = SCHEMA.with_metadata({name: str(value) for name, value in metadata.items()})
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    with ExitStack() as stack:
        stack.callback(partial.unlink, missing_ok=True)
        # Not entered, so that its process starts only if an answer is more than a plain number.
        scorer = Scorer(rewards or default_rewards())
        stack.callback(scorer.close)

        def records(batch: list[_Source], unreadable: list[str | None]) -> pa.RecordBatch:
            rendered = renderer.tokenize([source.draft for source in batch])
            fitted = [fit(row, method, max_tokens, limit) for row in rendered]
            return _record_batch(batch, fitted, unreadable, method, tools is not None, image_size)

        with pa.ipc.new_file(str(partial), schema) as writer, ThreadPoolExecutor(_BATCHES_AT_ONCE) as tokenizing:
            pending: deque[Future[pa.RecordBatch]] = deque()
            for batch, share in _drafts(rows, lines, renderer, method, limit, options, tools):
                unreadable = scorer.unreadable([source.row for source in batch]) if method == "grpo" else []
                if len(pending) == _BATCHES_AT_ONCE:
                    writer.write_batch(pending.popleft().result())
                pending.append(tokenizing.submit(records, batch, unreadable))
                if progress:
                    progress(share)
            for made in pending:
                writer.write_batch(made.result())
        partial.replace(target)


def _drafts(
    rows: Path, lines: Path, renderer: Renderer, method: Method, limit: int, options: Options, tools: Tools
) -> Iterator[tuple[list[_Source], float]]:
    with rows.open("rb") as row_file, lines.open("rb") as line_file:
        size = os.fstat(row_file.fileno()).st_size
        batch: list[_Source] = []
        characters = done = 0
        for text in row_file:
            if len(packed := line_file.read(8)) < 8:
                raise TokenFileError("The dataset's rows and line numbers do not match. Upload it again.")
            # orjson would turn an integer beyond 64 bits into a float, and the model would learn that.
            row = json.loads(text) | ({} if tools is None else {"tools": tools})
            batch.append(_Source(struct.unpack("<Q", packed)[0], row, renderer.draft(row, method, limit, options)))
            done += len(text)
            characters += len(text) + batch[-1].draft.characters
            if len(batch) == _BATCH_ROWS or characters >= _BATCH_CHARACTERS or done == size:
                yield batch, done / size
                batch, characters = [], 0


def _record_batch(
    sources: list[_Source],
    pieces: list[list[FittedRow]],
    unreadable: list[str | None],
    method: Method,
    for_episodes: bool,
    image_size: int | None,
) -> pa.RecordBatch:
    for index, reason in enumerate(unreadable):
        if reason:
            pieces[index] = [FittedRow([], pieces[index][0].length, [Finding("unscorable", reason)])]
    batch = [source for source, some in zip(sources, pieces, strict=True) for _ in some]
    fitted = [row for some in pieces for row in some]

    def hashes(whole: Iterable[int]) -> list[int]:
        """The pieces of a text differ from each other, and equal those of its duplicate."""
        return [first ^ place for first, some in zip(whole, pieces, strict=True) for place in range(len(some))]

    def as_stored(sequence: TokenSequence, images: list[str]) -> NDArray[np.uint32]:
        tokens = sequence.tokens.astype(np.uint32)
        for stored, image in enumerate(images, _FIRST_IMAGE):
            tokens[sequence.tokens == image_id(image, image_size)] = stored
        return tokens

    shown = [(row.sequences, source.draft.image_hashes) for source, row in zip(batch, fitted, strict=True)]
    kept = (kept_fields(source.row, method) for source in batch)
    rows = [source.row for source in sources]
    openings, prompts = zip(*map(prompt_hashes, rows), strict=True)
    columns = {
        "line": [source.line for source in batch],
        "length": [row.length for row in fitted],
        "longest": [max(map(len, row.sequences), default=0) for row in fitted],
        "token_count": [sum(map(len, row.sequences)) for row in fitted],
        "trained_count": [sum(np.count_nonzero(sequence.trained) for sequence in row.sequences) for row in fitted],
        "image_token_count": [
            sum(is_image(one.tokens).sum() for one in some) if images else 0 for some, images in shown
        ],
        "images": [images for _, images in shown],
        "row_hash": hashes(episode_hash(row) if for_episodes else row_hash(row, method) for row in rows),
        "prompt_hash": hashes(openings),
        "whole_prompt_hash": hashes(prompts),
        "tokens": [[as_stored(sequence, images) for sequence in sequences] for sequences, images in shown],
        "trained": [[sequence.trained for sequence in row.sequences] for row in fitted],
        "row": [json.dumps(fields, ensure_ascii=False).encode() if fields else None for fields in kept],
        "findings": [[finding._asdict() for finding in row.findings] for row in fitted],
    }
    return pa.RecordBatch.from_pydict(columns, schema=SCHEMA)
