"""The argument check that budgets and rates share."""

from __future__ import annotations

import math

from .._checks import check_number


def check_finite(name: str, value: float, *, positive: bool = False) -> None:
    check_number(name, value, positive=positive)
    if value == math.inf:
        raise ValueError(f"{name} must be finite, not {value!r}")
