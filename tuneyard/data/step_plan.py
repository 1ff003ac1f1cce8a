"""Which rows are held out, and which rows each step trains on. Both are the same in every attempt of a job."""

import json
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any, Literal, Self, overload

import numpy as np
from numpy.typing import NDArray

from tuneyard.data.seen_prompts import NONE_SEEN, Hashes
from tuneyard.data.tokens import TokenFile, TokenRow
from tuneyard.spec.job import JobSpec
from tuneyard.spec.methods import METHODS

VERDICT_ROWS = 10
"""The fewest different prompts that a verdict is given on."""
FEWEST_OF_A_LABEL = 8
"""With fewer held-out rows of a label, their spread is too uncertain for a 95% interval."""
MOST_HELD_OUT = 1000

# The default split. It takes its share of the rows within these limits, of which each overrules the one before.
_USUAL_SHARE = 0.05
_LEAST_HELD_OUT = 50
_MOST_OF_THE_COST = 0.1
# With this many expected, chance leaves fewer than `FEWEST_OF_A_LABEL` in 3% of splits.
_EXPECTED_OF_A_LABEL = 14
_MOST_OF_THE_ROWS = 0.2


Identity = Literal["prompt", "row", "line"]
"""What makes two rows the same task."""


def identity_in_episodes(prompts: Collection[int], rows: Collection[int]) -> Identity:
    """From the rows' hashes. The prompt where it can be, since a running number would make every row a new task."""
    if len(set(prompts)) >= VERDICT_ROWS:
        return "prompt"
    # Where all rows are equal, the environment draws each task.
    return "row" if len(set(rows)) > 1 else "line"


class Rows(Sequence[TokenRow]):
    """Some of the rows of some token files, in the files' order."""

    def __init__(
        self, files: list[TokenFile], chosen: NDArray[np.intp] | None = None, identity: Identity = "prompt"
    ) -> None:
        self._files, self.identity = files, identity
        self._starts = np.cumsum([0, *map(len, files)])
        self._chosen = np.arange(self._starts[-1]) if chosen is None else chosen

    @classmethod
    def of(cls, files: list[TokenFile], spec: JobSpec) -> Self:
        rows = cls(files)
        if spec.environment:
            rows.identity = identity_in_episodes(
                *(np.unique(rows.column(name)) for name in ("prompt_hash", "row_hash"))
            )
        return rows

    def __len__(self) -> int:
        return len(self._chosen)

    @overload
    def __getitem__(self, index: int) -> TokenRow: ...
    @overload
    def __getitem__(self, index: slice) -> list[TokenRow]: ...
    def __getitem__(self, index: int | slice) -> TokenRow | list[TokenRow]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        number, offset = self.locate(index)
        return self._files[number][offset]

    def locate(self, index: int) -> tuple[int, int]:
        """Which file a row is in, and where."""
        position = self._chosen[index]
        number = int(np.searchsorted(self._starts, position, side="right")) - 1
        return number, int(position - self._starts[number])

    def where(self, wanted: NDArray[np.bool_]) -> "Rows":
        return Rows(self._files, self._chosen[wanted], self.identity)

    def some(self, most: int) -> list[int]:
        """Indices in a fixed random order, since files are often sorted by label."""
        return np.random.RandomState(0).permutation(len(self))[:most].tolist()

    def column(self, name: str) -> NDArray[Any]:
        """The hashes of prompts are those of whatever tells these rows' tasks apart."""
        if name.endswith("prompt_hash") and self.identity != "prompt":
            return self.column("row_hash") if self.identity == "row" else self._chosen.astype(np.uint64)
        return self.stored_column(name)

    def stored_column(self, name: str) -> NDArray[Any]:
        columns = [file.column(name) for file in self._files]
        return np.concatenate(columns)[self._chosen] if columns else np.zeros(0, dtype=np.uint64)

    def count_labels(self) -> tuple[int, int]:
        """How many are labelled good, and how many bad."""
        counts = {json.loads(fields)["label"]: count for fields, count in Counter(self.column("row")).items()}
        return counts.get(True, 0), counts.get(False, 0)

    @property
    def longest_row(self) -> int:
        """The longest sequence, in tokens."""
        return int(self.column("longest").max(initial=0))


def sample_scale(files: list[TokenFile], total_rows: int | None) -> float:
    """How many rows each of a sample's stands for."""
    sampled = sum(file.source_rows - file.count("piece") for file in files)
    return max(total_rows / sampled, 1) if total_rows and sampled else 1


@dataclass(frozen=True)
class Split:
    train: Rows
    evaluation: Rows
    validation: Rows
    """The evaluation rows that are scored during training."""
    test: Rows
    """The other evaluation rows, for the verdict. Rows that picked the best checkpoint would flatter it."""
    seen: Hashes
    """The prompts that the result will have been trained on, by this job and those before it. None is evaluated on."""

    @classmethod
    def of(
        cls, train_files: list[TokenFile], evaluation_file: TokenFile | None, spec: JobSpec, seen: Hashes = NONE_SEEN
    ) -> Self:
        """`seen` holds the prompts that the job's starting weights were trained on."""
        train, seed, more = Rows.of(train_files, spec), spec.training.seed, spec.evaluation.validation_rows or 0
        if evaluation_file is not None:
            evaluation = Rows([evaluation_file], identity=train.identity)
        else:
            is_new = ~np.isin(train.column("whole_prompt_hash"), seen)
            held_out = np.zeros(len(train), np.bool_)
            held_out[is_new] = _choose_prompts(
                train.column("prompt_hash")[is_new], held_out_rows(len(train), spec, train), seed
            )
            # Chosen second, so that the verdict has the same rows with them as without.
            others = train.column("prompt_hash")[is_new & ~held_out]
            watched = others[_choose_prompts(others, more, seed)]
            held_out |= np.isin(train.column("prompt_hash"), watched)
            train, evaluation = train.where(~held_out), train.where(held_out)
        # Later work may tell an environment's tasks apart in either way.
        for name in ["whole_prompt_hash", *["row_hash"] * bool(spec.environment)]:
            seen = np.union1d(seen, train.stored_column(name))
        evaluation = evaluation.where(~np.isin(evaluation.column("whole_prompt_hash"), seen))
        prompts, groups = np.unique(evaluation.column("prompt_hash"), return_inverse=True)
        validation_prompts = len(prompts) // 2 if spec.evaluation.steps else 0
        validates = _permutation(len(prompts), seed, _VALIDATION_STREAM, 0)[groups] < validation_prompts
        if more and evaluation_file is None:
            validates = np.isin(evaluation.column("prompt_hash"), watched)
        elif more:
            validates = _choose_prompts(evaluation.column("prompt_hash"), min(more, len(evaluation) // 2), seed)
        return cls(train, evaluation, evaluation.where(validates), evaluation.where(~validates), seen)


def held_out_rows(row_count: int, spec: JobSpec, sample: Rows | None = None) -> int:
    """How many rows a split of the training data aims for. `sample` shows how rare each label is."""
    if spec.evaluation.fraction is not None:
        return min(math.floor(_exact(spec.evaluation.fraction) * row_count), MOST_HELD_OUT)
    training = spec.training
    trained = training.max_steps * training.batch_size if training.max_steps else training.epochs * row_count
    # Scoring a row with both models costs about as much as training on it, or for GRPO as two of its group's replies.
    affordable = _MOST_OF_THE_COST * trained * (spec.grpo.group_size / 2 if spec.grpo else 1)
    judged = max(VERDICT_ROWS, min(max(_USUAL_SHARE * row_count, _LEAST_HELD_OUT), affordable))
    if sample and METHODS[spec.method or "sft"].has_labels and (rarer := min(sample.count_labels())):
        judged = max(judged, _EXPECTED_OF_A_LABEL * len(sample) / rarer)
    is_halved = spec.evaluation.steps and not spec.evaluation.validation_rows
    rows = math.floor(min(judged * (2 if is_halved else 1), _MOST_OF_THE_ROWS * row_count, MOST_HELD_OUT))
    # Too few for a verdict are better trained on.
    return rows if rows >= VERDICT_ROWS else 0


def _choose_prompts(prompts: NDArray[np.uint64], wanted: int, seed: int) -> NDArray[np.bool_]:
    """Marks whole groups of equal prompts, up to `wanted` rows."""
    if wanted == 0 or not len(prompts):
        return np.zeros(len(prompts), dtype=np.bool_)
    groups, sizes = np.unique(prompts, return_counts=True)
    order = _permutation(len(groups), seed, _SPLIT_STREAM, 0)
    chosen = []
    for group in order[sizes[order] <= wanted]:
        if sizes[group] <= wanted:
            chosen.append(group)
            wanted -= sizes[group]
        if wanted == 0:
            break
    # Where every prompt repeats more often than that, a slightly larger evaluation beats none.
    if not chosen and sizes.min() <= min(len(prompts) // 4, MOST_HELD_OUT):
        chosen.append(order[np.argmin(sizes[order])])
    return np.isin(prompts, groups[chosen])


class StepPlan:
    def __init__(self, row_count: int, spec: JobSpec) -> None:
        if row_count < 1:
            raise ValueError("A plan needs at least one row.")
        self._row_count = row_count
        self._training = spec.training
        batch_size = spec.training.batch_size
        # GRPO's batches run on into the next epoch. Any other epoch ends with its own, possibly short, batch.
        self._epoch_slots = row_count if spec.method == "grpo" else -(-row_count // batch_size) * batch_size
        by_epochs = math.ceil(_exact(spec.training.epochs) * self._epoch_slots / batch_size)
        self.total_steps: int = spec.training.max_steps or by_epochs

    def rows(self, step: int) -> list[int]:
        """Indices into the training rows. Steps count from 1."""
        if step < 1:
            raise ValueError(f"Steps count from 1, so there is no step {step}.")
        size = self._training.batch_size
        slots = (divmod(slot, self._epoch_slots) for slot in range((step - 1) * size, step * size))
        return [self._row(epoch, position) for epoch, position in slots if position < self._row_count]

    def epoch(self, step: int) -> float:
        """Passes over the data once `step` is done."""
        epochs, position = divmod(step * self._training.batch_size, self._epoch_slots)
        return epochs + position / self._row_count

    def ends_epoch(self, step: int) -> bool:
        return math.floor(self.epoch(step)) > math.floor(self.epoch(step - 1))

    def _row(self, epoch: int, position: int) -> int:
        if not self._training.shuffle:
            return position
        return int(_permutation(self._row_count, self._training.seed, _ORDER_STREAM, epoch)[position])


_SPLIT_STREAM, _ORDER_STREAM, _VALIDATION_STREAM = 1, 2, 4


@lru_cache(maxsize=2)
def _permutation(count: int, seed: int, stream: int, epoch: int) -> NDArray[np.int64]:
    # RandomState's output is frozen across numpy versions and Generator's is not. A job may resume on another worker.
    return np.random.RandomState([seed, stream, epoch]).permutation(count)


def _exact(number: float) -> Fraction:
    """The number as the user wrote it. In floats, 0.29 * 100 is just under 29."""
    return Fraction(str(number))
