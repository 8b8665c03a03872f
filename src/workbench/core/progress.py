"""A progress bar that appears only once work has taken a while."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

QUIET_SECONDS, _SECONDS_BETWEEN_REPORTS = 1.0, 0.2

Listener = Callable[[str, int, int], object]  # takes the label, what is done, and the total
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def reported_to(listener: Listener) -> Iterator[None]:
    """Send progress to `listener` and draw no bar, as a widget must: what its callbacks print is not shown."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


class Progress:
    """tqdm is imported when the bar first shows, so short work never pays for it."""

    def __init__(self, label: str, total: int, unit: str = "B") -> None:
        self._label, self._total, self._unit, self._done = label, total, unit, 0
        self._show_at, self._listener = time.monotonic() + QUIET_SECONDS, _listener.get()
        self._bar: Any = None

    def advance(self, count: int) -> None:
        self._done += count
        if self._bar is not None:
            self._bar.update(count)
        elif time.monotonic() > self._show_at and self._done < self._total:
            self._show()

    def _show(self) -> None:
        if self._listener:
            self._listener(self._label, self._done, self._total)
            self._show_at = time.monotonic() + _SECONDS_BETWEEN_REPORTS
            return
        from tqdm.auto import tqdm

        # disable=None keeps the bar out of logs and pipes.
        options: dict[str, Any] = {"unit": self._unit, "unit_scale": self._unit == "B", "leave": False, "disable": None}
        self._bar = tqdm(desc=self._label, total=self._total, initial=self._done, **options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is None:
            return
        self._bar.close()
        if box := getattr(self._bar, "container", None):  # in a notebook, tqdm leaves its widgets open
            for widget in (*box.children, box):
                for part in (widget.layout, getattr(widget, "style", widget), widget):
                    part.close()
