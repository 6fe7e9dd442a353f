"""Errors and values whose special methods misbehave."""

from dataclasses import dataclass

from ..helpers import Problems


def refuse(*args):
    raise ZeroDivisionError("a special method was called")


class AnswersAnything(Exception):
    def __getattr__(self, name):
        return None


class AnswersWithItself(Exception):
    def __getattr__(self, name):
        return self


class Hostile(Exception):
    __getattr__ = __repr__ = __str__ = __eq__ = __bool__ = __hash__ = refuse


class EqualToAll(Exception):
    """Which also makes it unhashable."""

    def __eq__(self, other):
        return True


@dataclass(frozen=True)
class Frozen(Exception):
    pass


class TextForNotes(Exception):
    __notes__ = "not a list"


class HostileNotes(Exception):
    def __init__(self):
        self.__notes__ = [Hostile(), []]


class ReadOnlyNotes(Exception):
    __notes__ = property(lambda self: ("fixed",))


class BrokenNotes(Exception):
    __notes__ = property(refuse)


class FalseGroup(ExceptionGroup):
    def __new__(cls):
        return super().__new__(cls, "false", [Hostile()])

    def __init__(self):
        # With no `args`, the `repr` of a group crashes CPython 3.14.7.
        super().__init__(self.message, self.exceptions)

    def __len__(self):
        return 0


ODD_ERRORS = [
    Problems,
    AnswersAnything,
    AnswersWithItself,
    Hostile,
    EqualToAll,
    Frozen,
    TextForNotes,
    HostileNotes,
    ReadOnlyNotes,
    BrokenNotes,
    FalseGroup,
]


async def raised_by(async_fn, *args, **kwargs):
    """Like `pytest.raises`, which looks at the error more than these allow."""
    try:
        await async_fn(*args, **kwargs)
    except BaseException as error:
        return error
    raise AssertionError("nothing was raised")
