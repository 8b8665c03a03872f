"""PyTorch files, without torch: a pickle that describes the tensors, and their storages in a zip or after it."""

import re

from workbench.core import limits
from workbench.core.arrays import LazyArray
from workbench.core.checkpoint import Checkpoint, Finding
from workbench.core.errors import FormatError
from workbench.core.sources import ByteSource
from workbench.formats.pickles import parsing
from workbench.formats.pickles.objects import Pickle
from workbench.formats.pytorch.tensors import LEGACY_PICKLES, Locate, Place, storages
from workbench.formats.pytorch.tree import Tree
from workbench.formats.rows import lost_finding
from workbench.storage import zips
from workbench.storage.files import File

_LEGACY_MAGIC = re.compile(rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19", re.S)
_FIRST_READ = 256 << 10
_PICKLE = "data.pkl"
_MISSING = "Storages are missing, or shorter than their tensors need."


def recognise(file: File) -> bool:
    if not zips.is_zip(file):
        return _LEGACY_MAGIC.match(file.head) is not None
    archive = zips.archive(file)
    # TorchScript puts its pickle after the storages, where a cut loses it.
    cut_script = bool(archive.damage) and any(name.endswith("/data/0") for name in archive.members)
    return cut_script or _top_folder(archive) is not None


def _top_folder(archive: zips.Archive) -> str | None:
    found = (name for name in archive.members if name.endswith(_PICKLE) and name.split("/", 1)[-1] == _PICKLE)
    return next((name.removesuffix(_PICKLE) for name in found), None)


def tensors(file: File) -> list[LazyArray]:
    """The tensors alone. For a file with one or two, a listing would cost a third as much again."""
    tree = Tree(file)
    _walk(file, tree, "")
    return [tree.rows.array(row) for row in range(len(tree.rows))]


def _walk(file: File, tree: Tree, prefix: str) -> tuple[str, list[Finding]]:
    """Fill the tree, and give a sentence on any damage, and other findings."""
    return (_read_zip if zips.is_zip(file) else _read_legacy)(file, tree, prefix)


def read(file: File, prefix: str = "") -> Checkpoint:
    # The tree is freed before collection resumes, which would otherwise pass over all of it once.
    with parsing.without_collection():
        return _read(file, prefix)


def _read(file: File, prefix: str) -> Checkpoint:
    tree = Tree(file)
    damage, findings = _walk(file, tree, prefix)
    listing, renamed = tree.rows.finish()
    if damage or tree.lost:
        findings.append(lost_finding(file, damage or _MISSING, tree.lost, len(listing)))
    return Checkpoint(listing, "pytorch", tree.metadata, findings=(*findings, *renamed, *tree.notes()))


def _read_zip(file: File, tree: Tree, prefix: str) -> tuple[str, list[Finding]]:
    archive, source = zips.archive(file), file.source
    top = _top_folder(archive)
    if top is None:
        raise FormatError(
            f"{source.name} is a TorchScript archive whose list of tensors is lost. {archive.damage} "
            "Download or copy it again."
        )

    def parse(member: str) -> Pickle:
        return parsing.parse(archive.read(top + member, limits.PICKLE_BYTES), 0, source.name, source.origin.size)

    pickle, damage = parse(_PICKLE), archive.damage
    if damage:
        sizes = {f"{top}data/{key}": size for key, size in storages(pickle).items()}
        archive = zips.Archive(source, zips.salvage(source, sizes), damage)
        if (missing := sum(sizes.values()) - sum(_present(archive, name) for name in sizes)) > 0:
            damage += f" {missing:,} bytes of tensor data are missing."
        else:
            damage += " No tensor data is missing, so the cause may instead be trailing bytes."
    big_endian = top + "byteorder" in archive.members and archive.read(top + "byteorder", _FIRST_READ) == b"big"
    tree.add(pickle, prefix, _in_folder(archive, top + "data/"), big_endian)
    if top + "constants.pkl" in archive.members and (constants := parse("constants.pkl")).root:
        tree.add(constants, "CONSTANTS", _in_folder(archive, top + "constants/"), big_endian)
    return damage, archive.warnings(file)


def _present(archive: zips.Archive, member: str) -> int:
    _, _, present = _in_folder(archive, "")(member)
    return present


def _in_folder(archive: zips.Archive, folder: str) -> Locate:
    def locate(key: str) -> Place:
        try:
            return archive.locate(folder + key)
        except (KeyError, zips.Misplaced):
            return archive.source, 0, 0

    return locate


def _read_legacy(file: File, tree: Tree, prefix: str) -> tuple[str, list[Finding]]:
    source = file.source
    *_, pickle, keys = _leading_pickles(source)
    sizes, places, end = storages(pickle), {}, keys.end
    if type(keys.root) is not list or not all(isinstance(key, str) and sizes.get(key, -1) >= 0 for key in keys.root):
        raise FormatError(f"The storages of {source.name} are not those that its tensors use. Download it again.")
    for key in keys.root:  # each is a count of values, then the values
        places[key] = (source, min(end + 8, source.size), max(0, min(sizes[key], source.size - end - 8)))
        end += 8 + sizes[key]
    tree.add(pickle, prefix, lambda key: places.get(key, (source, 0, 0)))
    if end > source.size:
        cause = f"The file is truncated: it has {source.size:,} of {end:,} bytes, so {end - source.size:,} are missing."
        return cause, []
    message = (
        f"The file has {source.size - end:,} trailing bytes after its last storage, which PyTorch ignores. If nothing "
        "was appended on purpose, it is damaged: download or save it again."
    )
    return "", [Finding("warning", file.name, message)] if end < source.size else []


def _leading_pickles(source: ByteSource) -> list[Pickle]:
    """Nothing states their length, so more of the file is read until they end."""
    found: list[Pickle] = []
    data = source.head(_FIRST_READ)
    while len(found) < LEGACY_PICKLES:
        try:
            found.append(parsing.parse(data, found[-1].end if found else 0, source.name, source.origin.size))
        except parsing.CutShort:
            if len(data) == source.size:
                raise
            limits.enforce(len(data) + 1, limits.PICKLE_BYTES, "or more bytes of pickle", source.name)
            data = source.head(min(4 * len(data), limits.PICKLE_BYTES))
    return found
