"""Files on a device: sending them, and reading a folder that is already there."""

import hashlib
import platform
import posixpath
import re
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from workbench.axera.device.link import Link
from workbench.axera.errors import DeviceError
from workbench.axera.worker import files
from workbench.axera.worker.graphs import Array, Event, last_event
from workbench.core.errors import ArgumentError, ExistsError, NotFoundError
from workbench.core.folders import Folder
from workbench.core.progress import Progress
from workbench.core.sources import ByteSource, FileSource
from workbench.core.text import byte_size, some
from workbench.storage.local import LocalFolder

_BLOCKS_IN_FLIGHT = 8


class DevicePath(str):
    """A path on the device. Any other path is one on this machine."""

    def __truediv__(self, name: str) -> "DevicePath":
        return DevicePath(posixpath.join(self, name))


def mirrored(folder: str, path: Path) -> DevicePath:
    """Where a local path goes by default: the same whether it is sent alone or with its folder."""
    host = re.sub(r"\W", "_", platform.node()) or "host"
    return DevicePath(posixpath.join(folder, host, re.sub(r"\W", "", path.drive), *path.parts[1:]))


def files_under(path: Path) -> Iterator[Path]:
    """A file, or the files in a folder and its subfolders, without hidden ones such as `.git`. Links are followed."""
    if not path.is_dir():
        yield path
    elif path.is_symlink() and any(path.samefile(parent) for parent in path.parents):
        raise ArgumentError(f"{path} is a link to a folder above it, so it has no end. Remove the link.")
    else:
        for name in LocalFolder(path).entries():
            if not name.startswith("."):
                yield from files_under(path / name)


class _Survey(NamedTuple):
    origins: dict[str, list[object]]  # each source's path and stamp, by target
    stale: dict[str, Event]  # the state of each target that is not known to be current
    free_bytes: int


def _survey(link: Link, wanted: Mapping[str, Path]) -> _Survey:
    origins: dict[str, list[object]] = {target: [str(path), *files.stamp(str(path))] for target, path in wanted.items()}
    survey = link.call("survey", files=origins, target=posixpath.commonpath(list(wanted)))
    states = zip(wanted, survey["states"], strict=True)
    return _Survey(origins, {target: state for target, state in states if not state["current"]}, survey["free"])


def room_for(link: Link, wanted: Mapping[str, Path]) -> int:
    """The least free disk with which `send` can succeed. No file is read, so one of the right size counts as there."""
    stale = _survey(link, wanted).stale if wanted else {}
    sizes = [(wanted[target].stat().st_size, state["size"] or 0) for target, state in stale.items()]
    return _room([(new, old) for new, old in sizes if new != old])


def send(link: Link, wanted: Mapping[str, Path], overwrite: bool) -> None:
    """Make each path on the device a copy of its local file, sending only those that differ."""
    if not wanted:
        return
    if absent := [path for path in wanted.values() if not path.is_file()]:
        raise NotFoundError(f"{absent[0]} is not a file on this machine. For one on the device, use device.path().")
    sources = {target: FileSource(path) for target, path in wanted.items()}
    origins, stale, free = _survey(link, wanted)

    # A file of the right size may have come by scp, or its source may only have been touched.
    alike = [target for target, state in stale.items() if state["size"] == sources[target].size]
    with Progress("Comparing", 2 * sum(sources[target].size for target in alike)) as progress:
        for target in alike:
            if _same(link, sources[target], target, progress):
                link.call("note", path=target, origin=origins[target], ours=stale.pop(target)["ours"])

    if not overwrite and (foreign := [target for target, state in stale.items() if not state["ours"]]):
        raise ExistsError(f"The device has other contents at {some(foreign)}. To replace them, pass overwrite=True.")
    if (needed := _room([(sources[target].size, state["size"] or 0) for target, state in stale.items()])) > free:
        raise DeviceError(no_room(needed, free))
    with Progress("Uploading", sum(sources[target].size for target in stale)) as progress:
        for target in stale:
            _send_file(link, sources[target], target, origins[target], progress)


def _room(sizes: list[tuple[int, int]]) -> int:
    """The most disk in use while files are replaced, from their new and old sizes. A new file is whole before its old
    one goes.
    """
    used = needed = 0
    for new, old in sizes:
        needed, used = max(needed, used + new), used + new - old
    return needed


def no_room(needed: int, free: int) -> str:
    return (
        f"The upload needs {byte_size(needed)}, but the device's disk has {byte_size(free)} free. "
        "Delete something there, or choose another disk with connect(folder=)."
    )


def _blocks(source: FileSource) -> Iterator[Array]:
    for offset in range(0, source.size, files.BLOCK):
        yield source.read_array(offset, min(files.BLOCK, source.size - offset))


def _same(link: Link, source: FileSource, target: str, progress: Progress) -> bool:
    theirs, ours = link.stream("digest", path=target), hashlib.sha256()
    for block in _blocks(source):
        ours.update(block.data)
        progress.advance(block.size)
    for event in theirs:
        progress.advance(event.get("read", 0))
    return event["digest"] == ours.hexdigest()


def _send_file(link: Link, source: FileSource, target: str, origin: list[object], progress: Progress) -> None:
    in_flight: deque[Iterator[Event]] = deque()
    try:
        link.call("begin", path=target)
        for block in _blocks(source):
            in_flight.append(link.stream("append", data=block))
            if len(in_flight) == _BLOCKS_IN_FLIGHT:
                last_event(in_flight.popleft())
            progress.advance(block.size)
        for reply in in_flight:
            last_event(reply)
        link.call("finish", path=target, origin=origin, mode=source.path.stat().st_mode & 0o755 | 0o600)
    except BaseException:
        link.tell("abandon")
        raise


class DeviceFolder(Folder):
    """A folder on the device, so that its layout is found by the same rules as a local one's."""

    remote = True

    def __init__(self, link: Link, path: str) -> None:
        self._link, self.name = link, path

    @property
    def parent(self) -> "DeviceFolder | None":
        above = posixpath.dirname(self.name.rstrip("/"))
        return DeviceFolder(self._link, above) if above else None

    def entries(self) -> list[str]:
        return self._link.call("entries", path=self.name)["names"]

    def _source(self, name: str) -> ByteSource:
        path = posixpath.join(self.name, name)
        size = self._link.call("size", path=path)["size"]
        if size is None:
            raise NotFoundError(f"{self.name} on the device has no file called {name!r}.")
        return DeviceSource(self._link, path, size)

    def _subfolder(self, name: str) -> "DeviceFolder":
        return DeviceFolder(self._link, posixpath.join(self.name, name))


class DeviceSource(ByteSource):
    remote = True

    def __init__(self, link: Link, path: str, size: int) -> None:
        self._link, self.name, self.size = link, path, size

    def _fill(self, offset: int, buffer: memoryview) -> None:
        data = self._link.call("read", path=self.name, offset=offset, length=len(buffer))["data"]
        if data.size != len(buffer):
            raise DeviceError(f"{self.name} on the device was cut short while it was being read.")
        buffer[:] = data.data
