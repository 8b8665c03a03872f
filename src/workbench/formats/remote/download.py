"""Keeping whole remote files on disk: the Hub's in its own cache, and others beside it."""

import hashlib
import tempfile
from pathlib import Path

from huggingface_hub import constants

from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import AccessError, WorkbenchError
from workbench.core.progress import Progress
from workbench.core.remote import RemoteSource
from workbench.core.sources import FileSource

_SIDE_FILES = (".json", ".txt", ".model", ".jinja")
_REQUEST_BYTES = 16 << 20


def _cached_path(source: RemoteSource) -> Path:
    digest = hashlib.sha256((source.identity or source.name).encode()).hexdigest()
    return Path(constants.HF_ASSETS_CACHE, "tensor-workbench", digest)


def use_downloaded(source: RemoteSource) -> RemoteSource:
    """Read from an earlier download, where the server shows that the file is still the same."""
    if source.identity and (path := _cached_path(source)).is_file():
        source.local = FileSource(path)
    return source


def download(checkpoint: Checkpoint) -> None:
    """Fetch the files of a checkpoint's tensors, its config and its tokenizer, and read from disk from then on."""
    sources, folder = checkpoint.listing.sources(), checkpoint.folder
    if folder and folder.remote:
        sources += [folder.source(name) for name in folder.entries() if name.endswith(_SIDE_FILES)]
    for source in sources:
        if isinstance(source, RemoteSource) and source.local is None:
            source.local = FileSource(source.download() or _fetch_whole(source))


def _fetch_whole(source: RemoteSource) -> Path:
    target = _cached_path(source)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as staging:
            partial = Path(staging, "download")
            with partial.open("wb") as file, Progress("Downloading", source.size) as progress:
                while (done := file.tell()) < source.size:
                    start, data = source.fetch(done, min(done + _REQUEST_BYTES, source.size))
                    progress.advance(file.write(data[done - start :]))
            partial.replace(target)
    except WorkbenchError:
        raise
    except OSError as error:
        raise AccessError(f"Cannot keep {source.name} in {target.parent}: {error.strerror}.") from error
    return target
