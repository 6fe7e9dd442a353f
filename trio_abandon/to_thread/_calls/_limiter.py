"""`AbandonLimiter`: one cap on running calls, and another on abandoned ones."""

from __future__ import annotations

from typing import final

from trio.lowlevel import enable_ki_protection

from ..._util._checks import check_count
from ..._util._ctrl_c import HoldCtrlC
from . import _registry
from ._registry import AbandonedCall, CallStatistics
from ._slots import Slots


@final
class AbandonLimiter:
    """Limits worker threads without letting stuck ones starve new work.

    Give an unreliable dependency a limiter of its own, so that it cannot use up the
    threads that the rest of the program needs::

        mainframe = to_thread.AbandonLimiter(max_running=4, max_abandoned=20)
        reply = await to_thread.run_sync(ask, question, limiter=mainframe)

    A call that is cancelled while it waits for a slot never starts. One that is
    abandoned while it runs gives its slot back at once, and counts towards
    `max_abandoned` until its worker and hooks have ended. So there are fewer than
    ``max_running + max_abandoned`` workers. Beyond those, each call lends its slot to
    one call of its own at a time, so that nested calls cannot deadlock a full limiter.

    One limiter serves any number of threads and Trio runs.

    Args:
        max_running: How many calls may run at once, or `math.inf`. The others wait in
            order.
        max_abandoned: With this many abandoned calls, new and waiting calls raise
            `TooManyAbandoned`. It may be `math.inf`.
    """

    def __init__(self, max_running: float = 40, max_abandoned: float = 1000) -> None:
        check_count("max_running", max_running, allow_inf=True)
        check_count("max_abandoned", max_abandoned, allow_inf=True)
        self._slots = Slots(max_running, max_abandoned)

    def __repr__(self) -> str:
        slots = self._slots
        return (
            f"<AbandonLimiter, {slots.in_use()}/{slots.max_running} running,"
            f" {len(slots.abandoned)}/{slots.max_abandoned} abandoned>"
        )

    @property
    def max_running(self) -> float:
        """How many calls may run at once. Any thread may set it at any time.

        Raising it starts waiting calls at once. Lowering it stops no call: none starts
        until enough have ended.
        """
        return self._slots.max_running

    @max_running.setter
    @enable_ki_protection
    def max_running(self, value: float) -> None:
        check_count("max_running", value, allow_inf=True)
        with HoldCtrlC():
            self._slots.max_running = value
            self._slots.serve()

    @property
    def max_abandoned(self) -> float:
        """How many abandoned calls it takes to refuse new ones."""
        return self._slots.max_abandoned

    def statistics(self) -> CallStatistics:
        """Count this limiter's calls in each state, and give its totals."""
        return _registry.count(self._slots)

    def abandoned_calls(self) -> list[AbandonedCall]:
        """List this limiter's abandoned calls, oldest first."""
        return _registry.describe_abandoned(self._slots)

    async def wait_abandoned_done(self) -> None:
        """Wait until this limiter has no abandoned call left, hooks included.

        A stuck call may never end, so put a timeout around this. It is a checkpoint.
        Cancelling it ends the wait, and leaves the calls as they are.
        """
        await _registry.wait_abandoned(self._slots)


_default = AbandonLimiter()


def current_default_limiter() -> AbandonLimiter:
    """Return the limiter of calls that name none.

    There is one for the process, and it is separate from Trio's.
    """
    return _default
