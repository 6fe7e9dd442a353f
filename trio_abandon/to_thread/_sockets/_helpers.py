"""The threads that work for a worker, and so are no bystanders on its sockets."""

from __future__ import annotations

import itertools
import threading
from concurrent.futures import Future
from types import FrameType
from typing import Any

from ._audit import SEES_THREAD_STARTS, Worker
from ._frames import stack
from ._made import made_by
from ._references import module_of, named_globals, reach, variables

_WAITING_MODULES = ("threading", "queue", "concurrent.futures._base")


def helpers_of(
    worker: Worker, frames: dict[int, FrameType]
) -> tuple[set[int], set[int]]:
    """The worker's helpers, and those of them that it is waiting for.

    A helper is a thread that the call started, or an executor's thread that runs a job
    whose future the call holds. Who started an executor's thread says nothing: it goes
    on to other callers' jobs.
    """
    frame = frames[worker.thread]
    if not SEES_THREAD_STARTS:
        _adopt_threads(worker, frames)
    waited_on = _waited_on(frame)
    joined = {each.ident for each in _of_type(threading.Thread, waited_on)}
    futures = set(map(id, _of_type(Future, reach(variables([frame])) | waited_on)))
    started, helpers, awaited = worker.own_threads() - {worker.thread}, set(), set()
    for thread in frames.keys() if futures else frames.keys() & started:
        theirs = [frames[thread]]
        if (job := _job(frames[thread])) is not None:
            if id(job) in futures or (thread in started and thread in joined):
                awaited.add(thread)
        elif thread in started:
            helpers.add(thread)
            leads_to = reach([*variables(theirs), *named_globals(theirs)])
            if thread in joined or leads_to.keys() & waited_on:
                awaited.add(thread)
    return helpers | awaited, awaited


def _adopt_threads(worker: Worker, frames: dict[int, FrameType]) -> None:
    """Guess which it started: those that it holds, and those that hold what it made."""
    ours = [frames[worker.thread]]
    held, made = reach(variables(ours), containers=True), made_by(ours)
    for thread in threading.enumerate():
        theirs = [frames[thread.ident]] if made and thread.ident in frames else []
        if id(thread) in held or made.keys() & map(id, variables(theirs)):
            worker.adopt(thread)


def _waited_on(frame: FrameType) -> dict[int, object]:
    """The thread, event, queue or futures in whose wait this stack is."""
    found: list[object] = []
    waits = itertools.takewhile(
        lambda f: module_of(f) in _WAITING_MODULES, stack(frame)
    )
    for each in waits:
        names = each.f_locals
        found.append(names.get("self"))
        # `wait`, `as_completed` and `map` of `concurrent.futures` call them `fs`.
        found += _of_type(Future, reach([names.get("fs")], containers=True))
    return {id(each): each for each in found if each is not None}


def _job(frame: FrameType) -> object:
    """The future that this stack is working on, if it is a `ThreadPoolExecutor`'s."""
    for each in stack(frame):
        is_executors = module_of(each) == "concurrent.futures.thread"
        if is_executors and (job := each.f_locals.get("work_item")):
            return job.future
    return None


def _of_type(kind: type, objects: dict[int, object]) -> list[Any]:
    return [each for each in objects.values() if issubclass(type(each), kind)]
