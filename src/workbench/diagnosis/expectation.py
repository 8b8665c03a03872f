"""What a checkpoint is held against."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from typing import Annotated, Any, cast

import msgspec
import numpy as np

from workbench.core import dtypes, limits
from workbench.core.arrays import UnreadableArray
from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import ArgumentError
from workbench.core.listing import Listing
from workbench.core.tiles import Shape
from workbench.models import lora_names
from workbench.names.alignment import shapes_of

_PlainShapes = dict[str, tuple[Annotated[int, msgspec.Meta(ge=0)], ...]]


@dataclass(frozen=True, eq=False)
class Expected:
    name: str
    tensors: Checkpoint | Mapping[str, Shape | None]  # None where an error names a tensor and gives no shape
    config: Mapping[str, Any] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)
    ties: Sequence[Sequence[str]] | None = None  # groups of names for one tensor; None where that is not known
    model: Any = None  # a transformers model, which knows what from_pretrained converts
    pretrained: bool = False  # the loader is from_pretrained, and not load_state_dict
    is_own_config: bool = False  # it comes from the checkpoint's own config
    from_error: bool = False  # only the tensors that do not fit are known
    cut_short: bool = False  # and the error was pasted without the end of a list
    skips_unused: bool = False  # the loader only warns of tensors that the model has no place for
    # The library whose wording the error has, as in "torch", "transformers", "llama.cpp", "vLLM", "MLX", "detectron2"
    # or "Flax". Empty where there is no error, or its wording is nobody's in particular.
    framework: str = ""

    @cached_property
    def shapes(self) -> Mapping[str, Shape | None]:
        return listed_shapes(self.tensors) if isinstance(self.tensors, Checkpoint) else self.tensors

    def as_checkpoint(self) -> Checkpoint:
        """The config and metadata alone, for functions that read them from a checkpoint."""
        return Checkpoint(Listing.of({}), "shapes", self.metadata, self.config, name=self.name)


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def listed_shapes(checkpoint: Checkpoint) -> dict[str, Shape | None]:
    """Each tensor's shape, and None for those of a missing shard."""
    shapes = cast("dict[str, Shape | None]", shapes_of(checkpoint.listing))
    shapes.update(dict.fromkeys(checkpoint.absent))
    return shapes


def from_checkpoint(checkpoint: Checkpoint, is_module: bool = False) -> Expected:
    listing, groups = checkpoint.listing, dict[object, list[str]]()
    for row in np.flatnonzero(np.not_equal(listing.ties, None)).tolist():  # type: ignore[call-overload]
        groups.setdefault(listing.ties[row], []).append(listing.names[row])
    ties = [names for names in groups.values() if len(names) > 1]
    return Expected(
        checkpoint.name, checkpoint, checkpoint.config, checkpoint.metadata, ties if ties or is_module else None
    )


def is_shape(value: object) -> bool:
    return isinstance(value, tuple | list) and all(type(size) is int or isinstance(size, Integral) for size in value)


def from_shapes(shapes: Mapping[str, Any], name: str = "the given shapes") -> Expected:
    limits.enforce(len(shapes), limits.TENSORS, "tensors", "The mapping of shapes")
    with suppress(msgspec.ValidationError):  # arrays and NumPy's integers take the long way, as do mistakes
        return Expected(name, msgspec.convert(shapes, _PlainShapes))
    plain = {}
    for key, value in shapes.items():
        shape = getattr(value, "shape", value)
        if not isinstance(key, str) or not is_shape(shape) or min(shape, default=0) < 0:
            raise ArgumentError(
                f"A mapping of shapes goes from names to tuples of sizes, not {key!r} to {value!r:.60}."
            )
        plain[key] = tuple(map(int, shape))
    return Expected(name, plain)


def without_values(shapes: Mapping[str, Shape | None], source: str, name: str) -> Checkpoint:
    """A checkpoint of which only the names and shapes are known."""
    unknown = dtypes.opaque("unknown", "only its name and shape were given")
    arrays = {key: UnreadableArray(shape or (), unknown, unknown.why_unreadable) for key, shape in shapes.items()}
    return Checkpoint(Listing.of(arrays), source, name=name)


def from_adapter_config(config: Mapping[str, Any], found: Checkpoint) -> Expected:
    """An adapter's own tensors, with the rank that adapter_config.json gives each."""
    if type(config.get("r")) is not int:
        raise ArgumentError("This adapter config has no rank `r`. Pass the wrapped model as `expected`.")
    shapes = shapes_of(found.listing)
    for name, shape in shapes.items():
        if (match := lora_names.PEFT_HALF.match(name)) and len(shape) > 1:
            axis, rank = "AB".index(match["half"]), _rank_of(match["module"], config)
            # PEFT puts the pairs of several experts end to end.
            if not (config.get("target_parameters") and shape[axis] % max(rank, 1) == 0):
                shapes[name] = with_size(shape, axis, rank)
    return Expected("adapter_config.json", shapes, config, pretrained=True)


def _rank_of(module: str, config: Mapping[str, Any]) -> int:
    try:
        patterns = (config.get("rank_pattern") or {}).items()
        return int(next((rank for key, rank in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), config["r"]))
    except (re.error, AttributeError, TypeError, ValueError) as error:
        raise ArgumentError(f"rank_pattern in the adapter config must map regexes to ranks: {error}.") from None
