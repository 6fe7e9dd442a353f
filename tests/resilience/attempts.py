"""Scripted attempts that record when they start."""

from dataclasses import dataclass

import trio
import trio.testing

from ..helpers import Problems


@dataclass(frozen=True)
class Frozen(Exception):
    pass


class Hostile(Exception):
    def _refuse(self, *_):
        raise RuntimeError("do not ask")

    __eq__ = __bool__ = __repr__ = __str__ = _refuse


class AnswersAnything(Exception):
    def __getattr__(self, name):
        return self


class AnswersNothing(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


UNUSUAL_ERRORS = [Problems, Frozen, Hostile, AnswersAnything, AnswersNothing]


def run_virtual(async_fn, *args):
    return trio.run(async_fn, *args, clock=trio.testing.MockClock(autojump_threshold=0))


class Script:
    """`script(1, "a")` is an attempt that gives "a" after 1 s; an error is raised."""

    def __init__(self):
        self.zero = trio.current_time()
        self.starts = []

    @property
    def now(self):
        return trio.current_time() - self.zero

    def __call__(self, seconds, result=None):
        async def attempt():
            await trio.sleep(seconds)
            if isinstance(result, BaseException):
                raise result
            return result

        def start():
            self.starts.append(self.now)
            return attempt()

        return start
