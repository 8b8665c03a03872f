"""`.keras`: a zip of the model's config and an HDF5 file of its weights, which is read in place."""

from dataclasses import replace

from workbench.core import limits
from workbench.core.checkpoint import Checkpoint, Finding
from workbench.core.errors import FormatError
from workbench.core.folders import json_object
from workbench.core.listing import Listing
from workbench.formats.hdf5 import keras_names, reader
from workbench.storage import zips
from workbench.storage.files import File
from workbench.storage.parts import Window

_WEIGHTS = "model.weights.h5"


def recognise(file: File) -> bool:
    return zips.is_zip(file) and {_WEIGHTS, "config.json"} <= zips.archive(file).members.keys()


def read(file: File) -> Checkpoint:
    archive = zips.archive(file)
    config, stated = (json_object(_text(archive, name)) for name in ("config.json", "metadata.json"))
    limits.enforce_unpacked(archive.members[_WEIGHTS].size, file.source.size, file.source.name)
    window = Window(*archive.locate(_WEIGHTS), f"{_WEIGHTS} in {file.source.name}")
    weights = File(window, file.name)
    if not reader.recognise(weights):  # HDF5 would search all of a deflated member for its signature
        raise FormatError(f"{weights.source.name} is no HDF5 file. Download or save the model again.")
    checkpoint = reader.read(weights, keras_names.layers_in_config(config))
    findings = [finding._replace(message=f"In its {_WEIGHTS}: {finding.message}") for finding in checkpoint.findings]
    findings += archive.warnings(file)
    if archive.damage:
        findings.append(Finding("error", file.name, f"{archive.damage} Download or copy it again."))
    if not config:
        findings.append(Finding("warning", file.name, "Its config.json is no JSON object, so Keras cannot load it."))
    metadata = {**stated, **checkpoint.metadata}
    listing = _in_whole(checkpoint.listing, window)
    checkpoint = replace(checkpoint, listing=listing, format="keras", metadata=metadata, findings=tuple(findings))
    return reader.with_keras_config(checkpoint, config)


def _in_whole(listing: Listing, window: Window) -> Listing:
    """The same tensors as ranges of the archive, whose reads are held against the member's CRC."""
    rows, places, offsets = listing.places == window, listing.places.copy(), listing.offsets.copy()
    places[rows] = window.whole
    offsets[rows] += window.start
    return replace(listing, places=places, offsets=offsets)


def _text(archive: zips.Archive, name: str) -> str:
    return archive.read(name, limits.KERAS_CONFIG_BYTES).decode(errors="replace") if name in archive.members else ""
