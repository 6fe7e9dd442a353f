"""Accounts for every value and planted error of a soak."""

import itertools
import logging
import sys
import traceback

import trio

from trio_abandon import Rejected, TokenCancelled

from .processes import protected


class Planted(Exception):
    pass


@protected
class Ledger(logging.Handler):
    """Any thread or signal handler may use it: each step is one dict operation."""

    def __init__(self):
        super().__init__()
        self.numbers = itertools.count()
        self.values = {}
        self.errors = {}
        self.problems = []
        self.dropped = 0

    def value(self):
        number = next(self.numbers)
        self.values[number] = sys._getframe(1).f_code.co_name  # for the report
        return number

    def settle(self, value):
        if self.values.pop(value, None) is None:
            self.problems.append(f"value {value!r} had two owners")

    def error(self):
        number = next(self.numbers)
        self.errors[number] = True
        return Planted(number)

    def fail(self):
        raise self.error()

    def discard(self, value):
        self.settle(value)
        if value % 7 == 0:
            self.fail()

    def see(self, error):
        """Note an error that was raised or logged."""
        if isinstance(error, ExceptionGroup):
            for each in error.exceptions:
                self.see(each)
        elif isinstance(error, Planted):
            self.errors.pop(error.args[0], None)
        elif not isinstance(error, (Rejected, TokenCancelled, trio.TooSlowError)):
            self.problems.append(f"unexpected {error!r}")
        elif isinstance(error.__cause__, ExceptionGroup):
            self.see(error.__cause__)

    def see_interrupted(self, error):
        """Note an error that may hold a Ctrl-C, and tell whether it does."""
        if isinstance(error, BaseExceptionGroup):
            return any([self.see_interrupted(each) for each in error.exceptions])  # noqa: C419
        if not isinstance(error, KeyboardInterrupt):
            self.see(error)
            return False
        if isinstance(error.__context__, Exception):
            self.see(error.__context__)  # Python prints it with the interrupt
        return True

    def see_unraisable(self, args):
        """Note an error in a finalizer. Ctrl-C may land in any that is not ours."""
        frames = [frame for frame, _ in traceback.walk_tb(args.exc_traceback)]
        modules = [frame.f_globals["__name__"] for frame in frames]
        ours = any(module.startswith("trio_abandon") for module in modules)
        if args.exc_type is KeyboardInterrupt and not ours:
            self.dropped += 1
        else:
            self.problems.append(f"unraisable {args.exc_value!r} in {modules}")

    def handle(self, record):
        if record.exc_info:
            self.see(record.exc_info[1])
        elif record.levelno > logging.INFO:
            self.see(record.getMessage())
