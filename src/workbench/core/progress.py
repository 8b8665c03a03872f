"""A progress bar that appears only once work has taken a while."""

import time
from typing import Any, Self

_QUIET_SECONDS = 1.0


class Progress:
    """tqdm is imported when the bar first shows, so short work never pays for it."""

    def __init__(self, label: str, total: int, unit: str = "B") -> None:
        self._label, self._total, self._unit, self._done = label, total, unit, 0
        self._show_at = time.monotonic() + _QUIET_SECONDS
        self._bar: Any = None

    def advance(self, count: int) -> None:
        self._done += count
        if self._bar is not None:
            self._bar.update(count)
        elif time.monotonic() > self._show_at and self._done < self._total:
            from tqdm.auto import tqdm

            # disable=None keeps the bar out of logs and pipes.
            options: dict[str, Any] = {
                "unit": self._unit,
                "unit_scale": self._unit == "B",
                "leave": False,
                "disable": None,
            }
            self._bar = tqdm(desc=self._label, total=self._total, initial=self._done, **options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
