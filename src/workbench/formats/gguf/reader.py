"""GGUF, llama.cpp's format: typed metadata, a table of tensors, then their aligned bytes.

A checkpoint's `metadata` and `extra` are both a `metadata.Metadata`. Of split files, `extra` is the first's.
"""

from collections import Counter

import numpy as np

from workbench.core.checkpoint import Checkpoint, Finding
from workbench.core.errors import FormatError
from workbench.core.listing import Listing
from workbench.core.text import plural, shape_text, some
from workbench.core.types import Array
from workbench.formats import ranges
from workbench.formats.gguf.big_endian import big_endian_array
from workbench.formats.gguf.config import model_config
from workbench.formats.gguf.header import MAGIC, Entry, read_header
from workbench.formats.gguf.metadata import Field, Metadata
from workbench.formats.gguf.tensor_types import dtypes_of
from workbench.storage.files import File

DEFAULT_ALIGNMENT = 32
_FARTHEST = 1 << 61  # an offset is cut to this, so that sums fit in an int64; it lies past the end of any file


def recognise(file: File) -> bool:
    return file.head.startswith(MAGIC) and b"\0" in file.head[4:8].ljust(4, b"\0")  # a small version; not text


def read(file: File) -> Checkpoint:
    header = read_header(file.source)
    metadata, findings = _metadata(file, header.fields)
    alignment = _alignment(file, metadata)
    data_start = header.end + -header.end % alignment

    entries = sorted({entry.name: entry for entry in header.entries[::-1]}.values(), key=lambda entry: entry.offset)
    starts = np.array([data_start + min(entry.offset, _FARTHEST) for entry in entries], np.int64)
    names, shapes = [entry.name for entry in entries], [entry.shape for entry in entries]
    kinds = dtypes_of(entries, file.source.size - data_start, alignment)
    listing = Listing.stored(file.source, names, shapes, kinds, starts, file.name)
    if header.big_endian:
        places = enumerate(zip(starts.tolist(), shapes, listing.dtypes, strict=True))
        listing = listing.with_arrays({row: big_endian_array(file.source, *place) for row, place in places})
    unknown = np.array([dtype.kind == "opaque" for dtype in listing.dtypes], bool)
    sizes = np.where(unknown, np.maximum(np.diff(starts, append=file.source.size), 0), listing.nbytes)
    ends = starts + sizes

    listing, repeats = _check_names(file, listing, header.entries)
    listing, partial = _check_rows(file, listing)
    listing, overlaps = ranges.check_overlaps(file, listing, starts, ends)
    listing, truncation = ranges.check_truncation(file, listing, ends)
    listing.nbytes[unknown] = sizes[unknown]
    findings += [*truncation, *_unknown_types(file, listing, unknown), *repeats, *partial, *overlaps]
    if not findings:
        findings += _check_padding(file, listing, starts, ends, data_start, alignment)
    return Checkpoint(listing, "gguf", metadata, model_config(metadata, listing), tuple(findings), extra=metadata)


def _metadata(file: File, fields: list[tuple[str, Field]]) -> tuple[Metadata, list[Finding]]:
    first: dict[str, Field] = {}
    for key, field in fields:
        first.setdefault(key, field)
    if len(first) == len(fields):
        return Metadata(first), []
    repeats = [key for key, count in Counter(key for key, _ in fields).items() if count > 1]
    message = (
        f"The metadata has {some(repeats)} more than once; the first value is used. llama.cpp and the gguf package "
        "refuse such a file: save this store to get a sound one."
    )
    return Metadata(first), [Finding("warning", file.name, message)]


def _alignment(file: File, metadata: Metadata) -> int:
    alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    if type(alignment) is not int or not 0 < alignment < 1 << 32:
        raise FormatError(
            f"In {file.source.name}, general.alignment is {metadata.fields['general.alignment']!r}, and must be a "
            "positive uint32. There is no telling where the tensors start: download or convert the file again."
        )
    return alignment


def _unknown_types(file: File, listing: Listing, unknown: Array) -> list[Finding]:
    if not unknown.any():
        return []
    message = (
        f"Unknown dtype ({some(dict.fromkeys(listing.dtype_names[unknown]))}) in "
        f"{plural(int(unknown.sum()), 'tensor')} ({some(listing.names[unknown])}). The file comes from a fork of "
        "llama.cpp, uses a type that was since removed, or is newer than the gguf package: try pip install -U gguf, "
        "or quantise the model again."
    )
    return [Finding("error", file.name, message)]


def _check_names(file: File, listing: Listing, entries: list[Entry]) -> tuple[Listing, list[Finding]]:
    if len(entries) == len(listing):
        return listing, []
    repeats = [name for name, count in Counter(entry.name for entry in entries).items() if count > 1]
    message = f"More than one tensor is called {some(repeats)}, so there is no telling which is meant. Convert again."
    rows = np.array([listing.rows[name] for name in repeats])
    why = f"{file.name} has two tensors of this name"
    return ranges.lose(listing, rows, why), [Finding("error", file.name, message)]


def _check_rows(file: File, listing: Listing) -> tuple[Listing, list[Finding]]:
    """Each row must be a whole number of blocks."""
    pairs = zip(listing.shapes, listing.dtypes, strict=True)
    rows = np.flatnonzero([(shape[-1] if shape else 1) % dtype.block_values for shape, dtype in pairs])
    if not rows.size:
        return listing, []
    dtype = listing.dtypes[rows[0]]
    message = (
        f"Shape and dtype disagree in {plural(rows.size, 'tensor')} ({some(listing.names[rows])}). The first has "
        f"shape {shape_text(listing.shapes[rows[0]])}, but a row of {dtype} is a multiple of {dtype.block_values} "
        "values. The header is wrong: convert the model again."
    )
    why = f"its rows in {file.name} are not a whole number of blocks"
    return ranges.lose(listing, rows, why), [Finding("error", file.name, message)]


def _check_padding(
    file: File, listing: Listing, starts: Array, ends: Array, data_start: int, alignment: int
) -> list[Finding]:
    """Each tensor should start at the first aligned place after the one before. No value is harmed if not."""
    findings = []
    padded = np.maximum.accumulate(np.concatenate([[data_start], ends + -ends % alignment]))
    if (misplaced := np.flatnonzero((starts != padded[:-1]) & (ends > starts))).size:
        message = (
            f"The byte ranges leave a gap, or ignore the alignment of {alignment}, before "
            f"{plural(misplaced.size, 'tensor')} ({some(listing.names[misplaced])}). llama.cpp refuses such a file; "
            "saving this store writes a sound one."
        )
        findings.append(Finding("warning", file.name, message))
    if (extra := file.source.size - int(padded[-1])) > 0:
        advice = f"Every tensor is present. Save this store again, or cut the file to {padded[-1]:,} bytes."
        if file.source.read(int(padded[-1]), min(extra, 4)) == MAGIC:
            advice = "They are another GGUF file. Parts of a split model cannot be joined by cat: keep them apart."
        message = f"The file has {extra:,} trailing bytes after its last tensor. {advice}"
        findings.append(Finding("warning", file.name, message))
    return findings
