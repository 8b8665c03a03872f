"""Plots and explorer columns for users' own values, heads, spectra and filters."""

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from workbench.core.errors import ArgumentError

RANDOM = np.random.default_rng(0)


@pytest.fixture(scope="module")
def store():
    return wb.example().select("*.self_attn.*")


def images(figure):
    return [image.get_array() for axes in figure.axes for image in axes.images]


def test_any_series_is_drawn_by_layer_and_module(store):
    values = store.table["layer"].astype(float).iloc[::-1].rename("$depth")
    axes = store.plot(values).axes[0]
    np.testing.assert_array_equal(axes.collections[0].get_array(), np.tile(np.arange(6), (4, 1)))
    assert axes.get_title("left") == r"\$depth by layer and module"


def test_a_column_of_spectra_by_name(store):
    grid = store.plot("spectral_norm").axes[0].collections[0].get_array()
    assert grid[0, 5] == pytest.approx(np.linalg.norm(store["model.layers.5.self_attn.k_proj.weight"].numpy(), 2))


def test_heads_are_drawn_as_layers_by_heads(store):
    figure = store.plot("max", by="head")
    for projection, grid in zip("qkv", images(figure), strict=False):
        weights = np.stack([store[f"model.layers.{n}.self_attn.{projection}_proj.weight"] for n in range(6)])
        np.testing.assert_array_equal(grid, weights.reshape(6, grid.shape[1], -1).max(axis=2))
    assert [axes.get_title("left") for axes in figure.axes if axes.images] == ["q_proj", "k_proj", "v_proj", "o_proj"]


def test_experts_with_a_gap_and_a_nan():
    arrays = {f"layers.{n}.mlp.experts.up": np.arange(3.0).reshape(3, 1, 1) + n for n in range(2)}
    arrays["layers.1.mlp.experts.up"][0] = np.nan
    store = wb.open(arrays)
    figure = store.plot(store.stats(by="expert")["mean"])
    assert images(figure)[0].tolist() == [[0, 1, 2], [None, 2, 3]]
    assert figure._repr_png_()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (lambda store: pd.Series({"other": 1}), "lacks 1 name: 'other'"),
        (lambda store: store.table["dtype"], "real number for each tensor, not 'bfloat16'"),
        (lambda store: store.table["params"] * 1j, r"real number for each tensor, not 8192j"),
        (lambda store: store.table[["params", "bytes"]], "Choose among params, bytes"),
        (lambda store: [1, 2], "or a Series indexed by name"),
    ],
)
def test_values_that_cannot_be_drawn(store, values, message):
    with pytest.raises(ArgumentError, match=message):
        store.plot(values(store))


def test_the_explorer_sorts_by_given_columns(store):
    peaks, heads = store.apply(np.max), store.stats(by="head")["norm"]
    explorer = store.explore(columns={"peak": peaks.iloc[2:], "params": peaks, "norm": heads})
    explorer.table.sort = ["peak", True]
    assert explorer.table.visible[0] == peaks.iloc[2:].idxmax()
    assert explorer.table.frame["params"].equals(store.table["params"])
    assert explorer.table.frame["params (given)"].tolist() == peaks.tolist()
    assert explorer.table.frame["norm (mean)"].iloc[0] == pytest.approx(heads[peaks.index[0]].mean())
    explorer.close()
    with pytest.raises(ArgumentError, match="columns= takes"):
        store.explore(columns=["std"])


def test_three_inputs_are_drawn_in_colour_by_default():
    kernels = np.zeros((2, 3, 14, 14))
    kernels[0, 0, 2, 5], kernels[1, 2, 0, 0], kernels[1, 1, 3, 3] = 1, -1, np.nan
    (picture,) = images(wb.open({"conv.weight": kernels})["conv.weight"].plot())
    assert picture[1 + 2, 1 + 5].tolist() == [1, 0.5, 0.5, 1]
    assert picture[1, 16 + 1].tolist() == [0.5, 0.5, 0, 1]
    assert picture[1 + 3, 16 + 1 + 3, :2].tolist() == [1, 0]  # magenta
    (flax,) = images(wb.open({"conv/kernel": kernels.transpose(2, 3, 1, 0)})["conv/kernel"].plot("filters"))
    np.testing.assert_array_equal(flax, picture)


def test_a_large_convolution_says_what_is_drawn():
    figure = wb.open({"w": RANDOM.standard_normal((40, 30, 3, 3))})["w"].plot("filters")
    assert figure.axes[0].get_title("left") == "the first 16 of 40 outputs · 24 of 30 inputs"


def test_the_spectrum_and_its_fit():
    values = ((np.arange(200) + 0.5) / 200) ** -0.25  # alpha is 3
    points, fit = wb.open({"w": np.diag(values)})["w"].plot("spectrum").axes[0].lines
    np.testing.assert_allclose(points.get_ydata(), values)
    np.testing.assert_allclose(fit.get_ydata()[20:], values[20 : len(fit.get_ydata())], rtol=0.02)


@pytest.mark.parametrize(("kind", "message"), [("filters", "2-D convolution"), ("spectrum", "all zeros")])
def test_a_plot_that_does_not_suit(kind, message):
    with pytest.raises(ArgumentError, match=message):
        wb.open({"w": np.zeros((3, 3))})["w"].plot(kind)


def test_a_callers_axes_and_title(store):
    from matplotlib.figure import Figure

    figure, convolution = Figure(), wb.open({"w": RANDOM.standard_normal((4, 2, 3, 3))})["w"]
    filters, spectrum, heads = figure.subplots(3)
    assert convolution.plot(ax=filters) is convolution.plot("spectrum", ax=spectrum, title="Mine") is figure
    assert store.plot("norm", by="head", ax=heads) is figure
    assert filters.images and spectrum.get_title() == "Mine"
    assert len(images(figure)) == 1 + 4
    assert store.plot("norm", by="head", title="Mine").get_suptitle() == "Mine"


def test_the_pane_shows_outlier_and_dead_channels_and_the_spectrum_on_request():
    values = np.ones((300, 8))
    values[17], values[200] = 12, 0
    pane = wb.open({"w": values})["w"].explore()
    assert "row 17 is 12× the median · 1 dead, at 200" in pane.html and "all equal" in pane.html
    assert "stable rank" not in pane.html
    pane._button.click()
    assert "1 dead" in pane.html
    assert f"{np.linalg.norm(values, 2):.4g}" in pane.html.partition("spectral norm")[2]
    assert not pane._button.description
    pane.close()


def test_the_pane_of_a_matrix_with_a_nan():
    pane = wb.open({"w": np.array([[0, np.nan], [0, 0]])})["w"].explore()
    pane._button.click()
    assert "1 dead, at 1 · 1 with NaN or Inf, at 0" in pane.html
    assert "There is no spectrum" in pane.html
    pane.close()


def test_the_heatmap_is_told_where_the_heads_lie(store):
    size = store.config["hidden_size"] // store.config["num_attention_heads"]
    for module, axis in {"k_proj": 0, "o_proj": 1}.items():
        pane = store[f"model.layers.0.self_attn.{module}.weight"].explore()
        assert pane.heatmap._spec["dividers"] == {"axis": axis, "step": size}
        pane.close()


def test_a_trace_takes_columns_too():
    trace = wb.trace({"first": np.ones(3), "second": np.zeros(3)})
    explorer = trace.explore(columns=trace.apply(np.sum))
    assert explorer.table.frame["sum"].tolist() == [3, 0]
    explorer.close()


def test_spectra_that_cannot_be_drawn():
    with pytest.raises(ArgumentError, match=r"'w' has singular values beyond 1e\+300"):
        wb.open({"w": np.diag([1.5e308, 1e308])})["w"].plot("spectrum")
    with pytest.raises(ArgumentError, match="alpha is a measure of matrices"):
        wb.open({"norm.weight": np.ones(4)}).plot("alpha")


def test_a_selection_takes_values_that_were_measured_on_the_whole(store):
    peaks, keys = store.apply(np.max), store.select("*.k_proj.*")
    figure = keys.plot(peaks)
    np.testing.assert_array_equal(figure.axes[0].collections[0].get_array().ravel(), keys.apply(np.max))
    assert figure.get_supxlabel() == "not drawn: 18 tensors that this store lacks"
    assert "18 tensors" in keys.plot(store.stats(by="head")["norm"]).get_supxlabel()
    explorer = keys.explore(columns=peaks)
    assert explorer.table.frame["max"].equals(keys.apply(np.max))
    explorer.close()


@pytest.mark.parametrize(
    "result", [lambda w: w[0, :2], lambda w: w[0, :2].tolist(), lambda w: (w.max() > 0.3 or "no",)]
)
def test_the_explorer_sorts_by_any_result_of_apply(store, result):
    explorer = store.explore(columns={"mine": store.apply(result).iloc[1:]})
    explorer.table.sort = ["mine", False]
    assert len(explorer.table.visible) == len(store)
    assert explorer.table.visible[-1] == store.table.index[0]  # which has no value
    explorer.close()


def test_a_store_with_no_layers_is_drawn_by_module_alone():
    axes = wb.open({"a": np.ones(2), "b": np.ones(2)}).plot("norm").axes[0]
    assert (axes.get_title("left"), axes.get_xlabel(), axes.get_xticks().size) == ("norm by module", "", 0)


def test_a_long_title_of_a_panel_is_not_cut():
    blocks = ("decoder.layers.0.encoder_attn", "encoder.layers.0.self_attn")
    arrays = {f"{block}.{part}_proj.weight": np.eye(4) for block in blocks for part in ("q", "k", "v", "out")}
    figure = wb.open(arrays).with_config(num_attention_heads=2).plot("norm", by="head")
    assert figure.axes[0].get_title("left") == "decoder.encoder_attn\nq_proj"
