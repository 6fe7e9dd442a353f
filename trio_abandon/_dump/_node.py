"""`DumpNode`: one task, scope or thread of a snapshot, and the snapshot as text.

Nothing here recurses, so a tree of any depth can be shown.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias, final

from .._util._frames import Frame, most_telling, without_plumbing


@final
@dataclass(frozen=True, eq=False, repr=False)
class DumpNode:
    """What `dump` returns, and each of its descendants.

    Its attributes are the keys of `to_json`, which :doc:`dump` describes.
    """

    kind: str
    name: str | None
    state: str
    deadline: float | None = None
    reason: str | None = None
    stack: list[Frame] = field(default_factory=list)
    children: list[DumpNode] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<dump of {heading([self])}>"

    def __str__(self) -> str:
        return self.format()

    def format(self, *, brief: bool = False) -> str:
        """Return the tree as text for people, as `str` does.

        With ``brief``, siblings that wait on the same line, under the same name but for
        its numbers, are folded into one with a count. Each shows just that line: the
        innermost of your own code.
        """
        return format_tree(self, brief)

    def to_json(self) -> str:
        """Return the tree as JSON text, with every frame of each stack."""
        # `json.dumps` recurses, and would fail on a few hundred nested scopes. So it
        # gets one node at a time, and we write the list of children around the results.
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


################################################################
# The text, whole or folded
################################################################


# Deeper nodes show their depth as a number, or the text would grow with its square.
_MAX_INDENT = 40
# Siblings that wait on one line stay apart if their names or reasons differ by more
# than a number. Past this many kinds, those must hold data, such as a path or a user.
_MAX_LABELS = 8
_NUMBER = re.compile(r"\b[0-9a-f]{8,}(-[0-9a-f]{4,})*\b|\d+", re.IGNORECASE)


#: Nodes that are shown as one.
Group: TypeAlias = list[DumpNode]


def format_tree(root: DumpNode, brief: bool) -> str:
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
        if low == high:
            text += f", deadline in {low} s"
        else:
            text += f", deadline in {low} to {high} s"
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
    """One label for the names or the reasons of a group."""
    distinct = [text for text in dict.fromkeys(texts) if text is not None]
    if len(distinct) <= 1:
        return "".join(map(repr, distinct))
    if len(set(map(_pattern, distinct))) == 1:
        return repr(_pattern(distinct[0]))
    return f"{distinct[0]!r} and {len(distinct) - 1} more"


def _pattern(text: str | None) -> str | None:
    return text and _NUMBER.sub("#", text)


def _children(group: Group) -> Iterator[DumpNode]:
    """The children of them all, looking through nurseries that have nothing to say.

    They are pooled, so two requests are alike even if their subtasks are not. Else 500
    requests, each at its own stage of a fan-out, would hardly fold.
    """
    for node in group:
        for child in node.children:
            is_plain_nursery = child.kind == "nursery" and child.state == "running"
            if is_plain_nursery and child.deadline is None:
                yield from child.children
            else:
                yield child


def _fold(nodes: Iterable[DumpNode]) -> list[Group]:
    """Group the nodes that wait on one line, and have alike names and reasons."""
    folded = []
    for alike in _group(nodes, lambda n: (n.kind, n.state, most_telling(n.stack))):
        apart = _group(alike, lambda n: (_pattern(n.name), _pattern(n.reason)))
        folded += apart if len(apart) <= _MAX_LABELS else [alike]
    return folded


def _group(
    nodes: Iterable[DumpNode], key: Callable[[DumpNode], Hashable]
) -> list[Group]:
    groups: dict[Hashable, Group] = {}
    for node in nodes:
        groups.setdefault(key(node), []).append(node)
    return list(groups.values())
