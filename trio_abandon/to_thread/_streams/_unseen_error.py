"""An error that no caller has been told of, to be logged once none will be."""

from __future__ import annotations

from ..._util._log import log_error


class UnseenError:
    """Either a caller claims the error or it is logged: one atomic `pop` decides."""

    def __init__(self, name: str, level: int) -> None:
        self._name = name
        self._level = level
        self._box: dict[None, BaseException] = {}
        self._no_caller_left = False

    def add(self, error: BaseException) -> None:
        self._box[None] = error
        if self._no_caller_left:
            self.log()

    def claim(self) -> BaseException | None:
        return self._box.pop(None, None)

    def log(self) -> None:
        if (error := self.claim()) is not None:
            log_error(self._level, error, "%r failed", self._name)

    def log_from_now_on(self) -> None:
        # The worker may be in `add` right now. Each side writes first and reads
        # second, so at least one of them sees the other, and logs.
        self._no_caller_left = True
        self.log()
