"""The order in which a run takes the tasks that are runnable together.

A bug that needs one task to run before another shows under half of all seeds. So a
sweep also tries a fixed ranking of the tasks and its reverse, each before and after
the cancellation. That puts any two tasks both ways round, whatever the seed.
"""

from __future__ import annotations

import random
from functools import cache
from typing import Protocol


class Order(Protocol):
    """Serves one run. Tasks are known by their numbers, in the order of their start."""

    def arrange(self, numbers: list[int], cancelled: bool) -> None:
        """Reorder `numbers`, which come in ascending order."""


class SeededOrder:
    def __init__(self, seed: int) -> None:
        self._random = random.Random(str(seed))  # as an int, -1 would be 1

    def arrange(self, numbers: list[int], cancelled: bool) -> None:
        self._random.shuffle(numbers)


class FixedOrder:
    def __init__(self, reverse_before: bool, reverse_after: bool) -> None:
        self._reverse = reverse_before, reverse_after

    def arrange(self, numbers: list[int], cancelled: bool) -> None:
        numbers.sort(key=_rank, reverse=self._reverse[cancelled])


@cache
def _rank(number: int) -> float:
    return random.Random(number).random()
