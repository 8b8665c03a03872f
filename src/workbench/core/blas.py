"""A limit on BLAS's threads that is safe when pieces of work overlap."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_limiting = threading.Lock()


@contextmanager
def blas_limited(threads: int) -> Iterator[None]:
    """Limit BLAS's threads, unless other work has done so already.

    The setting is usually the whole process's. A background map that began during a cell's scan would take that scan's
    limit for the user's own, and put it back for good. Nor can the last to end lift it for all: some builds of BLAS,
    and threadpoolctl 3.8, heed only the thread that set it.
    """
    from threadpoolctl import threadpool_limits

    if not _limiting.acquire(blocking=False):
        yield
        return
    try:
        with threadpool_limits(threads, user_api="blas"):
            yield
    finally:
        _limiting.release()
