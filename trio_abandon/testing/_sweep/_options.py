"""A sweep's options, checked."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..._util._checks import check_count, check_number, check_type
from ..._util._frames import is_own
from .._stacks import Stack
from ._choices import Kind, from_text

MAX_POINTS = 10_000
MAX_DELAY = 5.0
THREAD_WAIT = 1.0


@dataclass(kw_only=True)
class Options:
    """The keyword arguments of `sweep_cancellation`, which describes them."""

    depth: int = 1
    stalls: bool = False
    ctrl_c: bool = False
    seed: int = 0
    schedules: int = 1
    only: int | str | None = None
    max_points: int = MAX_POINTS
    max_delay: float = MAX_DELAY
    thread_wait: float = THREAD_WAIT
    slow_threads: bool = False
    keep_going: bool = False
    ignore: Iterable[str] = ()

    def __post_init__(self) -> None:
        check_count("depth", self.depth)
        check_type("stalls", self.stalls, bool)
        check_type("ctrl_c", self.ctrl_c, bool)
        _check_int("seed", self.seed)
        check_count("schedules", self.schedules)
        if isinstance(self.only, str):
            from_text(self.only)
        elif self.only is not None:
            _check_int("only", self.only)
            check_number("only", self.only, positive=True)
        check_count("max_points", self.max_points)
        check_number("max_delay", self.max_delay)
        check_number("thread_wait", self.thread_wait, positive=True)
        if self.thread_wait == math.inf:
            raise ValueError(
                "thread_wait must be finite, or a stuck thread hangs the sweep"
            )
        check_type("slow_threads", self.slow_threads, bool)
        check_type("keep_going", self.keep_going, bool)
        self.ignore = _module_names(self.ignore)

    def kinds(self) -> frozenset[Kind]:
        """The kinds of deviation that the search may make."""
        kinds: set[Kind] = {"cancel", "token", "fail", "order"}
        if self.stalls:
            kinds.add("stall")
        if self.ctrl_c:
            kinds.add("ctrl-c")
        if self.slow_threads:
            kinds.add("slow")
        return frozenset(kinds)

    def replay(self, only: str) -> dict[str, Any]:
        """The arguments that repeat one run, and that judge it in the same way."""
        default = Options()
        replay: dict[str, Any] = {"only": only} if only else {}
        for name in "max_delay", "thread_wait", "ignore":
            if getattr(self, name) != getattr(default, name):
                replay[name] = getattr(self, name)
        return replay

    def ignores(self, stack: Stack) -> bool:
        """Whether what happened at the end of `stack` is an ignored module's doing.

        A package answers for the installed packages that it calls, but not for the
        user's own code that it calls back.
        """
        packages = tuple(f"{name}." for name in self.ignore)
        for place in reversed(stack):
            if f"{place.module}.".startswith(packages):
                return True
            if is_own(place):
                break
        return False


def _check_int(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int, not {value!r}")


def _module_names(ignore: object) -> list[str]:
    if isinstance(ignore, str) or not isinstance(ignore, Iterable):
        raise TypeError(f"ignore must be a list of module names, not {ignore!r}")
    names = list(ignore)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"ignore must hold module names, not {name!r}")
        if not all(part.isidentifier() for part in name.split(".")):
            raise ValueError(f"ignore must hold names as imported, not {name!r}")
    return names
