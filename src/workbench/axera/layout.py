"""Where a runtime folder's files are. Nothing here reads more than configs and headers."""

import os
import posixpath
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

from workbench.axera import settings
from workbench.axera.layer_count import Compiled, Stated, stated_nearby
from workbench.axera.layer_files import LAYER_FILE, NUMBER, builds_in, has_prefill, numbered, numbers_in
from workbench.core import dtypes
from workbench.core.errors import ArgumentError, FormatError, NotFoundError, WorkbenchError
from workbench.core.folders import Folder, read_json, read_side_file
from workbench.core.stored import StoredArray
from workbench.core.text import plural, shape_text, some
from workbench.formats.axmodel import Build
from workbench.formats.files import read_file
from workbench.formats.numpy import npy
from workbench.models.config import size_of
from workbench.storage.files import File
from workbench.storage.local import LocalFolder
from workbench.storage.locating import locate

KNOWN_SUBFOLDERS = ("gemma_4_e2b_it_ax650n_axmodel", "gemma_4_e2b_it_ax650n_w4a16_axmodel", "gemma-4-E2B-it_axmodel")
POST_SUFFIX = "_post.axmodel"
EMBEDDINGS_NPY = "model.embed_tokens.weight.npy"
EMBEDDINGS_BIN = "model.embed_tokens.weight.bfloat16.bin"
EARLIER_BUILD = "earlier_build.json"  # the compiled models that were there when the folder was prepared afresh
_ATTENTION_KEYS = ("sliding_window", "layer_types")
_MEND = "wb.axera.open(folder).mend(store) writes it, and changes no other file."
# Gemma 4's side files: the config key that may name each, and its usual name.
SIDE_FILES = {
    "table": ("filename_tokens_embed_per_layer", "embed_tokens_per_layer.weight.npy"),
    "projection": ("filename_per_layer_model_projection", "per_layer_model_projection.weight.npy"),
    "norm": ("filename_per_layer_projection_norm", "per_layer_projection_norm.weight.npy"),
}


@dataclass(frozen=True, eq=False)
class Layout:
    """A runtime folder. Making one needs no file to be there; asking for an absent one is a `NotFoundError`."""

    root: Folder  # what was named
    folder: Folder  # the one with the compiled models: `root`, or a subfolder
    config: dict[str, Any]  # flat, and empty where there is none
    config_given: bool = False
    unread_configs: tuple[str, ...] = ()  # why each damaged `*tokenizer*/config.json` was passed over

    @classmethod
    def find(cls, source: str | os.PathLike[str] | Folder, config: Any = None) -> "Layout":
        """`config` is a path, a mapping or an object, and takes the place of the folder's `config.json`."""
        root, *others = [source] if isinstance(source, Folder) else locate(source)
        if others or not isinstance(root, Folder):
            raise ArgumentError(f"{source} is not one folder. Name the folder that holds the .axmodel files.")
        folder = _model_folder(root)
        places = [folder] if folder is root else [folder, root]
        own = _own_config(places) if config is None else settings.flat_config(config)
        beside, unread = _configs_beside_tokenizers(places)
        if beside and not own:
            own = cls(root, folder, {})._describing_layers(beside)
        return cls(root, folder, _with_attention(own, beside), config is not None, tuple(unread))

    def _describing_layers(self, configs: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """The first config with the layers' hidden size and number. A tokenizer may come from another model."""
        hidden = self._compiled_size(self._first_layer, "input")
        if not hidden:
            return {}
        alike, fitting = (config for config in configs if config.get("hidden_size") == hidden), (None, self.layer_count)
        return next((config for config in alike if size_of(config, *settings.LAYER_KEYS) in fitting), {})

    @property
    def places(self) -> list[Folder]:
        """Where a file is looked for, in order."""
        return [self.folder] if self.folder is self.root else [self.folder, self.root]

    def first(self, names: Sequence[Any], what: str, advice: str) -> File:
        """The first of the names that exists, leaving out empty ones; the error lists every place checked."""
        checked = []
        for name in map(str, filter(None, names)):
            # A downloaded config cannot point outside its folder. The caller's own may.
            if self.config_given and os.path.isabs(name) and not self.root.remote:
                candidates: list[tuple[Folder, str]] = [(LocalFolder(os.path.dirname(name)), os.path.basename(name))]
            else:
                candidates = [(place, name) for place in self.places]
            for place, inside in candidates:
                if source := place.find(inside):
                    return File(source, inside, place)
                checked.append(posixpath.join(place.name, inside))
        raise NotFoundError(f"{what} was not found. Checked: {', '.join(dict.fromkeys(checked))}. {advice}")

    @cached_property
    def builds(self) -> Counter[str]:
        """Each pattern of layer file names in the folder, such as "qwen3_p128_l%d_together.axmodel", and its count."""
        return builds_in(self.folder.entries())

    @cached_property
    def template(self) -> str | None:
        """The name of a layer file, with `%d` or `%02d` for its number: the config's, or else the only build's."""
        stated = str(self.config.get("template_filename_axmodel") or "")
        if NUMBER.search(posixpath.basename(stated)):
            for template in (posixpath.basename(stated), stated):
                if template in self.builds or self.folder.find(numbered(template, 0)):
                    return template
        if len(self.builds) > 1:
            raise ArgumentError(
                f"{self.folder.name} holds several builds: {some(self.builds)}. Move all but one away, "
                "or name one as template_filename_axmodel in the config."
            )
        return next(iter(self.builds), stated if NUMBER.search(posixpath.basename(stated)) else None)

    @cached_property
    def layer_names(self) -> dict[int, str]:
        """The layer files that are there, by number, in order."""
        if self.template is None:
            return {}
        parent, name = posixpath.split(self.template)
        entries = (self.folder.subfolder(parent) if parent else self.folder).entries() if self._has(parent) else []
        return {number: numbered(self.template, number) for number in numbers_in(entries, name)}

    def _has(self, subfolder: str) -> bool:
        return not subfolder or f"{self.folder.inside(subfolder).split('/')[0]}/" in self.folder.entries()

    @cached_property
    def stated_layers(self) -> Stated | None:
        """The number of layers in the config, in Gemma 4's table, or else in the scripts and configs nearby."""
        if count := settings.layer_count(self.config):
            return Stated(count, "the config")
        if not self.layer_names:
            return None
        with suppress(WorkbenchError):  # a fault in the table is reported where the table is needed
            if self.per_layer_size and (table := self.side_file("table")).shape[1] % self.per_layer_size == 0:
                return Stated(table.shape[1] // self.per_layer_size, table.source.name)
        places = self.places if self.folder is not self.root else list(filter(None, [self.root, self.root.parent]))
        build = Compiled(
            posixpath.basename(str(self.template)),
            max(self.layer_names) + 1,
            self._compiled_size(self._first_layer, "input"),
            self._compiled_size(self._first_layer, "K_cache_out"),
            self._compiled_size(self.post, "output"),
        )
        return stated_nearby(places, build)

    @property
    def layer_count(self) -> int:
        """As stated, or else one more than the highest layer that is there."""
        return self.stated_layers.layers if self.stated_layers else max(self.layer_names, default=-1) + 1

    @property
    def doubt_about_layers(self) -> str | None:
        """Why lost last layers would go unnoticed. `layer_types` has an entry for each layer, so it shows them."""
        if not self.layer_names or self.stated_layers or self.config.get("layer_types"):
            return None
        return (
            f"No config or run script settles how many layers {self.folder.name} should have, so the "
            f"{self.layer_count:,} that are here are taken for all. If the last ones were lost, the text will be "
            "wrong. Pass the model's config as config=, or put axmodel_num in config.json."
        )

    @property
    def missing_layers(self) -> list[int]:
        return [layer for layer in range(self.layer_count) if layer not in self.layer_names]

    def layers(self) -> list[File]:
        """Every layer's file, in order."""
        if not self.layer_names:
            places = [self.root.name, *(posixpath.join(self.root.name, name) for name in _subfolder_names(self.root))]
            raise NotFoundError(
                f"No folder holds both a first layer (*_l0_together.axmodel or *_l0.axmodel) and *{POST_SUFFIX}, "
                "or more than one does. "
                f"Checked: {some(places, 40)}. Compile the model with Pulsar2, or name the one folder that holds it."
            )
        stated = self.stated_layers
        if missing := [numbered(str(self.template), layer) for layer in self.missing_layers]:
            raise NotFoundError(
                f"{self.folder.name} lacks {len(missing)} of {plural(self.layer_count, 'layer')}: {some(missing)}. "
                "Copy or compile them again."
                + (f" The number is from {stated.where}; if it is wrong, pass another with config=." if stated else "")
            )
        if stated and (extra := [name for layer, name in self.layer_names.items() if layer >= stated.layers]):
            raise FormatError(
                f"By {stated.where}, the model has {plural(stated.layers, 'layer')}, so {some(extra, 3)} would be "
                "left out. Mend axmodel_num, or remove what is left from another build."
            )
        self._refuse_earlier_build()
        return [File.inside(self.folder, name) for name in self.layer_names.values()]

    def _refuse_earlier_build(self) -> None:
        if not isinstance(self.folder, LocalFolder) or not (earlier := self.folder.read_json(EARLIER_BUILD)):
            return
        times = compiled_times(self.folder.path)
        in_use = [*self.layer_names.values(), self.config.get("filename_post_axmodel")]
        if old := [name for name in in_use if name in times and times[name] == earlier.get(name)]:
            raise FormatError(
                f"{self.folder.name} was prepared afresh after {some(old, 3)} had been compiled, so they may hold "
                f"another model's weights. Compile again, or if the weights are the same, delete {EARLIER_BUILD}."
            )

    def windows(self) -> list[int]:
        """Each layer's reach, as in `settings.windows`."""
        windows = settings.windows(self.config, self.layer_count)
        if str(self.template).startswith(("gemma3", "gemma4")) and not (self.config.get("layer_types") or any(windows)):
            raise ArgumentError(
                f"{self.folder.name} holds a Gemma, but its config has no layer_types, so its sliding windows are "
                "unknown and long prompts would go wrong. Pass the Hugging Face model's config.json as config=."
            )
        return windows

    @property
    def is_gemma4(self) -> bool:
        return str(self.template).startswith("gemma4") or settings.decoder_of(self.config).has_per_layer_inputs

    def post(self) -> File:
        """The model that turns the last hidden row into logits."""
        match = LAYER_FILE.fullmatch(numbered(self.template or "", 0))
        present = [name for name in self.folder.entries() if name.endswith(POST_SUFFIX)]
        names = [self.config.get("filename_post_axmodel"), match and match["prefix"] + POST_SUFFIX]
        if len(present) == 1:
            names += present
        elif not any(names):
            names.append(f"*{POST_SUFFIX}")  # for the error to say what was looked for
        return self.first(names, "The post model", "Pulsar2 writes it beside the layers.")

    def embeddings_file(self) -> File:
        names = [EMBEDDINGS_NPY, self.config.get("filename_tokens_embed"), EMBEDDINGS_BIN]
        return self.first(names, "The embedding file", _MEND)

    def embeddings(self) -> StoredArray:
        """The token table, as (vocabulary, hidden size). Its `.source` is the file."""
        hidden = settings.positive(self.config, *settings.HIDDEN_KEYS)
        rows = settings.positive(self.config, *settings.VOCABULARY_KEYS)
        file, keys = self.embeddings_file(), " or ".join(settings.HIDDEN_KEYS)
        if _has_header(file):
            return _array(file, (rows, hidden), keys)
        hidden = hidden or self._compiled_size(self._first_layer, "input")
        whole = _array(file, (None, hidden), keys)
        count, width = whole.shape
        if count == rows:
            return whole
        used = rows or self._compiled_size(self.post, "output")
        if used and _is_padding(count - used, used):
            return StoredArray(file.source, 0, (used, width), dtypes.BFLOAT16)
        return _array(file, (rows, hidden), keys)

    def _first_layer(self) -> File:
        return self.first(list(self.layer_names.values())[:1], "A layer", "")

    @staticmethod
    def _compiled_size(find: Callable[[], File], name: str) -> int | None:
        """The last side of a compiled model's input or output. None for an absent or damaged model."""
        with suppress(WorkbenchError):
            if isinstance(build := read_file(find()).extra, Build):
                sizes = (port.shape[-1] for port in build.ports if port.name == name and port.shape)
                return next((size for size in sizes if size > 0), None)
        return None

    @property
    def per_layer_size(self) -> int:
        """The width of Gemma 4's extra input to each layer, or 0 where the config states none."""
        return settings.positive(self.config, "hidden_size_per_layer_input") or 0

    def side_file(self, role: str) -> StoredArray:
        """One of Gemma 4's `SIDE_FILES`, with its shape checked against the config as far as that goes."""
        key, usual = SIDE_FILES[role]
        file = self.first([self.config.get(key), usual], f"Gemma 4's per-layer {role}", _MEND)
        width = self.per_layer_size * (settings.layer_count(self.config) or 0) or None
        shapes = {
            "table": (settings.positive(self.config, "vocab_size_per_layer_input", *settings.VOCABULARY_KEYS), width),
            "projection": (width, settings.positive(self.config, *settings.HIDDEN_KEYS)),
            "norm": (self.per_layer_size or None,),
        }
        keys = "hidden_size_per_layer_input, the number of layers and the hidden size"
        return _array(file, shapes[role], keys, self.per_layer_size if role == "projection" else 0)

    def tokenizer_folder(self) -> Folder | None:
        """The folder with Hugging Face's `tokenizer.json`: one of `places`, or else the only such subfolder."""
        for place in self.places:
            if place.find("tokenizer.json"):
                return place
        inside = [self.root.subfolder(name) for name in self.root.entries() if name.endswith("/")]
        holding = [place for place in inside if place.find("tokenizer.json")]
        return holding[0] if len(holding) == 1 else None


def compiled_times(folder: Path) -> dict[str, int]:
    """When each compiled model was written."""
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("*.axmodel")}


def _own_config(places: Sequence[Folder]) -> dict[str, Any]:
    """The vendor's repositories often hold an empty config.json, only there for the Hub to count downloads."""
    for place in places:
        if (source := place.find("config.json")) and read_side_file(source).strip():
            return settings.flat_config(read_json(source))
    return {}


def _configs_beside_tokenizers(places: Sequence[Folder]) -> tuple[list[dict[str, Any]], list[str]]:
    """Each `*tokenizer*/config.json`, and the errors of those that cannot be read, which axllm also passes over."""
    configs, errors = [], []
    for place in places:
        for name in sorted(place.entries()):
            if name.endswith("/") and "tokenizer" in name:
                try:
                    configs.append(_own_config([place.subfolder(name)]))
                except (WorkbenchError, OSError) as error:
                    errors.append(str(error))
    return configs, errors


def _with_attention(config: dict[str, Any], beside: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """As axllm does, take the attention settings that the config lacks from those beside the tokenizers."""
    config = dict(config)
    for other in beside:
        config |= {key: other[key] for key in _ATTENTION_KEYS if config.get(key) is None and other.get(key) is not None}
    return config


def _is_padding(spare: int, rows: int) -> bool:
    """Tables are padded by a few rows. Many more mean a wider model's table, whose rows would be misread."""
    return 0 < spare < rows and spare <= max(128, rows // 20)


def _has_header(file: File) -> bool:
    return bool(npy.recognise(file)) or file.name.endswith(".npy")


def _subfolder_names(root: Folder) -> list[str]:
    present = [name[:-1] for name in root.entries() if name.endswith("/") and not name.startswith(".")]
    return list(dict.fromkeys([*KNOWN_SUBFOLDERS, *present]))


def _holds_models(folder: Folder) -> bool:
    try:
        names = folder.entries()
    except OSError:
        return False
    has_first = any(numbered(template, 0) in names for template in builds_in(names))
    return has_first and any(name.endswith(POST_SUFFIX) for name in names)


def _model_folder(root: Folder) -> Folder:
    if _holds_models(root):
        return root
    present = [name for name in _subfolder_names(root) if f"{name}/" in root.entries()]
    holding = [name for name in present if _holds_models(root.subfolder(name))]
    with_prefill = [name for name in holding if any(map(has_prefill, root.subfolder(name).entries()))]
    holding = with_prefill or holding
    return root.subfolder(holding[0]) if holding and (holding[0] in KNOWN_SUBFOLDERS or len(holding) == 1) else root


def _array(file: File, expected: tuple[int | None, ...], keys: str, stacked: int = 0) -> StoredArray:
    """A `.npy` or headerless file. `expected` has None where the config is silent; `keys` give its last size.

    A matrix may also be saved as a stack of blocks of `stacked` rows, as AXERA's runtime allows for the projection.
    """
    where, size = file.source.name, file.source.size
    if _has_header(file):
        array = _npy(file)
        if len(array.shape) == 3 and array.shape[1] == stacked and array.row_major:
            matrix = array.shape[0] * stacked, array.shape[2]
            array = StoredArray(array.source, array.offset, matrix, array.dtype, None, array.big_endian)
        sides = zip(array.shape, expected, strict=False)
        if len(array.shape) != len(expected) or any(wanted not in (None, found) for found, wanted in sides):
            wanted = ", ".join("any" if side is None else str(side) for side in expected)
            raise FormatError(
                f"{where} has shape {shape_text(array.shape)}, but the config calls for ({wanted}). "
                "Check that both come from the same model."
            )
        return array
    *rows, width = expected
    if width is None:
        raise ArgumentError(f"{where} has no header, so the config must give {keys}. Pass config=.")
    count, spare = divmod(size, 2 * width)
    if spare or not count:
        raise FormatError(
            f"{where} has {size:,} bytes, which is no whole number of rows of {width:,} bfloat16 values "
            f"({2 * width:,} bytes): {count:,} rows and {spare:,} bytes over. Check {keys}, and that the file is whole."
        )
    shape = (*(side or count for side in rows), width)
    if 2 * prod(shape) != size:
        raise FormatError(
            f"{where} has {size:,} bytes, which is {count:,} rows of {width:,} bfloat16 values, but the config calls "
            f"for shape {shape_text(shape)}, or {2 * prod(shape):,} bytes. Check that both come from the same model."
        )
    return StoredArray(file.source, 0, shape, dtypes.BFLOAT16)


def _npy(file: File) -> StoredArray:
    checkpoint = read_file(file)
    if errors := checkpoint.errors:
        raise FormatError(f"{file.source.name}: {errors[0].message}")
    array = checkpoint.listing.array(0) if len(checkpoint.listing) == 1 else None
    if not isinstance(array, StoredArray) or not (array.dtype.kind == "float" or array.dtype.name == "uint16"):
        raise FormatError(f"{file.source.name} should hold one array of floats. Delete it: {_MEND}")
    if array.dtype.name == "uint16":  # how bfloat16 bits are saved, since NumPy has no name for the type
        return StoredArray(array.source, array.offset, array.shape, dtypes.BFLOAT16, array.strides, array.big_endian)
    return array
