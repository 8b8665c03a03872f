"""NumPy's .npz: a zip archive of .npy files, stored or deflated."""

import json
from typing import Any

from workbench.core import limits
from workbench.core.arrays import LazyArray, UnreadableArray
from workbench.core.checkpoint import Checkpoint, Finding
from workbench.core.errors import FormatError, LimitError
from workbench.core.parallel import in_parallel
from workbench.core.text import some
from workbench.formats import registry
from workbench.formats.numpy import npy
from workbench.formats.numpy_header import Header, dtype_notes
from workbench.formats.pickles import parsing
from workbench.formats.pickles.objects import Pickle
from workbench.formats.pytorch.tree import Tree
from workbench.formats.rows import lost_finding, why_truncated
from workbench.storage import zips
from workbench.storage.files import File

_OTHER_WEIGHTS = registry.suffixes_of("safetensors", "pytorch", "gguf", "onnx", "keras", "hdf5", "tflite")
_WORTH_VERIFYING = 4 << 20  # bytes of arrays in a pickle that are read at once for its CRC


def recognise(file: File) -> bool:
    if not zips.is_zip(file):
        return False
    archive = zips.archive(file)
    if any(name.endswith(_OTHER_WEIGHTS) for name in archive.members):
        return False  # an archive of checkpoints, in which an array is one more
    return any(map(_is_array, archive.members)) or not (archive.members or archive.damage)


def _is_array(member: str) -> bool:
    return member.endswith(".npy") and not member.startswith("__MACOSX/")


def read(file: File) -> Checkpoint:
    archive = zips.archive(file)
    members = list(filter(_is_array, archive.members))

    def attempt(member: str) -> tuple[Header, LazyArray, bool] | FormatError:
        try:
            source, offset, present = archive.locate(member)
            size = min(archive.members[member].size, source.size - offset)
            nearby = archive.buffer if source is archive.source else source  # it has just read the member's start
            header = npy.read_header(nearby, offset, size, f"{member!r:.200} in {file.source.name}")
        except LimitError:
            raise
        except FormatError as error:
            return error
        array = header.array(source, offset)
        return header, array, not array.size or header.length + array.nbytes <= present

    tree = Tree(file)
    rows, headers, lost, failed = tree.rows, {}, [], {}
    pickle_bytes_left = limits.most_unpacked(file.source.origin.size)
    for member, result in zip(members, in_parallel(attempt, members, file.source.remote), strict=True):
        name = member.removesuffix(".npy")
        if isinstance(result, FormatError):
            failed[name] = result
            continue
        headers[name], array, is_whole = result
        if headers[name].holds_objects and (size := archive.members[member].size) <= pickle_bytes_left:
            pickle_bytes_left -= size
            try:
                with parsing.without_collection():
                    tree.add(_pickle(archive, member, headers[name]), name)
            except LimitError:
                raise
            except FormatError as error:
                failed[name] = error
            continue
        if not is_whole:
            array = UnreadableArray(array.shape, array.dtype, why_truncated(file))
            lost.append(name)
        rows.add(name, array)
    if failed and not rows:
        raise FormatError(f"{archive.damage} {next(iter(failed.values()))}".lstrip())

    listing, findings = rows.finish()
    if lost or failed or archive.damage:
        unlisted = archive.damage and f"{archive.damage} Arrays past that point cannot be listed."
        cause = unlisted or str(next(iter(failed.values()), "Members are shorter than their shapes and dtypes need."))
        findings.append(lost_finding(file, cause, [*lost, *failed], len(members), is_listed=not archive.damage))
    if others := [member for member in archive.members if not _is_array(member) and not member.endswith("/")]:
        findings.append(Finding("note", file.name, f"Left out, as members that are not arrays: {some(others)}."))
    absent = dict.fromkeys(failed, f"its header in {file.name} cannot be read")
    findings += [*archive.warnings(file), *dtype_notes(headers), *tree.notes()]
    metadata, private = _metadata(archive.comment) | tree.metadata, frozenset(tree.metadata) or None
    return Checkpoint(listing, "npz", metadata, findings=tuple(findings), absent=absent, private_keys=private)


def _pickle(archive: zips.Archive, member: str, header: Header) -> Pickle:
    source, offset, present = archive.locate(member)
    where = f"{member!r:.200} in {archive.source.name}"
    pickle = parsing.parse_lazily(source, offset + header.length, offset + max(present, header.length), where)
    if present - pickle.steps < _WORTH_VERIFYING:  # no scan would reach the values that were read with the pickle
        archive.read(member, limits.PICKLE_BYTES)
    return pickle


def _metadata(comment: bytes) -> dict[str, Any]:
    """The format has no place for metadata, so `Store.save` puts a JSON object in the zip's comment."""
    try:
        stated = json.loads(comment)
    except (ValueError, RecursionError):
        stated = None
    if isinstance(stated, dict):
        return stated
    return {"comment": comment.decode(errors="replace")} if comment else {}
