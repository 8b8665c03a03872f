"""A byte source on a server: range requests behind the page cache."""

import os
import uuid
from abc import abstractmethod
from pathlib import Path
from typing import Any

from workbench.core import page_cache
from workbench.core.page_cache import PAGE_BYTES, PageCache
from workbench.core.sources import ByteSource, FileSource

_MOST_PAGES_A_REQUEST = 128
_MOST_PAGES_AHEAD = 32


class RemoteSource(ByteSource):
    identity = ""  # names this version of this file, where the server tells versions apart
    local: FileSource | None = None  # a downloaded copy, which then serves every read

    def __init__(self) -> None:
        self._key = uuid.uuid4().hex
        self._cache: PageCache | None = None
        self._next_page, self._ahead = -1, 0

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_cache": None}

    @abstractmethod
    def fetch(self, start: int, stop: int) -> tuple[int, bytes]:
        """Bytes that cover the range, and where they start. A file that changed is an error."""

    def download(self) -> Path | None:
        """Fetch the file into a cache of its host's own, where there is one."""
        return None

    @property
    def remote(self) -> bool:  # type: ignore[override]
        return self.local is None

    @property
    def origin(self) -> ByteSource:
        return self.local or self

    def _pages(self) -> PageCache:
        if self._cache is None or self._cache.process != os.getpid():  # a forked child must not share the file
            self._cache = page_cache.shared()
        return self._cache

    def _keep(self, start: int, data: bytes) -> None:
        view = memoryview(data)
        for at in range(0, len(data), PAGE_BYTES):
            self._pages().put((self._key, (start + at) // PAGE_BYTES), view[at : at + PAGE_BYTES])

    def _fill(self, offset: int, buffer: memoryview) -> None:
        if self.local:
            self.local._fill(offset, buffer)
            return
        cache, is_small = self._pages(), len(buffer) <= PAGE_BYTES
        last_page = (offset + len(buffer) - 1) // PAGE_BYTES
        while buffer:
            page, inside = divmod(offset, PAGE_BYTES)
            count = min(len(buffer), PAGE_BYTES - inside)
            if not cache.read((self._key, page), inside, buffer[:count]):
                # A parser that walks through a header in small steps gets ever longer requests.
                self._ahead = min(2 * self._ahead + 1, _MOST_PAGES_AHEAD) if is_small and page == self._next_page else 0
                end, limit = page + 1, min(last_page + 1 + self._ahead, page + _MOST_PAGES_A_REQUEST)
                while end < limit and (self._key, end) not in cache:
                    end += 1
                start, data = self.fetch(page * PAGE_BYTES, min(end * PAGE_BYTES, self.size))
                self._keep(start, data)
                self._next_page = end
                count = min(len(buffer), start + len(data) - offset)
                buffer[:count] = memoryview(data)[offset - start : offset - start + count]
            buffer, offset = buffer[count:], offset + count
