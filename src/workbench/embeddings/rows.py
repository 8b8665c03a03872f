"""What is true of each row of a token table: its norm, and whether it is empty, repeated or untrained."""

import operator
import re

import numpy as np
import pandas as pd

from workbench.core.arrays import LazyArray
from workbench.core.row_scan import kernel_blocks, read_rows, rows_of, scan_rows
from workbench.core.scan import ExecutorLike, Piece
from workbench.core.types import Array
from workbench.tokens.vocabulary import Tokenizer

FLAGS = ("special", "padding", "zero", "nan", "duplicate", "untrained")

# A row that never gets a gradient decays towards zero: its norm is below this share of the median.
_FADED = 0.25
# Where the table is also the output head, such rows all get the same push instead, and end up in one huddle.
# Distances are shares of the median distance from the mean row. In GPT-2, BERT, T5 and SmolLM2 a huddle's rows lie
# within about 0.1 of its centre, and ordinary words beyond 0.6.
_HUDDLED = 0.25
_RADII, _LEAST_REACH, _MOST_REACH = 5, 0.15, 0.35  # a huddle reaches this many of its own radii, within these bounds
_WIDEST_HUDDLE = 0.2  # in radius; Flan-T5's trained sentinels, which only resemble each other, have 0.23
_SMALLEST_HUDDLE, _MOST_HUDDLES = 4, 4
# Rows that kept some of their random start form a wider cloud, of radius 0.21 in multilingual BERT and 0.34 in RoBERTa.
# Trained rows can be as alike as that, so only rows that no text can reach may mark one out.
_WIDEST_CLOUD, _CLOUD_RADII = 0.4, 1.3
# transformers starts an added token at the mean row. The nearest trained rows, in Flan-T5, lie 0.21 from it.
_AT_THE_MEAN = 0.15
# With mean_resizing=False it draws the row at random, which shows only where trained rows look otherwise.
_SIGMAS, _MOST_LOOKALIKES = 4, 0.01
_NARROWEST = 32  # in fewer dimensions, rows come that close by chance
_SEEDS = 192
RESERVED = re.compile(r"[<\[].*(?:unused|reserved|placeholder|dummy)", re.I)


def row_table(
    array: LazyArray,
    tokenizer: Tokenizer | None,
    of_tokens: bool,
    initial_std: float | None,
    executor: ExecutorLike = None,
) -> dict[str, Array]:
    """`norm`, and a mask for each of `FLAGS`. Huddles and added rows are looked for only in a table `of_tokens`.

    `initial_std` is that of the values of a newly made row, where the config gives it.
    """
    rows, width = array.shape
    squares, hashes, total = _measure(array, executor)
    norm, finite, zero = np.sqrt(squares), np.isfinite(squares), squares == 0

    special, padding = np.zeros(rows, bool), np.zeros(rows, bool)
    if tokenizer is not None:
        special[[token for token in tokenizer.special if token < rows]] = True
        padding[len(tokenizer) :] = True
        padding[: len(tokenizer)] = [piece is None for piece in tokenizer.pieces[:rows]]
    sound = finite & ~zero
    duplicate = pd.DataFrame({"squares": squares, "hash": hashes}).duplicated(keep=False).to_numpy() & sound

    untrained, ordinary = zero.copy(), sound & ~padding
    if ordinary.any():
        untrained |= norm < _FADED * np.median(norm[ordinary])
        if of_tokens and width >= _NARROWEST:
            suspects = _never_in_text(tokenizer, padding) if tokenizer is not None else padding
            mean = total / finite.sum()
            from_mean = _distances(array, [mean], executor)
            untrained |= _huddled(array, mean, from_mean, sound & ~untrained, ordinary, suspects, executor)
            untrained |= from_mean < _AT_THE_MEAN * np.median(from_mean[ordinary])
            if initial_std:
                looks_random = _looks_random(norm, mean, from_mean, initial_std)
                untrained |= _added_at_random(looks_random, ordinary, tokenizer)
    masks = special, padding, zero, ~finite, duplicate, untrained & ~padding
    return {"norm": norm, **dict(zip(FLAGS, masks, strict=True))}


def row_norms(array: LazyArray, executor: ExecutorLike = None) -> Array:
    return np.sqrt(_measure(array, executor)[0])


def flag_text(columns: dict[str, Array]) -> Array:
    """Each row's flags in words, such as "special, untrained"."""
    codes = sum(columns[flag].astype(np.int64) << place for place, flag in enumerate(FLAGS))
    words = [", ".join(f for place, f in enumerate(FLAGS) if code >> place & 1) for code in range(1 << len(FLAGS))]
    return np.array(words, object)[codes]


_Measures = tuple[list[tuple[Array, Array]], Array]


def _measure(array: LazyArray, executor: ExecutorLike) -> tuple[Array, Array, Array]:
    """Each row's sum of squares and its hash, and the sum of the finite rows."""
    multipliers = np.random.default_rng(0).integers(1 << 32, size=array.shape[1], dtype=np.uint32) | np.uint32(1)
    parts, total = scan_rows((array,), _measure_band, _merge_measures, multipliers, executor, "Measuring rows")
    squares, hashes = map(np.concatenate, zip(*parts, strict=True))
    return squares, hashes, total


def _measure_band(band: Piece) -> _Measures:
    from workbench.embeddings.kernels import measure_rows

    count = len(rows_of(band))
    squares, hashes, total = np.empty(count), np.empty(count, np.uint64), np.zeros(len(band.job.context))
    for first, data in kernel_blocks(band):
        measure_rows(data, band.job.context, squares[first:], hashes[first:], total)
    return [(squares, hashes)], total


def _merge_measures(first: _Measures, second: _Measures) -> _Measures:
    return first[0] + second[0], first[1] + second[1]


def _distance_band(band: Piece) -> list[Array]:
    from workbench.embeddings.kernels import nearest_centre

    distances = np.empty(len(rows_of(band)))
    for first, data in kernel_blocks(band):
        nearest_centre(data, band.job.context, distances[first:])
    return [distances]


def _distances(array: LazyArray, centres: list[Array], executor: ExecutorLike) -> Array:
    with np.errstate(over="ignore"):
        context = np.array(centres, np.float32)
    return np.concatenate(scan_rows((array,), _distance_band, operator.iadd, context, executor, "Comparing rows"))


def _never_in_text(tokenizer: Tokenizer, padding: Array) -> Array:
    """Rows that training data cannot have reached: padding, reserved tokens, and bytes that UTF-8 never uses."""
    reserved = (token for token, piece in enumerate(tokenizer.pieces) if piece and RESERVED.match(piece))
    impossible = (tokenizer.find(bytes([byte])) for byte in range(0xF5, 0x100))
    mask = padding.copy()
    mask[[token for token in (*reserved, *impossible) if token is not None and token < len(mask)]] = True
    return mask


def _looks_random(norm: Array, mean: Array, from_mean: Array, std: float) -> Array:
    """The rows that have the length of a normal draw of this `std`, and like one do not lean towards the mean row."""
    with np.errstate(all="ignore"):
        along_mean = (norm**2 + mean @ mean - from_mean**2) / (2 * np.linalg.norm(mean))  # the law of cosines
    has_the_length = np.abs(norm - std * np.sqrt(len(mean))) < _SIGMAS * std / np.sqrt(2)
    return np.asarray(has_the_length & (np.abs(along_mean) < _SIGMAS * std))


def _added_at_random(looks_random: Array, ordinary: Array, tokenizer: Tokenizer | None) -> Array:
    """The added tokens and last rows that look random, provided that hardly any other row does."""
    trained = np.flatnonzero(ordinary & ~looks_random)
    if 2 * len(trained) < ordinary.sum():
        return np.zeros_like(ordinary)
    added = np.arange(len(ordinary)) > trained[-1]
    if tokenizer is not None:
        added[[token for token in tokenizer.added if token < len(added)]] = True
    others = ordinary & ~added
    if looks_random[others].sum() > _MOST_LOOKALIKES * others.sum():
        return np.zeros_like(ordinary)
    return looks_random & added


def _huddled(
    array: LazyArray,
    mean: Array,
    from_mean: Array,
    eligible: Array,
    ordinary: Array,
    suspects: Array,
    executor: ExecutorLike,
) -> Array:
    """The rows in a huddle, or in the cloud that the `suspects` form."""
    spread = np.median(from_mean[ordinary])
    central = np.flatnonzero(eligible)[np.argsort(from_mean[eligible], kind="stable")[:_SEEDS]]
    unused = np.flatnonzero(suspects & eligible)
    unused = unused[:: len(unused) // _SEEDS + 1]
    found = np.zeros(len(eligible), bool)
    if not np.isfinite(spread):
        return found
    centres, radius = _huddles(read_rows(array, np.union1d(central, unused)) - mean, spread)
    if centres:
        reach = np.clip(_RADII * radius, _LEAST_REACH * spread, _MOST_REACH * spread)
        found |= _distances(array, [mean + centre for centre in centres], executor) < reach
    if len(unused) >= _SMALLEST_HUDDLE and not found[unused].all():
        centre, radius = _centre_and_radius(read_rows(array, unused))
        if radius < _WIDEST_CLOUD * spread:
            found |= _distances(array, [centre], executor) < _CLOUD_RADII * radius
    return found


def _centre_and_radius(rows: Array) -> tuple[Array, float]:
    centre = np.median(rows, axis=0)
    return centre, float(np.median(np.linalg.norm(rows - centre, axis=1)))


def _huddles(seeds: Array, spread: float) -> tuple[list[Array], float]:
    """The centres of the tight groups among `seeds`, and the largest of their radii."""
    products = seeds @ seeds.T
    close = np.add.outer(products.diagonal(), products.diagonal()) - 2 * products < (_HUDDLED * spread) ** 2
    centres: list[Array] = []
    widest = 0.0
    for _ in range(_MOST_HUDDLES if len(seeds) else 0):
        members = close[close.sum(axis=1).argmax()].copy()
        if members.sum() < _SMALLEST_HUDDLE:
            break
        centre, radius = _centre_and_radius(seeds[members])
        if radius < _WIDEST_HUDDLE * spread:
            centres.append(centre)
            widest = max(widest, radius)
        close[:, members] = False
    return centres, widest


def norm_edges(norms: Array, bins: int) -> Array:
    """Bins for finite norms. They start at zero, so that rows all of one length still get a range."""
    return np.linspace(0, 1.02 * norms.max(initial=0) or 1, bins + 1)
