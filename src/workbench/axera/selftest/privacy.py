"""Taking paths, user names, host names and credentials out of what a device says, so that a report can be sent."""

import os
import platform
import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote, urlsplit

from workbench.axera.device.info import FAMILIES, DeviceInfo
from workbench.core.secrets import MASK, masked_text
from workbench.core.text import printable

_PATH = re.compile(r"(?<![\w)])(?:~|[A-Za-z]:)?[/\\]+[^\s/\\](?:\S*[^\s.,:;)'\"])?")
_LONGEST = 400


class Scrubber:
    def __init__(self, info: DeviceInfo, private: Iterable[str] = ()) -> None:
        """`private` is more text to hide, such as the values of the worker's environment."""
        address, home = urlsplit(info.target), os.path.expanduser("~")
        self._replacements: dict[str, str] = {}
        users = [unquote(address.username or ""), Path(home).name, *map(os.environ.get, ("USER", "USERNAME"))]
        users += re.findall(r"^/home/([^/]+)", info.folder)
        for text in (*users, address.hostname, platform.node(), *private):
            if text and text != "root" and text.upper() not in FAMILIES:  # every board's user, and many a one's name
                self.replace(text, MASK)
        self.hide_folder(home)
        self.hide_folder(info.folder)
        if address.hostname:
            self.replace(info.target, "the device")

    def replace(self, text: str, public: str) -> None:
        if text.strip("/\\") and not text.isdigit():
            self._replacements[text.lower()] = public

    def hide_folder(self, folder: str) -> None:
        """A path is taken to end at a space, so a folder that may have one has to be known."""
        self.replace(folder.rstrip("/\\"), "/folder")

    def __call__(self, text: str) -> str:
        """The first line alone, since those after it may be anything that ssh or the driver printed."""
        text = masked_text(text.strip().partition("\n")[0].removesuffix(" Its last output:"))
        for private in sorted(self._replacements, key=len, reverse=True):
            alone = rf"(?<![^\W_]){re.escape(private)}(?![^\W_])"
            text = re.sub(alone, self._replacements[private], text, flags=re.IGNORECASE)
        return printable(_PATH.sub("<path>", text), _LONGEST)
