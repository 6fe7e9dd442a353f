"""The snapshot as text and as JSON. Nothing here recurses, so any depth works."""

from __future__ import annotations

import json
import linecache
from dataclasses import dataclass, field
from typing import NamedTuple, final

# Deeper nodes show their depth as a number, or the text would grow with its square.
_MAX_INDENT = 40

_PLUMBING = {"trio", "trio_abandon", "outcome", "contextlib", "threading"}


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    module: str

    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()


@final
@dataclass(frozen=True, eq=False, repr=False)
class DumpNode:
    """What `dump` returns, and each of its descendants."""

    kind: str
    name: str | None
    state: str
    deadline: float | None = None
    reason: str | None = None
    stack: list[Frame] = field(default_factory=list)
    children: list[DumpNode] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<dump of {self._heading()}>"

    def __str__(self) -> str:
        lines = []
        todo = [(self, 0)]
        while todo:
            node, depth = todo.pop()
            indent = "  " * min(depth, _MAX_INDENT)
            mark = f"[{depth}] " if depth > _MAX_INDENT else ""
            lines.append(f"{indent}{mark}{node._heading()}")
            for frame in _worth_showing(node.stack):
                where = f"{frame.file}:{frame.line} in {frame.function}"
                source = frame.source()
                text = f"{where}: {source}" if source else where
                lines.append(f"{indent}  at {_escape(text)}")
            todo += [(child, depth + 1) for child in reversed(node.children)]
        return "\n".join(lines)

    def _heading(self) -> str:
        text = self.kind if self.name is None else f"{self.kind} {self.name!r}"
        text += f": {self.state}"
        if self.deadline is not None:
            text += f", deadline in {self.deadline:.3f} s"
        if self.reason is not None:
            text += f", reason {self.reason!r}"
        return text

    def to_json(self) -> str:
        """Return the tree as JSON text, with every frame of each stack."""
        parts = []
        todo: list[DumpNode | str] = [self]
        while todo:
            node = todo.pop()
            if isinstance(node, str):
                parts.append(node)
                continue
            stack = [
                {
                    "file": frame.file,
                    "line": frame.line,
                    "function": frame.function,
                    "source": frame.source(),
                }
                for frame in node.stack
            ]
            fields = {**vars(node), "stack": stack, "children": []}
            parts.append(json.dumps(fields).removesuffix("]}"))
            todo.append("]}")
            for index, child in enumerate(reversed(node.children)):
                todo += [", ", child] if index else [child]
        return "".join(parts)


def _worth_showing(stack: list[Frame]) -> list[Frame]:
    own = [each for each in stack if each.module.partition(".")[0] not in _PLUMBING]
    return own or stack[-1:]


def _escape(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
