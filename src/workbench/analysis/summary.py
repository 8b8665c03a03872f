"""The module tree of a table of tensors, with repeated layers folded. Branches are worked out when asked for."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.core.dtypes import Array
from workbench.core.listing import Listing
from workbench.core.names import FOLDED
from workbench.core.text import shape_text

_SEGMENT = re.compile(r"[^./]*[./]?")


class Node(NamedTuple):
    """A branch, whose path ends in a separator, or a leaf, whose path is a whole module."""

    path: str
    label: str  # what the path adds to its parent's
    members: list[int]  # positions in `ModuleTree.modules`


class ModuleTree:
    """`modules` has one entry a tensor. Without `nested` they are plain groups, and dots mean nothing."""

    def __init__(self, modules: Array, nested: bool = True) -> None:
        self.codes, distinct = pd.factorize(modules, use_na_sentinel=False)
        self.modules: list[str] = [str(module) for module in distinct.tolist()]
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


class Summary:
    """A listing's tree with its totals. Tied tensors count once."""

    def __init__(self, listing: Listing) -> None:
        self._listing, order = listing, listing.order
        self.tree = ModuleTree(listing.modules[order])
        self.tensors = self.tree.totals()
        self.params = self.tree.totals((listing.params * listing.counted)[order])
        self.bytes = self.tree.totals((listing.nbytes * listing.counted)[order])
        self._total = max(int(self.params.sum()), 1)
        self._rows = order[np.argsort(self.tree.codes, kind="stable")]
        self._starts = np.cumsum(self.tensors) - self.tensors

    def _row(self, node: Node, depth: int) -> dict[str, Any]:
        params = int(self.params[node.members].sum())
        leaf = self._leaf(node.members[0]) if len(node.members) == 1 else {"shape": "", "dtype": "", "tied_to": ""}
        return {
            "module": node.path.rstrip("./"),
            "label": node.label,
            "depth": depth,
            "repeats": self._repeats(node),
            "tensors": int(self.tensors[node.members].sum()),
            "params": params,
            "bytes": int(self.bytes[node.members].sum()),
            "share": params / self._total,
            **leaf,
        }

    def table(self, depth: int | None = None) -> pd.DataFrame:
        """Every node down to `depth` levels, each before its children."""
        return self._walk(lambda node, level: self.tree.children(node) if depth is None or level < depth else ())

    def outline(self, most: int) -> pd.DataFrame:
        """At most `most` rows, the branches with the most parameters opened first, and each node's `label`."""
        opened = {"": list(islice(self.tree.children(self.tree.root), most))}
        room, closed = most - len(opened[""]), list(opened[""])
        while closed := [node for node in closed if len(node.members) > 1]:
            node = closed.pop(int(np.argmax([self.params[node.members].sum() for node in closed])))
            if len(children := list(islice(self.tree.children(node), room + 1))) <= room:
                opened[node.path], room, closed = children, room - len(children), closed + children
        outline = self._walk(lambda node, _: opened.get(node.path, ()), "label")
        for node in (node for nodes in opened.values() for node in nodes if node.path not in opened):
            ends = {self.tree.modules[member].removeprefix(node.path): member for member in node.members[:3]}
            if ends.keys() == {"weight", "bias"}:  # such a pair is not worth three rows, but its shape is wanted
                leaf, here = self._leaf(ends["weight"]), outline.index == node.path.rstrip("./")
                shape = leaf["shape"] if isinstance(leaf["shape"], str) else shape_text(leaf["shape"])
                outline.loc[here & (outline["dtype"] == ""), "shape"] = f"{shape} + bias"
        return outline

    def _walk(self, children: Callable[[Node, int], Iterable[Node]], *more: str) -> pd.DataFrame:
        rows, waiting = [], [iter(children(self.tree.root, 0))]
        while waiting:  # not recursive, since a name may have any number of segments
            if (node := next(waiting[-1], None)) is None:
                waiting.pop()
                continue
            rows.append(self._row(node, len(waiting) - 1))
            if len(node.members) > 1:
                waiting.append(iter(children(node, len(waiting))))
        columns = ["module", "depth", "repeats", "shape", "dtype", "tensors", "params", "bytes", "share", "tied_to"]
        return pd.DataFrame(rows, columns=[*columns, *more]).set_index("module")

    def _rows_of(self, member: int) -> Array:
        return self._rows[self._starts[member] : self._starts[member] + self.tensors[member]]

    def _leaf(self, member: int) -> dict[str, Any]:
        listing, rows = self._listing, self._rows_of(member)
        shapes = dict.fromkeys(listing.shapes[rows].tolist())
        return {
            "shape": next(iter(shapes)) if len(shapes) == 1 else f"{len(shapes)} shapes",
            "dtype": ", ".join(dict.fromkeys(listing.dtype_names[rows].tolist())),
            "tied_to": "" if listing.counted[rows].any() else self._first_of_tie[listing.ties[rows[0]]],
        }

    @cached_property
    def _first_of_tie(self) -> dict[Any, str]:
        listing = self._listing
        return dict(zip(listing.ties[listing.counted].tolist(), listing.names[listing.counted].tolist(), strict=True))

    def _repeats(self, node: Node) -> int:
        """How many different numbers the folds in a node's own label stand for."""
        if FOLDED not in node.label:
            return 1
        if len(node.members) == 1 and node.path.count(FOLDED) == node.label.count(FOLDED):
            return int(self.tensors[node.members[0]])
        start = node.path.rindex(node.label)
        above, own = (re.escape(part).replace(r"\*", r"(?:\d+|\*)") for part in (node.path[:start], node.label))
        names = "\0".join(self._listing.names[np.concatenate([self._rows_of(m) for m in node.members])].tolist())
        return len(set(re.findall(f"\0{above}({own})", "\0" + names)))


def dtype_totals(listing: Listing) -> pd.DataFrame:
    """`tensors`, `params` and `bytes` for each dtype, the largest first. Tied tensors count once."""
    sizes = {"tensors": 1, "params": listing.params * listing.counted, "bytes": listing.nbytes * listing.counted}
    codes, kinds = pd.factorize(listing.dtypes)
    totals = pd.DataFrame(sizes).groupby(codes).sum().set_axis(pd.Index([kind.name for kind in kinds], name="dtype"))
    return totals.sort_values("bytes", ascending=False, kind="stable")
