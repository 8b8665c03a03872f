"""From whatever a user passes to `wb.open`, to a checkpoint."""

import os
import pkgutil
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from typing import Any

from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import ArgumentError, NotFoundError, WorkbenchError
from workbench.core.folders import Folder, read_json
from workbench.core.names import natural_sorted
from workbench.core.text import public_url, some
from workbench.formats import memory, registry
from workbench.formats.files import is_json, open_file, open_files
from workbench.formats.hdf5 import keras_index
from workbench.formats.lone_rank import META_FILE
from workbench.formats.model_folder import open_folder, open_saved_model
from workbench.formats.numpy import headerless
from workbench.formats.tensorflow import places as tensorflow
from workbench.storage.files import File
from workbench.storage.locating import NO_OPTIONS, Options, locate, one_place

# Files that mean nothing alone, and stand for their folder.
_PART_OF_FOLDER = re.compile(r".*\.distcp|(__\d+)?\.metadata|(_CHECKPOINT)?_METADATA|manifest\.ocdbt|model_index\.json")
_CONFIG_KEYS = ("model_type", "peft_type", "num_attention_heads")  # one tells a config from a mapping of tensors


def open_store(source: Any) -> Any:
    """`wb.open`, for the packages that lie below `store` and so cannot import it."""
    return pkgutil.resolve_name("workbench.store.store:open")(source)


def open_checkpoint(
    source: Any,
    dtype: Any = None,
    shape: int | Sequence[int] | None = None,
    options: Options = NO_OPTIONS,
    axes: Mapping[str, Any] | None = None,
) -> Checkpoint:
    if isinstance(source, Iterator | Set):
        source = _collected(list(source))
    if dtype is not None or shape is not None:
        if not isinstance(file := one_place(source, options), File):
            raise ArgumentError("dtype= and shape= describe one headerless file. To change dtypes, use store.cast().")
        return replace(headerless.read(file, dtype, shape), name=public_url(os.fspath(source)), folder=file.folder)
    if isinstance(source, File | Folder):
        return replace(
            open_located([source], axes), name=source.source.name if isinstance(source, File) else source.name
        )
    if isinstance(source, str | os.PathLike):
        return replace(open_located(locate_checkpoint(source, options), axes), name=public_url(os.fspath(source)))
    if isinstance(source, list | tuple) and source and all(isinstance(item, str | os.PathLike) for item in source):
        found = [place for item in source for place in locate_checkpoint(item, options)]
        return replace(open_located(found, axes), name=some((public_url(os.fspath(item)) for item in source), 2))
    if isinstance(source, list | tuple) and not source:
        raise NotFoundError("The list of files is empty. If it comes from a glob, that matched nothing.")
    if axes is not None:
        raise ArgumentError("axes= joins the files of ranks, so it needs a folder, a glob or a list of paths.")
    if memory.recognise(source):
        return memory.read(source)
    raise ArgumentError(
        f"Cannot open this {type(source).__name__}. Give a path, a URL, hf://owner/name, a list of files, "
        "a mapping of arrays or a torch module."
    )


def locate_checkpoint(source: str | os.PathLike[str], options: Options = NO_OPTIONS) -> list[File | Folder]:
    """As `locate`, but TensorFlow names a checkpoint by the prefix that its files share, which is no file itself."""
    try:
        return locate(source, options)
    except NotFoundError:
        with suppress(WorkbenchError):
            return locate(f"{os.fspath(source)}.index", options)
        raise


def _collected(items: list[Any]) -> Any:
    """What `Path.glob()` or `named_parameters()` yields, as a list of files or a mapping."""
    if all(isinstance(item, str | os.PathLike) for item in items):
        return natural_sorted([os.fspath(item) for item in items])
    return dict(items) if all(isinstance(item, tuple) and len(item) == 2 for item in items) else items


def _folder_of_ranks(found: Sequence[File | Folder]) -> Folder | None:
    """The folder, where a glob or a list names every one of Meta's ranks in it."""
    files = [place for place in found if isinstance(place, File) and META_FILE.fullmatch(place.name)]
    if len(files) < max(2, len(found)) or (folder := files[0].folder) is None:
        return None
    is_all = {file.name for file in files} == set(filter(META_FILE.fullmatch, folder.entries()))
    is_together = all(file.folder and file.folder.name == folder.name for file in files)
    return folder if is_all and is_together and registry.format_of_folder(folder, registry.BUILT_IN) else None


def _with_indexes(found: Sequence[File | Folder]) -> list[File | Folder]:
    """TensorFlow's and Keras's shards stand for the index beside them, which is kept once."""
    places: dict[object, File | Folder] = {}
    for place in found:
        file = keras_index.index_for(tensorflow.index_for(place)) if isinstance(place, File) else None
        if file and file.name.endswith((".index", ".weights.json")):
            places.setdefault(file.source.name, file)
        else:
            places[len(places)] = place
    return list(places.values())


def open_located(found: Sequence[File | Folder], axes: Mapping[str, Any] | None = None) -> Checkpoint:
    if folder := _folder_of_ranks(found):
        found = [folder]
    if axes is not None:
        from workbench.formats.ranks.asked import open_ranks

        return open_ranks(found, axes)
    found = _with_indexes(found)
    first = found[0]
    if len(found) == 1 and isinstance(first, File) and first.name in tensorflow.SAVED_MODEL_FILES and first.folder:
        return open_saved_model(first.folder)
    # Files that mean nothing alone, all in one folder, open that folder.
    parents = [place.folder for place in found if isinstance(place, File) and _PART_OF_FOLDER.fullmatch(place.name)]
    if len(parents) == len(found) and parents[0] and len({parent.name for parent in parents if parent}) == 1:
        return open_folder(parents[0])
    if len(found) == 1:
        return open_file(found[0]) if isinstance(found[0], File) else open_folder(found[0])
    if folders := [place.name for place in found if isinstance(place, Folder)]:
        raise ArgumentError(
            f"Several things match, among them folders: {some(folders)}. Open one of them, "
            "or follow them as a training run with wb.history()."
        )
    return open_files([place for place in found if isinstance(place, File)])


def config_of(source: Any) -> dict[str, Any] | None:
    """A transformers config, a mapping or a JSON file as a dict, or a folder's `config.json`.

    None for anything else, such as weights or a shard index.

    >>> config_of({"model_type": "llama"}), config_of({"w": np.ones(2)})
    ({'model_type': 'llama'}, None)
    """
    source = one_place(source) or source
    if isinstance(source, Folder):
        return source.read_json("config.json")
    if isinstance(source, File):
        if _PART_OF_FOLDER.fullmatch(source.name) or not (source.name.lower().endswith(".json") or is_json(source)):
            return None
        config = read_json(source.source)
        return None if "weight_map" in config else config
    if hasattr(source, "model_type") and hasattr(source, "to_dict"):
        return dict(source.to_dict())
    is_config = isinstance(source, Mapping) and any(isinstance(source.get(key), str | int) for key in _CONFIG_KEYS)
    return dict(source) if is_config else None
