"""Pins the public names and signatures.

A release may add lines, or optional arguments to one, and may change nothing else.
``python -m tests.test_public_api`` prints today's list.
"""

import enum
import importlib
import inspect
import re
from pathlib import Path

from trio_abandon import CancelToken, RateLimited, Rejected, TokenCancelled
from trio_abandon.redis import SharedTokens

PINNED = Path(__file__).with_name("public_api.txt")


def signature(fn):
    full = inspect.signature(fn)
    bare = [p.replace(annotation=p.empty) for p in full.parameters.values()]
    text = str(full.replace(parameters=bare, return_annotation=full.empty))
    text = re.sub(r"<object object at \w+>", "...", text)
    return text + " async" * inspect.iscoroutinefunction(fn)


def describe(name, value):
    if not isinstance(value, type):
        yield name + (signature(value) if callable(value) else "")
        return
    public_bases = [b.__name__ for b in value.__mro__[1:] if "Error" in b.__name__]
    yield " ".join([name, "class", *public_bases])
    if issubclass(value, enum.Enum):
        yield from (f"{name}.{member.name}" for member in value)
        return
    own = [base for base in value.__mro__ if base.__module__.startswith("trio_abandon")]
    members = {
        key for base in own for key in [*vars(base), *inspect.get_annotations(base)]
    }
    for key in sorted(members):
        if not key.startswith("_") or (key == "__init__" and name in CONSTRUCTED):
            yield from describe(f"{name}.{key}", getattr(value, key, None))


# Users get the other classes from functions, and do not call them.
CONSTRUCTED = {
    "CancelToken",
    "Hedger",
    "RateLimiter",
    "Replicas",
    "ScopedValue",
    "asgi.CancelMiddleware",
    "httpx.HedgedTransport",
    "httpx2.HedgedTransport",
    "redis.SharedRateLimiter",
    "testing.StuckCall",
    "to_thread.AbandonLimiter",
}


def public_api():
    for suffix in [
        "",
        ".to_thread",
        ".httpx",
        ".httpx2",
        ".asgi",
        ".redis",
        ".testing",
    ]:
        module = importlib.import_module("trio_abandon" + suffix)
        for name in module.__all__:
            yield from describe(f"{suffix}.{name}".lstrip("."), getattr(module, name))
    yield from describe("redis.SharedTokens", SharedTokens)
    for error in [TokenCancelled(CancelToken()), Rejected(1), RateLimited(1)]:
        yield from (f"{type(error).__name__}.{key}" for key in vars(error))


def test_names_and_signatures():
    assert list(public_api()) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    print(*public_api(), sep="\n")
