"""The one check that every edit passes: packed weights mean afterwards what they meant before, or it is refused.

A quantised module's codes, scales and zero points may be renamed, tied or dropped together. None may change alone.
"""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workbench.core import dtypes
from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import ArgumentError
from workbench.core.listing import Listing
from workbench.core.types import Array
from workbench.formats.onnx.quantisation import Quantisation
from workbench.quantised.detection import detect
from workbench.quantised.packing import Packing, incomplete_modules

_SCALE_DTYPES = (dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT32, dtypes.FLOAT64)


class _Module(NamedTuple):
    rows: list[int]
    weight_key: Hashable  # equal for two modules that decode to the same weight


def guarded(verb: str, before: Checkpoint, after: Checkpoint) -> Checkpoint:
    """`after`, which an edit made of `before`, unless it has spoilt a module. `verb` is for the error."""
    after = replace(after, selected_from=None)
    if (packing := detect(before)) is None:
        return after
    require_whole_modules(before)
    old, new = _identities(before.listing), _identities(after.listing)
    surviving = set(new)
    for row in np.flatnonzero(packing.is_member).tolist():
        if old[row] not in surviving:
            raise _refusal(verb, before.listing.names[row], packing)
    if after.listing.names is not before.listing.names:
        _require_same_modules(verb, before, packing, after)
    return after


def _require_same_modules(verb: str, before: Checkpoint, packing: Packing, after: Checkpoint) -> None:
    """Modules are found by their names, so new names could part a module's tensors, or pair them with another's."""
    old, new = _identities(before.listing), _identities(after.listing)
    repacked = detect(after)
    known_weights = {module.weight_key for module in _modules(before.listing, packing, old)}
    is_mended = bool(packing.problem) and repacked is not None and not repacked.problem
    sound_rows = set[int]()
    for module in _modules(after.listing, repacked, new) if repacked else ():
        if is_mended or module.weight_key in known_weights:
            sound_rows.update(module.rows)
    has_fixed_names = isinstance(before.extra, Quantisation) or packing.settings.comfy_layers
    hint = "" if has_fixed_names else " Or give all of the module's tensors one new prefix."
    members = {old[row]: row for row in np.flatnonzero(packing.is_member).tolist()}
    for row, identity in enumerate(new):
        if row not in sound_rows and identity in members:
            raise _refusal(verb, before.listing.names[members[identity]], packing, hint)


def _identities(listing: Listing) -> list[Hashable]:
    """For each row, what stays the same for as long as its values do, under whatever name."""
    return list(zip(map(id, listing.places.tolist()), listing.offsets.tolist(), listing.shapes.tolist(), strict=True))


def _modules(listing: Listing, packing: Packing, identities: list[Hashable]) -> Iterator[_Module]:
    names = listing.names.tolist()
    for prefix, rows in packing.members:
        tensors = tuple([(names[row].removeprefix(prefix), identities[row]) for row in rows])
        yield _Module(rows, (tensors, packing.settings.by_name(prefix)))


def guarded_drop(before: Checkpoint, after: Checkpoint) -> Checkpoint:
    """`after`, which lacks some tensors of `before`, unless it keeps a part of a module."""
    after = replace(after, selected_from=before.selected_from or before)
    if packing := detect(before):
        for kept, lost in incomplete_modules(before.listing, packing, after.listing, scales_too=True):
            hint = f" Or drop the whole module, with {kept!r:.300}."
            raise _refusal("drop", lost, packing, hint)
    return after


def require_whole_modules(checkpoint: Checkpoint) -> None:
    """Refuse a selection that holds codes without their scales, since they would pass for weights."""
    if checkpoint.selected_from and (packing := detect(checkpoint)) and packing.lacks_scales:
        raise ArgumentError(packing.problem)


def require_safe_cast(checkpoint: Checkpoint, targets: Array, named: Array) -> None:
    """A scale may be cast only from one ordinary float to another, and only if it was named in full.

    `targets` has each tensor's new dtype, and `named` is a mask of those named in full.
    """
    listing = checkpoint.listing
    changed = targets != listing.dtypes
    if not changed.any() or (packing := detect(checkpoint)) is None:
        return
    require_whole_modules(checkpoint)
    is_part = packing.is_member | packing.is_auxiliary
    is_suspect = is_part | bool(packing.problem)  # in an unknown scheme, any tensor may be a scale
    is_codes = np.zeros(len(listing), bool)
    is_codes[[module.rows[0] for module in packing.members]] = True
    for row in np.flatnonzero(changed & is_suspect).tolist():
        is_float_scale = not is_codes[row] and listing.dtypes[row] in _SCALE_DTYPES and targets[row] in _SCALE_DTYPES
        if is_part[row] and not is_float_scale:
            raise _refusal("cast", listing.names[row], packing)
        if not named[row]:
            raise _refusal("cast", listing.names[row], packing, " To round this tensor as it is, name it in full.")


def _refusal(verb: str, name: str, packing: Packing, hint: str = "") -> ArgumentError:
    way_out = "Call dequantize() first, and edit the weights that it gives."
    if packing.problem:
        way_out = f"Edit the weights after dequantize(), which is refused for now: {packing.problem}"
    return ArgumentError(
        f"Cannot {verb} {name!r:.300}: the checkpoint is quantised ({packing.scheme}), and its codes and scales would "
        f"no longer agree. {way_out}{hint}"
    )
