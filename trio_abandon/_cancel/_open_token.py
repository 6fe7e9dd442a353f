"""From Trio's cancellation to a token."""

from __future__ import annotations

import sys
from contextlib import AbstractAsyncContextManager
from types import TracebackType

import trio
from trio.lowlevel import checkpoint_if_cancelled, enable_ki_protection

from ._background_task import BackgroundTask
from ._cancellation import describe_origin
from ._errors import cancel_reason, is_stop
from ._token import CancelToken


def open_token(*parents: CancelToken) -> AbstractAsyncContextManager[CancelToken, None]:
    """Give a block a token that follows Trio's cancellation, to hand to a thread.

    The token is cancelled a scheduler tick after an enclosing cancel scope is, with
    Trio's ``reason or source``, and at the latest when the block exits, with
    ``"block exited"``. A parent cancels the token, not the block.

    Errors leave the block ungrouped. Leaving it is a checkpoint; if Trio cancelled
    the token, its `TokenCancelled` goes on as `trio.Cancelled`. So do an error raised
    ``from`` it, and the `~concurrent.futures.CancelledError` of a cancelled future.
    """
    return _OpenToken(CancelToken(*parents), describe_origin(sys._getframe(1)))


class _OpenToken:
    def __init__(self, token: CancelToken, origin: str) -> None:
        self._token = token
        self._origin = origin

    @enable_ki_protection
    async def __aenter__(self) -> CancelToken:
        self._task = BackgroundTask("open_token", shield=False)
        await self._task.start(self._watch)
        return self._token

    async def _watch(self) -> None:
        try:
            await trio.sleep_forever()
        except trio.Cancelled as exc:
            self._token._cancel(cancel_reason(exc), self._origin)
            raise

    @enable_ki_protection
    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        tb: TracebackType | None,
    ) -> None:
        try:
            # The watcher cancels the token on its way out: with the reason of an
            # enclosing scope if that came first, else with "block exited".
            await self._task.stop()
        finally:
            self._token._cancel("block exited", self._origin)
        if exc is None or (isinstance(exc, Exception) and is_stop(exc)):
            await checkpoint_if_cancelled()
