"""The number of layers of a build whose config is silent, from the other files that AXERA publishes with it.

No known field of a compiled model says how many layers there are. A repository's `run_*.sh` does, on the runtime's
command line, and so may a config beside the tokenizer or in the folder above.
"""

import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from workbench.axera import settings
from workbench.core.errors import WorkbenchError
from workbench.core.folders import Folder, read_json, read_text
from workbench.core.sources import ByteSource

_LARGEST_SCRIPT = 64 << 10
_LONGEST_VALUE = 1000  # or variables made of variables could grow without end
_COMMENT = re.compile(r"(?:^|\s)#.*")
_ASSIGNMENT = re.compile(r"\s*(?:export\s+)?(\w+)=(\S+)\s*")
_VARIABLE = re.compile(r"\$\{?(\w+)\}?")
_OPTION = re.compile(r"--(template_filename_axmodel|axmodel_num|tokens_embed_size)[=\s]+(\S+)")


class Stated(NamedTuple):
    """The greater of two is the better evidence."""

    names_the_folder: bool  # otherwise it only has the layers' hidden size
    layers: int
    where: str


def stated_nearby(places: Sequence[Folder], template: str, hidden: int | None, present: int) -> Stated | None:
    """`places` start with the build's own folder. `present` is one more than the highest layer that is there."""
    folder_name = posixpath.basename(places[0].name.replace("\\", "/").rstrip("/"))
    found = []
    for place, where, config in _descriptions(places):
        with suppress(WorkbenchError):
            path, name = posixpath.split(str(config.get("template_filename_axmodel") or ""))
            named, count = posixpath.basename(path), settings.layer_count(config)
            if not count or name not in ("", template):
                continue
            is_alike = hidden and settings.positive(config, *settings.HIDDEN_KEYS) == hidden and count >= present
            if named and named == folder_name:
                found.append(Stated(True, count, where))
            elif is_alike and f"{named}/" not in place.entries():  # or it is about that other build
                found.append(Stated(False, count, where))
    return max(found, default=None)


def _descriptions(places: Sequence[Folder]) -> Iterator[tuple[Folder, str, dict[str, Any]]]:
    """Each config and each command of a script, with its folder and file. What cannot be read says nothing."""
    for place in places:
        entries = []
        with suppress(WorkbenchError, OSError):
            entries = place.entries()
        names = [f"{name}config.json" for name in entries if fnmatchcase(name, "*tokenizer*/")]
        names += [name for name in entries if name == "config.json" or fnmatchcase(name, "run*.sh")]
        for name in names:
            with suppress(WorkbenchError, OSError):
                source = place.source(name)
                configs = _commands(source) if name.endswith(".sh") else [settings.flat_config(read_json(source))]
                yield from ((place, source.name, config) for config in configs)


def _commands(script: ByteSource) -> Iterator[dict[str, Any]]:
    """The options on each line, which have the names of the config's keys. The script is only read, never run."""
    if script.size > _LARGEST_SCRIPT:
        return
    lines = [_COMMENT.sub("", line) for line in re.sub("[\"']", "", read_text(script)).splitlines()]
    variables: dict[str, str] = {}

    def expanded(text: str) -> str:
        return _VARIABLE.sub(lambda use: variables.get(use[1], use[0]), text[:_LONGEST_VALUE])[:_LONGEST_VALUE]

    for line in "\n".join(lines).replace("\\\n", " ").splitlines():
        if assignment := _ASSIGNMENT.fullmatch(line):
            variables[assignment[1]] = expanded(assignment[2])
        elif options := _OPTION.findall(line):
            yield {key: expanded(value) for key, value in options}
