"""One HTTP request: the app, and the two tasks that watch over it.

The app runs in the server's task. Beside it, a reader waits for the client to
disconnect, and a supervisor waits for the request to be cancelled and then answers the
client. They would be most of our cost, so they start only once the app has to wait
(`WaitDetector`) or, on a busy server, once it has run for a while (`Backlog`).
"""

from __future__ import annotations

import math
import sys
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from http import HTTPStatus

import trio
from trio.lowlevel import (
    Abort,
    cancel_shielded_checkpoint,
    checkpoint,
    enable_ki_protection,
    wait_task_rescheduled,
)

from .._cancel._cancellation import reason_text
from .._cancel._errors import cancel_reason
from .._cancel._latch import TrioListener
from .._cancel._token import CancelToken
from .._util._ctrl_c import await_interruptibly
from ._backlog import current_backlog
from ._hypercorn import stream_of
from ._receiver import Receiver
from ._sender import PATIENCE, Sender
from ._side_tasks import SideTasks
from ._types import App, Message, Receive, Send
from ._wait_detector import WaitDetector

#: The origin of a request's own deadline, which alone gets a 504.
_TIMER = "CancelMiddleware's timeout"
#: The origin of a cancellation from outside the middleware, which gets no answer.
_SERVER = "the ASGI server"

#: The request's token, and its `_identity`.
_current: ContextVar[tuple[CancelToken, object]] = ContextVar(
    "trio_abandon.asgi.current_token"
)


def current_token() -> CancelToken:
    """Return the token of the request that this task or thread is serving.

    It works wherever the request's context variables reach: in its subtasks, in a
    sync endpoint and in `to_thread` workers. Cancelling it cancels the request.
    """
    current = _current.get(None)
    if current is None:
        raise RuntimeError(
            "asgi.current_token() works only in an HTTP request that CancelMiddleware"
            " is serving"
        )
    return current[0]


def _identity(scope: Message) -> object:
    """An object that the server makes for each request, and copies of `scope` share."""
    return scope.get("asgi", scope)


def _new_token(scope: Message) -> CancelToken:
    """Follow a middleware further out, but not a request that merely made this one."""
    outer = _current.get(None)
    if outer is not None and outer[1] is _identity(scope):
        return CancelToken(outer[0])
    return CancelToken()


class Request:
    # These exist once the two tasks have started.
    _tasks: SideTasks
    _answered: trio.Event

    def __init__(
        self,
        scope: Message,
        receive: Receive,
        send: Send,
        timeout: float,
        shutdown: CancelToken | None,
        grace: float,
    ) -> None:
        self._scope = scope
        self._shutdown = shutdown
        self._grace = grace
        self._token = _new_token(scope)
        self._receiver = Receiver(receive, self._client_left)
        self._sender = Sender(scope, send, self._receiver)
        self._arrival = trio.current_time()
        self._app_scope = trio.CancelScope(deadline=self._arrival + timeout)
        # A near deadline needs its supervisor on time, as does a test with no server.
        self._may_start_late = timeout >= 1 and stream_of(send) is not None
        #: The supervisor waits in this, which has the same deadline as the app.
        self._alarm: trio.CancelScope | None = None
        self._in_last_send = False
        #: The app's last send has returned.
        self._responded = False

    @enable_ki_protection
    async def run(self, app: App) -> None:
        earlier = _current.set((self._token, _identity(self._scope)))
        backlog, watch = current_backlog(), self._watch
        try:
            if self._shutdown is not None and self._shutdown.cancelled:
                self._cancel_for_shutdown()
                return
            with self._app_scope:
                try:
                    coro = await_interruptibly(
                        app, self._scope, self._receiver.receive, self._send
                    )
                    if self._may_start_late and backlog.add(watch, self._arrival):
                        await coro
                    else:
                        await WaitDetector(coro, self._app_waits)
                except BaseException:
                    if not self._is_cancelled():
                        raise
                    with self._token.move_on_cancel():
                        raise  # the block absorbs this token's `TokenCancelled`
        except BaseException as exc:
            if not isinstance(exc, Exception):  # the server's `Cancelled`, or Ctrl-C
                self._token._cancel(cancel_reason(exc) or "unspecified", _SERVER)
            raise
        finally:
            _current.reset(earlier)
            backlog.discard(watch)
            try:
                if self._alarm is not None or not self._responded:
                    await self._finish()
            finally:
                self._receiver.close()

    async def _finish(self) -> None:
        """Let the supervisor answer for a cancelled app, and join the tasks."""
        if self._is_cancelled() and not (
            self._responded or self._token.origin == _SERVER
        ):
            self._start_tasks()
            try:
                await self._answered.wait()
            except trio.Cancelled:
                pass  # it must not replace an error of the app's, and will come again
        if self._alarm is not None:
            await self._tasks.stop()
        if not self._token.cancelled:
            try:
                await self._sender.app_ended()
            except trio.Cancelled:
                pass  # as above

    async def _send(self, message: Message) -> None:
        if self._is_cancelled():
            # The supervisor answers in the app's place. Starlette sends a 500 before it
            # raises an error on, and a `Cancelled` here would take that error's place.
            if isinstance(sys.exception(), Exception) and not message.get("more_body"):
                await cancel_shielded_checkpoint()
            else:
                await checkpoint()
            return
        progress = self._sender.progress
        progress.record(message)
        if progress.meets_deadline():
            self._app_scope.deadline = math.inf
            if self._alarm is not None:
                self._alarm.deadline = math.inf
        self._in_last_send = progress.ended
        try:
            await self._sender.forward(message, self._alarm is not None)
        finally:
            self._in_last_send = False
        if progress.ended:
            self._responded = True
            if self._alarm is not None:
                self._is_cancelled()  # see `_cancel_app`

    def _client_left(self) -> None:
        self._sender.client_left()
        if not self._sender.progress.complete and not self._is_cancelled():
            self._token._cancel("client-disconnected", "CancelMiddleware")
            self._cancel_app()

    def _cancel_for_shutdown(self) -> None:
        assert self._shutdown is not None
        self._token._cancel(self._shutdown.reason, str(self._shutdown.origin))

    def _is_cancelled(self) -> bool:
        """Also bring the token and the app's scope in step, if only one has heard."""
        if self._token.cancelled:
            self._cancel_app()
        elif self._app_scope.cancel_called:
            self._token._cancel("deadline", _TIMER)
        else:
            return False
        return True

    def _cancel_app(self) -> None:
        reason = reason_text(self._token.reason)
        # Cancelled in its last send, Hypercorn drops the response's end and keeps the
        # connection open. So the send gets a moment, and the app is cancelled after it.
        if not self._in_last_send:
            self._app_scope.cancel(reason)
        if self._alarm is not None:
            self._alarm.cancel(reason)

    def _app_waits(self) -> None:
        if self._alarm is not None:
            return
        # The server blocks for a moment in the last send of each response. That needs
        # the reader only if there may be an upload to drain.
        if not self._in_last_send or not (
            self._receiver.uploaded or self._scope.get("method") in ("GET", "HEAD")
        ):
            self._watch()

    def _watch(self) -> None:
        self._is_cancelled()  # the deadline may have passed already
        self._start_tasks()

    def _start_tasks(self) -> None:
        if self._alarm is not None:
            return
        self._alarm = trio.CancelScope(deadline=self._app_scope.deadline)
        self._answered = trio.Event()
        self._tasks = SideTasks()
        try:
            self._tasks.start(self._receiver.read_ahead, "CancelMiddleware reader")
            self._tasks.start(self._supervise, "CancelMiddleware supervisor")
        except RuntimeError:  # the run is ending, and starts no more tasks
            self._answered.set()

    async def _supervise(self) -> None:
        """Wait for the deadline, the token or the end of the grace, and then answer."""
        assert self._alarm is not None
        listener = TrioListener(self._token._state, self._cancel_app)
        try:
            with self._alarm, self._until_grace_ends() as grace_scope:
                await wait_task_rescheduled(self._on_alarm)
            if grace_scope is not None and grace_scope.cancel_called:
                self._cancel_for_shutdown()
            if self._in_last_send:  # see `_cancel_app`
                await trio.sleep(PATIENCE)
                self._in_last_send = False
            self._cancel_app()
            if self._responded:
                return
            late = self._token.origin == _TIMER
            await self._sender.answer(HTTPStatus(504 if late else 503))
        finally:
            listener.close()
            self._answered.set()

    def _until_grace_ends(self) -> AbstractContextManager[trio.CancelScope | None]:
        if self._shutdown is None:
            return nullcontext()
        return self._shutdown.move_on_cancel(grace=self._grace)

    @enable_ki_protection
    def _on_alarm(self, _: object) -> Abort:
        # The deadline wakes the app and the supervisor together, in no fixed order.
        # Trio calls this before either runs, so the app finds the reason in its token.
        assert self._alarm is not None
        if trio.current_time() >= self._alarm.deadline:
            self._token._cancel("deadline", _TIMER)
        return Abort.SUCCEEDED
