"""Argument checks that fail at the call and name the argument."""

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

from ._errors import safe_getattr, safe_repr


def require_trio(what: str, *, task: bool = True) -> None:
    """Without `task`, a callback of the loop that hosts a guest run will do."""
    if not (in_trio_task() if task else in_trio_run()):
        raise RuntimeError(
            f"{what} needs Trio running on this thread; it does not work under"
            " asyncio or in a worker thread"
        )


def check_type(name: str, value: object, expected: type) -> None:
    if not isinstance(value, expected):
        kind = expected.__name__
        article = "an" if kind[0] in "AEIOaeio" else "a"
        raise TypeError(f"{name} must be {article} {kind}, not {safe_repr(value)}")


def check_number(name: str, value: object, *, positive: bool = False) -> None:
    """Accept a time, rate or amount: not negative and not NaN."""
    if (type(value) is int or type(value) is float) and 0 < value < 1e300:
        return  # nearly always; the checks below are 4% of an idle `RateLimiter`
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, not {safe_repr(value)}")
    if not (value > 0 if positive else value >= 0):
        bound = "more than 0" if positive else "0 or more"
        raise ValueError(f"{name} must be {bound}, not {safe_repr(value)}")
    if isinstance(value, int) and value > sys.float_info.max:
        raise ValueError(f"{name} is too large for a float: use math.inf")


def check_finite(name: str, value: float, *, positive: bool = False) -> None:
    check_number(name, value, positive=positive)
    if value == math.inf:
        raise ValueError(f"{name} must be finite, not {safe_repr(value)}")


def check_count(name: str, value: object, *, allow_inf: bool = False) -> None:
    """Accept an integer of 1 or more."""
    if allow_inf and isinstance(value, float) and value == math.inf:
        return
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int, not {safe_repr(value)}")
    if value < 1:
        raise ValueError(f"{name} must be 1 or more, not {safe_repr(value)}")


def check_callable(name: str, fn: object) -> None:
    if callable(fn):
        return
    if isinstance(fn, Coroutine):
        fn.close()  # or "never awaited" would follow this error
        raise TypeError(
            f"{name} must be a function, not the coroutine object {safe_repr(fn)}:"
            " pass fn, not fn(...)"
        )
    raise TypeError(f"{name} must be a function, not {safe_repr(fn)}")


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
    kind = type(result)
    if type(result) is CoroutineType:
        result.close()
        raise _not_sync(name, fn)
    if (kind is GeneratorType or kind is AsyncGeneratorType) and not any(
        result is arg for arg in args
    ):
        raise _never_runs(name, fn)


def _code_flags(fn: object) -> int:
    """The flags of the code that a call runs. `inspect` would add 3% to `run_sync`."""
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
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = safe_getattr(fn, "__qualname__")
    return name if type(name) is str else type(fn).__qualname__
