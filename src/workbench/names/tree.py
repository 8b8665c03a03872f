"""The tree that dotted names form. Branches are worked out when asked for."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from workbench.core.names import factorize
from workbench.core.types import Array

_SEGMENT = re.compile(r"[^./]*[./]?")


class Node(NamedTuple):
    """A branch, whose path ends in a separator, or a leaf, whose path is a whole module."""

    path: str
    label: str  # what the path adds to its parent's
    members: list[int]  # positions in `ModuleTree.modules`


class ModuleTree:
    """`modules` has one entry a tensor. Without `nested` they are plain groups, and dots mean nothing."""

    def __init__(self, modules: Array, nested: bool = True) -> None:
        self.codes, distinct = factorize(np.fromiter(map(str, modules), object, len(modules)))
        self.modules: list[str] = distinct.tolist()
        self.root = Node("", "", list(range(len(self.modules))))
        self.nested = nested

    def children(self, node: Node) -> Iterator[Node]:
        """The nodes below a branch. A chain with no fork in it is one node."""
        groups: dict[str, list[int]] = {}
        start, modules = len(node.path), self.modules
        for member in node.members:
            segment = _SEGMENT.match(modules[member], start)[0] if self.nested else modules[member]  # type: ignore[index]
            groups.setdefault(segment, []).append(member)
        for members in groups.values():
            path = os.path.commonprefix([modules[member] for member in members])  # noqa: RUF071
            if len(members) > 1:
                path = path[: max(path.rfind("."), path.rfind("/")) + 1]
            yield Node(path, path[start:].rstrip("./") or path[start:], members)

    def find(self, path: str, is_leaf: bool = False) -> Node:
        """The node with this path; the root for ""."""
        fits = str.__eq__ if is_leaf else str.startswith
        return Node(path, path, [member for member, module in enumerate(self.modules) if fits(module, path)])

    def rows(self, node: Node) -> Array:
        """A mask of the tensors under a node."""
        under = np.zeros(len(self.modules), bool)
        under[node.members] = True
        return under[self.codes]

    def totals(self, column: Array | None = None) -> Array:
        """Each module's sum of a column, or its number of tensors."""
        sums = np.zeros(len(self.modules), np.int64)
        np.add.at(sums, self.codes, 1 if column is None else column)
        return sums
