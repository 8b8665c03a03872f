"""An argument that is a model, where its config alone will do."""

import os
from typing import Any

from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import NotFoundError
from workbench.core.folders import Folder
from workbench.core.listing import Listing
from workbench.core.text import public_url
from workbench.formats.opening import config_of, locate_checkpoint
from workbench.store.store import open as open_store

CONFIG_ALONE = "config"  # the format of a checkpoint that is only a config


def open_model(source: Any) -> Checkpoint:
    """What `wb.open` gives; or a checkpoint with no tensors, for a config or a folder that has one and no weights."""
    found = locate_checkpoint(source) if isinstance(source, str | os.PathLike) else []
    place = found[0] if len(found) == 1 else None
    name = public_url(os.fspath(source)) if place else ""
    if isinstance(place, Folder) or (config := config_of(place or source)) is None:
        try:
            return open_store(source).checkpoint
        except NotFoundError:
            if not (config := config_of(place)):
                raise
            name = f"{name.rstrip('/')}/config.json"
    return Checkpoint(Listing.of({}), CONFIG_ALONE, config=config, name=name)
