"""From a path, a glob or a URL to the files and folders that it means."""

import os
from collections.abc import Mapping
from typing import Any

from workbench.core.folders import Folder
from workbench.storage.files import File
from workbench.storage.local import locate_local

Options = Mapping[str, Any]
NO_OPTIONS: Options = {}
_HUB_HOSTS = ("hf.co/", "huggingface.co/", "www.huggingface.co/")


def locate(source: str | os.PathLike[str], options: Options = NO_OPTIONS) -> list[File | Folder]:
    """The file or folder at a path or URL, or all that a glob matches, in natural order. Never empty."""
    text = os.fspath(source)
    if text.lstrip().startswith(_HUB_HOSTS) and not os.path.exists(text.partition("/")[0]):
        text = f"https://{text.lstrip()}"
    if "://" in text:
        from workbench.storage.remote import locate_remote

        return locate_remote(text.lstrip(), options)
    return locate_local(text)


def one_place(source: Any, options: Options = NO_OPTIONS) -> File | Folder | None:
    """The one file or folder at a path or URL. None where a glob matches several, and for anything but a path."""
    found = locate(source, options) if isinstance(source, str | os.PathLike) else []
    return found[0] if len(found) == 1 else None
