"""The `math` reward: 1 for a reply whose final answer equals the row's, else 0."""

from contextlib import suppress

from tuneyard.rewards.answers import answer_in, asserted, gold_answer, plain_number, plain_words
from tuneyard.rewards.base import LOAD_SECONDS, RewardFunction, Row
from tuneyard.rewards.process import BuiltInProcess, ScoreError
from tuneyard.rewards.reply import Reply


class Math(RewardFunction):
    process: BuiltInProcess

    def __init__(self, cpu_seconds: float) -> None:
        self.process = BuiltInProcess("math_process", cpu_seconds=cpu_seconds, load_seconds=LOAD_SECONDS)

    def start(self) -> None:
        """Does not wait for sympy: it has no settings that could be wrong, and plain numbers never need it."""
        self.process.start()

    def needs(self) -> list[str]:
        return ["math"]

    def why_unreadable(self, row: Row) -> str | None:
        answer = "" if row.get("answer") is None else " ".join(str(row["answer"]).split())
        if not answer:
            return "there is no answer for the math reward to check replies against. Add one."
        gold = gold_answer(row["answer"])
        with suppress(ScoreError):
            if plain_number(gold) is not None or plain_words(gold) or (gold and self.process.call(gold, None)):
                return None
        shown = answer if len(answer) <= 60 else f"{answer[:60]}…"
        return f"the math reward cannot read the answer '{shown}'. Give only the final number or LaTeX expression."

    def score(self, row: Row, reply: Reply) -> float:
        gold, text = gold_answer(row["answer"]), reply.final
        if expected_words := plain_words(gold):
            return float(expected_words == plain_words(answer_in(text).rpartition("\n")[2]))
        text = asserted(text)
        if (expected := plain_number(gold)) is not None:
            given = plain_number(answer_in(text))
            # Numbers that differ only after the point are left to math-verify, which allows for rounding.
            if given is not None and (given == expected or abs(given - expected) >= 1):
                return float(given == expected)
            gold = f"{expected:f}"
        return float(self.process.call(gold, text))
