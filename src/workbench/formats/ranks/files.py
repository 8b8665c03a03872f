"""The files of a parallel run's ranks, some of which may be lost."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from workbench.core import limits
from workbench.core.checkpoint import Checkpoint, Finding
from workbench.core.errors import FormatError, LimitError, NotFoundError
from workbench.core.folders import Folder, read_text
from workbench.core.parallel import in_parallel
from workbench.core.sources import reading
from workbench.formats.files import read_file
from workbench.storage.files import STANDARD_STEMS, File, stem_of

_LONGEST_POINTER = 1000  # bytes of a file that names the latest step


class Rank(NamedTuple):
    file: str
    checkpoint: Checkpoint | None
    why_lost: str = ""  # completes "The values cannot be read: ..."


class RankFiles:
    """Reads each file once, and remembers what was wrong with any."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._ranks: dict[str, Rank] = {}

    def read(self, names: Sequence[str]) -> list[Rank]:
        unread = [name for name in names if name not in self._ranks]
        self._ranks.update(zip(unread, in_parallel(self._read, unread, self.folder.remote), strict=True))
        return [self._ranks[name] for name in names]

    def _read(self, name: str) -> Rank:
        try:
            return Rank(name, read_file(File.inside(self.folder, name)))
        except LimitError:
            raise
        except NotFoundError:
            return Rank(name, None, f"{name} is missing; copy the files of every rank into the folder")
        except FormatError as error:
            return Rank(name, None, f"{name} cannot be read: {str(error).removesuffix('.')}")

    def first(self, names: Sequence[str]) -> Checkpoint:
        """The first of some files that can be read."""
        for name in names:
            if checkpoint := self.read([name])[0].checkpoint:
                return checkpoint
        raise FormatError(f"The ranks in {self.folder.name} cannot be joined: {self.read(names)[0].why_lost}.")

    def findings(self) -> tuple[Finding, ...]:
        return findings_of(list(self._ranks.values()))


def findings_of(ranks: Sequence[Rank]) -> tuple[Finding, ...]:
    found: list[Finding] = []
    for rank in ranks:
        if rank.checkpoint:
            found += rank.checkpoint.damage
        else:
            found.append(Finding("error", rank.file, f"A rank is lost, and with it its slices: {rank.why_lost}."))
    return tuple(found)


def checked_count(count: int, folder: Folder) -> int:
    limits.enforce(count, limits.SHARDS, "ranks", folder.name)
    return count


def stated_count(metadata: Mapping[str, Any], key: str) -> int:
    """A number of ranks that a file records; 0 where it has none."""
    return value if type(value := metadata.get(key)) is int and value > 0 else 0


def check_one_save(ranks: Sequence[Rank], key: str) -> None:
    """Ranks from different steps fit together, and make a model that never was."""
    steps = {repr(_counter(rank.checkpoint, key)): rank.file for rank in ranks if rank.checkpoint}
    if len(steps) > 1:
        (step, file), (other_step, other_file), *_ = steps.items()
        raise FormatError(
            f"{file} has {key} {step:.40}, but {other_file} has {other_step:.40}, so they come from different saves. "
            "Copy the whole checkpoint again."
        )


def _counter(checkpoint: Checkpoint, key: str) -> Any:
    """torch's optimisers count their steps in a tensor, and others in a plain number."""
    if key in checkpoint.listing and (array := checkpoint.listing[key]).size == 1 and not array.why_unreadable:
        with reading():
            return array.values().item()
    return checkpoint.metadata.get(key)


def has_joined_weights(entries: Sequence[str]) -> bool:
    """Whether a whole model lies beside the ranks, under a name that loaders look for. It is then the one to open."""
    weights = (name for name in entries if name.endswith((".safetensors", ".bin", ".gguf")))
    return any(stem_of(name) in STANDARD_STEMS for name in weights)


def latest_step(folder: Folder, pointer: str) -> str:
    """What a run's folder calls its latest step, in the file `pointer`; "" where it has none."""
    entries = folder.entries()
    if pointer not in entries or has_joined_weights(entries):
        return ""
    source = folder.source(pointer)
    try:
        return read_text(source).strip() if source.size <= _LONGEST_POINTER else ""
    except FormatError:
        return ""  # somebody else's file of that name
