"""Accounts for every value and planted error of a soak."""

import itertools
import logging

import trio

from trio_abandon import Rejected, TokenCancelled


class Planted(Exception):
    pass


class Ledger(logging.Handler):
    """Any thread or signal handler may use it: each step is one dict operation."""

    def __init__(self):
        super().__init__()
        self.numbers = itertools.count()
        self.values = {}
        self.errors = {}
        self.problems = []

    def value(self):
        number = next(self.numbers)
        self.values[number] = True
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

    def handle(self, record):
        self.see(record.exc_info[1] if record.exc_info else record.getMessage())
