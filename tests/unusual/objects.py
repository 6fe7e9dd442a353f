"""Errors, values and functions with a random mix of awkward traits."""

import logging


class Trap(Exception):
    """What an awkward method raises. It must never come out of the library."""


def trap(*args):
    raise Trap


def refuse_change(self, name, value):
    # Python's `contextlib` sets these on any error that passes through it.
    if name not in ("__traceback__", "__context__", "__cause__"):
        raise Trap
    object.__setattr__(self, name, value)


TRAITS = [
    {"__len__": lambda self: 0},
    {"__bool__": lambda self: False},
    {"__getattr__": lambda self, name: None},
    {"__getattr__": lambda self, name: self},
    {"__getattr__": trap},
    {"__repr__": trap},
    {"__str__": trap},
    {"__eq__": trap, "__hash__": None},
    {"__eq__": lambda self, other: True, "__hash__": lambda self: 0},
    {"__hash__": None},
    {"__setattr__": refuse_change},
]


def unusual(rng, base, **members):
    for trait in rng.sample(TRAITS, rng.randint(1, 3)):
        members.update(trait)
    return type("Unusual", (base,), members)()


def unusual_function(rng, fn):
    return unusual(rng, object, __call__=lambda self, *args: fn(*args))


def holds(error, wanted):
    """Whether `wanted` is `error`, one of its members or its cause."""
    if error is None or error is wanted:
        return error is wanted
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return any(holds(each, wanted) for each in [*members, error.__cause__])


class Log(logging.Handler):
    """Formats each record as a real handler would, and keeps the errors."""

    def __init__(self):
        super().__init__()
        self.errors = []
        self.unprintable = []

    def emit(self, record):
        try:
            self.format(record)
        except Exception:
            self.unprintable.append(record.msg)
        if record.exc_info:
            self.errors.append(record.exc_info[1])
