"""What a model's configuration says about its quantisation."""

from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property
from typing import Any

import msgspec

from workbench.core.errors import FormatError
from workbench.core.folders import Folder
from workbench.core.text import shape_text
from workbench.core.tiles import Shape
from workbench.formats.comfy_metadata import COMFY_KEY, NETWORK
from workbench.models.config import TEXT_KEY
from workbench.models.families import by_model_type

Options = Mapping[str, Any]
NEEDS_CONFIG = "open the model's folder, with its config.json"


_KEYS = ("quantization", "quantization_config", "compression_config")  # MLX's, transformers', and an older one
_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}  # from before config.json held them


def options_in(config: object) -> Options:
    found = (config.get(key) for key in _KEYS) if isinstance(config, Mapping) else ()
    return next((options for options in found if options and isinstance(options, Mapping)), {})


def method_of(options: Options) -> str:
    """MLX's settings alone name no method."""
    named = options.get("quant_method")
    return str(getattr(named, "value", named) or "").lower()  # a live model's config holds an enum


def without_quantisation(config: Options) -> dict[str, Any]:
    inner = {key: without_quantisation(part) for key, part in config.items() if options_in(part)}
    return {key: inner.get(key, value) for key, value in config.items() if key not in _KEYS}


class _ComfyMetadata(msgspec.Struct):
    layers: dict[str, msgspec.Raw] = {}


def _comfy_layers(text: object) -> dict[str, bytes] | None:
    """None where the entry is ComfyUI's, and its JSON is broken."""
    try:
        layers = msgspec.json.decode(text, type=_ComfyMetadata).layers if isinstance(text, str) else {}
    except msgspec.ValidationError:
        return {}  # some other program's entry
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None if '"layers"' in str(text) else {}
    return {name: bytes(settings) for name, settings in layers.items()}


class Settings:
    def __init__(self, config: Options, folder: Folder | None, metadata: Options) -> None:
        self._folder = folder
        comfy_layers = _comfy_layers(metadata.get(COMFY_KEY))
        self.comfy_layers, self.has_broken_comfy_entry = comfy_layers or {}, comfy_layers is None
        self.model_type = config.get("model_type")
        self._family = by_model_type(self.model_type)
        self._parts = {key: found for key, part in config.items() if key not in _KEYS and (found := options_in(part))}
        self._whole = options_in(config) or self._parts.get(TEXT_KEY, {})

    def __iter__(self) -> Iterator[Options]:
        return filter(None, [self._whole, *self._parts.values()])

    def of(self, name: str) -> Options:
        """The settings for a tensor. Each component of a pipeline has its own."""
        return self._parts.get(name.partition(".")[0], self._whole)

    def by_name(self, prefix: str) -> Hashable:
        """All that a module's name decides about its decoding: its component, its own settings, and a transpose."""
        component = prefix.partition(".")[0]
        own = self.of(prefix).get(prefix.removesuffix("."))  # MLX's
        return (
            component if component in self._parts else "",
            repr(own),
            self.comfy_layer(prefix),
            self.is_conv1d(prefix),
        )

    def comfy_layer(self, prefix: str) -> bytes:
        """The JSON that the metadata has for a module, if any. It may name the module from inside its network."""
        module = prefix.removesuffix(".")
        return self.comfy_layers.get(module) or self.comfy_layers.get(module.removeprefix(NETWORK), b"")

    def is_conv1d(self, name: str) -> bool:
        """Whether a weight, or a module's prefix, is one of GPT-2's (in, out) matrices."""
        return self._family.is_transposed(name.removesuffix("."))

    @cached_property
    def from_side_file(self) -> Options:
        for name, method in _SIDE_FILES.items():
            if self._folder and (options := self._folder.read_json(name)):
                return {"quant_method": method, **options}
        return {}


def weight_options(options: Options) -> list[Options]:
    """The settings of each of compressed-tensors' groups of modules."""
    groups = options.get("config_groups")
    found = [group for group in groups.values() if isinstance(group, Mapping)] if isinstance(groups, Mapping) else []
    return [group["weights"] for group in found if isinstance(group.get("weights"), Mapping)]


def _stated_blocks(options: Options) -> Iterator[Shape]:
    for stated in (options, *weight_options(options)):
        group = stated.get("group_size", stated.get("q_group_size"))
        for block in (stated.get("weight_block_size"), stated.get("block_structure"), (1, group)):
            if isinstance(block, list | tuple) and all(type(side) is int and side > 0 for side in block):
                yield tuple(block)


def block_of(shape: Shape, grid: Shape, options: Options) -> Shape:
    """The block of a weight that each scale in `grid` serves.

    Five scales for 576 rows may serve 116 to 143 rows each. So the size comes from the settings, unless the scales
    divide the weight exactly, into blocks of a power of two.
    """
    if len(grid) != len(shape) or 0 in grid:
        raise FormatError(f"scales of shape {shape_text(grid)} do not fit a weight of shape {shape_text(shape)}")
    fitting = set()
    for stated in _stated_blocks(options):
        block = (*[1] * len(shape), *stated)[len(stated) :]
        if all(-(-size // side) == count for size, side, count in zip(shape, block, grid, strict=True)):
            fitting.add(tuple(map(min, block, shape)))
    if len(fitting) == 1:
        return fitting.pop()
    exact = [divmod(size, count) for size, count in zip(shape, grid, strict=True)]
    if not fitting and all(
        side and not rest and (count == 1 or side.bit_count() == 1)
        for (side, rest), count in zip(exact, grid, strict=True)
    ):
        return tuple(side for side, _ in exact)
    raise FormatError(
        f"scales of shape {shape_text(grid)} do not settle the blocks of a weight of shape {shape_text(shape)}, "
        + ("and neither does the config" if options else f"so {NEEDS_CONFIG}")
    )
