"""Argument checks that fail at the call and name the argument.

A function of the wrong colour is the usual mistake: an async function where a sync one
is needed would return a coroutine that nobody awaits, and do nothing. The ``check_``
functions refuse those that show it, and the ``call_`` functions those that show it only
when called, as a ``lambda`` around one does.
"""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable, Coroutine
from types import (
    AsyncGeneratorType,
    BuiltinFunctionType,
    CoroutineType,
    FunctionType,
    GeneratorType,
    MethodType,
)
from typing import Any

from trio.lowlevel import in_trio_run, in_trio_task


def require_trio(what: str, *, task: bool = True) -> None:
    """Without ``task``, a callback of the loop that hosts a guest run will do."""
    is_in_trio = in_trio_task() if task else in_trio_run()
    if not is_in_trio:
        raise RuntimeError(
            f"{what} needs Trio running on this thread; it does not work under"
            " asyncio or in a worker thread"
        )


def check_type(name: str, value: object, expected: type) -> None:
    if not isinstance(value, expected):
        kind = expected.__name__
        article = "an" if kind[0] in "AEIOaeio" else "a"
        raise TypeError(f"{name} must be {article} {kind}, not {value!r}")


def check_number(name: str, value: object, *, positive: bool = False) -> None:
    """Accept a time, rate or amount: not negative and not NaN."""
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, not {value!r}")
    # NaN fails every comparison, so these ask for what is allowed.
    if positive and not value > 0:
        raise ValueError(f"{name} must be more than 0, not {value!r}")
    if not value >= 0:
        raise ValueError(f"{name} must be 0 or more, not {value!r}")
    if isinstance(value, int) and value > sys.float_info.max:
        raise ValueError(f"{name} is too large for a float: use math.inf")


def check_finite(name: str, value: float, *, positive: bool = False) -> None:
    check_number(name, value, positive=positive)
    if value == math.inf:
        raise ValueError(f"{name} must be finite, not {value!r}")


def check_count(name: str, value: object, *, allow_inf: bool = False) -> None:
    """Accept an integer of 1 or more."""
    if allow_inf and isinstance(value, float) and value == math.inf:
        return
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int, not {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be 1 or more, not {value!r}")


def check_callable(name: str, fn: object) -> None:
    if callable(fn):
        return
    if isinstance(fn, Coroutine):
        fn.close()  # or "never awaited" would follow this error
        raise TypeError(
            f"{name} must be a function, not the coroutine object {fn!r}:"
            " pass fn, not fn(...)"
        )
    raise TypeError(f"{name} must be a function, not {fn!r}")


def check_callables(name: str, fns: tuple[object, ...]) -> None:
    """Check them all, so that every coroutine object among them is closed."""
    for fn in fns:
        if not callable(fn):
            for other in fns:
                if isinstance(other, Coroutine):
                    other.close()
            check_callable(name, fn)


def check_sync_fn(name: str, fn: object) -> None:
    check_callable(name, fn)
    if _code_flags(fn) & inspect.CO_COROUTINE:
        raise _not_sync(name, fn)


def call_sync(name: str, fn: Callable[..., Any], *args: object) -> Any:
    """Call `fn`, and refuse what `check_sync_fn` cannot see: a hidden coroutine."""
    result = fn(*args)
    if isinstance(result, CoroutineType):
        result.close()
        raise _not_sync(name, fn)
    return result


def check_hook(name: str, fn: object, *, allow_async: bool = False) -> None:
    """Accept a function that does its work when called, as a generator's does not."""
    check_callable(name, fn)
    flags = _code_flags(fn)
    if flags & inspect.CO_COROUTINE and not allow_async:
        raise _not_sync(name, fn)
    if flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR):
        raise _never_runs(name, fn)


def call_hook(name: str, fn: Callable[..., Any], *args: object) -> Any:
    """Call a sync hook, and refuse a hidden coroutine or generator."""
    result = fn(*args)
    check_hook_result(name, fn, args, result)
    return result


def check_hook_result(
    name: str, fn: object, args: tuple[object, ...], result: object
) -> None:
    """Refuse what `check_hook` cannot see, such as a ``lambda`` around a generator.

    For a hook that may be async, call this only on a result that is not awaitable.
    """
    if type(result) is CoroutineType:
        result.close()
        raise _not_sync(name, fn)
    is_generator = type(result) in (GeneratorType, AsyncGeneratorType)
    # A hook that was given a generator may return that one.
    if is_generator and not any(result is arg for arg in args):
        raise _never_runs(name, fn)


def _code_flags(fn: object) -> int:
    """The flags of the code that a call runs.

    The tests in `inspect` do not see through an object's ``__call__``.
    """
    if type(fn) is FunctionType:
        return fn.__code__.co_flags
    if type(fn) is MethodType:
        return _code_flags(fn.__func__)
    if type(fn) is BuiltinFunctionType:
        return 0
    if isinstance(fn, functools.partial):
        return _code_flags(fn.func)
    try:
        if inspect.iscoroutinefunction(fn):  # such as Cython's, or an `AsyncMock`
            return inspect.CO_COROUTINE
    except Exception:  # an object's `__getattr__` may raise anything
        pass
    call = type(fn).__call__
    return call.__code__.co_flags if type(call) is FunctionType else 0


def _never_runs(name: str, fn: object) -> TypeError:
    return TypeError(
        f"{name} must be a plain function, but {name_of(fn)!r} is a generator function,"
        " whose body would never run"
    )


def _not_sync(name: str, fn: object) -> TypeError:
    return TypeError(f"{name} must be a sync function, but {name_of(fn)!r} is async")


def call_async(
    name: str, fn: Callable[..., object], args: tuple[object, ...]
) -> Coroutine[Any, Any, Any]:
    """Return the coroutine of ``fn(*args)``, not yet started.

    As in Trio, only the call can tell: a plain ``lambda`` may return a coroutine.
    """
    if not callable(fn):
        check_callable(name, fn)
    coro = fn(*args)
    if type(coro) is CoroutineType or isinstance(coro, Coroutine):
        return coro
    raise TypeError(
        f"{name} must be an async function, but {name_of(fn)!r} returned"
        f" {type(coro).__name__!r}, not a coroutine"
    )


def name_of(fn: object) -> str:
    """What errors and logs call a function of the user's."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    try:
        name = getattr(fn, "__qualname__", None)
    except Exception:  # this may be for the line that logs its error
        name = None
    return name if type(name) is str else type(fn).__qualname__
