"""One request or WebSocket: what cancels it, and what its client then gets.

The app runs in the server's task. Beside it, in a nursery, a reader waits for the
client to disconnect and a timer waits for the next deadline. If the client is owed an
error, a third task sends it, so that it does not wait for the app to unwind.

Two things can be cancelled: the request's token, which only tells, and the handler.
The operator and the app itself cancel both. The client cancels the token, and the
handler only where nothing can be left half done.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Awaitable, Callable
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from functools import partial

import trio
from trio.lowlevel import (
    Abort,
    cancel_shielded_checkpoint,
    checkpoint,
    checkpoint_if_cancelled,
    current_trio_token,
    enable_ki_protection,
    in_trio_task,
    wait_task_rescheduled,
)

from .._cancel._latch import TrioListener
from .._cancel._token import CancelToken, cancel_reason, reason_text
from .._util._checks import check_number
from .._util._ctrl_c import await_interruptibly
from .._util._errors import raise_as_is
from ._load import Load
from ._messages import (
    CLIENT_CLOSED_REQUEST,
    App,
    HttpSender,
    Message,
    Receive,
    Receiver,
    Send,
    Sender,
    WebSocketSender,
    plain_error,
)
from ._server import PATIENCE, Server, identity

# The origins that we give a request's token. They say whose doing it was, also to a
# middleware further in, whose token inherits them.
_HANG_UP = "the client's hang-up"
_HEADER = "the client's deadline header"
_TIMEOUT = "CancelMiddleware's timeout"
_SERVER = "the ASGI server"

#: How much later than the client's own clock we may think that its deadline is. The
#: header's time is counted from when we get it, and the request was on its way before.
_TRANSIT_SECONDS, _TRANSIT_SHARE = 0.1, 0.25

_current: ContextVar[Request] = ContextVar("trio_abandon.asgi.current_request")


def current_token() -> CancelToken:
    """Return the token of the request or WebSocket that this task or thread serves.

    It works wherever the request's context variables reach: in its subtasks, in a
    sync endpoint and in ``to_thread`` workers. Cancelling it cancels the request.

    A hang-up cancels the token even where the handler runs on, as that of a POST does.
    Such a handler opts in for the part of its work that is safe to drop::

        with asgi.current_token().fail_on_cancel():
            answer = await ask_model(question)
        await save(answer)

    Anywhere else it raises `RuntimeError`.
    """
    return _current_request("current_token").token


def set_timeout(seconds: float | None) -> None:
    """Replace this request's ``timeout`` with ``seconds``, counted from now.

    When they have passed, the request is cancelled with the reason ``"deadline"``.
    ``None`` lifts the timeout, as an event stream needs::

        async def events(request):
            asgi.set_timeout(None)
            return StreamingResponse(updates(), media_type="text/event-stream")

    It works wherever `current_token` does, and for every `CancelMiddleware` that the
    request has passed through.

    The client's deadline header still counts. A request that has been cancelled stays
    so, and neither a WebSocket nor a complete response has a timeout to replace.
    """
    if seconds is None:
        seconds = math.inf
    check_number("seconds", seconds)
    _current_request("set_timeout").set_timeout(seconds)


def _current_request(function: str) -> Request:
    request = _current.get(None)
    if request is None:
        raise RuntimeError(
            f"asgi.{function}() works only in an HTTP request or WebSocket that"
            " CancelMiddleware is serving"
        )
    return request


@dataclass(frozen=True)
class Settings:
    """What the requests of one kind have in common. See `CancelMiddleware`."""

    app: App
    shutdown: CancelToken | None
    grace: float
    timeout: float
    methods: frozenset[str]
    error_app: Callable[[int], App]
    load: Load


class Request:
    """Serves one HTTP request or WebSocket, until its app has returned.

    A hang-up, an alarm or a token records what has happened, and then calls
    `_catch_up`, which works out from the whole state what has to follow.
    """

    token: CancelToken
    _nursery: trio.Nursery

    def __init__(
        self,
        settings: Settings,
        scope: Message,
        receive: Receive,
        send: Send,
        client_timeout: float,
    ) -> None:
        self._settings = settings
        self._scope = scope
        self._run = current_trio_token()
        self._server = server = Server(scope, send)
        self._receiver = Receiver(scope, receive, server)
        self._sender: Sender
        if scope["type"] == "http":
            self._sender = HttpSender(scope, send, self._receiver, server)
        else:
            self._sender = WebSocketSender(scope, send, self._receiver, server)

        # Follow a middleware further out, but not a request that merely made this one.
        self._outer: Request | None = None
        self._has_inner = False
        outer = _current.get(None)
        if outer is not None and identity(outer._scope) is identity(scope):
            self._outer = outer
            outer._has_inner = True
            self.token = CancelToken(outer.token)
        else:
            self.token = CancelToken()

        # Each of these three is infinite while it does not count.
        now = trio.current_time()
        self._deadline = now + settings.timeout
        self._client_deadline = now + client_timeout
        self._end_of_grace = math.inf
        self._transit = min(_TRANSIT_SECONDS, client_timeout * _TRANSIT_SHARE)

        self._client_may_cancel = scope.get("method") in settings.methods
        self._handler = trio.CancelScope()
        self._alarm = trio.CancelScope(shield=True)
        self._reading = trio.CancelScope(shield=True)
        self._is_waiting = False
        self._has_place = False
        self._is_counted = False
        self._hung_up = False
        self._app_has_disconnect = False
        self._drops_response = False
        #: Why the handler is cancelled, once it is.
        self._reason: str | None = None
        #: We have taken the response over from the app. It is set when we are done.
        self._answered: trio.Event | None = None
        #: What went wrong in our own tasks. It is raised once the app has returned.
        self._error: BaseException | None = None
        #: The app has returned, and nothing is left to cancel.
        self._is_over = False

    # Running the app

    @enable_ki_protection
    async def run(self) -> None:
        earlier = _current.set(self)
        self._context = copy_context()
        # Entered by hand, so that it never sees the app's error and cannot wrap it.
        manager = trio.open_nursery(strict_exception_groups=True)
        self._nursery = await manager.__aenter__()
        self._nursery.start_soon(self._read, name="CancelMiddleware reader")
        self._nursery.start_soon(self._keep_time, name="CancelMiddleware timer")
        listeners = [TrioListener(self.token._state, self._catch_up)]
        try:
            shutdown = self._settings.shutdown
            if shutdown is not None and shutdown.cancelled:
                self._stop(shutdown.reason, str(shutdown.origin))
                return
            if shutdown is not None:
                listeners.append(TrioListener(shutdown._state, self._begin_grace))
            with self._handler:
                await self._run_app()
        except BaseException as error:
            if not isinstance(error, Exception):  # the server's `Cancelled`, or Ctrl-C
                self._is_over = True
                self._cancel_token(cancel_reason(error) or "unspecified", _SERVER)
            raise
        finally:
            _current.reset(earlier)
            for listener in listeners:
                listener.close()
            try:
                await self._finish_response()
            finally:
                await self._stop_tasks(partial(manager.__aexit__, None, None, None))

    async def _run_app(self) -> None:
        # Let the timer start. If the app's first step blocked the loop past a deadline,
        # the app could otherwise wake from that before `_on_alarm` had told the token.
        await cancel_shielded_checkpoint()
        load = self._settings.load
        self._catch_up()
        must_wait = not load.enter_nowait(self)
        if must_wait and not await self._wait_for_place():
            self._receiver.drain()
            self._take_over(self._refuse, 503, True)
            return
        self._has_place = True
        try:
            if must_wait:
                # The client's deadline may have cancelled the wait just after the place
                # became ours. A write must not begin then, only to be cut.
                await checkpoint_if_cancelled()
            await await_interruptibly(
                self._settings.app, self._scope, self._receive, self._send
            )
        except BaseException as error:
            # With this token's `TokenCancelled`, a handler only stops as it was told.
            rest = self.token._without_own(error)
            if rest is error:
                raise
            if rest is not None:
                raise_as_is(rest)
        finally:
            self._leave_place()

    def _leave_place(self) -> None:
        if self._has_place:
            self._has_place = False
            self._settings.load.leave(self)

    async def _wait_for_place(self) -> bool:
        self._is_waiting = True
        try:
            self._catch_up()
            return await self._settings.load.wait_to_enter(self)
        finally:
            self._is_waiting = False

    async def _finish_response(self) -> None:
        """Leave no client waiting, or with a part that looks whole."""
        self._catch_up()
        self._is_over = True
        self._receiver.drain()
        sender, server = self._sender, self._server
        if sender.begun and not sender.ended:
            # Unless it stopped for our token, a middleware further out may have its own
            # way to end it, such as an error event.
            if server.is_next or self.token.cancelled:
                self._take_over(partial(sender.break_off, flush=True))
        elif self._hung_up and not sender.begun and server.is_behind_base_middleware:
            to_nobody = plain_error(CLIENT_CLOSED_REQUEST)
            self._take_over(partial(sender.refuse, to_nobody, retry=False))
        if self._answered is not None:
            try:
                await self._answered.wait()
            except trio.Cancelled:
                pass  # it must not replace an error of the app's, and will come again

    async def _stop_tasks(self, close_nursery: Callable[[], Awaitable[object]]) -> None:
        self._alarm.cancel()
        self._reading.cancel()
        if self._answered is not None:
            self._nursery.cancel_scope.cancel()
        try:
            await close_nursery()
        except BaseExceptionGroup as group:  # Ctrl-C
            self._error = group.exceptions[0]
        finally:
            self._receiver.close()
            del self._context  # it refers back to us: leave no cycle
        # Raised outside the `except`, it has the app's own error as its context.
        if self._error is not None:
            raise self._error

    @enable_ki_protection
    async def _receive(self) -> Message:
        """The app's ``receive``."""
        message = await self._receiver.receive()
        # A middleware further in only reads ahead. It says when its app gets this.
        if message["type"].endswith(".disconnect") and not self._has_inner:
            self._on_app_has_disconnect()
        return message

    def _on_app_has_disconnect(self) -> None:
        self._catch_up()
        self._app_has_disconnect = True
        self._follow_response()
        if self._outer is not None:
            self._outer._on_app_has_disconnect()

    @enable_ki_protection
    async def _send(self, message: Message) -> None:
        """The app's ``send``."""
        self._catch_up()
        if self._is_500_for_hang_up(message):
            self._drops_response = True
        if self._reason is not None or self._drops_response:
            # Starlette sends a 500 before it raises an error on, and a `Cancelled` here
            # would take that error's place.
            if isinstance(sys.exception(), Exception) and not message.get("more_body"):
                await cancel_shielded_checkpoint()
            else:
                await checkpoint()
            return
        self._sender.record(message)
        self._follow_response()
        if self._answered is not None:
            # The client has its 504, and the handler has run on. Its response goes
            # nowhere, so an endless one now needs to hear of the disconnect.
            self._receiver.hide_disconnect(not self._sender.begun)
            await checkpoint()
            return
        try:
            await self._sender.forward(message)
        finally:
            if self._sender.ended:
                self._catch_up()  # for what had to wait until the response was out

    def _is_500_for_hang_up(self, message: Message) -> bool:
        """Whether a framework takes a handler that stopped as told for one that failed.

        No client waits for that 500, but logs and traces further out would count it.
        """
        if not self._hung_up or message.get("status") != 500:
            return False
        error = sys.exception()
        return error is not None and self.token._without_own(error) is None

    def _is_left(self) -> bool:
        """Whether the app knows that nobody reads the response that it has begun.

        A framework then never sends the end, and goes straight on to its cleanup.
        """
        return self._sender.begun and self._app_has_disconnect

    def _follow_response(self) -> None:
        if self._sender.ended or self._is_left():
            # No timeout bounds what is left: a client that does not read, or a stuck
            # background task. A few of those would otherwise shut everyone out. And a
            # client that asks again at once must not find its own request in the way.
            self._leave_place()
        if self._sender.begun:
            self._client_deadline = math.inf
            if not self._timeout_counts():
                self._deadline = math.inf
            self._set_alarms()

    # What cancels a request

    @enable_ki_protection
    async def _read(self) -> None:
        with self._reading:  # shielded, since the app's cleanup may still receive
            await self._receiver.read_ahead(self._on_hang_up)

    def _on_hang_up(self) -> None:
        # Hypercorn reports a disconnect at the end of every response, ours included.
        if self._is_over or self._sender.complete or self._answered is not None:
            return
        self._hung_up = True
        # A service that passed its deadline on to us hangs up when that passes, which
        # is a moment before we would notice. The reason is the deadline all the same.
        now = trio.current_time()
        self._tell_token_of_deadline(now)
        if now >= self._client_deadline - self._transit:
            self._cancel_token("deadline", _HANG_UP)
        else:
            self._cancel_token("client-disconnected", _HANG_UP)
        self._catch_up()

    def _begin_grace(self) -> None:
        self._end_of_grace = trio.current_time() + self._settings.grace
        self._catch_up()

    def set_timeout(self, seconds: float) -> None:
        if in_trio_task() and current_trio_token() is self._run:
            self._replace_timeout(seconds)
            return
        try:
            self._run.run_sync_soon(self._replace_timeout, seconds)
        except trio.RunFinishedError:
            pass

    @enable_ki_protection
    def _replace_timeout(self, seconds: float) -> None:
        if self._outer is not None:
            self._outer._replace_timeout(seconds)
        self._catch_up()
        if self._reason is None and self._timeout_counts():
            self._deadline = trio.current_time() + seconds
            self._catch_up()

    def _timeout_counts(self) -> bool:
        is_done = self._sender.meets_deadline() or self._is_left()
        return not (is_done or self._must_not_be_cut())

    def _must_not_be_cut(self) -> bool:
        """Whether a response is under way, of which a part could pass for the whole."""
        sender = self._sender
        if self._answered is not None or not sender.begun:
            return False
        is_under_way = sender.in_last_send or not sender.ended
        return is_under_way and not sender.can_break_off()

    @enable_ki_protection
    async def _keep_time(self) -> None:
        while not self._is_over:
            with self._alarm:
                await wait_task_rescheduled(self._on_alarm)
            if not self._is_over:
                self._alarm = trio.CancelScope(shield=True)
                self._catch_up()

    @enable_ki_protection
    def _on_alarm(self, _: object) -> Abort:
        # A deadline wakes the app and the timer together, in no fixed order. Trio calls
        # this before either runs, so the app's cleanup finds the reason in its token.
        if not self._is_over:
            self._tell_token_of_deadline(trio.current_time())
        return Abort.SUCCEEDED

    def _tell_token_of_deadline(self, now: float) -> None:
        if self._client_deadline <= min(now, self._deadline):
            self.token._cancel("deadline", _HEADER)
        elif self._deadline <= now:
            self.token._cancel("deadline", _TIMEOUT)

    def _set_alarms(self) -> None:
        # The handler's scope has a real deadline, for `to_thread.time_remaining()` and
        # a transport's `timeout_header` to see.
        deadline = self._deadline
        if self._client_may_cancel:
            deadline = min(deadline, self._client_deadline)
        if self._handler.deadline != deadline:
            self._handler.deadline = deadline
        alarm = min(self._deadline, self._client_deadline)
        if self._end_of_grace < alarm and not self._must_not_be_cut():
            alarm = self._end_of_grace
        if self._alarm.deadline != alarm:
            self._alarm.deadline = alarm

    # What follows from that

    @enable_ki_protection
    def _catch_up(self) -> None:
        """Act on all that has happened by now. It is harmless to call this again.

        The timer and the token's listener can each be a turn of the loop behind the
        app, so we also call this before the app sends anything, and when it returns.
        """
        if self._is_over:
            return
        if self._reason is not None:
            if not self._sender.in_last_send:  # see `_stop`
                self._handler.cancel(self._reason)
            return
        now = trio.current_time()
        self._tell_token_of_deadline(now)
        if self.token.cancelled:
            self._count()
            self._client_deadline = math.inf
            if self.token.origin in (_HANG_UP, _HEADER):
                self._client_gave_up()
            else:
                self._stop(self.token.reason, str(self.token.origin))
        # The token keeps its first reason, but a handler that ran on is stopped now.
        if now >= self._deadline:
            self._stop("deadline", _TIMEOUT)
        shutdown = self._settings.shutdown
        if shutdown is not None and now >= self._end_of_grace:
            self._stop(shutdown.reason, str(shutdown.origin))
        self._set_alarms()

    def _client_gave_up(self) -> None:
        origin = str(self.token.origin)
        if origin == _HANG_UP:
            self._hung_up = True
        if self._sender.begun:
            return
        if self._client_may_cancel or (origin == _HEADER and self._is_waiting):
            self._stop(self.token.reason, origin)
        elif origin == _HEADER and self._answered is None:
            # Our 504 will make the server report a disconnect, on which Quart would
            # cancel the handler that has to run on.
            self._receiver.hide_disconnect(True)
            self._take_over(self._refuse, 504, False)

    def _stop(self, reason: object, origin: str) -> None:
        """Cancel the token and the handler, and see that the client hears of it."""
        if self._reason is not None or self._must_not_be_cut():
            return
        self._reason = reason_text(reason)
        self._deadline = self._client_deadline = self._end_of_grace = math.inf
        self._cancel_token(reason, origin)
        if self._sender.in_last_send:
            # Cancelled there, Hypercorn drops the response's end and keeps the
            # connection open. So the send gets a moment, and the app is cancelled next.
            self._take_over(self._cut_last_send)
            return
        self._handler.cancel(self._reason)
        self._receiver.handler_cancelled()
        if not self._sender.begun:
            if not self._hung_up:
                status = 504 if origin in (_HEADER, _TIMEOUT) else 503
                self._take_over(self._refuse, status, False)
        elif not self._sender.ended:
            self._take_over(partial(self._sender.break_off, flush=False))

    def _cancel_token(self, reason: object, origin: str) -> None:
        self.token._cancel(reason, origin)
        self._count()

    def _count(self) -> None:
        if not self._is_counted:
            self._is_counted = True
            self._settings.load.count_cancelled(reason_text(self.token.reason))

    # Answering in the app's place

    def _take_over(self, answer: Callable[..., Awaitable[None]], *args: object) -> None:
        """Start the task that ends the response, unless there is one already."""
        if self._answered is None:
            self._answered = trio.Event()
            # Our caller may be any task, and `error_app` is owed the request's context.
            start = partial(self._nursery.start_soon, name="CancelMiddleware answer")
            self._context.run(start, self._answer, partial(answer, *args))

    @enable_ki_protection
    async def _answer(self, answer: Callable[[], Awaitable[None]]) -> None:
        assert self._answered is not None
        try:
            await self._sender.wait_for_heads()
            await answer()
        except OSError:
            pass  # how a server says that the client has left
        except trio.Cancelled:
            pass  # by the server. The app gets its own, or has ended with an error.
        except Exception as error:
            self._error = error  # raised here, it would cancel the handler
        finally:
            self._answered.set()

    async def _refuse(self, status: int, retry: bool) -> None:
        await self._sender.refuse(self._settings.error_app(status), retry=retry)

    async def _cut_last_send(self) -> None:
        with trio.move_on_after(PATIENCE):
            await self._sender.wait_for_last_send()
            return
        self._handler.cancel(self._reason)
        await self._sender.break_off(flush=False)
