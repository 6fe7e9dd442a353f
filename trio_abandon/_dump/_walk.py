"""Walks Trio's task tree and the registry of worker threads."""

from __future__ import annotations

import math
import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress
from types import FrameType

import trio
from trio.lowlevel import Task, current_root_task, in_trio_run

from .._cancel._token import reason_text
from .._scope._open_scope import describe_scope, is_subtask
from .._util._frames import Frame, copy_frame
from ..to_thread._calls import _registry
from ..to_thread._calls._call import Call
from ._node import DumpNode


def dump() -> DumpNode:
    """Take a snapshot of the scopes, subtasks, nurseries, tasks and worker threads.

    It shows where each one waits, so it tells why a service is stuck::

        print(dump().format(brief=True))

    ``.format()`` of the result is for people, and ``.to_json()`` for tools. It covers
    the Trio run on this thread, if any, and every `to_thread` call in the process,
    abandoned ones too. It is not a checkpoint and changes nothing.
    """
    threads: dict[object, list[DumpNode]] = {}
    thread_frames = sys._current_frames()
    for call in _registry.snapshot():
        frame = thread_frames.get(call.thread_id())
        threads.setdefault(call.task, []).append(_thread_node(call, frame))
    del thread_frames  # it holds this function's own frame, which would be a cycle

    root = DumpNode("process", None, "running")
    todo = [(task, root) for task in _by_name(_top_tasks())]
    for task, parent in todo:  # a queue: the loop appends each task's children
        node = _task_node(task)
        parent.children.append(node)
        for nursery in _nurseries(task):
            group = _nursery_node(nursery)
            node.children.append(group)
            todo += [(child, group) for child in _by_name(nursery.child_tasks)]
        node.children.extend(threads.pop(task, ()))
    for nodes in threads.values():
        root.children.extend(nodes)
    return root


def _top_tasks() -> list[Task]:
    """The main task and the system tasks, without Trio's own two."""
    init = current_root_task() if in_trio_run() else None
    if init is None:
        return []
    return [task for nursery in _nurseries(init)[1:] for task in nursery.child_tasks]


def _nurseries(task: Task) -> list[trio.Nursery]:
    # In a signal handler, we may have interrupted Trio as it builds a nursery. The
    # task lists that one already, but it has no attributes yet.
    return [each for each in task.child_nurseries if hasattr(each, "child_tasks")]


def _by_name(tasks: Iterable[Task]) -> list[Task]:
    return sorted(tasks, key=lambda task: reason_text(task.name))


def _task_node(task: Task) -> DumpNode:
    if task.coro.cr_running:
        stack, state = _own_stack(task), "running"
    elif task.coro.cr_frame is None:
        # It has just ended, and Trio 0.31 cannot walk such a task.
        stack, state = [], "running"
    else:
        stack, state = _awaited_stack(task), "waiting"
    kind = "subtask" if is_subtask(task) else "task"
    return DumpNode(kind, reason_text(task.name), state, stack=stack)


def _own_stack(task: Task) -> list[Frame]:
    """The stack of the task that called `dump`, which awaits nothing."""
    stack = []
    for pair in traceback.walk_stack(sys._getframe(1)):
        stack.append(copy_frame(*pair))
        if pair[0] is task.coro.cr_frame:
            break
    return stack[::-1]


def _awaited_stack(task: Task) -> list[Frame]:
    # Trio follows attributes from each awaited object to the next. An awaitable of the
    # user's may answer those with anything, or raise: the stack then ends there.
    pairs = []
    with suppress(Exception):
        for pair in task.iter_await_frames():
            if type(pair[0]) is not FrameType:
                break
            pairs.append(pair)
    return [copy_frame(*pair) for pair in pairs]


def _nursery_node(nursery: trio.Nursery) -> DumpNode:
    left = nursery.cancel_scope.deadline - trio.current_time()
    deadline = max(0.0, left) if left < math.inf else None
    # Past the deadline, asking `cancel_called` would do the cancelling.
    cancelled = left <= 0 or nursery.cancel_scope.cancel_called
    state = "cancelled" if cancelled else "running"
    scope = describe_scope(nursery)
    if scope is None:
        return DumpNode("nursery", None, state, deadline)
    reason = scope.reason
    if reason is None and left <= 0:
        reason = "timeout"  # which the scope has yet to notice
    return DumpNode("scope", _text(scope.name), state, deadline, _text(reason))


def _thread_node(call: Call, frame: FrameType | None) -> DumpNode:
    deadline = None
    if call.deadline is not None and not call.abandoned:
        now, when = call.deadline
        deadline = max(0.0, when - now())
    pairs = [] if frame is None else traceback.walk_stack(frame)
    stack = [copy_frame(*pair) for pair in pairs][::-1]
    return DumpNode(
        "thread", _text(call.name), call.status(), deadline, _text(call.reason), stack
    )


def _text(value: object) -> str | None:
    """Plain text for a name or reason, whose own methods may do anything."""
    return None if value is None else reason_text(value)
