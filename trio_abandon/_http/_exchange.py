"""`Exchange`: the attempts at one request, and which one's outcome the caller gets."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from .._resilience._hedger import Hedger
from .._resilience._pacer import NoMoreAttempts
from .._scope._discard import DISCARD_TIMEOUT, discard_value
from .._scope._tolerance import Tolerate
from .._util._ctrl_c import await_interruptibly
from .._util._errors import raise_as_is
from .._util._log import log_error
from ._library import Library
from ._pool_guard import GuardedRequest

# Another attempt may reach a replica that is up.
_UNAVAILABLE = frozenset({502, 503, 504})

# Another attempt would add to the trouble, and one of ours may even have caused it:
# a second request can pass a limit on concurrency, or repeat an idempotency key.
_REFUSED = frozenset({408, 409, 429, *range(500, 600)}) - _UNAVAILABLE


class _Unavailable(Exception):
    """The failure of an attempt that another may replace."""


class Exchange:
    """Serves one call. `new_request` makes the request of one attempt."""

    def __init__(
        self, new_request: Callable[[], GuardedRequest], library: Library
    ) -> None:
        self._new_request = new_request
        self._library = library
        self._started = 0
        self._running: dict[int, GuardedRequest] = {}  # by the attempt's number
        self._errors: dict[int, Exception] = {}  # in the order of their ends
        # Once an attempt is refused: the one whose outcome stands if none wins.
        self._standing: int | None = None
        # A response that did not win, but may turn out to be the answer.
        self._kept: Any = None

    @enable_ki_protection
    async def run(self, hedger: Hedger, max_attempts: int) -> Any:
        transient = self._library.transient_errors
        tolerate: Tolerate = (_Unavailable, NoMoreAttempts, *transient)
        try:
            try:
                return await hedger.run(
                    *[self._attempt] * max_attempts, tolerate=tolerate, discard=_close
                )
            except BaseExceptionGroup as group:
                failed, interrupts = group.split(Exception)
            if failed is None:
                self._errors.clear()  # the scope has logged them
            error = self._pick_error() if interrupts is None else _ungrouped(interrupts)
            self._log_errors_but(error)
            if error is not None:
                raise_as_is(error)
            response, self._kept = self._kept, None
            return response
        finally:
            self._errors.clear()  # their tracebacks refer to this object
            if self._kept is not None:
                await self._drop_kept()

    def _pick_error(self) -> Exception | None:
        """What a call with no winner raises, or None if it gives the kept response."""
        for error in self._errors.values():
            if not issubclass(type(error), self._library.transient_errors):
                return error
        if self._standing in self._errors:
            return self._errors[self._standing]
        return [*self._errors.values()][-1] if self._kept is None else None

    def _log_errors_but(self, raised: BaseException | None) -> None:
        for error in self._errors.values():
            if error is not raised:
                log_error(logging.INFO, error, "an attempt at a hedged request failed")

    @enable_ki_protection
    async def _attempt(self) -> Any:
        if self._standing is not None:
            raise NoMoreAttempts  # forked before the hedger had heard of the refusal
        number = self._started
        self._started += 1
        request = self._running[number] = self._new_request()
        try:
            if self._kept is not None:
                await self._drop_kept()  # this attempt may need its pool slot
            response = await request.send_in_own_task()
            status = response.status_code
            if status in _REFUSED:
                if self._standing is None:
                    self._standing = min(self._running)
            elif status not in _UNAVAILABLE:
                return response
            if number == self._standing and self._any_queued():
                self._kept = response
                if not await self._free_slot(response):
                    self._kept = None
                    return response  # it cannot wait for the others, so it wins
        except Exception as error:
            self._errors[number] = error
            raise
        finally:
            del self._running[number]
        if number == self._standing or (self._standing is None and not self._running):
            self._kept = response
        else:
            await _discard(response)
        failure = _Unavailable if self._standing is None else NoMoreAttempts
        raise failure(f"status {status}")

    def _any_queued(self) -> bool:
        return any(request.queued for request in self._running.values())

    async def _free_slot(self, response: Any) -> bool:
        """Move the body to memory while an attempt may be queued for its connection.

        False if the body is too long for that.
        """
        if not response.is_closed:
            body = response.stream = self._library.read_ahead(response.stream)
            try:
                if not await await_interruptibly(body.fill, self._any_queued):
                    return not self._any_queued()
            except BaseException:
                await self._drop_kept()
                raise
            await _discard(body)
        return True

    async def _drop_kept(self) -> None:
        response, self._kept = self._kept, None
        await _discard(response)


def _ungrouped(interrupts: BaseExceptionGroup[BaseException]) -> BaseException:
    """The bare `trio.Cancelled` or Ctrl-C that plain httpx would have raised."""
    _, urgent = interrupts.split(trio.Cancelled)  # the next checkpoint raises it again
    error: BaseException = interrupts if urgent is None else urgent
    while isinstance(error, BaseExceptionGroup):
        if urgent is not None and len(error.exceptions) > 1:
            break
        error = error.exceptions[0]
    return error


async def _close(response: Any) -> None:
    await response.aclose()


async def _discard(response: Any) -> None:
    await discard_value(_close, response, DISCARD_TIMEOUT, "attempt")
