"""Replacing one file, or a set of files, all or nothing.

New files are written into a hidden folder beside their targets. One file then takes one rename. No call renames
several at once, so each name of a set is first turned into a link through `<hidden>/current`, which leads to the
old files. Pointing `current` at the new files changes every name in one step, and the links then give way to the
files themselves. Wherever the process dies, the folder reads as wholly old or wholly new.
"""

import errno
import os
import shutil
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from workbench.core.errors import AccessError, ArgumentError, ExistsError, WorkbenchError
from workbench.core.sources import ByteSource, FileSource
from workbench.core.text import byte_size, some
from workbench.formats.files import stem_of

PathLike = str | os.PathLike[str]
HIDDEN_PREFIX = ".workbench-"


def local_path(path: PathLike) -> Path:
    """Where a user's path leads. It is absolute, so that workers with another working folder agree."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
    if not text or "\0" in text:
        raise ArgumentError(f"{path!r:.200} is not a path to save to.")
    if "://" in text:
        raise ArgumentError("Saving writes to local paths only, not to URLs. Save to a folder, then upload that.")
    return Path(os.path.expanduser(text)).absolute()


def free_bytes(path: Path) -> int | None:
    """The space left on the disk that would hold `path`, or None where the file system does not say."""
    try:
        usage = shutil.disk_usage(next(place for place in (path, *path.parents) if os.path.isdir(place)))
    except (OSError, StopIteration):
        return None
    return usage.free if usage.total else None


def check_space(path: Path, nbytes: int) -> None:
    free = free_bytes(path)
    if free is not None and nbytes > free:
        raise AccessError(
            f"Saving {path} needs {byte_size(nbytes)}, and its disk has {byte_size(free)} free. Earlier files are "
            "removed only once the new ones are whole. Free some space, or save to another disk."
        )


def check_targets(paths: Iterable[Path], sources: Iterable[ByteSource], overwrite: bool) -> None:
    """Raise unless each of `paths` may be replaced or removed."""
    paths = list(paths)
    for folder in {path.parent for path in paths}:
        nearest = next((place for place in (folder, *folder.parents) if os.path.lexists(place)), folder)
        if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK):
            why = "may not be written to" if os.path.isdir(nearest) else "is not a folder"
            raise AccessError(f"Cannot write into {folder}: {nearest} {why}. Save to another place.")
    present = [path for path in paths if os.path.lexists(path)]
    if not present:
        return
    origins = (source.origin for source in sources)
    read = {identity(origin.path) for origin in origins if isinstance(origin, FileSource)} - {None}
    for path in present:
        if identity(path) in read:
            raise ExistsError(
                f"{path} is one of the files being read, and a source is never written over, even with "
                "overwrite=True. Save under another name, or to another folder."
            )
        if os.path.exists(path) and not os.path.isfile(path):
            kind = "a folder" if os.path.isdir(path) else "a device or a pipe"
            raise ExistsError(f"{path} is {kind}, which is never replaced by a file. Save under another name.")
    if not overwrite:
        raise ExistsError(
            f"{some(present, 3)} already {'exists' if len(present) == 1 else 'exist'}. "
            "Pass overwrite=True (--overwrite on the command line), or save under another name."
        )


def identity(path: Path) -> object:
    """What all the names of one file have in common, through links of either kind."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)


@contextmanager
def atomic_file(
    path: PathLike, sources: Iterable[ByteSource] = (), overwrite: bool = False, nbytes: int = 0
) -> Iterator[Path]:
    """A path to write and validate. It becomes `path` when the block ends without an error.

    `sources` are never written over, and `nbytes` is held against the free space before anything is written.
    """
    target = local_path(path)
    with atomic_files(target.parent, [target.name], sources, overwrite, nbytes) as staging:
        yield staging / target.name


@contextmanager
def atomic_files(
    folder: PathLike,
    names: Sequence[str],
    sources: Iterable[ByteSource] = (),
    overwrite: bool = False,
    nbytes: int = 0,
    stale: Sequence[str] = (),
) -> Iterator[Path]:
    """A folder in which to write and validate every one of `names`, which may include subfolders.

    When the block ends without an error they all appear in `folder`, and the `stale` names go, in one step.
    Other files stay. List last the file that loaders look for first, such as an index.
    """
    home, sources = local_path(folder), list(sources)
    affected = list(dict.fromkeys([*stale, *names]))
    targets = [home / name for name in affected]
    shown = home / names[0] if len(names) == 1 else home
    stem = stem_of(names[-1]) if len(names) > 1 else names[0].partition(".")[0]  # the same for a file and its shards
    prefix = f"{HIDDEN_PREFIX}{zlib.crc32(os.fsencode(stem)):08x}-"
    try:
        _clear_leftovers(home, prefix)
        check_targets(targets, sources, overwrite)
        check_space(shown, nbytes)
        with ExitStack() as cleanup:
            hidden = home / f"{prefix}{os.urandom(4).hex()}"
            for parent in {target.parent for target in targets}:
                _make_folder(parent, cleanup)
            cleanup.callback(_settle, hidden)
            hidden.mkdir()
            _lock(cleanup.enter_context(open(hidden / "lock", "wb")))
            for name in names:
                (hidden / "new" / name).parent.mkdir(parents=True, exist_ok=True)
            yield hidden / "new"
            check_targets(targets, sources, overwrite)  # writing may have taken hours
            _commit(hidden, names, [name for name in affected if name in names or os.path.lexists(home / name)])
    except OSError as error:
        if isinstance(error, WorkbenchError):
            raise
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        advice = "Free some space, or save to another disk" if full else "Check the path, and that nothing has it open"
        raise AccessError(f"Cannot write {shown}: {error.strerror or error}. {advice}.") from error


def _make_folder(folder: Path, cleanup: ExitStack) -> None:
    """Make a folder and its parents, and remove them again if they end up empty."""

    def remove_if_empty(made: Path) -> None:
        with suppress(OSError):
            made.rmdir()

    for missing in reversed([place for place in (folder, *folder.parents) if not os.path.isdir(place)]):
        cleanup.callback(remove_if_empty, missing)
        missing.mkdir(exist_ok=True)


def _commit(hidden: Path, names: Sequence[str], affected: Sequence[str]) -> None:
    home, new = hidden.parent, hidden / "new"
    replacing = any(os.path.exists(home / name) for name in affected)
    for name in names:
        with open(new / name, "r+b") as file:
            if replacing:  # or a power cut could take the old bytes before the new ones are on the disk
                os.fsync(file.fileno())
        with suppress(OSError):
            shutil.copymode(home / name, new / name)
    if len(affected) == 1:
        os.replace(new / names[0], home / names[0])
    elif _keep_old_behind_link(hidden, affected):
        for name in affected:
            _point(home / name, _route(hidden, name), hidden)
        _point(hidden / "current", "new", hidden)
        _replace_links(hidden)
    else:
        _swap_by_renames(hidden, names, affected)


def _keep_old_behind_link(hidden: Path, affected: Sequence[str]) -> bool:
    """Make `current` lead to the files as they are now. False on a file system without links."""
    if sys.platform == "win32":  # a link to a folder cannot be replaced in one step there
        return False
    try:
        (hidden / "old").mkdir()
        for name in affected:
            target, kept = hidden.parent / name, hidden / "old" / name
            kept.parent.mkdir(parents=True, exist_ok=True)
            if target.is_symlink():
                os.symlink(os.path.realpath(target), kept)
            elif target.exists():
                os.link(target, kept)
        os.symlink("old", hidden / "current")
    except OSError:
        return False
    return True


def _route(hidden: Path, name: str) -> str:
    """The way from a target's own folder to its file behind `current`."""
    return os.path.relpath(hidden.resolve() / "current" / name, (hidden.parent / name).parent.resolve())


def _point(link: Path, to: str, hidden: Path) -> None:
    os.symlink(to, hidden / "link")
    os.replace(hidden / "link", link)


def _replace_links(hidden: Path) -> None:
    """Put the files that `current` leads to, old or new, in the place of their links."""
    sides = hidden / "old", hidden / "new"
    for name in {str(path.relative_to(side)) for side in sides for path in side.rglob("*")}:
        target, chosen = hidden.parent / name, hidden / "current" / name
        if target.is_symlink() and os.readlink(target) == _route(hidden, name):
            if os.path.lexists(chosen):
                os.replace(chosen, target)
            else:
                target.unlink()


def _swap_by_renames(hidden: Path, names: Sequence[str], affected: Sequence[str]) -> None:
    """Without links, every old file leaves before a new one comes, so a set may be incomplete but never mixed."""
    home, earlier = hidden.parent, hidden / "earlier"
    moves = [(home / name, earlier / name) for name in reversed(affected) if os.path.lexists(home / name)]
    moves += [(hidden / "new" / name, home / name) for name in names]
    begun = []
    try:
        for origin, destination in moves:
            destination.parent.mkdir(parents=True, exist_ok=True)
            begun.append((origin, destination))
            os.replace(origin, destination)
    except BaseException:
        for origin, destination in reversed(begun):
            if not os.path.lexists(origin):
                os.replace(destination, origin)
        raise
    shutil.rmtree(earlier, ignore_errors=True)


def _settle(hidden: Path) -> None:
    """Finish or undo a save, however far it came, and remove its hidden folder."""
    if os.path.islink(hidden / "current"):
        _replace_links(hidden)
    if all(path.is_dir() for path in (hidden / "earlier").rglob("*")):  # else it has the only copy of old files
        shutil.rmtree(hidden, ignore_errors=True)


def _lock(file: IO[bytes]) -> bool:
    """Take a lock that ends with this process. False where another holds it, or the file system has no locks."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _clear_leftovers(home: Path, prefix: str) -> None:
    """Settle what killed saves to the same target left behind."""
    for hidden in list(home.glob(f"{prefix}*")):
        with suppress(OSError):
            with open(hidden / "lock", "ab") as file:
                abandoned = _lock(file)
            if abandoned:
                _settle(hidden)
