"""The part of a token that its parents hold on to.

A parent refers to its child's state, never to the `CancelToken` itself. So the token
can be collected, and the state then stays linked only while it has listeners.
"""

from __future__ import annotations

from functools import partial

from ._cancellation import Cancellation
from ._latch import Latch


class TokenState(Latch[Cancellation]):
    __slots__ = ("_orphaned", "_parents")

    def __init__(self) -> None:
        super().__init__()
        self._parents: tuple[TokenState, ...] = ()
        self._orphaned = False

    def follow(self, parents: tuple[TokenState, ...]) -> None:
        self._parents = parents
        for parent in parents:
            parent.add(self, partial(self._inherit, parent))
        if self._box:
            # One parent's cancel unlinked us before we had joined the later ones.
            self._parents = parents
            self._unlink()

    def _inherit(self, parent: TokenState, direct: bool) -> TokenState | None:
        cause = parent._box[None]
        return self if self.claim(cause._replace(inherited_from=cause)) else None

    def claim(self, value: Cancellation) -> bool:
        won = super().claim(value)
        if won:
            self._unlink()
        return won

    # Once the token is gone, nobody can add a listener. `orphan` and `remove` each
    # write first and look second, so whichever comes last unlinks.

    def orphan(self) -> None:
        self._orphaned = True
        if self._parents and not self._listeners:
            self._unlink()

    def remove(self, key: object) -> None:
        self._listeners.pop(key, None)
        if self._orphaned and not self._listeners:
            self._unlink()

    def _unlink(self) -> None:
        todo = [self]
        while todo:
            state = todo.pop()
            parents, state._parents = state._parents, ()
            for parent in parents:
                parent._listeners.pop(state, None)
                if parent._orphaned and not parent._listeners:
                    todo.append(parent)
