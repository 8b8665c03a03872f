import json

import gguf
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from safetensors.numpy import save_file

import workbench as wb
from tests import needs
from tests.builders.hf_to_gguf import write_llama_arrays
from workbench.cli import main
from workbench.cli.output import print_json

rng = np.random.default_rng(0)
BASE, NOISE = rng.standard_normal((2, 1_200_001))


def row_of(a, b, **options):
    return wb.diff({"x": np.asarray(a)}, {"x": np.array(b)}, **options).table.loc["x"]


def assert_matches_float64(row, a, b):
    a, b = a.astype(np.float64).ravel(), b.astype(np.float64).ravel()
    differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
    assert row["differing"] == differs.sum()
    finite = np.isfinite(a) & np.isfinite(b)
    if (differs & ~finite).any():
        assert (row["status"], row["max_abs"], row["rel_l2"]) == ("changed", np.inf, np.inf)
        return
    a, b = a[finite], b[finite]
    assert row["max_abs"] == abs(b - a).max(initial=0)
    if differs.any() and a.any():
        scale = abs(a).max()
        assert row["rel_l2"] == pytest.approx(np.linalg.norm((b - a) / scale) / np.linalg.norm(a / scale), rel=1e-6)
    if a.any() and b.any():
        a, b = a / abs(a).max(), b / abs(b).max()
        assert row["cosine"] == pytest.approx(a @ b / np.linalg.norm(a) / np.linalg.norm(b), abs=1e-6)


@pytest.mark.parametrize(
    ("first", "second", "scale", "noise"),
    [
        (ml_dtypes.bfloat16, ml_dtypes.bfloat16, 0.02, 0.01),
        (ml_dtypes.bfloat16, np.float32, 1, 1e-6),
        (np.float32, np.float32, 1, 3),
        (np.float32, np.float32, 1e37, 0.1),
        (np.float32, np.float32, 1e-38, 0.1),
        (np.float32, ml_dtypes.float8_e4m3fn, 1, 0),
        (np.float64, np.float64, 1e300, 1e-12),
        (np.int8, np.int8, 20, 0.1),
    ],
)
def test_measures_agree_with_float64(first, second, scale, noise):
    a, b = (BASE * scale).astype(first), ((BASE + NOISE * noise) * scale).astype(second)
    assert_matches_float64(row_of(a, b), a, b)


@given(st.data())
def test_any_pair_agrees_with_float64(data):
    a = data.draw(hnp.arrays(np.float32, hnp.array_shapes(min_dims=0, min_side=0)))
    b = np.where(data.draw(hnp.arrays(bool, a.shape)), a, data.draw(hnp.arrays(np.float32, a.shape)))
    assert_matches_float64(row_of(a, np.asarray(b, order="F")), a, b)


def test_small_values_after_large_ones_are_not_rounded_away():
    a = np.r_[np.ones(16), np.full(1008, 2.4e-4)].astype(np.float32)
    b = a * np.float32(2.02)
    assert_matches_float64(row_of(a, b), a, b)


def test_one_bit_in_a_million_is_seen():
    a = BASE.astype(np.float32)
    b = a.copy()
    b[777_777] = np.nextafter(b[777_777], np.float32(9))
    assert row_of(a, b)[["status", "differing"]].tolist() == ["changed", 1]
    assert row_of(a, b, rtol=1e-6)["status"] == "same"


def test_large_integers_and_complex_values_are_exact():
    assert row_of([2**62, 5], [2**62 + 1, 5])[["status", "max_abs", "differing"]].tolist() == ["changed", 1, 1]
    assert row_of([2**53 + 1], [float(2**53)])["status"] == "changed"
    assert row_of([1 + 2j], [1 - 2j])[["status", "max_abs"]].tolist() == ["changed", 4]


@pytest.mark.parametrize(("options", "count"), [({}, 3), ({"atol": 0.5}, 2), ({"rtol": 0.02}, 2), ({"atol": 9}, 1)])
def test_tolerances(options, count):
    row = row_of(np.float32([1, 100, np.nan, 2, np.inf]), np.float32([1.5, 101, np.nan, np.nan, np.inf]), **options)
    assert row["differing"] == count


def test_every_status_with_the_worst_first():
    ones = np.ones(4, np.float32)
    a = {"same": ones, "small": ones, "large": ones, "retyped": ones, "reshaped": ones, "gone": ones[:3]}
    b = {"same": +ones, "small": ones + 1, "large": ones * 9, "retyped": ones.astype(int), "reshaped": np.eye(2)}
    changes = wb.diff(a, b | {"<new>": np.ones(7)})
    assert changes.table["status"].to_dict() == {
        "large": "changed",
        "small": "changed",
        "reshaped": "reshaped",
        "gone": "removed",
        "<new>": "added",
        "retyped": "retyped",
        "same": "same",
    }
    assert list(changes.table.index[:2]) == ["large", "small"] and not changes.same
    assert changes.table.loc["reshaped", ["shape_a", "shape_b"]].tolist() == [(4,), (2, 2)]
    assert "&lt;new&gt;" in changes._repr_html_() and "(4,) → (2, 2)" in repr(changes)
    with pytest.raises(wb.WorkbenchError, match="diagnose"):
        changes["reshaped"]


def test_many_small_tensors_in_files_of_different_order(tmp_path):
    a = {f"t.{n}": rng.standard_normal(n % 700).astype(np.float32) for n in range(2500)}
    b = {
        name: (values + (n % 3 == 0)).astype([np.float32, np.float64][n % 2])
        for n, (name, values) in enumerate(a.items())
    }
    save_file(a, tmp_path / "a")
    save_file(b, tmp_path / "b")
    table = wb.diff(tmp_path / "a", tmp_path / "b").table
    for name in list(a)[::23]:
        assert_matches_float64(table.loc[name], a[name], b[name])


def test_names_are_lined_up_and_the_display_says_how():
    changes = wb.diff(wb.example(), wb.example().rename(lambda name: f"module.{name}"))
    assert changes.same and "'module'" in repr(changes)


def test_a_model_against_its_quantised_gguf_shows_the_true_error(tmp_path):
    model = wb.example()
    arrays = model.to_numpy()
    write_llama_arrays(arrays, model.config, tmp_path / "model.gguf", "Q8_0")
    table = wb.diff(model, tmp_path / "model.gguf").table
    assert set(table["status"]) == {"changed", "retyped"}
    for name in ("model.layers.1.self_attn.q_proj.weight", "model.layers.1.self_attn.k_proj.weight"):
        kind = gguf.GGMLQuantizationType.Q8_0
        assert_matches_float64(table.loc[name], arrays[name], gguf.dequantize(gguf.quantize(arrays[name], kind), kind))
    assert wb.diff(tmp_path / "model.gguf", model).table["rel_l2"].max() < 0.05


def test_two_live_views_of_one_model_are_refused():
    model = needs.package("torch").nn.Linear(2, 2)
    view, snapshot = wb.open(model), wb.open(model).copy()
    model.weight.data += 1
    for other in (model, model.state_dict(), view):
        with pytest.raises(wb.WorkbenchError, match="share memory.*copy"):
            wb.diff(view, other)
    with pytest.warns(wb.WorkbenchWarning, match="share memory for 1 tensor"):
        assert not wb.diff(view, {"weight": model.weight, "bias": model.bias + 1}).same
    assert wb.diff(snapshot, model).table["status"].to_dict() == {"weight": "changed", "bias": "same"}
    assert not wb.diff(view, view.drop("bias")).same


def test_tensors_without_values_are_never_called_the_same():
    torch = needs.package("torch")
    changes = wb.diff(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2, device="meta"))
    assert set(changes.table["status"]) == {"unreadable"} and not changes.same


def test_the_rows_that_moved_most_have_their_tokens():
    model, name = wb.example(), "model.embed_tokens.weight"
    table, cat = model[name].numpy(), model.embeddings().id(" cat")
    table[cat, :4] += 2
    table[3, 0] += 1
    changes = wb.diff(model, model.replace({name: np.vstack([table, table[:2]])}))
    rows = changes.rows()
    assert rows["id"].tolist() == [cat, 3] and rows["token"][0] == "␣cat"
    assert rows["distance"].tolist() == pytest.approx([4, 1])


def test_plots_and_the_explorer():
    changes, name = wb.diff(wb.example(), wb.example("tiny-llama-tuned")), "model.layers.5.self_attn.v_proj.weight"
    assert changes.table.index[0] == name
    np.testing.assert_array_equal(changes[name].numpy(), changes.b[name].numpy() - changes.a[name].numpy())
    assert "rel_l2" in changes.plot().axes[0].get_title("left") and name in changes.plot(name).get_suptitle()
    explorer = changes.explore()
    explorer.table.picked, explorer.table.ticked = 0, [0]
    assert "b − a" in explorer.pane.html and list(explorer.selection.index) == [name]
    explorer.close()


def test_the_command(tmp_path, capsys):
    a, b = str(tmp_path / "a"), str(tmp_path / "b")
    save_file({"w": np.ones(2)}, a)
    save_file({"w": np.array([1, 1.5])}, b)
    assert [main(["diff", a, a]), main(["diff", a, b, "--atol", "0.5"]), main(["diff", a, b, "--all"])] == [0, 0, 1]
    assert "1 changed." in capsys.readouterr().out
    assert main(["diff", a, b, "--json"]) == 1
    assert json.loads(capsys.readouterr().out)[0].items() >= {"name": "w", "max_abs": 0.5, "shape_a": [2]}.items()
    assert main(["diff", a, a + "x"]) == 2


@pytest.mark.parametrize("forms", [("gguf", "each"), ("gguf", "fused"), ("fused", "each")], ids=" and ".join)
def test_stacked_experts_are_paired(tmp_path, forms):
    gate, up, down = np.random.default_rng(0).standard_normal((3, 2, 4, 4), np.float32)
    writer = gguf.GGUFWriter(tmp_path / "moe.gguf", "llama")
    for role, values in ("gate", gate), ("up", up), ("down", down):
        writer.add_tensor(f"blk.0.ffn_{role}_exps.weight", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    sides = {
        "gguf": tmp_path / "moe.gguf",
        "fused": {
            "model.layers.0.mlp.experts.gate_up_proj": np.concatenate([gate, up], 1),
            "model.layers.0.mlp.experts.down_proj": down,
        },
        "each": {
            f"model.layers.0.block_sparse_moe.experts.{number}.{name}.weight": values[number]
            for name, values in (("w1", gate), ("w3", up), ("w2", down))
            for number in range(2)
        },
    }
    a, b = (sides[form] for form in forms)
    assert wb.diff(a, b).same and wb.diff(b, a).same


def test_json_tells_an_infinite_distance_from_none(tmp_path, capsys):
    a, b = str(tmp_path / "a"), str(tmp_path / "b")
    save_file({"w": np.ones(2), "gone": np.ones(1), "kept": np.ones(1)}, a)
    save_file({"w": np.array([1, np.nan]), "kept": np.ones(1)}, b)
    main(["diff", a, b, "--json"])
    rows = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert {row["name"]: row["max_abs"] for row in rows} == {"w": "Infinity", "gone": None, "kept": 0}
    assert {row["name"]: row["cosine"] for row in rows} == {"w": "NaN", "gone": None, "kept": 1}


def test_json_spells_what_it_has_no_number_for(capsys):
    print_json({"values": [np.nan, np.float32("inf"), -np.inf, None, np.array([1.5, np.nan])]})
    assert json.loads(capsys.readouterr().out) == {"values": ["NaN", "Infinity", "-Infinity", None, [1.5, "NaN"]]}


@pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")
def test_a_lost_shard_is_neither_the_same_nor_removed(tmp_path):
    for name in ("whole", "cut"):
        wb.open({"a": np.ones(32), "b": np.ones(32)}).save(tmp_path / name, max_shard_size=300)
    next((tmp_path / "cut").glob("*00002-of*")).unlink()
    for a, b in ("cut", "cut"), ("whole", "cut"), ("cut", "whole"):
        changes = wb.diff(tmp_path / a, tmp_path / b)
        assert changes.table["status"].to_dict() == {"b": "unreadable", "a": "same"}
        assert not changes.same and "wb-banner wb-ok" not in changes._repr_html_()
        assert main(["diff", str(tmp_path / a), str(tmp_path / b), "--json"]) == 1
        changes.explore().close()


@pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")
def test_values_that_were_never_compared_are_no_all_clear(tmp_path):
    for name, second in ("a", 1), ("b", 2):  # only the first array of each is listed
        (tmp_path / name).mkdir()
        with open(tmp_path / name / "w.npy", "wb") as file:
            np.save(file, np.ones(2))
            np.save(file, np.full(2, second))
    nothing = wb.open({"w": np.ones(1)}).select("typo")
    for changes in wb.diff(tmp_path / "a/w.npy", tmp_path / "b/w.npy"), wb.diff(nothing, nothing):
        assert not changes.same and "Not known to be the same" in repr(changes)
        assert "wb-banner wb-ok" not in changes._repr_html_()


def test_a_norm_beyond_float64_does_not_make_a_change_look_like_none():
    huge = np.full(100, 1e308)
    table = wb.diff({"changed": huge, "same": huge}, {"changed": huge * 0.99, "same": huge.copy()}).table
    np.testing.assert_array_equal(table["rel_l2"], [np.nan, 0])
