"""What diff and diagnose need: a source in a `.sbs` file's terms, and the index in a source's terms."""

from collections.abc import Iterable

from workbench.core import layout
from workbench.core.arrays import LazyArray
from workbench.core.checkpoint import Checkpoint
from workbench.core.listing import Listing
from workbench.core.tiles import Shape
from workbench.formats.sbs.index import Scope, by_key, scopes
from workbench.formats.sbs.reader import Details
from workbench.gemma.conversion import planning, sources
from workbench.gemma.conversion.native import HALVES


def line_up(source: Checkpoint, sbs: Checkpoint) -> Listing:
    """The source's tensors under the `.sbs` file's names and shapes. Those with no place there keep their own."""
    naming = sources.find_naming(source)
    if not naming.recognised() or sources.read_only_model(sbs):
        return source.listing
    sources.require_plain_weights(source)
    dialect, config = sbs.extra if isinstance(sbs.extra, Details) else ("current", None)
    config, stored = config or sources.find_config(source)[0], sbs.listing
    reshape_att = any(name.startswith("att_w_") for name in stored.rows)
    entries = by_key(scopes(config))
    derivations = [
        (entry, derivation)
        for entry, derivation in planning.derive_all(naming, config, dialect, reshape_att)
        if all(read.found == read.expected for read in derivation.reads)
    ]
    arrays: dict[str, LazyArray] = {}
    for entry, derivation in derivations:
        matrix = layout.reshape(derivation.array, entry.matrix_shape)
        halves = [f"{name}_{entry.layer}" for name in HALVES.get(entry.name, ())]
        is_stored_in_halves = bool(halves) and halves[0] in stored
        if is_stored_in_halves:
            first, second = halves
            cut = entries[first].shape[0]
            arrays[first] = layout.crop(matrix, [slice(cut)])
            arrays[second] = layout.crop(matrix, [slice(cut, None)])
        if entry.key in stored and stored[entry.key].shape == (1, matrix.size):
            arrays[entry.key] = layout.reshape(matrix, (1, -1))
        elif entry.key in stored or not is_stored_in_halves:
            arrays[entry.key] = matrix
    for name, status, _ in planning.find_leftovers(naming, config, (derivation for _, derivation in derivations)):
        if status != "tied":
            arrays.setdefault(name, source.listing[name])
    return Listing.of(arrays)


def expected_shapes(found: Checkpoint, wanted: Iterable[Scope], others: Iterable[Scope] = ()) -> dict[str, Shape]:
    """The tensors that `wanted` need, and those of `others` that are there, as `found` would name and shape them."""
    present = {name: shape for name, shape in _needed(found, others).items() if name in found.listing}
    return present | _needed(found, wanted)


def _needed(found: Checkpoint, wanted: Iterable[Scope]) -> dict[str, Shape]:
    naming = sources.find_naming(found)
    shapes: dict[str, Shape] = {}
    for scope in wanted:
        planning.require_sizes(scope.config)
        for entry in scope.needed:
            reads = naming.derive(scope, entry, scope.config.dialect).reads
            shapes |= {read.name: read.expected for read in reads}
            if entry.name == "c_embedding" and naming.head:
                shapes[naming.head] = reads[0].expected
    return shapes
