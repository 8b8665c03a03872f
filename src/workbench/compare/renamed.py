"""Pairing the tensors that only one side has, by their values."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from workbench.compare.distances import compare
from workbench.compare.gaps import Tolerance
from workbench.compare.pairing import Pair
from workbench.core import layout
from workbench.core.arrays import LazyArray
from workbench.core.listing import Listing
from workbench.core.scan import ExecutorLike, Job, scan
from workbench.core.text import plural
from workbench.core.tiles import Box, Shape
from workbench.core.types import Array

_CORNER = 32  # values along each axis that the first look reads
_HASH_BITS = (1 << 64) - 1
_BLOCK_VALUES = 1 << 17  # each takes a few temporary words of 8 bytes

Keys = dict[str, Hashable]  # by name; tensors with identical values have the same key


def with_renamed(pair: Pair, table: pd.DataFrame, executor: ExecutorLike) -> tuple[Pair, pd.DataFrame]:
    """Make one `renamed` row of a removed tensor and an added one, if no other leftover has their values.

    b's tensor takes a's name and orientation, and the column `name_b` keeps its own name.
    """
    table = table.assign(name_b=None)
    removed, added = (table.index[table["status"] == status] for status in ("removed", "added"))
    if removed.empty or added.empty:
        return pair, table
    a, b = pair.a.listing, pair.b.listing
    partners = _likely_partners(a, removed.tolist(), b, added.tolist(), executor)
    identical = _identical(a, b, partners, executor)
    if not identical:
        return pair, table
    old_names, new_names = list(identical), [partners[name] for name in identical]
    rows = table.index.get_indexer(pd.Index(old_names))
    theirs = table.loc[new_names]
    found = {"status": "renamed", "max_abs": 0.0, "rel_l2": 0.0, "cosine": 1.0, "differing": 0, "name_b": new_names}
    for column, values in (found | {key: theirs[key].to_numpy() for key in ("shape_b", "dtype_b")}).items():
        cells = table[column].array.copy()
        cells[rows] = values
        table[column] = pd.Series(cells, table.index, table[column].dtype)
    turned = {b.rows[partners[name]]: array for name, array in identical.items() if array is not None}
    moves = dict(zip(new_names, old_names, strict=True))
    listing = b.with_arrays(turned).renamed(moves.get(name, name) for name in b.names)
    note = f"Paired {plural(len(moves), 'tensor')} by identical values"
    note += f", {len(turned):,} of them transposed." if turned else "."
    return Pair(pair.a, replace(pair.b, listing=listing), [*pair.notes, note]), table.drop(new_names)


def _likely_partners(
    a: Listing, removed: Sequence[str], b: Listing, added: Sequence[str], executor: ExecutorLike
) -> dict[str, str]:
    """Shapes come first, and then a corner of each tensor. Only those that are still alike are read whole."""
    old, new = _by_shape(a, removed), _by_shape(b, added)
    partners: dict[str, str] = {}
    for is_whole in (False, True):
        shared = set(old.values()) & set(new.values())
        old = _hashed(a, {name: key for name, key in old.items() if key in shared}, is_whole, executor)
        new = _hashed(b, {name: key for name, key in new.items() if key in shared}, is_whole, executor)
        pairs = _sole_matches(old, new)
        partners |= pairs
        for old_name, new_name in pairs.items():
            del old[old_name], new[new_name]
    return partners


def _sole_matches(old: Keys, new: Keys) -> dict[str, str]:
    """The new name for each old one, where exactly one tensor on each side has their key."""
    old_counts, new_counts = Counter(old.values()), Counter(new.values())
    new_names = {key: name for name, key in new.items()}
    return {name: new_names[key] for name, key in old.items() if old_counts[key] == new_counts[key] == 1}


def _by_shape(listing: Listing, names: Sequence[str]) -> Keys:
    rows = {name: listing.rows[name] for name in names}
    return {
        name: _either_way(listing.shapes[row])
        for name, row in rows.items()
        if listing.params[row] and row not in listing.unreadable
    }


def _either_way(shape: Shape) -> Shape:
    return tuple(sorted(shape)) if len(shape) == 2 else shape


def _hashed(listing: Listing, keys: Keys, is_whole: bool, executor: ExecutorLike) -> Keys:
    arrays = [listing[name] for name in keys]
    if not is_whole:
        arrays = list(map(_corner, arrays))
    jobs = [Job((array,), tile=array.tile(_BLOCK_VALUES)) for array in arrays]
    hashes = scan(jobs, _block_hash, _add_hashes, executor=executor, label="Pairing by values")
    return {name: (key, found) for (name, key), found in zip(keys.items(), hashes, strict=True)}


def _corner(array: LazyArray) -> LazyArray:
    return layout.crop(array, [slice(0, min(size, _CORNER)) for size in array.shape])


def _block_hash(job: Job, box: Box) -> int:
    """A sum over the values, which depends on where each lies, and not on the dtype or on which axis is which."""
    array = job.arrays[0]
    with np.errstate(all="ignore"):
        values = np.asarray(array.dtype.values(array.read(box)))
        numbers = np.atleast_1d(values.real).astype(np.float64) + 0.0  # -0.0 becomes 0.0
    numbers[np.isnan(numbers)] = np.nan  # whatever its payload
    words = _mixed(numbers.view(np.uint64))
    for along in reversed(box or (slice(0, 1),)):
        words = words @ (_mixed(np.arange(along.start + 1, along.stop + 1, dtype=np.uint64)) | np.uint64(1))
    return int(words)


def _mixed(words: Array) -> Array:
    """Every bit of the result depends on the high bits, which are all that a narrow float sets."""
    for _ in range(2):
        words = (words ^ (words >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return words


def _add_hashes(first: int, second: int) -> int:
    return (first + second) & _HASH_BITS


def _identical(
    a: Listing, b: Listing, partners: Mapping[str, str], executor: ExecutorLike
) -> dict[str, LazyArray | None]:
    """The names in a whose partner has every value the same. One that needed transposing comes with the result."""
    found: dict[str, LazyArray | None] = {}
    equal_among = partial(_equal_among, a, executor)
    as_they_are = {name: b[other] for name, other in partners.items() if a[name].shape == b[other].shape}
    found |= dict.fromkeys(equal_among(as_they_are))
    matrices = [name for name in partners if name not in found and len(a[name].shape) == 2]
    turned = {name: layout.transpose(b[partners[name]], None) for name in matrices}
    return found | {name: turned[name] for name in equal_among(turned)}


def _equal_among(a: Listing, executor: ExecutorLike, others: Mapping[str, LazyArray]) -> list[str]:
    if not others:
        return []
    table = compare(a.take([a.rows[name] for name in others]), Listing.of(others), Tolerance(), executor)
    return table.index[table["status"].isin(["same", "retyped"])].tolist()
