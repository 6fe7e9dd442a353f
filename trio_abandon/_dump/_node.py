"""`DumpNode`: one task, scope or thread of a snapshot."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import final

from .._util._frames import Frame
from ._text import format_tree, heading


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

        With `brief`, siblings that wait on the same line, under the same name but for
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
