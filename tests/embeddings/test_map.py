"""t-SNE, and the kernel's side of the explorer's map of all rows."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import workbench as wb
from tests import needs
from workbench.core import progress
from workbench.core.errors import ArgumentError, MissingPackageError
from workbench.embeddings import tsne

XY = ["tsne1", "tsne2"]


@pytest.fixture(autouse=True)
def _open_tsne():
    needs.package("openTSNE")


def table(rows, **options):
    return wb.open({"w": rows}).embeddings(**options)


def points_of(rows, *tokens, **options):
    return table(rows).project(*tokens, method="tsne", **options)[XY].to_numpy()


def clusters(count, size, width=24):
    """Rows of all lengths, so that only the cosine finds the clusters."""
    random = np.random.default_rng(0)
    rows = random.normal(size=(count, width)).repeat(size, axis=0) + 0.3 * random.normal(size=(count * size, width))
    return (rows * 10 ** random.uniform(-2, 2, (len(rows), 1))).astype(np.float32)


def nearest_on_the_map(points):
    return np.linalg.norm(points[:, None] - points, axis=2).argsort(axis=1)[:, 1]


def test_the_map_is_as_trustworthy_as_scikit_learns():
    manifold, rows = needs.package("sklearn.manifold"), clusters(10, 15)
    ours, theirs = points_of(rows), manifold.TSNE(metric="cosine", random_state=0).fit_transform(rows)
    scores = [manifold.trustworthiness(rows, each, n_neighbors=5, metric="cosine") for each in (ours, theirs)]
    assert scores[0] > scores[1] - 0.005
    assert (nearest_on_the_map(ours) // 15 == np.arange(150) // 15).all()


def test_the_seed_alone_decides_the_map(monkeypatch):
    rows = clusters(4, 10)
    first = points_of(rows, seed=3)
    assert not np.array_equal(first, points_of(rows, seed=4))
    assert np.array_equal(first[::-1], points_of(rows, np.arange(40)[::-1], seed=3))
    monkeypatch.setattr(tsne, "_MOST_IN_MEMORY", 0)
    with ThreadPoolExecutor(2) as executor:
        assert np.array_equal(first, points_of(rows, seed=3, executor=executor))


@pytest.mark.parametrize("most_in_memory", [0, 10**6])
def test_odd_rows_leave_the_map_of_the_others_as_it_is(monkeypatch, most_in_memory):
    monkeypatch.setattr(tsne, "_MOST_IN_MEMORY", most_in_memory)
    rows = clusters(3, 8)
    broken = np.array([[0], [np.nan], [np.inf]], np.float32) * rows[:3]
    mixed = points_of(np.vstack([broken, rows[:1], rows[:1], 4 * rows[:1], rows[1:], rows[[5] * 200]]))
    assert np.isnan(mixed[:3]).all()
    assert np.array_equal(mixed[3:], points_of(rows)[[0, 0, *range(24), *[5] * 200]])


@pytest.mark.parametrize("rows", [np.eye(4), np.eye(40) + 1, 1e-100 * clusters(2, 2, 2).astype(float)])
def test_few_rows_and_equally_far_ones_get_points_of_their_own(rows):
    result = table(rows).project(method="tsne")
    assert np.isfinite(result[XY]).all(axis=None) and not result.duplicated(XY).any()
    assert result.attrs["perplexity"] == (len(rows) - 1) / 3


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (np.eye(3), {}, "needs 4 or more rows .* found 3 among 3 rows"),
        (np.ones((9, 4)), {}, "found 1 among 9 rows"),
        (np.zeros((9, 4)), {}, "found 0 among 9 rows"),
        (np.arange(-4.0, 5)[:, None], {}, "found 2 among 9 rows"),
        (np.ones((300_001, 1), np.int8), {}, "up to 300,000 rows"),
        (np.eye(9), {"components": 3}, "has 2 components"),
        (np.eye(9), {"perplexity": np.nan}, "perplexity is a number from 1 to 200"),
        (np.eye(9), {"seed": None}, "seed is a whole number"),
        (np.eye(9), {"method": "umap"}, "Use one of pca, tsne"),
        (np.eye(9), {"method": "pca", "perplexity": 5}, 'Add method="tsne"'),
    ],
)
def test_what_cannot_be_mapped_is_refused(rows, options, message):
    with pytest.raises(ArgumentError, match=message):
        table(rows).project(**{"method": "tsne", **options})


def test_without_the_library_the_error_has_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "openTSNE", None)
    with pytest.raises(MissingPackageError, match="pip install openTSNE"):
        points_of(np.eye(9))


def test_groups_and_a_plot():
    groups = {"animals": [" cat", " dog", " fox", " wolf"], "colours": [" red", " blue", " black", " cat"]}
    result = wb.example().embeddings().project(groups, method="tsne")
    assert list(result.columns) == ["id", "token", *XY, "group"]
    assert result[XY].iloc[0].equals(result[XY].iloc[-1].rename(0))
    axes = result.plot().axes[0]
    assert axes.get_xlabel().startswith("t-SNE") and "␣wolf" in [text.get_text() for text in axes.texts]


def test_a_files_whole_map_is_kept_and_a_live_tables_is_not(tmp_path, monkeypatch):
    rows = clusters(2, 4)
    wb.open({"w": rows}).save(tmp_path / "w.safetensors")
    stored, live = wb.open(tmp_path / "w.safetensors").embeddings(), table(rows)
    first = stored.project(method="tsne")
    assert first.equals(live.project(method="tsne"))
    rows[0] = 0
    assert np.isnan(live.project(method="tsne")["tsne1"][0])
    other = stored.project(method="tsne", seed=1)
    assert not first.equals(other)
    expected = other.copy()
    other.loc[0, "tsne1"] = 9e9
    monkeypatch.setitem(sys.modules, "openTSNE", None)
    assert stored.project(method="tsne", seed=1).equals(expected)


def join_threads():
    for thread in threading.enumerate():
        if thread.name == "workbench widget":
            thread.join(60)


def test_the_explorer_works_while_a_map_is_made_and_stop_ends_it(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", -1)
    emb = table(clusters(3, 8))
    explorer, started, go_on = emb.explore(), threading.Event(), threading.Event()
    widget, lay_out, finished = explorer._vocabulary_map, tsne._lay_out, []

    def held(*arguments):
        started.set()
        go_on.wait(60)
        finished.append(lay_out(*arguments))
        return finished[-1]

    monkeypatch.setattr(tsne, "_lay_out", held)
    assert explorer.map is None
    explorer.show_map("pca")
    join_threads()
    explorer.show_map("tsne")
    assert started.wait(60)
    widget.answer({"ask": "select", "with": {"token": 7}})
    assert (explorer.selected, widget._status["making"]) == (7, "tsne")
    assert widget._marks["neighbours"] == emb.neighbors(7)["id"].tolist()
    widget.answer({"ask": "stop"})
    go_on.set()
    join_threads()
    assert not finished and widget._status == {"shown": "pca", "making": "", "progress": "", "error": ""}
    assert explorer.map.equals(emb.project())

    explorer.show_map("tsne")
    join_threads()
    assert explorer.map.equals(emb.project(method="tsne"))
    explorer.close()


@pytest.mark.parametrize("rows", [np.zeros((3, 2)), np.full((2, 2), np.nan), np.ones((1, 1))])
def test_the_explorer_keeps_its_first_map_where_there_can_be_no_other(rows):
    explorer = table(rows).explore()
    widget = explorer._vocabulary_map
    for method in ("pca", "tsne"):
        explorer.show_map(method)
        join_threads()
    assert widget._status["shown"] == "pca" and "t-SNE needs 4" in widget._status["error"]
    reply = widget.answer({"ask": "points", "with": {"method": "pca"}})
    assert np.array_equal(np.frombuffer(reply["data"], "<f4")[::2], 0 * rows[:, 0], equal_nan=True)
    assert ("2 rows left out" in reply["note"]) == np.isnan(rows).any()
    explorer.close()


def test_tokens_reach_the_map_with_their_kinds():
    tokens = [" cat", "##ing", "Émile", " 42", "北京", "\n", "<b", " ", "a" * 99, "zero"]
    explorer = table(np.diag([1.0] * 9 + [0]), tokenizer=tokens).explore()
    reply = explorer._vocabulary_map.answer({"ask": "tokens"})
    kinds = [reply["kinds"][kind][0].split()[0] for kind in reply["data"][:10]]
    assert kinds == ["lower", "lower", "capitalised", "digits", "other", *["symbols"] * 3, "lower", "special,"]
    labels = reply["data"][10:].decode().split("\n")
    assert labels[:8] == [explorer._embeddings.token(row) for row in range(8)] and len(labels[8]) <= 24
    explorer.close()
