"""`AbandonLimiter`: one cap on running calls, and another on abandoned ones."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias, final

from ..._util._checks import check_count
from . import _registry
from ._registry import AbandonedCall, CallStatistics, lock

if TYPE_CHECKING:
    from ._call import Call


class TooManyAbandoned(RuntimeError):
    """A call was refused, because its limiter has ``max_abandoned`` stuck calls."""

    __module__ = "trio_abandon.to_thread"


# Tells a waiting call that it has a slot (None), or why it is refused.
Admit: TypeAlias = Callable[[TooManyAbandoned | None], object]


@final
class AbandonLimiter:
    """Limits worker threads without letting stuck ones starve new work.

    At most `max_running` calls run, and the others wait in order. An abandoned call
    gives its slot back at once and counts towards `max_abandoned` until its worker and
    hooks have ended. At that count, new and waiting calls raise `TooManyAbandoned`.
    Calls that are already running can still be abandoned, so there are fewer than
    ``max_running + max_abandoned`` workers.

    Either limit may be `math.inf`. One limiter serves any threads and Trio runs.
    """

    def __init__(self, max_running: float = 40, max_abandoned: float = 1000) -> None:
        check_count("max_running", max_running, allow_inf=True)
        check_count("max_abandoned", max_abandoned, allow_inf=True)
        self._max_running = max_running
        self._max_abandoned = max_abandoned
        self._running: set[Call] = set()
        self._waiting: OrderedDict[Call, Admit] = OrderedDict()
        self._abandoned: set[Call] = set()

    def __repr__(self) -> str:
        return (
            f"<AbandonLimiter, {len(self._running)}/{self._max_running} running,"
            f" {len(self._abandoned)}/{self._max_abandoned} abandoned>"
        )

    @property
    def max_running(self) -> float:
        """How many calls may run at once."""
        return self._max_running

    @property
    def max_abandoned(self) -> float:
        """How many abandoned calls it takes to refuse new ones."""
        return self._max_abandoned

    def statistics(self) -> CallStatistics:
        """Count this limiter's ``running``, ``waiting`` and ``abandoned`` calls."""
        return _registry.count(self._owns)

    def abandoned_calls(self) -> list[AbandonedCall]:
        """List this limiter's abandoned calls, oldest first."""
        return _registry.describe_abandoned(self._owns)

    async def wait_abandoned_done(self) -> None:
        """Wait until this limiter has no abandoned call left."""
        await _registry.wait_abandoned(self._owns)

    def _owns(self, call: Call) -> bool:
        return call.limiter is self

    # Hold `lock` for the next five.

    def _request(self, call: Call, admit: Admit) -> bool:
        """Give `call` a slot now, or else queue it and have `admit` called later."""
        if len(self._abandoned) >= self._max_abandoned:
            raise self._refusal()
        if self._waiting or len(self._running) >= self._max_running:
            self._waiting[call] = admit
            return False
        self._running.add(call)
        return True

    def _refusal(self) -> TooManyAbandoned:
        oldest = min(list(self._abandoned), key=lambda call: call.created)
        return TooManyAbandoned(
            f"{len(self._abandoned)} abandoned calls have not ended (max_abandoned is"
            f" {self._max_abandoned}); the oldest is {oldest.name!r}, made"
            f" {oldest.age():.1f} s ago. See to_thread.abandoned_calls()"
        )

    def _mark_abandoned(self, call: Call) -> None:
        self._running.discard(call)
        self._abandoned.add(call)

    def _mark_resumed(self, call: Call) -> None:
        self._abandoned.discard(call)
        self._running.add(call)

    def _forget(self, call: Call) -> None:
        self._running.discard(call)
        self._abandoned.discard(call)
        self._waiting.pop(call, None)

    def _admit_waiting(self) -> None:
        """Serve the queue. Call it without `lock`, after a slot was given back."""
        while self._waiting:
            with lock:
                refused = len(self._abandoned) >= self._max_abandoned
                if not self._waiting or (
                    len(self._running) >= self._max_running and not refused
                ):
                    return
                call, admit = self._waiting.popitem(last=False)
                if not refused:
                    self._running.add(call)
                    call.admitted = True
                refusal = self._refusal() if refused else None
            admit(refusal)


_default = AbandonLimiter()


def current_default_limiter() -> AbandonLimiter:
    """Return the limiter of calls that name none.

    There is one for the process, and it is separate from Trio's.
    """
    return _default
