"""`Budget`: calls earn the extra attempts that they may spend."""

from __future__ import annotations


class Budget:
    """Credit comes from calls and not from time, so it needs no clock."""

    def __init__(self, per_call: float, burst: float) -> None:
        self._per_call = per_call
        self._most_saved = max(burst, 1)  # below 1, no attempt could be saved up for
        self._credit = burst
        self.running = 0

    def begin_call(self) -> None:
        self.running += 1
        self._credit += self._per_call

    def end_call(self) -> None:
        # Savings are capped, or a long quiet spell would pay for doubling the load in
        # an outage. What the running calls earned is exempt, or a batch of any size
        # would get only `burst`.
        self.running -= 1
        cap = self._most_saved + self._per_call * self.running
        self._credit = min(self._credit, cap)

    def try_spend(self) -> bool:
        if self._credit < 1:
            return False
        self._credit -= 1
        return True
