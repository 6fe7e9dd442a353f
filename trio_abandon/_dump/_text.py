"""The snapshot as text, whole or folded. Nothing here recurses, so any depth works."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Protocol, TypeAlias

from .._util._frames import Frame, most_telling, without_plumbing

# Deeper nodes show their depth as a number, or the text would grow with its square.
_MAX_INDENT = 40
# Siblings that wait on one line stay apart if their names or reasons differ by more
# than a number. Past this many kinds, those must hold data, such as a path or a user.
_MAX_LABELS = 8
_NUMBER = re.compile(r"\b[0-9a-f]{8,}(-[0-9a-f]{4,})*\b|\d+", re.IGNORECASE)


class Node(Protocol):
    """What the text needs of a `DumpNode`, whose module imports this one."""

    @property
    def kind(self) -> str: ...
    @property
    def name(self) -> str | None: ...
    @property
    def state(self) -> str: ...
    @property
    def deadline(self) -> float | None: ...
    @property
    def reason(self) -> str | None: ...
    @property
    def stack(self) -> list[Frame]: ...
    @property
    def children(self) -> Sequence[Node]: ...


#: Nodes that are shown as one.
Group: TypeAlias = list[Node]


def format_tree(root: Node, brief: bool) -> str:
    lines = []
    todo = [([root], 0)]
    while todo:
        group, depth = todo.pop()
        first = group[0]
        if brief:
            frames, below = [most_telling(first.stack)], _fold(_children(group))
        else:
            frames = [*(without_plumbing(first.stack) or first.stack[-1:])]
            below = [[child] for child in first.children]
        indent = "  " * min(depth, _MAX_INDENT)
        mark = f"[{depth}] " if depth > _MAX_INDENT else ""
        lines.append(f"{indent}{mark}{heading(group)}")
        lines += [f"{indent}  {_describe(frame)}" for frame in frames if frame]
        todo += [(each, depth + 1) for each in reversed(below)]
    return "\n".join(lines)


def heading(group: Group) -> str:
    first = group[0]
    text = first.kind if len(group) == 1 else f"{len(group)} x {first.kind}"
    if names := _label(node.name for node in group):
        text += f" {names}"
    text += f": {first.state}"
    if deadlines := [node.deadline for node in group if node.deadline is not None]:
        low, high = f"{min(deadlines):.3f}", f"{max(deadlines):.3f}"
        text += f", deadline in {low if low == high else f'{low} to {high}'} s"
        if len(deadlines) < len(group):
            text += f" for {len(deadlines)}"
    if reasons := _label(node.reason for node in group):
        text += f", reason {reasons}"
    return text


def _describe(frame: Frame) -> str:
    where = f"at {frame.file}:{frame.line} in {frame.function}"
    text = f"{where}: {source}" if (source := frame.source()) else where
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _label(texts: Iterable[str | None]) -> str:
    distinct = [text for text in dict.fromkeys(texts) if text is not None]
    if len(distinct) <= 1:
        return "".join(map(repr, distinct))
    if len(set(map(_pattern, distinct))) == 1:
        return repr(_pattern(distinct[0]))
    return f"{distinct[0]!r} and {len(distinct) - 1} more"


def _pattern(text: str | None) -> str | None:
    return text and _NUMBER.sub("#", text)


def _children(group: Group) -> Iterator[Node]:
    """The children of them all, looking through nurseries that have nothing to say.

    They are pooled, so two requests are alike even if their subtasks are not. Else 500
    requests, each at its own stage of a fan-out, would hardly fold.
    """
    for node in group:
        for child in node.children:
            if (child.kind, child.state, child.deadline) == (
                "nursery",
                "running",
                None,
            ):
                yield from child.children
            else:
                yield child


def _fold(nodes: Iterable[Node]) -> list[Group]:
    folded = []
    for alike in _group(nodes, lambda n: (n.kind, n.state, most_telling(n.stack))):
        apart = _group(alike, lambda n: (_pattern(n.name), _pattern(n.reason)))
        folded += apart if len(apart) <= _MAX_LABELS else [alike]
    return folded


def _group(nodes: Iterable[Node], key: Callable[[Node], Hashable]) -> list[Group]:
    groups: dict[Hashable, Group] = {}
    for node in nodes:
        groups.setdefault(key(node), []).append(node)
    return list(groups.values())
