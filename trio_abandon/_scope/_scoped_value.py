"""`ScopedValue`: a context variable that can be bound for a block, and not set."""

from __future__ import annotations

from contextlib import AbstractContextManager
from contextvars import ContextVar, Token
from typing import Any, Generic, TypeVar, final, overload

from trio.lowlevel import enable_ki_protection

from .._util._checks import check_type

T = TypeVar("T")
D = TypeVar("D")

_UNBOUND: Any = object()


@final
class ScopedValue(Generic[T]):
    """A value that is bound for a block, and seen by all the work started in it.

    Create it once, at module level::

        TENANT = ScopedValue[str]("tenant")

        with TENANT.bind("acme"):
            await handle(request)  # TENANT.get() works anywhere below

    It is a `contextvars.ContextVar` with no setter, so subtasks and worker threads
    inherit the binding that was in force where they were started. The binding ends
    with the block, also when that is cancelled.
    """

    def __init__(self, name: str) -> None:
        check_type("name", name, str)
        self._var: ContextVar[T] = ContextVar(name)

    def __repr__(self) -> str:
        return f"<ScopedValue {self._var.name!r}>"

    def bind(self, value: T) -> AbstractContextManager[T, None]:
        """Bind a value for a ``with`` block, hiding any outer binding until it ends."""
        return _Binding(self._var, value)

    @overload
    def get(self) -> T: ...
    @overload
    def get(self, default: D) -> T | D: ...
    def get(self, default: Any = _UNBOUND) -> Any:
        """Return the bound value, or else ``default``, or raise `LookupError`."""
        value = self._var.get(default)
        if value is _UNBOUND:
            raise LookupError(f"ScopedValue {self._var.name!r} is not bound")
        return value

    def is_bound(self) -> bool:
        """Tell whether a value is bound here."""
        return self._var.get(_UNBOUND) is not _UNBOUND


class _Binding(Generic[T]):
    def __init__(self, var: ContextVar[T], value: T) -> None:
        self._var = var
        self._value = value
        self._undo: Token[T] | None = None

    @enable_ki_protection
    def __enter__(self) -> T:
        if self._undo is not None:
            raise RuntimeError("each bind() serves one `with` block")
        self._undo = self._var.set(self._value)
        return self._value

    @enable_ki_protection
    def __exit__(self, *exc_info: object) -> None:
        assert self._undo is not None
        self._var.reset(self._undo)
