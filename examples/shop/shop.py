import random
from typing import Literal


class Shop:
    def reset(self, item: str, fact: str, **row: object) -> None:
        self.item, self.fact, self.given = item, fact, None
        self.facts = {name: random.randint(100, 999) for name in ("price", "stock", "shelf")}

    def look_up(self, item: str, fact: Literal["price", "stock", "shelf"]) -> int:
        """Reads the shop's records.

        Args:
            item: The item.
            fact: What to read.
        """
        if item != self.item:
            raise ValueError(f"There is no {item}.")
        return self.facts[fact]

    def answer(self, number: int) -> str:
        """Answers the customer.

        Args:
            number: The answer.
        """
        self.given = self.given or number
        return "Sent."

    def get_reward(self) -> float:
        return float(self.given == self.facts[self.fact])
