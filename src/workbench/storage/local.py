"""A folder on this machine."""

import glob
import os
import posixpath
import re
from pathlib import Path

from workbench.core.errors import AccessError, NotFoundError
from workbench.core.folders import Folder
from workbench.core.names import close_matches, natural_sorted
from workbench.core.sources import ByteSource, FileSource
from workbench.core.text import some
from workbench.storage.files import File


class LocalFolder(Folder):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.path.abspath(path)

    @property
    def path(self) -> Path:
        return Path(self.name)

    @property
    def parent(self) -> "LocalFolder":
        return LocalFolder(self.path.parent)

    def inside(self, name: str) -> str:
        """Except on Windows, a file that exists may have a backslash or a colon in its own name."""
        parts = name.split("/")
        is_only_odd_on_windows = os.name != "nt" and ("\\" in name or ":" in name) and not {"", ".."} & set(parts)
        if is_only_odd_on_windows and os.path.lexists(os.path.join(self.name, name)):
            return posixpath.normpath(name)
        return super().inside(name)

    def entries(self) -> list[str]:
        try:
            with os.scandir(self.path) as found:
                entries = [entry for entry in found if not _is_leftover(entry)]
                return sorted(f"{entry.name}/" if entry.is_dir() else entry.name for entry in entries)
        except OSError as error:
            raise AccessError(f"Cannot list {self.name}: {error.strerror}.") from error

    def _source(self, name: str) -> ByteSource:
        if os.path.isfile(path := os.path.join(self.name, name)):  # a pipe or a device would block
            return FileSource(path)
        if os.path.islink(path) and not os.path.exists(path):
            raise NotFoundError(
                f"{path} is a link to {os.readlink(path)}, which does not exist. "
                "A folder from the Hub cache holds only links: copy it with `cp -rL`."
            )
        raise NotFoundError(f"{self.name} has no file called {name!r}.")

    def _subfolder(self, name: str) -> "LocalFolder":
        return LocalFolder(self.path / name)


def _is_leftover(entry: os.DirEntry[str]) -> bool:
    """A save that was killed can leave a dangling link into its staging folder, which stands for no file."""
    return entry.is_symlink() and not os.path.exists(entry) and ".workbench-" in os.readlink(entry)


def locate_local(text: str) -> list[File | Folder]:
    """The file or folder at a path, or all that a glob matches, in natural order. Never empty."""
    if not text or "\0" in text:
        raise NotFoundError(f"{text!r} is not a path.")
    text = os.path.expanduser(text)
    paths = [text] if os.path.exists(text) else natural_sorted(glob.glob(_as_pattern(text), recursive=True))
    if not paths:
        raise NotFoundError(_why_absent(text))
    return [LocalFolder(path) if os.path.isdir(path) else _local_file(path) for path in paths]


def _as_pattern(text: str) -> str:
    """Brackets in the name of a folder that exists are part of that name."""
    folder = next((str(parent) for parent in Path(text).parents if os.path.isdir(parent)), "")
    return os.path.join(glob.escape(folder), Path(text).relative_to(folder)) if glob.has_magic(folder) else text


def _local_file(path: str) -> File:
    parent, name = os.path.split(os.path.abspath(path))
    return File.inside(LocalFolder(parent), name)


def _why_absent(text: str) -> str:
    path = Path(text)
    if os.path.islink(path):
        return f"{text} is a link to {os.readlink(path)}, which does not exist."
    if re.match(r"\w\w+:[/\\]", text):
        return f"{text} does not exist. Give a URL as a string, with both slashes: pathlib.Path drops one."
    if glob.has_magic(text):
        return f"Nothing matches {text}."
    if os.path.isdir(path.parent) and (close := close_matches(path.name, os.listdir(path.parent))):
        return f"{text} does not exist. Did you mean {some(str(path.parent / name) for name in close)}?"
    name = text.strip()
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not os.path.isdir(Path(name).parent):
        return f"{text} does not exist here. For a model on the Hugging Face Hub, write hf://{name}."
    if re.fullmatch(r"[\w-]+", name):
        return f"{text} does not exist in {Path.cwd()}. For a model on the Hugging Face Hub, write hf://{name}."
    return f"{text} does not exist" + ("." if path.is_absolute() else f" in {Path.cwd()}.")
