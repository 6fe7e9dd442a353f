"""`Trial`, and the block and the token through which a run is interrupted."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from types import FrameType, TracebackType
from typing import final

import trio
from trio.lowlevel import Task, current_task, in_trio_run, in_trio_task

from ..._cancel._token import CancelToken
from ..._util._errors import safe_repr
from ..._util._frames import Frame, copy_frame, is_own
from .._stacks import (
    Stack,
    current_stack,
    frames_of,
    is_hidden,
    is_trusted,
    stack_of,
    task_stack,
    thread_frames,
)
from ._choices import Choices, Deviation, Event, Kind, Point
from ._swallowing import REASON, SwallowAnalysis, Tracer
from ._trio_internals import CtrlC


@final
class Trial:
    """What a scenario is called with, and what the ``trial`` fixture gives.

    The sweep cancels only what the scenario offers it: the `cancellable` block and the
    `token`. The sweep's `trio.Cancelled` ends at that block, so the assertions after it
    run either way. None of the methods is a checkpoint.
    """

    def __init__(self, target: Target) -> None:
        self._target = target

    def cancellable(self) -> AbstractContextManager[trio.CancelScope, bool]:
        """Mark the block that the sweep cancels. Use it once in a scenario.

        It yields its `trio.CancelScope`, whose ``cancelled_caught`` says afterwards
        whether the block was cut short::

            with trial.cancellable() as block:
                await pool.query("select 1")
            assert pool.is_whole()
        """
        return self._target

    def token(self) -> CancelToken:
        """Return a token that the sweep cancels at each point, in runs of their own.

        It is for code that is stopped through a `~trio_abandon.CancelToken`::

            with contextlib.suppress(TokenCancelled):
                await download(url, token=trial.token())
            assert not os.path.exists("download.part")

        Every call in one run returns the same token. Its points go from the first call
        to the end of the scenario, which then needs no `cancellable` block.
        """
        return self._target.get_token()

    def maybe_fail(self, error: BaseException | type[BaseException]) -> None:
        """Do nothing, except in runs of their own, where this call raises ``error``.

        It is for a test's fakes, on any thread. The scenario must catch the error if
        it expects that to come out. A call that is made only after another deviation,
        such as one in the cleanup after a cancellation, raises only with ``depth=2``.
        """
        __tracebackhide__ = True
        error_type = error if isinstance(error, type) else type(error)
        if not issubclass(error_type, BaseException):
            raise TypeError(f"error must be an exception, not {safe_repr(error)}")
        if self._target.should_fail(error_type, sys._getframe(1)):
            raise error


class Target:
    """What the scenario of one run has offered to the sweep, and what became of it.

    It is the context manager of ``with trial.cancellable():`` as well.
    `before_interrupt` is called just before the block or the token is cancelled.
    """

    def __init__(self, choices: Choices, before_interrupt: Callable[[], None]) -> None:
        self.entered: bool = False
        #: The task that is in the ``with``, for as long as it is.
        self.host: Task | None = None
        self.token: CancelToken | None = None
        self.cancelled: bool = False
        self.cancelled_at: float = 0.0
        #: The `id` of the task that was at the point of the cancellation.
        self.cancelled_beside: int = 0
        #: Virtual seconds for which the loop has stalled since the cancellation.
        self.stalled: float = 0.0
        #: Virtual seconds from the cancellation to the exit, but for those.
        self.delay: float = 0.0
        self.analysis: SwallowAnalysis | None = None
        #: The await at which the latest Ctrl-C was raised.
        self.interrupted_at: Stack = []
        #: The lines that call `maybe_fail`, and whether each raised.
        self.failures: dict[Frame, bool] = {}
        #: The timeouts that the user's code set in the block, and whether each fired.
        self.timeouts: dict[Frame, bool] = {}
        #: The cancel scope of the block, and the task that entered it.
        self.scope: trio.CancelScope = trio.CancelScope()
        self.entered_by: Task | None = None
        #: The number of each of the scenario's tasks, by its `id`.
        self.numbers: dict[int, int] = {}

        self._choices = choices
        self._before_interrupt = before_interrupt
        self._tracer: Tracer | None = None
        self._ctrl_c: CtrlC | None = None
        self._awaits_ctrl_c = False
        self._failure_calls = itertools.count()
        self._timeout_places: dict[trio.CancelScope, Frame] = {}

    # The block.

    def __enter__(self) -> trio.CancelScope:
        if self.entered:
            raise RuntimeError("a scenario may enter trial.cancellable() only once")
        self.scope.__enter__()
        self.entered = True
        self.host = self.entered_by = current_task()
        self._outer_nurseries = self.host.child_nurseries
        # Stalls were on offer so far only in case the scenario had no block.
        later = self._choices.later
        later[:] = [choice for choice in later if choice.kind != "stall"]
        self.at_point_of_block((), "on entry", None)
        return self.scope

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        tb: TracebackType | None,
    ) -> bool:
        self.host = None
        if self._ctrl_c is not None:
            self._ctrl_c.withdraw()
        if self.cancelled:
            self.delay = self.time_since_cancel()
            self.stop_tracing()
        return self.scope.__exit__(exc_type, exc, tb)

    def contains(self, task: Task) -> bool:
        while task is not self.host:
            nursery = task.parent_nursery
            if self.host is None or nursery is None or nursery in self._outer_nurseries:
                return False
            task = nursery.parent_task
        return True

    def at_point_of_block(self, point: Point, moment: str, task: Task | None) -> None:
        """Come to the choices of a cancellation and of Ctrl-C.

        `task` is the one that `moment` speaks of, or None for the code that called.
        """
        choose = self._choices.choose
        if not self.cancelled and choose("cancel", point) is not None:
            self._before_interrupt()
            self._tell("cancel", point, f"the block was cancelled {moment}", task)
            self.cancelled = True
            self.cancelled_at = trio.current_time()
            self.cancelled_beside = id(task)
            self.scope.cancel(REASON)
            self._tracer = Tracer()
        if not self._awaits_ctrl_c and choose("ctrl-c", point) is not None:
            assert self.host is not None
            self._before_interrupt()
            self._tell("ctrl-c", point, f"Ctrl-C came {moment}", task)
            self._ctrl_c = self._ctrl_c or CtrlC(self.host)
            self._ctrl_c.press()
            self._awaits_ctrl_c = True
            self.follow_ctrl_c()

    def follow_ctrl_c(self) -> None:
        """Call it after each step of the host, to see where a Ctrl-C is raised."""
        if self._awaits_ctrl_c:
            assert self._ctrl_c is not None and self.host is not None
            if not self._ctrl_c.is_pending():
                self._awaits_ctrl_c = False
                self.interrupted_at = task_stack(self.host)

    def had_ctrl_c(self) -> bool:
        return self._ctrl_c is not None

    def time_since_cancel(self) -> float:
        """A stall is the sweep's doing, so the block is not late by that time."""
        return trio.current_time() - self.cancelled_at - self.stalled

    def stop_tracing(self) -> SwallowAnalysis | None:
        tracer, self._tracer = self._tracer, None
        if tracer is not None:
            self.analysis = SwallowAnalysis(tracer.stop(), finished=self.host is None)
        return self.analysis

    def waiting_at(self, tasks: Iterable[Task]) -> list[Stack]:
        """Where the block's tasks are, or all of them once it has exited."""
        tasks = list(tasks)
        if self.host is not None:
            tasks = [task for task in tasks if self.contains(task)]
            tasks.reverse()  # a child first, as its parent may only be waiting for it
        stacks = []
        for task in tasks:
            if (stack := task_stack(task)) and stack not in stacks:
                stacks.append(stack)
        return stacks

    # The token.

    def get_token(self) -> CancelToken:
        if self.token is None:
            self.token = CancelToken()
            self.at_point_of_token((), "before it was used", None)
        return self.token

    def at_point_of_token(self, point: Point, moment: str, task: Task | None) -> None:
        token = self.token
        if token is None or token.cancelled:
            return
        if self._choices.choose("token", point) is not None:
            if task is not None:
                self._before_interrupt()
            self._tell("token", point, f"the token was cancelled {moment}", task)
            _cancel_as_a_task_would(token)

    # Errors and timeouts.

    def should_fail(self, error_type: type[BaseException], caller: FrameType) -> bool:
        point = (next(self._failure_calls),)
        place = copy_frame(caller, caller.f_lineno)
        if self._choices.choose("fail", point) is None:
            self.failures.setdefault(place, False)
            return False
        self.failures[place] = True
        words = f"trial.maybe_fail() raised {error_type.__name__}"
        self._tell("fail", point, words, None)
        return True

    def on_timeout_set(self, scope: trio.CancelScope, frame: FrameType) -> None:
        """Note a deadline that a ``with`` or an assignment of the user's has set.

        One that a library sets for itself, deep within a call, is not theirs to test.
        """
        if self.host is None or not in_trio_task() or not self.contains(current_task()):
            return
        while (caller := frame.f_back) is not None:
            if not is_hidden(caller):
                place = copy_frame(caller, caller.f_lineno)
                if is_own(place):
                    if _sets_a_timeout(frame):
                        place = self._timeout_places.setdefault(scope, place)
                        self.timeouts.setdefault(place, False)
                    return
            frame = caller

    def on_timeout_fired(self, scope: trio.CancelScope) -> None:
        if scope in self._timeout_places:
            self.timeouts[self._timeout_places[scope]] = True

    # The story.

    def _tell(self, kind: Kind, point: Point, words: str, task: Task | None) -> None:
        time = trio.current_time() if in_trio_run() else None
        actor = self.current_actor() if task is None else self.actor_of(task)
        self._choices.tell(Event(Deviation(kind, point), time, words, [actor]))

    def actor_of(self, task: Task) -> tuple[str, Stack]:
        """A caption for `task`, and where it waits."""
        return self._caption(task, frames_of(task)), task_stack(task)

    def current_actor(self) -> tuple[str, Stack]:
        if in_trio_task():
            frames = stack_of(thread_frames(sys._getframe()))
            return self._caption(current_task(), frames), current_stack()
        return "code outside any task", current_stack()

    def _caption(self, task: Task, frames: Stack) -> str:
        number = self.numbers.get(id(task))
        if number is None:
            return "a system task"
        # Trio's default name is a dotted one, and often that of a wrapper, which would
        # be the same for all. The first function of the user's says more.
        name = task.name
        own = [place.function for place in frames if is_own(place)]
        if own and "." in name:
            name = own[0]
        # An address would make two reports of one bug differ.
        name = name.partition(" at 0x")[0].rpartition("<locals>.")[2]
        return f"task {number} ({name})"


def _sets_a_timeout(callee: FrameType) -> bool:
    name = callee.f_code.co_name
    if name == "__aenter__":
        return is_trusted(callee)
    return name in ("__enter__", "deadline", "relative_deadline")


@trio.lowlevel.disable_ki_protection
def _cancel_as_a_task_would(token: CancelToken) -> None:
    # We are called from Trio's loop, which is protected from Ctrl-C. A token takes that
    # for a signal handler, and would cancel its scopes only some steps later.
    token.cancel(REASON)
