"""The number of layers of a build whose config is silent, from the other files that AXERA publishes with it.

No known field of a compiled model says how many layers there are. A repository's `run_*.sh` does, on the runtime's
command line, and so may a config beside the tokenizer or in the folder above. Any of them may be about another model.
"""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

from workbench.axera import run_scripts, settings
from workbench.axera.layer_files import numbered
from workbench.core.errors import WorkbenchError
from workbench.core.folders import Folder, read_json
from workbench.models.config import Config, stated_heads
from workbench.models.families import family_of
from workbench.models.layer_settings import LINEAR

_ENCODER_KEYS = {"patch_size", "image_size", "num_mel_bins"}  # of a model for images or sound


class Stated(NamedTuple):
    layers: int
    where: str


class Compiled(NamedTuple):
    """What a build's own files show. A size is None where the model that has it is absent or damaged."""

    template: str
    layers: int  # one more than the highest that is there
    hidden: int | None
    kv_width: int | None  # of the first layer
    vocabulary: int | None


def stated_nearby(places: Sequence[Folder], build: Compiled) -> Stated | None:
    """`places` start with the build's own folder. What names that folder comes before what only has its sizes."""
    folder_name = posixpath.basename(places[0].name.replace("\\", "/").rstrip("/"))
    naming, alike = [], []
    for place, where, config in _descriptions(places):
        with suppress(WorkbenchError):
            template = posixpath.normpath(str(config.get("template_filename_axmodel") or ""))
            path, name = posixpath.split(template)
            count, hidden = settings.layer_count(config), settings.positive(config, *settings.HIDDEN_KEYS)
            if not count or name not in (".", build.template) or (hidden and build.hidden and hidden != build.hidden):
                continue
            if _is_another_build(template, place.entries(), "" if place is places[0] else folder_name):
                continue
            if path and posixpath.basename(path) == folder_name:
                naming.append(Stated(count, where))
            elif count >= build.layers and _has_sizes(config, count, build):
                alike.append(Stated(count, where))
    found = naming or alike
    deepest = max(found, default=None)
    if deepest and deepest.layers > build.layers and any(stated.layers == build.layers for stated in found):
        return None  # whole by one file, and short by another
    return deepest


def _is_another_build(template: str, entries: Sequence[str], own_folder: str) -> bool:
    """Whether the template leads elsewhere among the entries. `own_folder` is empty if they are the build's own."""
    first, slash, _ = template.partition("/")
    if slash:
        return first != own_folder and f"{first}/" in entries
    return bool(own_folder) and numbered(template, 0) in entries


def _has_sizes(config: Config, layers: int, build: Compiled) -> bool:
    """Many models share a hidden size, so the vocabulary and the KV cache must agree too."""
    if not build.hidden or settings.positive(config, *settings.HIDDEN_KEYS) != build.hidden:
        return False
    vocabulary = settings.positive(config, *settings.VOCABULARY_KEYS)
    if not vocabulary and config.keys() & _ENCODER_KEYS:
        return False
    if vocabulary and build.vocabulary and abs(vocabulary - build.vocabulary) > build.vocabulary // 20:  # past padding
        return False
    heads = stated_heads({**family_of(config).defaults, **config})
    if not (heads and heads.size and build.kv_width) or settings.layer_types(config, layers)[0] == LINEAR:
        return True  # linear attention keeps a state in the cache's place
    return heads.key_values * heads.size == build.kv_width


def _descriptions(places: Sequence[Folder]) -> Iterator[tuple[Folder, str, Config]]:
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
                is_script = name.endswith(".sh")
                configs = run_scripts.options_in(source) if is_script else [settings.flat_config(read_json(source))]
                yield from ((place, source.name, config) for config in configs)
