"""Archives that hold checkpoints, such as stable-baselines3's .zip and NeMo's .nemo: each under its own prefix."""

import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from pathlib import PurePosixPath

from workbench.core import limits
from workbench.core.checkpoint import Checkpoint, Finding, Gap
from workbench.core.errors import FormatError, LimitError
from workbench.core.folders import Folder
from workbench.core.text import some
from workbench.formats import comfy_metadata, files, registry, unknown
from workbench.formats.hdf5 import keras_index
from workbench.formats.model_folder import SIDE_FILE, WEIGHT_SUFFIXES
from workbench.formats.onnx.quantisation import Quantisation
from workbench.formats.pytorch import distributed
from workbench.storage import archives, zips
from workbench.storage.archives import ArchiveFolder
from workbench.storage.files import SHARD, File

# Nothing inside an archive leads to another archive, or to files beside this one.
_INSIDE = [format.name for format in registry.BUILT_IN if format.name not in ("archive", "ollama")]
_MOST_PROBED = 2000  # members that may be checkpoints; more than that is a data set


def recognise(file: File) -> bool:
    """A zip with no checkpoint in it is left for plugins. Of a tar or a bomb, `read` finds that out."""
    if not zips.is_zip(file):
        return archives.is_tar(file)
    folder = archives.open_archive(file)
    if unknown.foreign_kind(folder.members):
        return False
    names = _candidates(folder)[:_MOST_PROBED]
    if any(name.endswith(WEIGHT_SUFFIXES) for name in names):
        return True
    # Some formats are told by their last bytes, so looking into a member may inflate all of it.
    is_too_large = sum(folder.members[name].size for name in names) > limits.most_unpacked(file.source.size)
    return is_too_large or any(_is_checkpoint(folder, name) for name in names)


def _candidates(folder: ArchiveFolder) -> list[str]:
    names = (name for name in folder.members if not name.startswith("__MACOSX/"))
    kept = (name for name in names if not SIDE_FILE.search(posixpath.basename(name)))
    return keras_index.with_indexes(kept, folder.members)


def _is_checkpoint(folder: Folder, name: str) -> bool:
    try:
        return registry.format_of(File.inside(folder, name), _INSIDE) is not None
    except FormatError:
        return False


def read(file: File) -> Checkpoint:
    folder = archives.open_archive(file)
    if kind := unknown.foreign_kind(folder.members):
        raise FormatError(f"{folder.name} is {kind}.")
    parts, failed = {}, {}
    for name, result in _open_members(folder, file.source.size):
        if isinstance(result, FormatError):
            failed[name] = result
        elif len(result.listing) or result.damage:
            parts[name] = result
    if failed and not parts:
        raise FormatError(f"{folder.damage} {next(iter(failed.values()))}".lstrip())
    if not parts:
        raise FormatError(unknown.why_no_checkpoint(folder.name, [*folder.members, *folder.passed_over], folder.damage))

    prefixes = _prefixes(parts)
    prefixed = [_under(prefixes[name], name, part, file) for name, part in parts.items()]
    joined = files.join(prefixed, {})
    graphs = [part.extra for part in prefixed if isinstance(part.extra, Quantisation)]
    findings: list[Finding] = [Gap("error", name, str(error)) for name, error in failed.items()]
    if folder.damage:
        message = f"{folder.damage} Members past that point cannot be listed. Download or copy it again."
        findings.append(Gap("error", file.name, message))
    if folder.passed_over:
        message = f"Not followed, as links, sparse files or names that lead outside: {some(folder.passed_over)}."
        has_weights = any(name.endswith(WEIGHT_SUFFIXES) for name in folder.passed_over)
        findings.append(Gap("warning", file.name, message) if has_weights else Finding("note", file.name, message))
    used = {name.removeprefix(f"{file.name}/") for name in joined.listing.files.tolist()}
    if others := [name for name in folder.members if name not in used and name not in failed and name not in parts]:
        findings.append(Finding("note", file.name, f"Left out, as members with no tensors: {some(others, 8)}."))
    return Checkpoint(
        joined.listing,
        "archive",
        {**joined.metadata, **comfy_metadata.joined_entry({_start(prefixes[name]): parts[name] for name in parts})},
        findings=(*findings, *joined.findings),
        absent=joined.absent,
        extra=Quantisation.join(graphs) if graphs else None,
    )


def _open_members(folder: ArchiveFolder, packed: int) -> Iterator[tuple[str, Checkpoint | FormatError]]:
    """Each checkpoint once, by the name of its file, its first shard or its folder."""
    names, unpacked = _candidates(folder), 0
    if len(names) > _MOST_PROBED:
        raise LimitError(f"{folder.name} has {len(names):,} members to look into. Unpack the one that you want.")
    for name in names:
        unpacked += _unpacked_size(folder, name, packed)
        limits.enforce_unpacked(unpacked, packed, folder.name)
    seen, subfolder = set(), cache(folder.subfolder)
    for name in names:
        parent, own = posixpath.split(name)
        group = f"{parent}/" if own.endswith(".distcp") else files.shard_set(name)
        if group in seen:
            continue
        seen.add(group)
        inside = subfolder(parent) if parent else folder
        try:
            if own.endswith(".distcp"):
                yield group, distributed.read_folder(inside)
            elif _is_checkpoint(inside, own):
                shards = SHARD.fullmatch(own)
                yield name, files.open_numbered(inside, own) if shards else files.open_part(File.inside(inside, own))
            elif own.endswith(WEIGHT_SUFFIXES) and not own.endswith(".bin"):  # a .bin may be anything
                yield name, FormatError(unknown.explain(File.inside(inside, own)))
        except LimitError:
            raise
        except FormatError as error:
            yield name, error


def _unpacked_size(folder: ArchiveFolder, name: str, packed: int) -> int:
    """A member that is a zip itself may unpack further."""
    size = folder.members[name].size
    limits.enforce_unpacked(size, packed, folder.name)
    try:
        file = File.inside(folder, name)
        inner = zips.archive(file).members.values() if zips.is_zip(file) else ()
    except FormatError:
        return size
    return max(size, sum(member.size for member in inner))


def _prefixes(parts: Mapping[str, Checkpoint]) -> dict[str, str]:
    """A member's path with dots, less the folders that all share, and less its suffix unless two would be alike."""
    shared = len(posixpath.commonpath([posixpath.dirname(name.rstrip("/")) for name in parts]))
    whole = {name: name[shared:].strip("/").replace("/", ".") for name in parts}
    short = {}
    for name, path in whole.items():
        shard = SHARD.fullmatch(path)
        short[name] = shard["stem"] if shard else path.removesuffix(posixpath.splitext(name)[1])
    return short if len(set(short.values())) == len(short) else whole


def _start(prefix: str) -> str:
    return f"{prefix}." if prefix else ""


def _under(prefix: str, member: str, part: Checkpoint, archive: File) -> Checkpoint:
    listing, parent = part.listing, posixpath.join(archive.name, posixpath.dirname(member), "")
    is_lone = listing.names.tolist() == [PurePosixPath(member).stem]  # a bare array is named after its file already
    start = _start(prefix)

    def rename(name: str) -> str:
        return prefix if is_lone else start + name

    return replace(
        part,
        listing=replace(listing.renamed(list(map(rename, listing.names.tolist()))), files=parent + listing.files),
        extra=part.extra.renamed(rename) if isinstance(part.extra, Quantisation) else None,
        metadata={start + key: value for key, value in part.metadata.items()},
        findings=tuple(
            found._replace(subject=start + found.subject if found.subject in listing else parent + found.subject)
            for found in part.findings
        ),
        absent={start + name: why for name, why in part.absent.items()},
    )
