"""Comparing two models' neighbours, against the plainest search in float64."""

import multiprocessing
import tracemalloc
from concurrent.futures import ProcessPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import save_file

import workbench as wb
from tests import needs
from workbench.core import progress, row_scan
from workbench.core.errors import ArgumentError, UnknownNameError
from workbench.embeddings import all_pairs
from workbench.tokens.finding import load_tokenizer
from workbench.tokens.sharing import shared_tokens
from workbench.tokens.vocabulary import Tokenizer


def embeddings(table, tokens=None):
    return wb.open({"wte.weight": table}).embeddings(tokenizer=tokens)


def random_table(rows, width=8, seed=0):
    return np.random.default_rng(seed).normal(size=(rows, width)).astype(np.float32)


def nearest(table, ids, k):
    """For each of the rows `ids`, the places and cosines of its neighbours. Equal rows go to the lower id."""
    rows = table[ids].astype(np.float64)
    distinct, copies = np.unique(rows, axis=0, return_inverse=True)  # BLAS may round two equal rows differently
    distinct /= np.linalg.norm(distinct, axis=1, keepdims=True)
    cosines = (distinct @ distinct.T)[np.ix_(copies.ravel(), copies.ravel())]
    np.fill_diagonal(cosines, -np.inf)
    places = np.lexsort((np.broadcast_to(ids, cosines.shape), -cosines))[:, :k]
    return places, np.take_along_axis(cosines, places, 1)


@pytest.fixture
def small_steps(monkeypatch):
    """So that a small table has several panels, blocks and tiles."""
    for name, value in {"_FIRST_PANEL_ROWS": 20, "_PANEL_VALUES": 4000, "_TILE_SIDE": 50, "_DIAGONAL_ROWS": 7}.items():
        monkeypatch.setattr(all_pairs, name, value)
    monkeypatch.setattr(row_scan, "_BLOCK_BYTES", 9000)
    monkeypatch.setattr("workbench.core.scan._SMALLEST_TASK", 1000)


@pytest.mark.parametrize("seed", range(6))
def test_agrees_with_float64(seed, small_steps):
    rng = np.random.default_rng(seed)
    words, k = [f"w{number}" for number in range(400)], int(rng.choice([1, 5, 30]))
    tables, vocabularies = [], []
    for dtype in (np.float32, (ml_dtypes.bfloat16, np.float64)[seed % 2]):
        table = rng.normal(size=(rng.integers(250, 350), rng.integers(17, 70)))
        table[:60] = table[0] + 1e-4 * table[1:61] * (dtype != ml_dtypes.bfloat16)  # too close for float32 to order
        table[60:70] = table[70]
        table[71:75] *= np.array([1e30, 1e-30, 0, np.nan])[:, None]
        tables.append(rng.permutation(table).astype(dtype))
        vocabularies.append(rng.permutation(words)[: len(table) - 3].tolist())  # which leaves rows of padding
    ours, theirs = map(embeddings, tables, vocabularies)

    usable = [
        {word for word, row in zip(vocabulary, table.astype(float), strict=False) if np.abs(row).max() > 0}
        for table, vocabulary in zip(tables, vocabularies, strict=True)
    ]
    shared = np.array([word for word in vocabularies[0] if word in usable[0] & usable[1]])
    ids = [np.array(list(map(vocabulary.index, shared))) for vocabulary in vocabularies]
    (here, cosines), (there, other_cosines) = (nearest(*side, k) for side in zip(tables, ids, strict=True))

    ranking = ours.compare(theirs, k=k)
    assert ranking.sort_values(["overlap", "id"]).index.tolist() == list(range(len(shared)))
    assert ranking.sort_values("id")["other_id"].tolist() == ids[1].tolist()
    for row, mine, others in zip(ranking.sort_values("id").itertuples(), shared[here], shared[there], strict=True):
        assert row.common == tuple(word for word in mine if word in others)
        assert row.only_here == tuple(word for word in mine if word not in others)
        assert row.only_other == tuple(word for word in others if word not in mine)
        assert row.overlap == len(row.common) / k
    for place in rng.choice(len(shared), 3):
        lists = ours.compare(theirs, str(shared[place]), k)
        assert lists["token"].tolist() == shared[here[place]].tolist()
        assert lists["other_token"].tolist() == shared[there[place]].tolist()
        assert lists["other_in_both"].tolist() == np.isin(there[place], here[place]).tolist()
        np.testing.assert_allclose(lists["similarity"], cosines[place], atol=1e-12)
        np.testing.assert_allclose(lists["other_similarity"], other_cosines[place], atol=1e-12)


def test_a_rotated_and_renumbered_table_has_the_same_neighbours():
    table, words = random_table(200).astype(np.float64), np.array([f"w{number}" for number in range(200)])
    turned = table @ np.linalg.qr(random_table(12, 8, 1).astype(np.float64))[0].T
    ranking = embeddings(table, words.tolist()).compare(embeddings(turned[::-1], words[::-1].tolist()))
    assert (ranking["overlap"] == 1).all()


def test_other_is_anything_that_opens_and_an_executor_changes_nothing(tmp_path):
    table, other = random_table(700), random_table(700, 5, 1)
    save_file({"embed_tokens.weight": other}, tmp_path / "model.safetensors")
    emb = embeddings(table)
    ranking = emb.compare(tmp_path)
    assert "paired by id" in ranking._repr_html_()
    assert ranking.equals(emb.compare({"wte.weight": other}))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert ranking.equals(emb.compare(wb.open(tmp_path), executor=pool))


def test_another_table_is_compared_with_its_namesake():
    first, second = ({"wte.weight": random_table(30), "wpe.weight": random_table(9, seed=seed)} for seed in (1, 2))
    positions = wb.open(first).embeddings("wpe.weight")
    assert len(positions.compare(second)) == 9
    assert len(positions.compare(second, 0)) == 8  # there are no ten others
    with pytest.raises(UnknownNameError, match="Choose its table"):
        positions.compare({"wte.weight": random_table(9)})


def test_refusals():
    table = random_table(4)
    table[2] = 0
    emb, other = embeddings(table, list("abcd")), embeddings(random_table(4), list("abce"))
    assert "Left out: 1 token" in emb.compare(other)._repr_html_()
    for call, error, words in [
        (lambda: emb.compare(other, "d"), UnknownNameError, "has no token for d"),
        (lambda: emb.compare(other, "c"), ArgumentError, "zero or not finite"),
        (lambda: emb.compare(other, k=101), ArgumentError, "from 1 to 100"),
        (lambda: emb.compare(embeddings(table, list("axyz"))), ArgumentError, "share 1 token"),
        (lambda: emb.compare(embeddings(random_table(5))), ArgumentError, "4 and 5 rows.*tokenizer=path"),
        (lambda: emb.compare(embeddings(table, ["a", "a</w>"])), ArgumentError, "where a word ends"),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_progress_is_one_bar_that_can_be_interrupted(small_steps, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", -1)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_REPORTS", -1)
    monkeypatch.setattr(all_pairs, "_MILLION", 1)
    emb, seen = embeddings(random_table(600)), []

    def listen(label, done, total):
        if label.startswith("Neighbours"):
            seen.append(done / total)
            if done > total / 2:
                raise KeyboardInterrupt

    with progress.reported_to(listen), pytest.raises(KeyboardInterrupt):
        emb.compare(emb)
    assert len(seen) > 3
    assert seen == sorted(seen)


def test_the_cosines_are_never_held_whole():
    emb = embeddings(random_table(12_000))  # they would fill 576 MB
    emb.compare(emb, 0)
    tracemalloc.start()
    try:
        emb.compare(emb)
        assert tracemalloc.get_traced_memory()[1] < 40 << 20
    finally:
        tracemalloc.stop()


def test_displays_are_bounded_escaped_and_survive_pandas():
    words = [f"<script>${number}$" + "&" * 200 for number in range(300)]
    emb, other = embeddings(random_table(300), words), embeddings(random_table(300, seed=1), words)
    ranking, lists = emb.compare(other, k=100), emb.compare(other, 0, 100)
    for frame in (ranking, ranking.head(20), ranking[["token"]], ranking.iloc[:0], lists, lists.head(2).T):
        page = frame._repr_html_()
        assert len(page) < 100_000
        assert "<script>" not in page
    assert "of 300 shared tokens" in ranking.head(5)._repr_html_()
    assert "wb-chip" not in ranking.astype(str)._repr_html_()


def texts_of(first, second):
    return {first.pieces[mine]: second.pieces[theirs] for mine, theirs in shared_tokens(first, second).pairs}


def test_tokens_pair_by_what_they_stand_for():
    cased = Tokenizer("", ["Paris", "cat", "##s", "s", ",", "##,", "北", "##cat", "[CLS]"], "wordpiece", frozenset([8]))
    uncased = Tokenizer("", ["paris", "cat", "##s", "rome"], "wordpiece")
    in_bytes = Tokenizer("", ["S", "s", "cat", "Ġcat", "ĠCat", "ĠParis", "Ġparis", "Ġ,", ",", "åĮĹ", "å"], "bytes")
    marked = Tokenizer("", ["<0x73>", "<0xE5>", "s", "▁cat", "▁Paris", "北"], "marks")
    expected = {"Paris": "ĠParis", "cat": "Ġcat", "##s": "s", ",": ",", "北": "åĮĹ", "##cat": "cat"}
    assert texts_of(cased, in_bytes) == expected
    assert texts_of(marked, in_bytes) == {"<0xE5>": "å", "s": "s", "▁cat": "Ġcat", "▁Paris": "ĠParis", "北": "åĮĹ"}
    assert texts_of(uncased, in_bytes) == {"paris": "ĠParis", "cat": "Ġcat", "##s": "s"}
    assert texts_of(cased, uncased) == {"Paris": "paris", "cat": "cat", "##s": "##s"}
    for tokenizer in (cased, uncased, in_bytes, marked):
        assert texts_of(tokenizer, tokenizer) == {piece: piece for piece in tokenizer.pieces}


@pytest.mark.parametrize("repo", ["google-bert/bert-base-uncased", "google-t5/t5-small"])
def test_the_libraries_give_paired_ids_for_the_same_word(repo):
    paths = [needs.hub_model(name) / "tokenizer.json" for name in ("openai-community/gpt2", repo)]
    gpt2, other = (tokenizers.Tokenizer.from_file(str(path)) for path in paths)
    pairs = dict(shared_tokens(*map(load_tokenizer, paths)).pairs)
    texts = gpt2.decode_batch([[token] for token in range(gpt2.get_vocab_size())])
    words = {
        token: text for token, text in enumerate(texts) if text[:1] == " " and text[1:].isalpha() and text.isascii()
    }
    encoded = other.encode_batch(list(words.values()), add_special_tokens=False)
    whole = {token: split.ids[0] for token, split in zip(words, encoded, strict=True) if len(split.ids) == 1}
    paired = {token: pairs[token] for token in whole if token in pairs}
    assert len(paired) > 10_000
    assert paired.items() <= whole.items()
    assert set(paired.values()) == set(whole.values())


def test_default_tables_are_compared_whatever_their_names():
    table = random_table(9)
    assert (wb.open({"vectors": table}).embeddings().compare({"wte.weight": table})["overlap"] == 1).all()
    patches = wb.open({"pos_embed": table[None]}).embeddings()
    assert (patches.compare({"embeddings.position_embeddings": table[None]})["overlap"] == 1).all()
    with pytest.raises(UnknownNameError, match="Choose its table"):
        patches.compare({"wte.weight": table})


def test_the_rankings_plot_counts_tokens_by_their_common_neighbours():
    tables = random_table(40), random_table(40, seed=1)
    here, there = (nearest(table, np.arange(40), 5)[0] for table in tables)
    common = [len(set(mine) & set(theirs)) for mine, theirs in zip(here, there, strict=True)]
    ranking = embeddings(tables[0]).compare(embeddings(tables[1]), k=5)
    assert [bar.get_height() for bar in ranking.plot().axes[0].patches] == [common.count(n) for n in range(6)]
    assert ranking[["overlap"]].plot().lines[0].get_ydata().tolist() == ranking["overlap"].tolist()  # pandas' own
    with pytest.raises(ArgumentError, match="empty"):
        ranking.query("overlap > 1").plot()


def test_the_plot_of_two_lists_joins_a_tokens_places_though_its_ids_differ():
    words = [f"$word{number}$" for number in range(12)]
    lists = embeddings(random_table(12), words).compare(embeddings(random_table(12, seed=1), words[::-1]), 0, k=7)
    here, there = lists["token"].tolist(), lists["other_token"].tolist()
    lines = [line.get_ydata().tolist() for line in lists.plot().axes[0].lines if len(line.get_ydata()) == 2]
    assert lines and lines == [[place, there.index(word)] for place, word in enumerate(here) if word in there]
