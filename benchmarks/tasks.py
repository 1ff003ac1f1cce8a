"""Tasks of different kinds and sizes, each with rows to train on and others to score. No default was tuned on them."""

import csv
import json
import random
from collections.abc import Callable
from pathlib import Path

Pair = tuple[str, str]
Task = tuple[list[Pair], list[Pair]]

TEST_ROWS = 400
# The default epochs were chosen on these.
_TUNING_INTENTS = {
    "beneficiary_not_allowed",
    "card_not_working",
    "card_payment_not_recognised",
    "declined_card_payment",
    "exchange_charge",
    "pending_top_up",
    "top_up_by_card_charge",
    "top_up_limits",
    "transaction_charged_twice",
    "virtual_card_not_working",
}
_NAMES = ["Ana", "Bo", "Chen", "Dara", "Eli", "Femi", "Gus", "Hana", "Ivo", "Jun", "Kai", "Lena", "Mo", "Nia"]
_CITIES = ["Oslo", "Lima", "Accra", "Kyoto", "Porto", "Cork", "Pune", "Graz", "Perth", "Quito", "Tunis", "Leeds"]
_DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
_COUNTS = ["one", "two", "three", "four", "five", "six"]


def _read(file: Path) -> list[dict[str, str]]:
    with file.open(newline="", encoding="utf-8") as source:
        return list(csv.DictReader(source))


def intents(data: Path) -> Task:
    """Twenty of Banking77's intents."""
    train, test = (_read(data / "tasks" / f"banking77_{part}.csv") for part in ("train", "test"))
    draw = random.Random(0)
    labels = draw.sample(sorted({row["category"] for row in train} - _TUNING_INTENTS), 20)
    train_pairs, test_pairs = (
        [(row["text"], row["category"]) for row in rows if row["category"] in labels] for rows in (train, test)
    )
    return draw.sample(train_pairs, 400), draw.sample(test_pairs, TEST_ROWS)


def equations(data: Path) -> Task:
    """SVAMP's word problems, each to its equation. Problems that share a story stay on one side."""
    rows = _read(data / "svamp_dev.csv")
    stories = sorted({row["Body"] for row in rows})
    held_out = set(random.Random(0).sample(stories, len(stories) // 2))
    train, test = (
        [(row["Question"], row["Equation"]) for row in rows if (row["Body"] in held_out) == side]
        for side in (False, True)
    )
    return random.Random(0).sample(train, 150), test[:TEST_ROWS]


def _generated(make: Callable[[random.Random], Pair], train_rows: int) -> Task:
    draw, pairs = random.Random(0), dict[str, str]()
    while len(pairs) < train_rows + TEST_ROWS:
        pairs.setdefault(*make(draw))
    return list(pairs.items())[:train_rows], list(pairs.items())[train_rows:]


def _booking(draw: random.Random) -> Pair:
    (name, other), (start, end), day = draw.sample(_NAMES, 2), draw.sample(_CITIES, 2), draw.randrange(7)
    seats = draw.randrange(6)
    request = draw.choice(
        [
            f"{name} needs {_COUNTS[seats]} seats from {start} to {end} on {_DAYS[day]}.",
            f"To {end} on {_DAYS[day]}, leaving {start}: {seats + 1} for {name}, says {other}.",
            f"{other} here. {name} is in {start} and must reach {end} by {_DAYS[day]}. Seats: {_COUNTS[seats]}.",
            f"Not {other} but {name}: {_DAYS[day]}, {start}-{end}, party of {_COUNTS[seats]}.",
        ]
    )
    return request, json.dumps({"name": name, "to": end, "day": _DAYS[day][:3].lower(), "seats": seats + 1})


def _sum(draw: random.Random) -> Pair:
    first, second, third = draw.randrange(10, 60), draw.randrange(2, 40), draw.randrange(2, 10)
    result = first + second - third
    working = f"{first}+{second}={first + second}\n{first + second}-{third}={result}"
    return f"Start with {first}, gain {second}, lose {third}.", f"{working}\n#### {result}"


TASKS: dict[str, Callable[[Path], Task]] = {
    "intents": intents,
    "equations": equations,
    "json": lambda _: _generated(_booking, 50),
    "maths": lambda _: _generated(_sum, 250),
}
