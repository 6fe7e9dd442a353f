"""The part of a token that its parents hold on to.

A parent refers to its child's state, never to the `CancelToken` itself. So the token
can be collected, and the state then stays linked only while it has listeners.

A cancellation goes through the tree twice. The first pass marks every descendant and
runs no code of the user's. The second calls the listeners, which therefore never see a
live child and cannot give one a reason of their own.
"""

from __future__ import annotations

from functools import partial

from ._cancellation import Cancellation
from ._latch import Latch


class TokenState(Latch[Cancellation]):
    """A child is a listener of each of its parents, and is its own key there."""

    __slots__ = ("_has_children", "_orphaned", "_parents", "_tree_marked")

    def __init__(self) -> None:
        super().__init__()
        self._parents: tuple[TokenState, ...] = ()
        self._orphaned = self._has_children = self._tree_marked = False

    def follow(self, parents: tuple[TokenState, ...]) -> None:
        self._parents = parents
        for parent in parents:
            parent._has_children = True
            parent.add(self, partial(self._parent_notified, parent))
        if self._box:
            # One parent's cancel unlinked us before we had joined the later ones.
            self._parents = parents
            self._unlink()

    def notify(self, direct: bool) -> None:
        self._before_listeners()
        self._unlink()
        super().notify(direct)

    def _before_listeners(self) -> None:
        """Mark every descendant as cancelled.

        This goes on below a child that is marked already. Another thread may be halfway
        through that child's descendants, and our listeners would get there first.
        """
        if self._tree_marked or not self._has_children:
            return
        parents, seen = [self], {self}
        for parent in parents:  # which grows as we go
            for key in parent._listeners.copy():
                if type(key) is TokenState:
                    key._inherit(parent)
                    if key._has_children and key not in seen:
                        seen.add(key)
                        parents.append(key)
        for parent in parents:
            parent._tree_marked = True

    def _inherit(self, parent: TokenState) -> bool:
        """Take `parent`'s cancellation. True if that is ours, now or from before."""
        cause = parent._box[None]
        if not self._box:
            self.claim(cause._replace(inherited_from=cause))
        return self._box[None].inherited_from is cause

    def _parent_notified(self, parent: TokenState, direct: bool) -> TokenState | None:
        if not self._inherit(parent):
            return None  # whoever cancelled us first calls our listeners
        self._unlink()
        return self

    def _survives_fork(self, key: object) -> bool:
        return type(key) is TokenState

    # Once the token is gone, nobody can add a listener. Its finalizer, in `orphan`,
    # races with the last listener's `remove`. Each writes first and looks second, so
    # whichever comes last unlinks.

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
