"""What the rows of a position table stand for: places in a sequence, or the patches of a picture."""

import re
from collections.abc import Mapping
from math import isqrt, prod
from typing import NamedTuple

from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import ArgumentError
from workbench.core.text import plural, shape_text
from workbench.core.tiles import Shape
from workbench.models.config import HIDDEN_KEYS, Config, part_for, size_of
from workbench.models.ends import names_with_role
from workbench.models.matrices import filter_axes
from workbench.models.parts import Part, Tower, part_of, tower_of
from workbench.models.roles import Role, role_of

# Learned tokens that join the patches, in the order in which models put them, and what their tensors are called.
# transformers' `register_tokens` are left out, since they get no position.
_BEFORE_THE_PATCHES = {
    "class": ("cls_token", "class_token", "class_embedding", "cls"),
    "distillation": ("distillation_token", "dist_token"),
    "register": ("reg_token",),
}
_AFTER_THE_PATCHES = {"detection": ("detection_tokens",)}
_PATCH_FILTERS = ("patch_embed.proj.weight", "patch_embeddings.projection.weight", "patch_embedding.weight")
_BY_BLOCK = re.compile(r"levels\.\d+\.pos_embed$")  # NesT's has four axes too: (1, blocks, patches in a block, width)


class Grid(NamedTuple):
    """Patches in reading order, and the names of the other rows."""

    height: int
    width: int
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()

    @property
    def patches(self) -> range:
        """Their rows in the table."""
        return range(len(self.before), len(self.before) + self.height * self.width)

    def labels(self) -> list[str]:
        """A name for each row of the table.

        >>> Grid(2, 2, before=("class",)).labels()
        ['class', '0,0', '0,1', '1,0', '1,1']
        """
        patches = (f"{row},{column}" for row in range(self.height) for column in range(self.width))
        return [*self.before, *patches, *self.after]


class Positions(NamedTuple):
    grid: Grid | None  # None for a sequence, and for patches whose grid is recorded nowhere
    note: str = ""  # how the grid is known, or how to give it
    channels_first: bool = False  # it is stored as (1, channels, height, width)


def patch_tables(checkpoint: Checkpoint) -> list[str]:
    """The position tables that belong to a picture, going by their neighbours or by their extra axes."""
    listing = checkpoint.listing
    pairs = zip(listing.names.tolist(), listing.shapes.tolist(), strict=True)
    shapes = {name: shape for name, shape in pairs if len(shape) >= 2}
    named = [name for name in names_with_role(Role.POSITION_TABLE, shapes) if part_of(name, 2) is Part.WEIGHTS]
    return [name for name in named if len(shapes[name]) > 2 or _is_of_patches(checkpoint, name)]


def positions_of(checkpoint: Checkpoint, name: str, given: tuple[int, int] | None = None) -> Positions | None:
    """What a position table's rows are; None for another tensor. With a `given` grid, any tensor is taken for one."""
    shape = checkpoint.listing[name].shape
    if len(shape) < 2 or (given is None and role_of(name) is not Role.POSITION_TABLE):
        return None
    if prod(shape[:-2]) > 1:
        return _from_axes(checkpoint, name, shape, given)
    rows = shape[-2]
    if given:
        return _as_given(checkpoint, name, rows, given)
    if not _is_of_patches(checkpoint, name):
        return Positions(None)
    stated = _stated_grid(checkpoint, name)
    if stated and (grid := _with_tokens(checkpoint, name, rows, stated)):
        return Positions(grid, f"{_described(grid)} The grid follows from the config.")
    side = isqrt(rows)
    example = f"{side}, {side}" if _with_tokens(checkpoint, name, rows, (side, side)) else "height, width"
    why = "No config gives the grid of patches"
    if stated:
        why = f"The config's {stated[0]} × {stated[1]} patches do not account for these {rows:,} rows"
    return Positions(None, f"{why}. If you know the grid, give it: store.embeddings(name, grid=({example})).")


def _described(grid: Grid) -> str:
    parts = [f"The rows are {grid.height} × {grid.width} patches in reading order"]
    for side, names in (("after", grid.before), ("before", grid.after)):
        kinds = [name.partition(" ")[0] for name in names]
        if kinds:
            counts = (plural(kinds.count(kind), f"{kind} token") for kind in dict.fromkeys(kinds))
            parts.append(f"{side} {' and '.join(counts)}")
    return ", ".join(parts) + "."


def _beside(checkpoint: Checkpoint, name: str, endings: tuple[str, ...]) -> tuple[str, Shape] | None:
    """The tensor with one of these names in the table's own module, or else in the nearest one above it."""
    prefixes = ["", *(name[: separator.end()] for separator in re.finditer(r"[./]", name))]
    candidates = (prefix + ending for prefix in reversed(prefixes) for ending in endings)
    return next(((found, checkpoint.listing[found].shape) for found in candidates if found in checkpoint.listing), None)


def _is_of_patches(checkpoint: Checkpoint, name: str) -> bool:
    if _beside(checkpoint, name, ("word_embeddings.weight", "token_embedding.weight")) and not tower_of(name):
        return False
    has_patches = _beside(checkpoint, name, (*_PATCH_FILTERS, *_BEFORE_THE_PATCHES["class"]))
    return bool(has_patches or tower_of(name) is Tower.VISION or _stated_grid(checkpoint, name))


def _pair(value: object) -> tuple[int, int] | None:
    """A config's height and width, which may be one number for both."""
    sides = value if isinstance(value, list | tuple) else (value, value)
    return (sides[0], sides[1]) if len(sides) == 2 and all(type(side) is int and side > 0 for side in sides) else None


def _patch_filters(checkpoint: Checkpoint, name: str) -> Shape | None:
    """The outputs, inputs, height and width of the convolution that makes the patches."""
    found = _beside(checkpoint, name, _PATCH_FILTERS)
    axes = filter_axes(*found) if found else None
    return tuple(found[1][axis] for axis in axes) if found and axes else None


def _stated_grid(checkpoint: Checkpoint, name: str) -> tuple[int, int] | None:
    config: Config = part_for(checkpoint.config, name)
    picture, patch = _pair(config.get("image_size", config.get("img_size"))), _pair(config.get("patch_size"))
    if stride := _pair([config.get("frequency_stride"), config.get("time_stride")]):  # a spectrogram's patches overlap
        picture = _pair([config.get("num_mel_bins"), config.get("max_length")])
    match config.get("pretrained_cfg"):
        case {"input_size": [_, height, width]} if filters := _patch_filters(checkpoint, name):  # timm's
            picture, patch = _pair([height, width]), _pair(filters[2:])
    if not picture or not patch:
        return None
    return _pair([(size - side) // step + 1 for size, side, step in zip(picture, patch, stride or patch, strict=True)])


def _learned_tokens(checkpoint: Checkpoint, name: str, kinds: Mapping[str, tuple[str, ...]]) -> tuple[str, ...]:
    labels: list[str] = []
    for kind, endings in kinds.items():
        found = _beside(checkpoint, name, endings)
        count = prod(found[1][:-1]) if found else 0
        if count < checkpoint.listing[name].shape[-2]:
            labels += [kind] if count == 1 else [f"{kind} {number}" for number in range(count)]
    return tuple(labels)


def _with_tokens(checkpoint: Checkpoint, name: str, rows: int, sides: tuple[int, int]) -> Grid | None:
    """The grid, if the model's learned tokens account for every other row. Some models give them no position."""
    before = _learned_tokens(checkpoint, name, _BEFORE_THE_PATCHES)
    after = _learned_tokens(checkpoint, name, _AFTER_THE_PATCHES)
    if rows == prod(sides):
        return Grid(*sides)
    return Grid(*sides, before, after) if rows == len(before) + prod(sides) + len(after) else None


def _as_given(checkpoint: Checkpoint, name: str, rows: int, given: tuple[int, int]) -> Positions:
    if grid := _with_tokens(checkpoint, name, rows, given):
        return Positions(grid, _described(grid))
    spare = rows - prod(given)
    if not 0 < spare < prod(given):
        raise ArgumentError(f"grid={given} makes {prod(given):,} patches, but {name!r} has {plural(rows, 'row')}.")
    grid = Grid(*given, tuple(f"extra {number}" for number in range(spare)))
    return Positions(grid, f"{_described(grid)} Nothing says what is extra, so it is taken to come first, as in ViT.")


def _from_axes(checkpoint: Checkpoint, name: str, shape: Shape, given: tuple[int, int] | None) -> Positions | None:
    """A table with an axis each for the grid's height and width. The channels may come before or after them."""
    if prod(shape[:-3]) != 1 or (given is None and (len(shape) == 3 or _BY_BLOCK.search(name))):
        return None
    first, middle, last = shape[-3:]
    if given:
        is_last, is_first = given == (first, middle), given == (middle, last)
    else:
        filters = _patch_filters(checkpoint, name)
        channels = filters[0] if filters else size_of(part_for(checkpoint.config, name), *HIDDEN_KEYS)
        is_last, is_first = last == channels, first == channels
        if is_last == is_first:
            is_last, is_first = first == middle, middle == last
    if not is_last and not is_first:
        raise ArgumentError(
            f"{name!r} has shape {shape_text(shape)}. Say which axes are its grid of patches, with "
            f"grid=({first}, {middle}) or grid=({middle}, {last})."
        )
    grid = Grid(first, middle) if is_last else Grid(middle, last)
    return Positions(grid, f"{_described(grid)} It is stored as {shape_text(shape)}.", channels_first=not is_last)
