"""Walks Trio's task tree and the registry of worker threads."""

from __future__ import annotations

import math
import sys
import traceback
from collections.abc import Iterable
from types import FrameType

import trio
from trio.lowlevel import Task, current_root_task, in_trio_run

from .._cancel._cancellation import reason_text
from .._scope._open_scope import open_scopes
from .._scope._scope import Scope
from ..to_thread._calls import _registry
from ..to_thread._calls._call import Call
from ._node import DumpNode, Frame


def dump() -> DumpNode:
    """Take a snapshot of the scopes, subtasks, nurseries, tasks and worker threads.

    ``str()`` of the result is for people, and ``.to_json()`` for tools. It covers the
    Trio run on this thread, if any, and every `to_thread` call in the process,
    abandoned ones too. It is not a checkpoint and changes nothing.
    """
    threads: dict[object, list[DumpNode]] = {}
    thread_frames = sys._current_frames()
    for call in _registry.snapshot():
        frame = thread_frames.get(call.thread_id())
        threads.setdefault(call.task, []).append(_thread_node(call, frame))
    del thread_frames  # it holds this frame: leave no cycle

    root = DumpNode("process", None, "running")
    todo = [(task, root) for task in _by_name(_top_tasks())]
    for task, parent in todo:  # which grows as we go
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
    """Leave out one that a signal handler has caught Trio building."""
    return [each for each in task.child_nurseries if hasattr(each, "child_tasks")]


def _by_name(tasks: Iterable[Task]) -> list[Task]:
    return sorted(tasks, key=lambda task: task.name)


def _task_node(task: Task) -> DumpNode:
    top = task.coro.cr_frame
    forked = top is not None and top.f_code is Scope._run.__code__
    if task.coro.cr_running:
        # It is the task that we run in, and awaits nothing.
        frames = []
        for frame, line in traceback.walk_stack(sys._getframe()):
            frames.append((frame, line))
            if frame is top:
                break
        stack, state = _frames(reversed(frames)), "running"
        frames.clear()  # it holds this frame: leave no cycle
    elif top is None:  # it has just ended, and Trio 0.31 cannot walk such a task
        stack, state = [], "running"
    else:
        stack, state = _frames(task.iter_await_frames()), "waiting"
    return DumpNode("subtask" if forked else "task", task.name, state, stack=stack)


def _nursery_node(nursery: trio.Nursery) -> DumpNode:
    left = nursery.cancel_scope.deadline - trio.current_time()
    deadline = max(0.0, left) if left < math.inf else None
    # Past the deadline, asking `cancel_called` would do the cancelling.
    cancelled = left <= 0 or nursery.cancel_scope.cancel_called
    state = "cancelled" if cancelled else "running"
    scope = open_scopes.get(nursery)
    if scope is None:
        return DumpNode("nursery", None, state, deadline)
    reason = "timeout" if scope._reason is None and left <= 0 else scope._reason
    return DumpNode("scope", scope._name, state, deadline, _text(reason))


def _thread_node(call: Call, frame: FrameType | None) -> DumpNode:
    deadline = None
    if call.deadline is not None and not call.abandoned:
        now, when = call.deadline
        deadline = max(0.0, when - now())
    stack = [] if frame is None else _frames(traceback.walk_stack(frame))[::-1]
    return DumpNode(
        "thread", call.name, call.status(), deadline, _text(call.reason), stack
    )


def _frames(pairs: Iterable[tuple[FrameType, int | None]]) -> list[Frame]:
    return [
        Frame(
            frame.f_code.co_filename,
            line or frame.f_code.co_firstlineno,
            frame.f_code.co_name,
            str(frame.f_globals.get("__name__")),
        )
        for frame, line in pairs
    ]


def _text(reason: object) -> str | None:
    return None if reason is None else reason_text(reason)
