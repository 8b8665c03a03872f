"""Any HDF5 file of arrays. Keras's layouts get Keras's names, and the model's config."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from workbench.core.arrays import LazyArray, UnreadableArray
from workbench.core.checkpoint import Checkpoint, Finding, Gap
from workbench.core.errors import FormatError
from workbench.core.folders import json_object
from workbench.core.text import plural, printable, some
from workbench.formats.hdf5 import keras_names, library
from workbench.formats.hdf5.datasets import lazy_array
from workbench.formats.hdf5.records import KERAS_2_MARK, Contents
from workbench.formats.rows import Rows
from workbench.storage.files import File

_KERAS_LISTS = re.compile(r"(?<![^/])((layer|weight)_names\d*|vars/name)$|^model_weights/(backend|keras_version)$")


class Listed(NamedTuple):
    """One file, with its arrays by their paths."""

    file: File
    contents: Contents
    arrays: dict[str, LazyArray]
    findings: list[Finding]


def recognise(file: File) -> bool:
    return library.is_hdf5(file.head)


def read(file: File, layer_names: Mapping[str, str] = {}) -> Checkpoint:
    """`layer_names` are by the path of the layer's group, for a Keras file that does not record them itself."""
    return checkpoint_of([list_file(file)], layer_names)


def list_file(file: File) -> Listed:
    contents: Contents = library.ask(file.source, "contents")
    shared = {dataset.path: lazy_array(dataset, file.source) for dataset in contents.datasets.values()}
    arrays = {path: shared[dataset.path] for path, dataset in contents.datasets.items()}
    findings = list(_findings(file, contents))
    if contents.failures and not arrays:
        raise FormatError(f"{file.source.name}: {findings[0].message}")
    return Listed(file, contents, arrays, findings)


def checkpoint_of(parts: Sequence[Listed], layer_names: Mapping[str, str] = {}, gaps: Sequence[Gap] = ()) -> Checkpoint:
    """Shards are named together, since a layer's variables may lie in several. `gaps` are the lost shards."""
    arrays = {path: array for part in parts for path, array in part.arrays.items()}
    files = {path: part.file.name for part in parts for path in part.arrays}
    metadata = {key: value for part in parts for key, value in part.contents.attributes.items()}
    findings = [*gaps, *(finding for part in parts for finding in part.findings)]
    names, config = list(arrays), {}
    is_keras_2 = any(map(re.compile(KERAS_2_MARK).fullmatch, metadata))
    if is_keras_2 or any(part.contents.has_keras_variables for part in parts):
        layers = {**layer_names, **keras_names.layers_in_attributes(metadata)}
        is_whole = not any(isinstance(finding, Gap) for finding in findings)
        names = keras_names.of_keras_2(names) if is_keras_2 else keras_names.of_keras_3(arrays, layers, is_whole)
        metadata = {key: value for key, value in metadata.items() if not _KERAS_LISTS.search(key)}
        if config := json_object(metadata.get("model_config")):
            del metadata["model_config"]
    rows = Rows(parts[0].file)
    for name, (path, array) in zip(names, arrays.items(), strict=True):
        rows.add(name, array, files[path])
        rows.tie(id(array))
        if isinstance(array, UnreadableArray):
            findings.append(Finding("warning", name, f"Its values cannot be read: {array.why_unreadable}."))
    listing, notes = rows.finish()
    return with_keras_config(Checkpoint(listing, "hdf5", metadata, findings=(*findings, *notes)), config)


def with_keras_config(checkpoint: Checkpoint, config: dict[str, Any]) -> Checkpoint:
    """How the model was trained is no part of it, so that goes to the metadata."""
    training = {"training_config": config.pop("compile_config")} if config.get("compile_config") else {}
    return replace(checkpoint, config=config, metadata={**checkpoint.metadata, **training})


def _findings(file: File, contents: Contents) -> Iterator[Finding]:
    if (stated := library.stated_size(file.source)) > file.source.size:
        message = f"The file is truncated: it has {file.source.size:,} of {stated:,} bytes, so tensors may be missing."
        yield Gap("error", file.name, f"{message} Download or copy it again.")
    elif failures := contents.failures:
        why = printable(next(iter(failures.values())), 200)
        message = f"HDF5 cannot read {some(failures)} ({why}). The file is damaged: download or copy it again."
        yield Gap("error", file.name, message)
    if contents.external_links:
        message = (
            f"Links to other files are not followed, so {some(contents.external_links)} and what lies there are "
            "missing. Open those files themselves."
        )
        yield Gap("warning", file.name, message)
    if aliases := contents.aliases:
        message = f"Left out, as other names for things in the file: {plural(len(aliases), 'link')} ({some(aliases)})."
        yield Finding("note", file.name, message)
