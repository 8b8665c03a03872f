"""How a quantisation scheme lays out its tensors, and one quantised module in that layout."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from workbench.core.arrays import LazyArray
from workbench.core.errors import FormatError
from workbench.core.listing import Listing
from workbench.core.text import shape_text
from workbench.core.tiles import Shape
from workbench.quantised.settings import Options, Settings

# What quantises a module's inputs and outputs at run time. An ordinary weight needs none of it.
ACTIVATION_ENDINGS = (
    *("input_scale", "input_zero_point", "input_global_scale", "input_scale_ub", "output_scale", "output_zero_point"),
    *("activation_scale", "scale_input"),
)


class Layout(NamedTuple):
    """The tensors of one scheme. Each of their names is the module's prefix and one of these endings.

    Both functions raise a `FormatError` whose text completes "It cannot be dequantised: ...".
    """

    name: str  # the scheme's name where `describe` fails
    marker: str  # the tensor that gives the scheme away
    codes: str
    dtypes: Collection[str] | None  # those that the codes may have; None for any
    describe: Callable[["Module"], tuple[str, Shape]]  # the scheme's readable name, and the true shape
    build: Callable[["Module", Shape], LazyArray]
    others: tuple[str, ...] = ()  # needed or optional
    weight: str = "weight"  # the ordinary weight
    by_shapes: bool = True  # `describe` looks only at the codes' and the marker's shape and dtype
    flips_conv1d: bool = False  # GPT-2's (in, out) matrices were transposed before they were quantised
    in_comfy_metadata: bool = False  # it is only for the modules that ComfyUI's entry in the metadata lists
    keeps_ties: bool = False  # weights are tied where their codes and scales all are


@dataclass(slots=True)
class Module:
    layout: Layout
    prefix: str
    listing: Listing
    settings: Settings

    @property
    def name(self) -> str:
        return self.prefix + self.layout.weight

    @property
    def options(self) -> Options:
        return self.settings.of(self.prefix)

    @property
    def codes(self) -> LazyArray:
        return self[self.layout.codes]

    @property
    def marker(self) -> LazyArray:
        return self[self.layout.marker]

    @property
    def matrix_shape(self) -> Shape:
        """The stored shape of the codes, which must have rows."""
        shape = self.listing.shapes[self.listing.rows[self.prefix + self.layout.codes]]
        if len(shape) < 2 or 0 in shape:
            raise FormatError(f"{self.layout.codes} should be a matrix, but has shape {shape_text(shape)}")
        return shape

    def get(self, ending: str) -> LazyArray | None:
        row = self.listing.rows.get(self.prefix + ending)
        if row is None:
            return None
        if (dtype := self.listing.dtypes[row]).kind == "complex":
            raise FormatError(f"{self.prefix + ending!r} is {dtype}, but codes and scales are real numbers")
        return self.listing.array(row)

    def __getitem__(self, ending: str) -> LazyArray:
        if (array := self.get(ending)) is None:
            raise FormatError(f"{self.prefix + ending!r} is missing. Select whole modules, or dequantise first")
        return array
