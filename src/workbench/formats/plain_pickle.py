"""Plain pickles of arrays, as Paddle, detectron2 and JAX programs write. No code from one runs."""

import re

from workbench.core.checkpoint import Checkpoint, Finding, Gap
from workbench.formats import paddle
from workbench.formats.pickles import parsing
from workbench.formats.pytorch.tree import Tree
from workbench.formats.rows import lost_finding
from workbench.storage.files import File

# From protocol 2 on, a pickle states its protocol. Before, it starts with a container or a class, and memoises that.
_START = re.compile(
    rb"\x80[\x02\x03][c}\](]|\x80[\x04\x05](\x95....\0{4}|[}\](\x8c])"
    rb"|\(+[dl]p[01]\n|[}\]]q[\0\x01]|\(*c[\w.]+\n\w+\n(p[01]\n|q[\0\x01])",
    re.S,
)


def recognise(file: File) -> bool:
    return _START.match(file.head) is not None


def read(file: File, start: int = 0, format: str = "pickle") -> Checkpoint:
    source, tree = file.source, Tree(file)
    with parsing.without_collection():
        pickle = parsing.parse_lazily(source, start, source.size, source.name)
        tree.add(pickle, "")
        listing, findings = tree.rows.finish()
    listing = paddle.rejoined(listing, tree.metadata, source.name)
    if tree.lost:
        findings.append(
            lost_finding(file, "The pickle refers to values that it does not hold.", tree.lost, len(listing))
        )
    if extra := source.size - pickle.end:
        message = (
            f"The file has {extra:,} more bytes after its first pickle. If several objects were written one after "
            "another, only the first is listed: write them as one dict instead."
        )
        kind = Gap if source.read(pickle.end, min(extra, 64)).strip(b"\0 \r\n") else Finding
        findings.append(kind("warning", file.name, message))
    private = frozenset(tree.metadata) or None
    return Checkpoint(listing, format, tree.metadata, findings=(*findings, *tree.notes()), private_keys=private)
