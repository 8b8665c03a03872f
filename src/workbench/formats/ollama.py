"""An Ollama manifest, which stands for the GGUF file among its blobs."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from workbench.core.checkpoint import Checkpoint, Finding
from workbench.core.errors import FormatError, NotFoundError
from workbench.core.folders import Folder, read_json
from workbench.core.text import some
from workbench.formats import files, registry, unknown
from workbench.storage.files import File
from workbench.storage.local import LocalFolder

_LAYER = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_LEVELS = 4  # from models/manifests/host/namespace/name up to models
_MOST_LINKS = 40  # as on Linux


def recognise(file: File) -> bool:
    return file.head.lstrip().startswith(b"{") and b'"layers"' in file.head and _LAYER.encode() in file.head


def read(file: File) -> Checkpoint:
    where, blobs = file.source.name, _blobs(file)
    if "model" not in blobs:
        raise FormatError(
            f"{where} is an Ollama manifest with no GGUF model, and only those are supported. Its layers are "
            f"{some(blobs) or 'of no known kind'}. Open the checkpoint that it was made from, or a tag in GGUF."
        )
    first, *others = blobs["model"]
    root = next((root for root in _roots(file) if root.find(f"blobs/{first}")), None)
    if root is None:
        raise NotFoundError(
            f"{where} is an Ollama manifest, and its weights are in blobs/{first}, which is not beside the manifests "
            "folder. Open the manifest where Ollama keeps it, or that blob itself, or run `ollama pull`."
        )
    parts = [File(root.source(f"blobs/{name}"), name) for name in blobs["model"]]
    for part in parts:
        if not registry.format_of(part, ("gguf",)):
            raise FormatError(unknown.explain(part))
    notes = [
        Finding("note", name, f"Left out, as the manifest's {kind}: blobs/{name}. It opens by itself.")
        for kind in ("projector", "adapter")
        for name in blobs.get(kind, ())
    ]
    return files.with_findings(files.open_files(parts) if others else files.open_part(parts[0]), notes)


def _roots(file: File) -> Iterator[Folder]:
    """Where Ollama's `models` folder may be: above the path as given, or above any link that it leads through."""
    folders = [file.folder]
    if isinstance(file.folder, LocalFolder):
        folders += [LocalFolder(path.parent) for path in _followed(file.folder.path / file.name)]
    for root in folders:
        for _ in range(_LEVELS):
            root = root and root.parent
        if root:
            yield root


def _followed(path: Path) -> Iterator[Path]:
    """The path after each of its links in turn, from the last part up. `manifests` itself may be a link elsewhere."""
    for _ in range(_MOST_LINKS):
        link = next((part for part in (path, *path.parents) if part.is_symlink()), None)
        if link is None:
            return
        yield (path := Path(os.path.normpath(link.parent.resolve() / link.readlink() / path.relative_to(link))))


def _blobs(file: File) -> dict[str, list[str]]:
    """The names of the blobs, by the kind of layer."""
    blobs: dict[str, list[str]] = {}
    layers = read_json(file.source).get("layers")
    for layer in layers if isinstance(layers, list) else ():
        match layer:
            case {"mediaType": str(kind), "digest": str(digest)} if found := _DIGEST.fullmatch(digest):
                blobs.setdefault(kind.removeprefix(_LAYER), []).append(f"sha256-{found[1]}")
            case _:
                raise FormatError(
                    f"A layer of the Ollama manifest {file.source.name} has no media type or no SHA-256 digest: "
                    f"{layer!r:.200}. Run `ollama pull` again."
                )
    return blobs
