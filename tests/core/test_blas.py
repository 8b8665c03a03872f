"""The limit on BLAS's threads, when pieces of work overlap."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import ThreadpoolController

import workbench as wb
from workbench.core.blas import blas_limited
from workbench.embeddings import all_pairs


@pytest.fixture
def blas_threads():
    """Gives the counts in force, which start at 3."""
    blas = ThreadpoolController().select(user_api="blas")
    if not blas.info():
        pytest.skip("threadpoolctl cannot set this BLAS, as with Apple's Accelerate")
    with blas.limit(limits=3):
        yield lambda: {library["num_threads"] for library in blas.info()}


def test_the_first_limit_holds_and_is_lifted_after_an_error(blas_threads):
    for threads in (1, 2):
        with pytest.raises(KeyboardInterrupt), blas_limited(threads), blas_limited(4):
            assert blas_threads() == {threads}
            raise KeyboardInterrupt
        assert blas_threads() == {3}


def test_a_search_that_outlasts_a_scan_leaves_blas_as_it_was(blas_threads, monkeypatch):
    store = wb.open({"wte.weight": np.random.default_rng(0).standard_normal((30, 4), np.float32)})
    searching, scan_ended, searches = threading.Event(), threading.Event(), []
    panels = all_pairs._panels

    def pause(*arguments):
        searching.set()
        scan_ended.wait(60)
        return panels(*arguments)

    def start_search(_):
        searches.append(background.submit(store.embeddings().compare, store))
        return searching.wait(60)

    monkeypatch.setattr(all_pairs, "_panels", pause)
    with ThreadPoolExecutor(1) as background:
        overlapped = store.apply(start_search).all()
        scan_ended.set()
    assert overlapped and len(searches[0].result()) == 30
    assert blas_threads() == {3}
