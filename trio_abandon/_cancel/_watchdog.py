"""Cancelling a token when progress stops."""

from __future__ import annotations

import sys
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from types import TracebackType
from typing import final

import trio
from trio.lowlevel import checkpoint_if_cancelled, current_clock, enable_ki_protection

from .._util._background_task import BackgroundTask
from .._util._checks import check_number, check_type
from .._util._clock import runs_in_real_time
from ._latch import Latch
from ._token import CancelToken, check_reason, describe_origin

#: How many times in each period a watchdog wakes: see `_count_silence`.
_STEPS = 10
_SHORTEST_STEP = 0.01  # seconds; Trio's timers are up to a millisecond late anyway


@final
class Watchdog:
    """What `stall_watchdog` yields.

    Neither method is a checkpoint, and neither takes back a cancel: once the watchdog
    has cancelled its token, a late `feed` changes nothing.
    """

    def __init__(self) -> None:
        self._clock = current_clock()
        #: A latch for each open `paused` block, which is set when the block ends.
        self._pauses: set[Latch[bool]] = set()
        self.feed()

    def feed(self) -> None:
        """Report progress. Safe from any thread, and harmless after the block."""
        self._last_fed = self._clock.current_time()

    def paused(self) -> AbstractContextManager[None, None]:
        """Count no time in a ``with`` block, in which the wait is not the peer's fault.

        Use it while a slow reader or a user's approval is awaited::

            async for chunk in reply:
                with watchdog.paused():
                    await client.send_all(chunk)

        Blocks may nest or overlap, in any task or thread. The count starts afresh when
        the last one ends, as after a `feed`. A token that is cancelled stays so.
        """
        return _Pause(self)


class _Pause:
    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._entered: list[Latch[bool]] = []

    @enable_ki_protection
    def __enter__(self) -> None:
        ended = Latch[bool]()
        self._entered.append(ended)
        self._watchdog._pauses.add(ended)

    @enable_ki_protection
    def __exit__(self, *exc_info: object) -> None:
        ended = self._entered.pop()
        self._watchdog.feed()  # first: see the race in `_watch`
        self._watchdog._pauses.remove(ended)
        ended.set(True)


def stall_watchdog(
    token: CancelToken, seconds: float, reason: object = "stall-watchdog"
) -> AbstractAsyncContextManager[Watchdog, None]:
    """Cancel a token with ``reason`` once ``seconds`` pass without a ``feed()``.

    A deadline cannot tell a long reply from one that has stopped. A watchdog can::

        with token.fail_on_cancel():
            async with stall_watchdog(token, 30) as watchdog:
                async for chunk in reply:
                    watchdog.feed()
                    chunks.append(chunk)

    It cancels the token, not the block, so pair it with `CancelToken.fail_on_cancel`.
    Time in which the process was suspended or the loop was blocked is no stall, and
    nor is time in a `Watchdog.paused` block. Errors leave the block ungrouped, and
    leaving it is a checkpoint.
    """
    check_type("token", token, CancelToken)
    check_number("seconds", seconds)
    check_reason(reason)
    return _StallWatchdog(token, seconds, reason, describe_origin(sys._getframe(1)))


class _StallWatchdog:
    def __init__(
        self, token: CancelToken, seconds: float, reason: object, origin: str
    ) -> None:
        self._token = token
        self._seconds = seconds
        self._reason = reason
        self._origin = origin

    @enable_ki_protection
    async def __aenter__(self) -> Watchdog:
        # Shielded, because a cancelled block can still stall in its cleanup.
        self._task = BackgroundTask("stall_watchdog", shield=True)
        self._watchdog = Watchdog()
        await self._task.start(self._watch)
        return self._watchdog

    async def _watch(self) -> None:
        watchdog = self._watchdog
        while True:
            if runs_in_real_time(watchdog._clock):
                fed = await self._count_silence()
            else:
                fed = watchdog._last_fed
                await trio.sleep_until(fed + self._seconds)
            # A thread may be leaving a pause right now. It feeds and then removes the
            # pause, and we look in the opposite order, so we see at least one of the
            # two. Otherwise the time of that pause could count as a stall.
            pauses = watchdog._pauses.copy()
            if not pauses and fed == watchdog._last_fed:
                break
            for ended in pauses:
                await ended.wait()
        self._token._cancel(self._reason, self._origin)

    async def _count_silence(self) -> float:
        """Wait for ``seconds`` of silence in which this process could have listened.

        Returns the time of the feed that came before that silence.

        While the process is suspended or the loop is blocked, nobody can read from the
        peer and feed us. One long sleep would not show that, so take short ones: a step
        that ends late has had such a gap.
        """
        step = max(self._seconds / _STEPS, _SHORTEST_STEP)
        silence, was_late = 0.0, False
        while True:
            start = trio.current_time()
            planned = min(step, self._seconds - silence)
            await trio.sleep_until(start + planned)
            now = trio.current_time()
            counted = max(now - start, planned)  # or rounding could keep us short
            is_late = counted > planned + step / 2
            if is_late:
                # Late twice in a row is a loop that lags. Its tasks do get their turns,
                # so it must not hide a real stall.
                counted = planned if was_late else step / _STEPS
            was_late = is_late
            fed = self._watchdog._last_fed
            if fed >= start:
                silence = min(counted, now - fed)
            else:
                silence += counted
            if silence >= self._seconds:
                return fed

    @enable_ki_protection
    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        tb: TracebackType | None,
    ) -> None:
        await self._task.stop()
        if exc is None:
            await checkpoint_if_cancelled()
