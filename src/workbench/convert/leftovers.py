"""The files of an earlier model that a loader would take for those of the model saved into its folder."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from workbench.convert.side_files import CONFIG, PIPELINE_INDEX, QUANTISATION, TEMPLATES, TOKENIZER, has_codes
from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import FormatError
from workbench.core.folders import LocalFolder

_SUBFOLDER = "replaced"
# Narrower than what a save copies: the user's own xgboost.model or train_config.json mislead no loader.
_TOKENIZER = re.compile(
    rf"{TOKENIZER}|(spiece|spm|sentencepiece)[\w.-]*\.model|[\w.-]+\.(spm|tiktoken)|bpe\.codes|{TEMPLATES}/.+"
)
_SETTINGS = re.compile(r"(generation_|(video_)?preprocessor_|processor_)?config\.json|modules\.json")


def leftovers(folder: Path, checkpoint: Checkpoint, brought: Collection[str]) -> list[str]:
    """What must leave `folder` when `checkpoint` is saved there with the side files `brought`.

    Weights that come without a tokenizer keep the folder's own, as in a training loop, unless its config shows that it
    was another model's.
    """
    source = checkpoint.folder
    if not os.path.isdir(folder) or (isinstance(source, LocalFolder) and source.path.resolve() == folder.resolve()):
        return []
    target = LocalFolder(folder)
    is_whole = any(map(_TOKENIZER.fullmatch, brought)) or (CONFIG in brought and _is_other_model(target, checkpoint))

    def misleads(name: str) -> bool:
        if QUANTISATION.fullmatch(name):
            return is_whole or not has_codes(checkpoint.listing)
        return is_whole and bool(_TOKENIZER.fullmatch(name) or _SETTINGS.fullmatch(name) or name == PIPELINE_INDEX)

    return [name for name in _files(target) if name not in brought and misleads(name) and os.path.isfile(folder / name)]


def unused_subfolder(folder: Path) -> str:
    """Where leftovers go. Those of an earlier save are never written over."""
    names = (f"{_SUBFOLDER}-{number}" if number > 1 else _SUBFOLDER for number in count(1))
    return next(name for name in names if not os.path.lexists(folder / name))


def _files(folder: LocalFolder) -> Iterator[str]:
    for name in folder.entries():
        if name == f"{TEMPLATES}/":
            yield from (name + entry for entry in folder.subfolder(name).entries())
        else:
            yield name


def _is_other_model(folder: LocalFolder, checkpoint: Checkpoint) -> bool:
    with suppress(FormatError):
        earlier = folder.read_json(CONFIG) or {}
        pairs = ((earlier.get(key), checkpoint.config.get(key)) for key in ("model_type", "vocab_size"))
        return any(old and new and old != new for old, new in pairs)
    return False
