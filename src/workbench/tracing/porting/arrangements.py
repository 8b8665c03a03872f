"""The ways in which some of the source's matrices may make some of the target's, where all take one input."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import combinations, islice, permutations
from math import prod
from typing import NamedTuple

from workbench.core.tiles import Shape
from workbench.tracing.porting import recipes
from workbench.tracing.porting.recipes import Recipe
from workbench.tracing.porting.uses import Attention

_MOST_SUBSETS, _MOST_ORDERS = 12, 24


class Rope(NamedTuple):
    head_size: int
    rotated: int  # rows of each head
    to_halves: bool


class Arrangement(NamedTuple):
    """The chosen sources are cut into pieces, such as q, k and v, and the pieces are put together as the targets."""

    sources: tuple[int, ...]
    sizes: tuple[int, ...]  # the rows of each piece, in the source's order
    order: tuple[int, ...]  # the pieces in the target's order
    source_groups: int = 1  # how many times the pieces take turns in a fused source
    target_groups: int = 1
    rope: Rope | None = None
    value: int = 2  # the piece that RoPE leaves alone
    channels_last: bool = False  # a linear layer takes the patches of a convolution with their channels last

    @property
    def oddness(self) -> int:
        """Higher for those that fewer implementations use."""
        is_reordered = self.order != tuple(sorted(self.order))
        is_partial = self.rope is not None and self.rope.rotated < self.rope.head_size
        usual = [is_reordered, self.source_groups > 1, self.target_groups > 1, bool(self.rope), self.channels_last]
        return sum(usual) + is_partial + 2 * (self.value != 2)

    def apply(self, sources: Sequence[Recipe], target_rows: Sequence[int]) -> list[Recipe]:
        """A recipe for each target. The same arrangement serves matrices and their biases."""
        pieces = list(sources)
        if tuple(source.shape[0] for source in sources) != self.sizes:
            pieces = recipes.split(recipes.joined(sources), self.sizes, self.source_groups)
        if self.rope:
            pieces = [
                piece if at == self.value else recipes.rope_reordered(piece, *self.rope)
                for at, piece in enumerate(pieces)
            ]
        pieces = [pieces[at] for at in self.order]
        if len(pieces) == len(target_rows):
            return pieces
        return recipes.split(recipes.joined(pieces, self.target_groups), target_rows)


@lru_cache(maxsize=256)
def arrangements(
    sources: tuple[tuple[Shape, Attention | None], ...], targets: tuple[Shape, ...]
) -> tuple[Arrangement, ...]:
    """All that the shapes allow, the likeliest first."""
    rows, wanted = [shape[0] for shape, _ in sources], tuple(shape[0] for shape in targets)
    found: list[Arrangement] = []
    for chosen in islice(_subsets(rows, sum(wanted)), _MOST_SUBSETS):
        shape, attention = sources[chosen[0]]
        chosen_rows = tuple(rows[source] for source in chosen)
        options = list(_of_pieces(chosen, chosen_rows, wanted, attention, width=prod(shape[1:])))
        if _has_window(shape) != _has_window(targets[0]):
            options += [option._replace(channels_last=True) for option in options]
        for option in options:
            found += _with_rope(option, attention)

    def unlikeliness(arrangement: Arrangement) -> int:
        takes_other_sources = arrangement.sources != found[0].sources
        return arrangement.oddness + takes_other_sources

    return tuple(sorted(found, key=unlikeliness))


def _has_window(shape: Shape) -> bool:
    """Whether it is a convolution over more than one place."""
    return prod(shape[2:]) > 1


def _subsets(rows: Sequence[int], total: int) -> Iterator[tuple[int, ...]]:
    """Choices of sources that have as many rows as the targets: runs of neighbours, and then others."""
    runs = [tuple(range(start, stop + 1)) for start in range(len(rows)) for stop in range(start, len(rows))]
    others = [chosen for count in (2, 3) for chosen in combinations(range(min(len(rows), 6)), count)]
    return (chosen for chosen in dict.fromkeys(runs + others) if sum(rows[at] for at in chosen) == total)


def _of_pieces(
    chosen: tuple[int, ...], have: tuple[int, ...], wanted: tuple[int, ...], attention: Attention | None, width: int
) -> Iterator[Arrangement]:
    if len(have) == len(wanted) == 1:
        yield Arrangement(chosen, have, (0,))
        for sizes in _hidden_pieces(have[0], attention, width):
            turns = _turns(sizes, attention)
            for order in permutations(range(len(sizes))):
                in_source = tuple(sizes[at] for at in order)
                back = tuple(map(order.index, range(len(sizes))))
                for ours, theirs in ((a, b) for a in turns for b in turns):
                    yield Arrangement(chosen, in_source, back, ours, theirs)
                    if in_source != sizes:
                        yield Arrangement(chosen, sizes, order, ours, theirs)
    elif len(wanted) == 1:
        for order in islice(permutations(range(len(have))), _MOST_ORDERS):
            yield from (Arrangement(chosen, have, order, 1, groups) for groups in _turns(have, attention))
    elif sorted(have) == sorted(wanted):
        yield from (Arrangement(chosen, have, order) for order in islice(_orders(have, wanted), _MOST_ORDERS))
    else:
        for places in islice(permutations(range(len(wanted))), _MOST_ORDERS):
            sizes, order = tuple(wanted[at] for at in places), tuple(map(places.index, range(len(wanted))))
            turns = _turns(sizes, attention) if len(have) == 1 else [1]
            yield from (Arrangement(chosen, sizes, order, groups) for groups in turns)


def _orders(have: Sequence[int], wanted: Sequence[int], taken: tuple[int, ...] = ()) -> Iterator[tuple[int, ...]]:
    """Each way to give every target a source of its own size."""
    if len(taken) == len(wanted):
        yield taken
        return
    for at, size in enumerate(have):
        if at not in taken and size == wanted[len(taken)]:
            yield from _orders(have, wanted, (*taken, at))


def _hidden_pieces(rows: int, attention: Attention | None, width: int) -> list[tuple[int, ...]]:
    """What a matrix may be made of, where both sides fuse it: q, k and v, or else two halves."""
    halves = [(rows // 2, rows // 2)] if rows % 2 == 0 and (attention or rows > width) else []
    if not attention:
        return [*halves]
    thirds = [(q, (rows - q) // 2, (rows - q) // 2) for q in dict.fromkeys([rows // 3, width])]
    whole_heads = [sizes for sizes in thirds if all(size > 0 and size % attention.head_size == 0 for size in sizes)]
    return [sizes for sizes in whole_heads if sum(sizes) == rows] or [*halves]


def _turns(sizes: Sequence[int], attention: Attention | None) -> list[int]:
    """Fused pieces lie one after another, or take turns: once a key/value head, or row by row."""
    groups = min(sizes) // attention.head_size if attention else min(sizes)
    return [1, groups] if groups > 1 and all(size % groups == 0 for size in sizes) else [1]


def _with_rope(plain: Arrangement, attention: Attention | None) -> Iterator[Arrangement]:
    yield plain
    if not attention or not attention.rotates or len(plain.sizes) != 3:
        return
    head_size = attention.head_size
    if any(size % head_size for size in plain.sizes):
        return
    # In either model v is taken to come last, or first.
    for value in dict.fromkeys([2, plain.order[2], 0]):
        for rotated in (head_size, head_size // 2, head_size // 4):
            if rotated >= 4 and rotated % 2 == 0 and plain.sizes[value] == min(plain.sizes):
                for to_halves in (False, True):
                    yield plain._replace(rope=Rope(head_size, rotated, to_halves), value=value)
