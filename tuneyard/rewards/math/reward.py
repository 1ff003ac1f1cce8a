"""The `math` reward: 1 for a reply whose final answer equals the row's, else 0."""

import re
from contextlib import suppress
from fractions import Fraction

from tuneyard.rewards.base import LOAD_SECONDS, RewardFunction, Row
from tuneyard.rewards.code.row_tests import TEST_COLUMNS
from tuneyard.rewards.math.answers import answer_in, asserted, gold_answer, plain_words, words
from tuneyard.rewards.math.choices import chosen_in, lists_parts, read_choice
from tuneyard.rewards.math.numbers import plain_number, stands_for
from tuneyard.rewards.math.units import read_quantity
from tuneyard.rewards.process import BuiltInProcess, ScoreError
from tuneyard.rewards.reply import Reply

# A time, a date and a number in another base. math-verify would divide, subtract and drop the base.
_NO_ARITHMETIC = re.compile(r"\d\d?:[0-5]\d|\d{4}-\d\d-\d\d|\d{1,200}_\{?\d\d?\}?")


class Math(RewardFunction):
    process: BuiltInProcess

    def __init__(self, cpu_seconds: float) -> None:
        self.process = BuiltInProcess("math.child", cpu_seconds=cpu_seconds, load_seconds=LOAD_SECONDS)

    def start(self) -> None:
        """Does not wait for sympy: it has no settings that could be wrong, and plain numbers never need it."""
        self.process.start()

    def needs(self) -> list[str]:
        return ["math"]

    def why_unreadable(self, row: Row) -> str | None:
        answer = "" if row.get("answer") is None else " ".join(str(row["answer"]).split())
        if not answer and not row.keys().isdisjoint(TEST_COLUMNS):
            return "there is no answer for the math reward. The row has tests, so choose the code reward."
        if not answer:
            return "there is no answer for the math reward to check replies against. Add one."
        gold = gold_answer(row["answer"])
        with suppress(ScoreError):
            if plain_number(gold) is not None or read_choice(gold) or self._is_readable(gold):
                return None
        shown = answer if len(answer) <= 60 else f"{answer[:60]}…"
        return f"the math reward cannot read the answer '{shown}'. Give only the final number or LaTeX expression."

    def score(self, row: Row, reply: Reply) -> float:
        gold, text = gold_answer(row["answer"]), reply.final
        if (right := read_choice(gold)) is None:
            labelled = read_choice(answer_in(text))
            is_right = labelled and labelled.value and self._is_answer(gold, labelled.value)
            return float(is_right or self._is_answer(gold, text))
        if (chosen := chosen_in(answer_in(text))) is None:
            # A letter may also be a variable.
            return float(self._is_answer(right.value or gold, text))
        if chosen.letter != right.letter:
            return 0
        # The letter decides, unless the reply gives it another number or formula than the gold one has.
        are_values = all(
            re.search(r"\d", one.value) and not words(read_quantity(one.value).value) for one in (right, chosen)
        )
        return float(not (are_values and self._is_readable(right.value)) or self._is_answer(right.value, chosen.value))

    def _is_readable(self, gold: str) -> bool:
        if plain_words(gold) or plain_number(read_quantity(gold).value) is not None:
            return True
        return bool(gold) and not lists_parts(gold) and self.process.call(gold, None)

    def _is_answer(self, gold: str, text: str) -> bool:
        if expected_words := plain_words(gold):
            return expected_words == plain_words(answer_in(text).rpartition("\n")[2])
        text = asserted(text)
        expected, given = read_quantity(gold), read_quantity(answer_in(text))
        if expected.is_in_other_units(given):
            return False
        if (written := _NO_ARITHMETIC.fullmatch(expected.value)) and _NO_ARITHMETIC.fullmatch(given.value):
            return [*map(int, re.findall(r"\d+", written[0]))] == [*map(int, re.findall(r"\d+", given.value))]
        if (number := plain_number(expected.value)) is not None:
            if (other := plain_number(given.value)) is not None:
                pair = Fraction(number), Fraction(other)
                return stands_for(*pair) or stands_for(*reversed(pair))
            gold = f"{number.to_integral_value() if number == number.to_integral_value() else number:f}"
        return bool(self.process.call(gold, text))
