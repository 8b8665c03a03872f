"""What the numbers in tensor names count: which ones only repeat a module, and which block a tensor is in.

A template is a name with one mark in place of each number. A million names have few templates, so regexes run once a
template and array operations do the rest.
"""

import re
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from workbench.core.names import NUMBER, NameParts, factorize
from workbench.core.types import Array

FOLDED = "*"
NO_LAYER = -1


class Counts(IntEnum):
    """What one number in a name counts, as far as the words around it say."""

    NOTHING = 0  # it is part of a module's own name: fc1, ln_2
    BLOCKS = 1  # layers.3, blk.3, encoderblock_3
    STAGES = 2  # groups of blocks, each numbered from 0 again: the 2 of layer2.0 and of stages.2.blocks.0
    COPIES = 3  # experts, and the parameters in an optimiser's state
    ITEMS = 4  # entries of any other list, which may or may not be alike: features.3
    SUFFIX = 5  # the end of a name with no path: a block in gemma.cpp's qkv_ein_3, a mere id in onnx::MatMul_787


_BLOCK_WORD = r"(?:layers?|blocks?|blk|(?<![a-z])h)"
_ENDS_SEGMENT = r"(?![^./])"
_GEMMA_CPP_MLP = rf"\A(?:gating{NUMBER}|linear)_w"  # an expert's has its layer's number, then its own
_STAGE_AND_BLOCK = re.compile(
    rf"(?:(?:stages?|levels?|layers?|blocks?|network)[./_]?(?P<named>{NUMBER})[./](?:blocks?|layers|denselayer)[./_]?"
    rf"|(?<![^./])(?:layer|res|stage_?|stages[./])(?P<bare>{NUMBER})[./]){NUMBER}(?=[./])",
    re.I,
)
# Each pattern ends at the number that it describes. A later one overrules an earlier one.
_MEANINGS = (
    (Counts.ITEMS, re.compile(rf"(?<![^./]){NUMBER}{_ENDS_SEGMENT}")),
    (Counts.SUFFIX, re.compile(rf"\A[^./]*_{NUMBER}\Z")),
    (Counts.BLOCKS, re.compile(rf"{_BLOCK_WORD}[./_]?{NUMBER}(?![^./_])", re.I)),
    (Counts.ITEMS, re.compile(rf"{NUMBER}[./]block[./]{NUMBER}")),  # the layers inside one of EfficientNet's blocks
    (Counts.COPIES, re.compile(rf"experts?[./_]{NUMBER}(?![^./_])", re.I)),
    (Counts.BLOCKS, re.compile(rf"{_GEMMA_CPP_MLP}_{NUMBER}(?=_{NUMBER}\Z)")),
    (Counts.COPIES, re.compile(rf"{_GEMMA_CPP_MLP}_{NUMBER}_{NUMBER}\Z")),
    (Counts.COPIES, re.compile(rf"(?<![^./])state[./]{NUMBER}(?=[./](?!weight|bias)[^./]*\Z)")),
)
_LAST_SEGMENT = re.compile(r"[./][^./]*\Z")
_DEEPEST_LIST = 12  # numbers further than this from a name's end are judged by their words alone


class Blocks(NamedTuple):
    """One entry for each name."""

    modules: Array  # the name, with * for each number that repeats one module
    layers: Array  # the place of its block in its stack, or NO_LAYER


class _Template(NamedTuple):
    counts: list[Counts]  # for each number
    ends_module: bool  # whether only a last segment, such as ".weight", follows the last number
    stack: str  # the text before the stage's number, in a template that has one


def _read_template(template: str) -> _Template:
    if NUMBER not in template:
        return _Template([], False, "")
    counts = {match.end(): Counts.NOTHING for match in re.finditer(NUMBER, template)}
    for meaning, pattern in _MEANINGS:
        counts.update((match.end(), meaning) for match in pattern.finditer(template))
    stack = ""
    if staged := _STAGE_AND_BLOCK.search(template):
        stage_end = max(staged.end("named"), staged.end("bare"))
        counts[stage_end], counts[staged.end()] = Counts.STAGES, Counts.BLOCKS
        stack = template[:stage_end]
    rest = template[max(counts) :]
    return _Template(list(counts.values()), not rest or bool(_LAST_SEGMENT.match(rest)), stack)


def _single_layers(texts: Array, templates: list[_Template]) -> list[bool]:
    """Whether each template's last number counts single layers, as in `layers.2.weight`.

    A block may hold a tensor of its own beside its modules, as ConvNeXt's `blocks.2.gamma` lies beside `blocks.2.mlp`.
    """
    pairs = list(zip(texts, templates, strict=True))
    with_modules = {
        text[: number.end()]
        for text, template in pairs
        for number in list(re.finditer(NUMBER, text))[-_DEEPEST_LIST:]
        if not template.ends_module or number.end() <= text.rfind(NUMBER)
    }
    return [
        template.ends_module
        and not (template.counts[-1] is Counts.BLOCKS and text[: text.rfind(NUMBER) + 1] in with_modules)
        for text, template in pairs
    ]


class _Numbers:
    """Every number in a list of names. Each array has one entry a number, in the order of the names."""

    def __init__(self, parts: NameParts) -> None:
        self.parts = parts
        self.template_of_name, self.template_texts = parts.templates
        self.templates = [_read_template(text) for text in self.template_texts]
        per_template = np.array([len(template.counts) for template in self.templates], np.intp)
        per_name = per_template[self.template_of_name]
        self.name = np.repeat(np.arange(len(per_name)), per_name)
        self.template = self.template_of_name[self.name]
        self.from_end = (np.cumsum(per_name) - 1)[self.name] - np.arange(len(self.name))
        counts = np.array([count for template in self.templates for count in template.counts], np.int8)
        self.counts = counts[(np.cumsum(per_template) - 1)[self.template] - self.from_end]
        ends_module = np.array(_single_layers(self.template_texts, self.templates), bool)
        self.ends_module = ends_module[self.template] & (self.from_end == 0)

    @cached_property
    def values(self) -> Array:
        return self.parts.values(np.arange(len(self.name)))

    def masked_names(self, masked: Array) -> Array:
        """The names with * for the chosen numbers."""
        if not masked.all():
            return self.parts.replaced(masked, FOLDED)
        return np.array([text.replace(NUMBER, FOLDED) for text in self.template_texts], object)[self.template_of_name]


def fold_lists(parts: NameParts) -> Array:
    """Each name with * for every number that counts something, whether or not the things counted are alike.

    >>> fold_lists(NameParts(["h.3.mlp.0.weight", "fc1.weight"])).tolist()
    ['h.*.mlp.*.weight', 'fc1.weight']
    """
    numbers = _Numbers(parts)
    return numbers.masked_names(numbers.counts != Counts.NOTHING)


def find_blocks(parts: NameParts, shapes: Array) -> Blocks:
    """Each tensor's module and layer, from the names and shapes of a whole checkpoint."""
    numbers = _Numbers(parts)
    if _has_block_suffixes(numbers):
        is_suffix = numbers.counts == Counts.SUFFIX
        numbers.counts[is_suffix], numbers.ends_module[is_suffix] = Counts.BLOCKS, False
    repeats = _repeating(numbers, shapes)
    return Blocks(numbers.masked_names(repeats), _layers(numbers, repeats))


def _has_block_suffixes(numbers: _Numbers) -> bool:
    """A block has several tensors, so they share their suffix. No two nodes of a graph share their id."""
    suffixes = np.flatnonzero(numbers.counts == Counts.SUFFIX)
    if not suffixes.size:
        return False
    distinct = np.unique(numbers.values[suffixes])
    return bool(2 * len(distinct) <= len(suffixes) and distinct[0] == 0)


def _paired(first: Array, second: Array) -> Array:
    """A small code for each distinct pair. `first` holds such codes already."""
    codes, values = pd.factorize(second)
    return pd.factorize(first.astype(np.int64) * len(values) + codes)[0]


def _distinct_in_group(groups: Array, column: Array) -> Array:
    """For each row, how many distinct values the column has in that row's group."""
    _, first_rows = np.unique(_paired(groups, column), return_index=True)
    return np.bincount(groups[first_rows])[groups]


def _repeating(numbers: _Numbers, shapes: Array) -> Array:
    """Which numbers count copies of one module.

    Blocks repeat even where their widths differ. Single layers in a list, as in a Sequential, repeat only where their
    shapes are equal.
    """
    counts = numbers.counts
    repeats = np.isin(counts, (Counts.BLOCKS, Counts.STAGES, Counts.COPIES))
    is_list = np.isin(counts, (Counts.ITEMS, Counts.SUFFIX))
    in_doubt = is_list | ((counts == Counts.BLOCKS) & numbers.ends_module)
    if not in_doubt.any():
        return repeats

    # Tensors belong to one group while nothing that is known not to repeat tells their modules apart.
    tensor_kinds, kind_names = factorize(numbers.masked_names(counts != Counts.NOTHING))
    groups = factorize(np.array([_LAST_SEGMENT.sub("", name) for name in kind_names], object))[0][tensor_kinds]
    shape_codes, distinct_shapes = pd.factorize(shapes)
    ranks = np.array([len(shape) for shape in distinct_shapes])[shape_codes]
    for depth in range(min(numbers.from_end.max() + 1, _DEEPEST_LIST)):  # the innermost list first
        asked = np.flatnonzero(in_doubt & (numbers.from_end == depth))
        if not asked.size:
            continue
        names, values = numbers.name[asked], numbers.values[asked]
        group, kinds = groups[names], tensor_kinds[names]
        forms = _paired(kinds, np.where(numbers.ends_module[asked], shape_codes[names], ranks[names]))
        are_alike = _distinct_in_group(group, forms) == _distinct_in_group(group, kinds)
        repeats[asked] = are_alike & (~is_list[asked] | (_distinct_in_group(group, values) > 1))
        distinguishing = np.full(len(groups), -1)
        distinguishing[names] = np.where(repeats[asked], -1, values)
        groups = _paired(groups, distinguishing)
    return repeats


def _layers(numbers: _Numbers, repeats: Array) -> Array:
    layers = np.full(len(numbers.template_of_name), NO_LAYER, np.int64)
    # Where no word says "block", the outermost list of like modules is the stack. A list of single layers is none.
    unnamed = (numbers.counts == Counts.ITEMS) & repeats & ~numbers.ends_module
    for candidates in (unnamed, numbers.counts == Counts.BLOCKS):
        chosen = np.flatnonzero(candidates)
        outermost = chosen[np.diff(numbers.name[chosen], prepend=-1) > 0]
        layers[numbers.name[outermost]] = numbers.parts.values(outermost)
    _count_through_stages(numbers, layers)
    return layers


def _count_through_stages(numbers: _Numbers, layers: Array) -> None:
    """Number the blocks of a stack that has stages from its first to its last, as 0 to 7 in a ResNet-18."""
    stages = np.flatnonzero(numbers.counts == Counts.STAGES)
    if not stages.size:
        return
    stack_of_template, stacks = factorize(np.array([template.stack for template in numbers.templates], object))
    # What lies in a stage beside its blocks, such as Swin's downsampling, is in no block.
    starts = tuple(filter(None, stacks))
    is_in_stage = np.array([text.startswith(starts) for text in numbers.template_texts], bool)
    layers[is_in_stage[numbers.template_of_name]] = NO_LAYER

    stack = stack_of_template[numbers.template[stages]]
    places = np.column_stack([stack, numbers.values[stages], numbers.values[stages + 1]])
    blocks, block_of_tensor = np.unique(places, axis=0, return_inverse=True)
    layers[numbers.name[stages]] = block_of_tensor.reshape(-1) - np.searchsorted(blocks[:, 0], stack)
