"""Position tables: what their rows are taken for, and their pictures."""

import numpy as np
import pytest
from matplotlib.colors import to_hex

import workbench as wb
from tests import needs
from workbench.core.errors import ArgumentError, UnknownNameError

WIDTH = 8
TIMM = {"pretrained_cfg": {"input_size": [3, 32, 48]}}
TIMM_FILTERS = {"patch_embed.proj.weight": (WIDTH, 3, 16, 16)}
TOKEN = (1, 1, WIDTH)
PATCHES = ["0,0", "0,1", "0,2", "1,0", "1,1", "1,2"]


def store_of(shapes, **config):
    rng = np.random.default_rng(0)
    store = wb.open({name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()})
    return store.with_config(**config) if config else store


def labels(emb):
    return [emb.token(row) for row in range(len(emb))]


@pytest.mark.parametrize(
    ("rows", "tokens", "before"),
    [
        (6, {}, []),
        (7, {"cls_token": TOKEN}, ["class"]),
        (8, {"cls_token": TOKEN, "dist_token": TOKEN}, ["class", "distillation"]),
        (9, {"cls_token": TOKEN, "reg_token": (1, 2, WIDTH)}, ["class", "register 0", "register 1"]),
        (6, {"cls_token": TOKEN, "reg_token": (1, 2, WIDTH)}, []),  # no_embed_class
    ],
)
def test_timms_names(rows, tokens, before):
    store = store_of({"pos_embed": (1, rows, WIDTH), **TIMM_FILTERS, **tokens}, **TIMM)
    emb = store.embeddings()
    assert (emb.grid, labels(emb)) == ((2, 3), before + PATCHES)
    np.testing.assert_array_equal(emb["1, 0"], store["pos_embed"].numpy()[0, len(before) + 3])


@pytest.mark.parametrize(
    ("kind", "settings", "before", "after"),
    [
        ("ViT", {"image_size": (32, 48)}, ["class"], []),
        ("DeiT", {"image_size": (32, 48)}, ["class", "distillation"], []),
        ("Dinov2WithRegisters", {"image_size": (32, 48), "num_register_tokens": 4}, ["class"], []),
        ("Yolos", {"image_size": (32, 48), "num_detection_tokens": 2}, ["class"], ["detection 0", "detection 1"]),
        ("AST", {"num_mel_bins": 26, "max_length": 40}, ["class", "distillation"], []),
        ("CLIPVision", {"image_size": 48}, ["class"], []),
        ("SiglipVision", {"image_size": 48}, [], []),
    ],
)
def test_the_grid_is_that_of_the_models_own_convolution(kind, settings, before, after):
    torch, transformers = needs.package("torch"), needs.package("transformers")
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = getattr(transformers, f"{kind}Config")(patch_size=16, **sizes, **settings)
    model = getattr(transformers, f"{kind}Model")(config)
    convolution = next(module for module in model.modules() if isinstance(module, torch.nn.Conv2d))
    picture = np.broadcast_to(settings.get("image_size", (26, 40)), 2).tolist()
    height, width = convolution(torch.zeros(convolution.in_channels, *picture)).shape[1:]

    emb = wb.open(model).embeddings()
    assert emb.grid == (height, width)
    assert labels(emb) == [*before, *(f"{row},{column}" for row, column in np.ndindex(height, width)), *after]


@pytest.mark.parametrize("shape", [(1, 2, 3, WIDTH), (1, WIDTH, 2, 3)])
def test_a_table_with_an_axis_for_height_and_width(shape):
    store = store_of({"pos_embed": shape, **TIMM_FILTERS})
    values = store["pos_embed"].numpy()[0]
    emb = store.embeddings()
    assert emb.grid == (2, 3)
    np.testing.assert_array_equal(emb["1,2"], values[1, 2] if shape[-1] == WIDTH else values[:, 1, 2])
    assert emb.neighbors(emb["0,1"], 1)["token"].tolist() == ["0,1"]

    alone = store.select("pos_embed")
    with pytest.raises(ArgumentError, match=r"which axes.*grid=\(2, 3\)"):
        alone.embeddings()
    np.testing.assert_array_equal(alone.embeddings(grid=(2, 3))[:], emb[:])


def test_a_grid_is_never_guessed():
    shapes = {"pos_embed": (1, 37, WIDTH), "cls_token": TOKEN, **TIMM_FILTERS}
    emb = store_of(shapes).embeddings()
    assert (emb.shape, emb.grid) == ((37, WIDTH), None)
    assert "grid=(6, 6)" in emb._repr_html_()
    assert "grid of these patches is not known" in emb.similarity().plot().get_supxlabel()
    assert "2 × 3 patches do not account for these 37 rows" in store_of(shapes, **TIMM).embeddings()._repr_html_()

    given = store_of(shapes).embeddings(grid=(4, 9))
    assert (given.id("class"), given.id("1,0")) == (0, 10)
    unexplained = store_of({"table": (37, WIDTH)}).embeddings(grid=(6, 6))
    assert unexplained.token(0) == "extra 0"
    assert "taken to come first" in unexplained._repr_html_()


def test_a_text_table_is_no_grid_whatever_its_length():
    shapes = {"embeddings.position_embeddings.weight": (4, WIDTH), "embeddings.word_embeddings.weight": (4, WIDTH)}
    store = store_of(shapes, image_size=32, patch_size=16)
    assert store.embeddings().name == "embeddings.word_embeddings.weight"
    assert store.embeddings("embeddings.position_embeddings.weight").grid is None


def test_a_token_table_of_an_unusual_name_is_still_asked_for():
    with pytest.raises(UnknownNameError, match="Choose one"):
        store_of({"lookup.weight": (50, WIDTH), "pos_emb.weight": (9, WIDTH)}).embeddings()


def test_bad_grids_and_patches():
    store = store_of({"pos_embed": (1, 7, WIDTH)})
    for grid in (14, (2,), (0, 3), (2.0, 3), "23"):
        with pytest.raises(ArgumentError, match="patches down and across"):
            store.embeddings(grid=grid)
    for grid in ((3, 3), (1, 2)):
        with pytest.raises(ArgumentError, match="has 7 rows"):
            store.embeddings(grid=grid)
    with pytest.raises(UnknownNameError, match="from 'extra 0' to '1,2'"):
        store.embeddings(grid=(2, 3))["2,0"]


def test_each_map_lies_at_its_patchs_place():
    emb = store_of({"pos_embed": (1, 7, WIDTH)}).embeddings(grid=(2, 3))
    rows = emb[1:].astype(np.float64)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    for scores in (emb.similarity(), emb.similarity().iloc[::-1]):
        mosaic = scores.plot().axes[0].images[0].get_array()
        maps = mosaic.reshape(2, 4, 3, 5)[:, 1:-1, :, 1:-1].swapaxes(1, 2)  # without their margins
        np.testing.assert_allclose(maps, (rows @ rows.T).reshape(2, 3, 2, 3), atol=1e-12)
    assert emb.similarity().iloc[:3].plot().axes[0].images[0].get_array().shape == (3, 7)


def test_points_are_coloured_by_position():
    store = store_of({"wpe.weight": (40, WIDTH)})
    dots = store.embeddings().project(slice(5, None)).plot().axes[0].collections[0]
    assert dots.get_array().tolist() == list(range(5, 40))

    axes = store.embeddings(grid=(5, 8)).project(["4,7", "0,1", "0,2"]).plot().axes[0]
    lines, dots, _ = axes.collections
    key = axes.child_axes[0].images[0].get_array()
    np.testing.assert_allclose(dots.get_facecolors()[:, :3], key[[4, 0, 0], [7, 1, 2]])
    np.testing.assert_array_equal(lines.get_segments(), [dots.get_offsets()[1:]])


def test_the_map_and_the_plot_both_spread_their_colours_over_the_rows_that_have_a_place():
    rows = np.random.default_rng(0).normal(size=(6, WIDTH))
    rows[[0, 5]] = np.nan
    emb = wb.open({"wpe.weight": rows}).embeddings()
    explorer = emb.explore()
    explorer._vocabulary_map._maps["pca"] = points = emb.project()
    sent = explorer._vocabulary_map.answer({"ask": "points", "with": {"method": "pca"}})["positions"]
    on_the_map = [sent["palette"][shade] for shade in sent["shades"][1:5]]
    assert on_the_map == [to_hex(colour) for colour in points.plot().axes[0].collections[0].get_facecolors()]
    assert sent["key"]["ends"] == ["1", "4"]
    explorer.close()


def test_the_explorer_lists_and_finds_patches_by_their_places():
    emb = store_of({"pos_embed": (1, 7, WIDTH), **TIMM_FILTERS, "cls_token": TOKEN}, **TIMM).embeddings()
    explorer = emb.explore()
    assert emb.token(explorer.selected) == "1,1"
    assert "1,2" in explorer.still()
    for text, ids in {"1, 2": [6], "1,": [4, 5, 6], "class": [0], "#3": [3], "9,9": []}.items():
        explorer.find(text)
        assert explorer.matches.visible.tolist() == ids
    explorer.close()
