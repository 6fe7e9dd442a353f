"""``accept``: the test that a racer's value must pass to count as a success."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from ._errors import Rejected

Accept: TypeAlias = Callable[[Any], object]


def check_accepted(accept: Accept, value: object) -> None:
    if not accept(value):
        raise Rejected(value)
