"""Opening one file, or several as one checkpoint: shards with an index, numbered shards, or a list."""

from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from workbench.core import limits
from workbench.core.checkpoint import Checkpoint, Finding, Gap, StaleIndex
from workbench.core.errors import ArgumentError, FormatError, LimitError, NotFoundError, WorkbenchError
from workbench.core.folders import Folder, read_json
from workbench.core.listing import Listing
from workbench.core.names import natural_sorted
from workbench.core.parallel import in_parallel
from workbench.core.sources import reading
from workbench.core.text import plural, some
from workbench.formats import registry, unknown
from workbench.formats.hdf5 import keras_index
from workbench.formats.lone_rank import RANK_IN_NAME, lone_rank_findings
from workbench.formats.shard_checks import checked_against_index, checked_against_split
from workbench.storage.files import SHARD, STANDARD_STEMS, File, stem_of

_USUAL_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
_MOST_SHARDS_PROBED = 32  # shards that an index does not name; each may cost a request


def read_file(file: File) -> Checkpoint:
    """One file alone, in whichever format its bytes are."""
    with reading():
        format = registry.format_of(file)
        if format is None:
            raise FormatError(unknown.explain(file))
        checkpoint: Checkpoint = format.load_reader().read(file)
    return replace(checkpoint, folder=file.folder)


def open_file(file: File) -> Checkpoint:
    """The file that a user named, with what belongs to it: its shards, and its config."""
    checkpoint = open_index(file) if _is_index(file) else _checked_against_indexes(open_part(file), [file], [])
    return with_config(checkpoint) if stem_of(file.name) in STANDARD_STEMS else checkpoint


def open_part(file: File) -> Checkpoint:
    """A file that may be one of a set. Any part of a split GGUF stands for them all, and a shard says what it is."""
    checkpoint, shard = read_file(file), SHARD.fullmatch(file.name)
    parts = checkpoint.metadata.get("split.count") if checkpoint.format == "gguf" else None
    if isinstance(parts, int) and parts > 1:
        if shard and file.folder:
            return open_numbered(file.folder, file.name)
        message = (
            f"This is one of the {parts:,} parts of a split model, so the others' tensors are missing. Put them all in "
            f"one folder, under their own names, such as model-00001-of-{parts:05}.gguf."
        )
        return with_findings(checkpoint, [Gap("error", file.name, message)])
    if shard and int(shard["count"]) > 1:
        message = f"This is shard {int(shard['number'])} of {int(shard['count'])}. Open its folder for them all."
        return with_findings(checkpoint, [Gap("note", file.name, message)])
    return with_findings(checkpoint, lone_rank_findings(file, checkpoint))


def with_findings(checkpoint: Checkpoint, findings: Sequence[Finding]) -> Checkpoint:
    return replace(checkpoint, findings=(*checkpoint.findings, *findings))


def with_config(checkpoint: Checkpoint) -> Checkpoint:
    """Add the `config.json` beside the weights, unless they carry a config of their own."""
    if checkpoint.config or checkpoint.folder is None:
        return checkpoint
    try:
        config = checkpoint.folder.read_json("config.json") or {}
    except FormatError as error:
        return with_findings(checkpoint, [Finding("warning", "config.json", str(error))])
    return replace(checkpoint, config=config)


def _as_text(file: File) -> bytes:
    return file.head.translate(None, b"\0").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")  # as any Unicode encoding has it


def is_json(file: File) -> bool:
    """Whether it starts as a JSON object does. So does a safetensors file whose header has the right length."""
    return _as_text(file).startswith(b"{") and not registry.format_of(file, ("safetensors",))


def _is_index(file: File) -> bool:
    looks_so = b'"weight_map"' in _as_text(file) or ".index." in file.name
    return looks_so and is_json(file) and not keras_index.is_index(file)


def read_index(file: File) -> tuple[dict[str, str], dict[str, Any]]:
    """An index's map from tensors to files, and its metadata."""
    if why := unknown.placeholder(file, "the index"):
        raise FormatError(why)
    index = read_json(file.source)
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or set(map(type, weight_map.values())) != {str}:
        raise FormatError(f'{file.source.name} is no shard index: it needs a "weight_map" from tensors to file names.')
    stated = index.get("metadata")
    return weight_map, stated if isinstance(stated, dict) else {}


def open_index(file: File) -> Checkpoint:
    weight_map, stated = read_index(file)
    if file.folder is None:
        raise NotFoundError(f"The shards beside {file.source.name} cannot be reached. Open their folder.")
    names = sorted(set(weight_map.values()))
    try:
        checkpoint = _open_shards(file.folder, names, weight_map)
    except NotFoundError:
        if stale := _why_stale(file.name, file.folder, names):
            raise NotFoundError(stale) from None
        raise
    checkpoint = checked_against_index(file, checkpoint, weight_map)
    findings: list[Finding] = []
    if checkpoint.absent and (stale := _why_stale(file.name, file.folder, names)):
        findings.append(StaleIndex("error", file.name, stale))
    if skipped := [name for name in _missing_shards(names)[:_MOST_SHARDS_PROBED] if file.folder.find(name)]:
        message = (
            f"The index never names {some(skipped)}, numbered like its shards, so those tensors are left out here and "
            f"by loaders. Open {shard_set(skipped[0])} for them all, and save that store to get a sound index."
        )
        findings.append(Gap("warning", file.name, message))
    return with_findings(replace(checkpoint, metadata=_merged([checkpoint.metadata, stated])), findings)


def _why_stale(index: str, folder: Folder, named: Sequence[str]) -> str:
    """What to say if shards that an index names are gone, and a whole set that it does not name is there."""
    present = set(folder.entries())
    if present.issuperset(named):
        return ""
    named_sets = set(map(shard_set, named))
    whole = index.removesuffix(".index.json")  # the name of a checkpoint in one file
    others = {
        shard_set(name): name
        for name in sorted(present)
        if name == whole or (SHARD.fullmatch(name) and name.endswith(whole.rpartition(".")[2]))
    }
    for pattern, member in others.items():
        if pattern not in named_sets and present.issuperset(shard_names(member, present)):
            return (
                f"{index} is stale: it names {some(sorted(named_sets), 2)}, but {folder.name} holds all of {pattern}, "
                f"from another save. Open {pattern} instead, and save that store to get a sound index."
            )
    return ""


def shard_names(name: str, present: Collection[str]) -> list[str]:
    """Every name of the numbered set that `name` belongs to, given the names that are there."""
    shard = SHARD.fullmatch(name)
    if not shard:
        return [name]
    width, count = len(shard["number"]), shard["count"]
    limits.enforce(int(count), limits.SHARDS, "shards", f"The set of {name}")
    names = [f"{shard['stem']}-{n:0{width}}-of-{count}{shard['suffix']}" for n in range(int(count) + 1)]
    if names[0] not in present:
        return names[1:] or [name]
    return names if names[-1] in present else names[:-1]  # some writers count from zero


def _missing_shards(names: Collection[str]) -> list[str]:
    """What the numbered sets among `names` need to be whole."""
    given, sets = set(names), {shard_set(name): name for name in names}.values()
    return [name for member in sets for name in shard_names(member, given) if name not in given]


def shard_set(name: str) -> str:
    """What the names of one numbered set have in common."""
    return SHARD.sub(r"\g<stem>-*-of-\g<count>\g<suffix>", name)


def open_numbered(folder: Folder, name: str) -> Checkpoint:
    """The numbered shards that `name` is one of, with no index to go by."""
    return checked_against_split(_open_shards(folder, shard_names(name, {name, *folder.entries()}), {}), name)


def _indexes_beside(files: Sequence[File]) -> list[File]:
    """The usual indexes in the files' folder. A server is not asked, since that would slow every opening."""
    folder = files[0].folder
    if folder is None or folder.remote:
        return []
    if any(file.folder is None or file.folder.name != folder.name for file in files):
        return []
    return [File(source, name, folder) for name in _USUAL_INDEXES if (source := folder.find(name))]


def _checked_against_indexes(checkpoint: Checkpoint, files: Sequence[File], indexes: Sequence[File]) -> Checkpoint:
    """Files that were opened by name may be shards of an index, one of `indexes` or else one that lies beside them."""
    if checkpoint.gaps:
        return checkpoint
    given = {file.name for file in files}
    for index in indexes or _indexes_beside(files):
        try:
            weight_map, _ = read_index(index)
        except (FormatError, OSError):
            continue  # the index was not asked for
        named = set(weight_map.values())
        if given == named:
            return checked_against_index(index, checkpoint, weight_map)
        if given < named:
            lacking = natural_sorted(list(named - given))
            message = f"{index.name} also names the shards {some(lacking)}. Open their folder for them all."
            return with_findings(checkpoint, [Gap("warning" if len(files) > 1 else "note", files[0].name, message)])
    return checkpoint


def _open_shards(folder: Folder, names: list[str], weight_map: Mapping[str, str]) -> Checkpoint:
    limits.enforce(len(names), limits.SHARDS, "shards", folder.name)
    for name in names:
        folder.inside(name)

    def attempt(name: str) -> Checkpoint | WorkbenchError:
        try:
            return read_file(File.inside(folder, name))
        except LimitError:
            raise
        except (NotFoundError, FormatError) as error:
            return error

    results = dict(zip(names, in_parallel(attempt, names, folder.remote), strict=True))
    failed = {name: result for name, result in results.items() if isinstance(result, WorkbenchError)}
    if len(failed) == len(names):
        first = failed[names[0]]
        raise type(first)(f"None of the {plural(len(names), 'shard')} can be opened. {first}")

    lost: dict[str, list[str]] = {name: [] for name in failed}
    for tensor, name in weight_map.items() if failed else ():
        if name in failed:
            lost[name].append(tensor)
    findings, absent = [], {}
    for name, error in failed.items():
        missing = isinstance(error, NotFoundError)
        cause = f"Shard {name} is missing from {folder.searched}. Download or copy it." if missing else str(error)
        held = f" Lost: {plural(len(lost[name]), 'tensor')} ({some(lost[name])})." if lost[name] else ""
        kind = Finding if lost[name] else Gap
        findings.append(kind("error", name, cause + held))
        why = f"shard {name} {'is missing' if missing else 'cannot be read'}"
        absent.update(dict.fromkeys(lost[name] or [f"those in {name}"], why))
    joined = join([result for result in results.values() if isinstance(result, Checkpoint)], weight_map)
    return replace(joined, findings=(*findings, *joined.findings), absent={**absent, **joined.absent}, folder=folder)


def refuse_ranks(names: Sequence[str]) -> None:
    """The files of a parallel run are neither shards, nor copies, nor steps."""
    if len(names) > 1 and all(RANK_IN_NAME.search(name) for name in names):
        raise ArgumentError(
            f"{some(names)} are named like the ranks of a parallel run, each with a slice of every tensor. A "
            "folder that Meta, Megatron or DeepSpeed wrote opens joined. For any other, say how each tensor was cut, "
            'as in wb.open(…, axes={"*.q_proj.weight": 0, "*.o_proj.weight": 1, "*norm*": None}). With axes={}, the '
            "error lists the tensors."
        )


def open_files(files: Sequence[File]) -> Checkpoint:
    """Files from a glob or a list, as one checkpoint."""
    # A URL's name leaves out its query, which may be all that tells two files apart.
    files = list({(file.source.name, file.source.size, file.head): file for file in files}.values())
    if len({file.name for file in files}) < len(files):
        files = [replace(file, name=file.source.name) for file in files]
    remote = any(file.source.remote for file in files)
    are_indexes = in_parallel(_is_index, files, remote)
    indexes = list(compress(files, are_indexes))
    files = [file for file, is_index in zip(files, are_indexes, strict=True) if not is_index] or files
    parts = in_parallel(read_file, files, remote)
    if len(parts) > 1 and len(parts[0].listing) and parts[0].listing.rows.keys() == parts[1].listing.rows.keys():
        refuse_ranks([file.name for file in files])
        raise ArgumentError(
            f"{some(file.name for file in files)} hold the same tensors, so they are not shards of one checkpoint. "
            "Open one, compare two with wb.diff(), or follow them all with wb.history()."
        )
    if all(part.format == "gguf" for part in parts):
        parts.sort(key=lambda part: bool(part.metadata.get("split.no")))  # the first part has the model's metadata
    checkpoint, given = join(parts, {}), {file.name for file in files}
    if lacking := _missing_shards(given):
        message = f"The files are numbered shards, but the set is missing {some(lacking)}."
        checkpoint = with_findings(checkpoint, [Gap("warning", lacking[0], message)])
    checkpoint = checked_against_split(_checked_against_indexes(checkpoint, files, indexes), files[0].name)
    return with_config(checkpoint) if all(stem_of(name) in STANDARD_STEMS for name in given) else checkpoint


def _merged(mappings: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    """The first value for each key. Metadata that decodes on demand stays that way."""
    if all(type(mapping) is dict for mapping in mappings):
        return {key: value for mapping in (*mappings, *reversed(mappings)) for key, value in mapping.items()}
    return ChainMap(*mappings)  # type: ignore[arg-type]


def join(parts: Sequence[Checkpoint], weight_map: Mapping[str, str]) -> Checkpoint:
    """Shards as one checkpoint. Of a name that several hold, the index's choice is kept, or else the first."""
    listing = Listing.join([part.listing for part in parts])
    limits.enforce(len(listing), limits.TENSORS, "tensors", "The set of shards")
    findings = [finding for part in parts for finding in part.findings]
    if len(listing.rows) < len(listing):
        names = pd.Index(listing.names, dtype=object)
        rows = np.flatnonzero(names.duplicated(keep=False))
        holders: dict[str, list[int]] = {}
        for row in rows.tolist():
            holders.setdefault(listing.names[row], []).append(row)
        keep = np.ones(len(listing), bool)
        keep[rows] = False
        for name, held in holders.items():
            keep[next((row for row in held if listing.files[row] == weight_map.get(name)), held[0])] = True
        message = (
            f"{plural(len(holders), 'name is', 'names are')} in more than one shard ({some(holders)}; in "
            f"{some(dict.fromkeys(listing.files[rows]))}). Loaders differ on which copy wins; here it is the "
            f"{'one that the index names' if weight_map else 'first'}. Remove shards left from an earlier save."
        )
        kind = Finding if weight_map else Gap  # with no index to choose, the result may mix two saves
        findings.append(kind("error", next(iter(holders)), message))
        listing = listing.take(keep)
    metadata = _merged([part.metadata for part in parts])
    return replace(
        parts[0],
        private_keys=frozenset(metadata) if any(part.private_keys for part in parts) else None,
        listing=listing,
        format=" + ".join(dict.fromkeys(part.format for part in parts)),
        metadata=metadata,
        findings=tuple(findings),
        absent={name: why for part in parts for name, why in part.absent.items()},
    )
