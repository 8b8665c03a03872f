"""ranks.tar.xz holds checkpoints of tiny models that DeepSpeed 0.20.4 and Megatron Core 0.16.1 made.

zero*/: two gloo ranks after two AdamW steps, with two parameter groups, a tied head, a frozen layer and buffers. zero2
and zero3 trained in bfloat16. *.weights.safetensors is what zero_to_fp32 gave, and *.moments.safetensors is the state
of plain torch after the same steps. megatron-*/: the state dicts of one seeded GPTModel with a gated MLP, built for
each rank of three layouts, and saved under Megatron-LM's file names with its counts in `args`.
"""

import json
import pickle
import shutil
import tarfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

import workbench as wb
from tests import needs
from workbench.core.arrays import MemoryArray
from workbench.formats.ranks import flat
from workbench.models.parallel import meta_cut

ZERO = ["zero1", "zero2", "zero3", "zero3-subgroups"]


@pytest.fixture
def written(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("ranks.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def assert_same(store, expected):
    found, expected = store.to_numpy(), wb.open(expected).to_numpy()
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values, err_msg=name, strict=True)


def damaged(source, cause):
    with pytest.warns(wb.WorkbenchWarning, match=cause):
        return wb.open(source)


def assert_is_no_model(store, target):
    with pytest.raises(wb.WorkbenchError, match="would look whole"):
        store.save(target)


@pytest.mark.parametrize("run", ZERO)
def test_zero_equals_zero_to_fp32(written, run):
    store, expected = wb.open(run), wb.open(f"{run}.weights.safetensors")
    assert store.format == "deepspeed zero" and store.metadata["global_steps"] == 2
    assert store.check(values=False).empty
    assert_same(store.select(list(expected)), expected)
    assert store.table.loc[list(expected), "dtype"].equals(expected.table["dtype"])
    # In stage 1 DeepSpeed's script loses the frozen layer, which is in the model's own state dict.
    assert set(store) - set(expected) == ({"frozen.weight", "frozen.bias"} if run == "zero1" else set())
    assert_same(wb.open(f"{run}/global_step2").save("joined.safetensors"), store)
    assert_same(pickle.loads(pickle.dumps(store)), store)
    assert store.summary()["tied_to"].any()


@pytest.mark.parametrize("run", ["zero1", "zero3-subgroups"])
def test_zero_moments_equal_plain_torchs(written, run):
    expected = wb.open(f"{run}.moments.safetensors")
    assert wb.diff(expected, wb.open(run).optimizer(), rtol=1e-3, atol=1e-9).same


def test_a_trainers_folder_opens_its_joined_weights_and_finds_the_zero_state(written):
    shutil.copy("zero3.weights.safetensors", "zero3/model.safetensors")
    store = wb.open("zero3")
    assert store.format == "safetensors" and "embed.weight.exp_avg_sq" in store.optimizer()


@pytest.mark.parametrize("run", ZERO)
@pytest.mark.parametrize("rank", [0, 1])
def test_a_missing_zero_rank_is_named_and_the_rest_is_right(written, run, rank):
    whole = wb.open(run).copy()
    (lost,) = written.glob(f"{run}/*/*rank_{rank}_mp*optim_states.pt")
    lost.unlink()
    store = damaged(run, f"{lost.name} is missing")
    statuses = wb.diff(whole, store).table["status"]
    assert set(statuses) == {"same", "unreadable"} and statuses["frozen.weight"] == "same"
    assert_is_no_model(store, "joined.safetensors")


def test_zero_files_that_do_not_belong_together(written):
    torch = needs.package("torch")
    path = "zero2/global_step2/mp_rank_00_model_states.pt"
    state = torch.load(path, weights_only=False)
    state["param_shapes"][0]["out.weight"] = torch.Size([3, 9])
    torch.save(state, path)
    with pytest.raises(wb.WorkbenchError, match="parameters have .* values, but the ranks hold"):
        wb.open("zero2")
    for path in written.glob("zero3/*/*optim_states.pt"):
        path.unlink()
    with pytest.raises(wb.WorkbenchError, match="ZeRO keeps the weights in those files"):
        wb.open("zero3")


def test_a_flipped_bit_in_a_partition_stops_a_save(written):
    (path,) = written.glob("zero3/*/*rank_0_mp*optim_states.pt")
    data, value = path.read_bytes(), wb.open("zero3")["embed.weight"].numpy().ravel()[:2].tobytes()
    path.write_bytes(data.replace(value, bytes(len(value))))
    with pytest.raises(wb.WorkbenchError, match="corrupt"):
        wb.open("zero3").save("joined.safetensors")


def test_one_ranks_file_is_no_model(written):
    for path in [*written.glob("zero*/*/*.pt"), *written.glob("megatron-tp2*/*/*.pt"), "megatron-tp2-pp1/mp_rank_01"]:
        if Path(path).name == "mp_rank_00_model_states.pt":  # stages 1 and 2 keep the whole 16-bit model there
            assert "module.out.weight" in wb.open(path).save("whole.safetensors", overwrite=True)
        else:
            assert_is_no_model(wb.open(path), "part.safetensors")
    assert wb.open("megatron-tp1-pp1/mp_rank_00/model_optim_rng.pt").save("one.safetensors")


@given(st.lists(st.lists(st.integers(0, 4), max_size=3), min_size=1, max_size=4), st.integers(1, 7))
def test_flat_partitions_of_any_shapes_and_rank_count(sizes, ranks):
    rng = np.random.default_rng(0)
    arrays = {str(number): rng.random(shape, np.float32) for number, shape in enumerate(sizes)}
    shapes = {name: array.shape for name, array in arrays.items()}

    def cut(values, multiple):
        return np.split(np.pad(values.ravel(), (0, -values.size % multiple)), ranks)

    group = cut(np.concatenate([array.ravel() for array in arrays.values()]), 2 * ranks)
    by_group = flat.from_sequence(flat.Vector(list(map(MemoryArray, group))), shapes, [0] * len(shapes), ranks)
    shares = zip(*(cut(array, ranks) for array in arrays.values()), strict=True)
    by_parameter = flat.from_shares([flat.Vector([MemoryArray(np.concatenate(own))]) for own in shares], shapes)
    assert_same(wb.open(by_group), arrays)
    assert_same(wb.open(by_parameter), arrays)


def test_megatrons_tensor_ranks_equal_its_own_unsplit_model(written):
    whole = wb.open("megatron-tp1-pp1/mp_rank_00/model_optim_rng.pt").rename(r"^model\.", "")
    assert_same(wb.open("megatron-tp2-pp1"), whole)
    assert_same(wb.open("megatron-tp1-pp1"), whole)


def test_megatrons_stages_are_numbered_on(written):
    shutil.move("megatron-tp2-pp2", "run/iter_0000001")
    Path("run/latest_checkpointed_iteration.txt").write_text("1\n")
    store = wb.open("run")
    assert store.table["shape"].equals(wb.open("megatron-tp1-pp1").table["shape"])
    second = [wb.open(f"run/iter_0000001/mp_rank_0{rank}_001") for rank in (0, 1)]
    slices = [rank["model.decoder.layers.0.mlp.linear_fc2.weight"].numpy() for rank in second]
    np.testing.assert_array_equal(store["decoder.layers.1.mlp.linear_fc2.weight"].numpy(), np.hstack(slices))

    shutil.rmtree("run/iter_0000001/mp_rank_01_001")
    store = damaged("run", "mp_rank_01_001/model_optim_rng.pt is missing")
    assert store["decoder.layers.0.mlp.linear_fc2.weight"].numpy().shape == (8, 6)
    assert_is_no_model(store, "joined")
    shutil.rmtree("run/iter_0000001/mp_rank_00_001")
    with pytest.raises(FileNotFoundError, match="pipeline stage 1.*mp_rank_00_001"):
        wb.open("run")


def save_old_megatron(folder, version=3.0, iterations=(5, 5)):
    """Two tensor ranks and two stages of two chunks each. A tensor's values tell its layer and its tensor rank."""
    torch = needs.package("torch")
    for rank, stage in np.ndindex(2, 2):
        args = Namespace(tensor_model_parallel_size=2, pipeline_model_parallel_size=2)
        state = {"args": args, "checkpoint_version": version, "iteration": iterations[rank]}
        for chunk in (0, 1):
            shapes = {
                "self_attention.query_key_value": (6, 4),
                "mlp.dense_h_to_4h": (3, 4),
                "mlp.dense_4h_to_h": (4, 3),
            }
            value = 10.0 * (2 * chunk + stage) + rank
            layer = {f"layers.0.{name}.weight": torch.full(shape, value) for name, shape in shapes.items()}
            state[f"model{chunk}"] = {"language_model": {"encoder": layer}}
        if stage:
            state["model1"]["word_embeddings_for_head"] = {"weight": torch.ones(5, 4)}
        (folder / f"mp_rank_0{rank}_00{stage}").mkdir(exist_ok=True)
        torch.save(state, folder / f"mp_rank_0{rank}_00{stage}" / "model_optim_rng.pt")
    return folder


def test_an_interleaved_pipeline_with_the_older_names(tmp_path):
    store = wb.open(save_old_megatron(tmp_path))
    assert len(store) == 4 * 3
    for layer in range(4):
        column = store[f"language_model.encoder.layers.{layer}.mlp.dense_h_to_4h.weight"].numpy()[:, 0]
        assert column.tolist() == [10 * layer] * 3 + [10 * layer + 1] * 3
    with pytest.raises(wb.WorkbenchError, match=r"Nothing records.*layers\.\*\.self_attention\.query_key_value"):
        wb.open(save_old_megatron(tmp_path, version=0))
    fused = wb.open(tmp_path, axes={"query_key_value": (0, 3)}).select("layers.0.self_attention")
    assert next(iter(fused.values())).numpy()[:, 0].tolist() == [0, 0, 1, 1] * 3
    with pytest.raises(wb.WorkbenchError, match="iteration 5, but .* has 6"):
        wb.open(save_old_megatron(tmp_path, iterations=(5, 6)))


def save_meta(folder, ranks, kv_heads=4, table_axis=0, seed=0):
    """A Llama with 4 heads of 2 values, cut as Meta's code cuts it. Gives the whole tensors."""
    torch = needs.package("torch")
    torch.manual_seed(seed)
    layer = {"attention.wq": (8, 8), "attention.wk": (2 * kv_heads, 8), "attention.wv": (2 * kv_heads, 8)}
    layer |= {"attention.wo": (8, 8), "feed_forward.w1": (12, 8), "feed_forward.w2": (8, 12), "ffn_norm": (8,)}
    shapes = {f"layers.0.{name}": shape for name, shape in layer.items()}
    shapes |= {"tok_embeddings": (16, 8), "output": (16, 8), "norm": (8,)}
    whole = {f"{name}.weight": torch.randn(shape) for name, shape in shapes.items()}

    def own(name, tensor, rank):
        if tensor.ndim == 1:
            return tensor
        if (".wk." in name or ".wv." in name) and kv_heads < ranks:
            return tensor.chunk(kv_heads)[rank * kv_heads // ranks]
        return tensor.chunk(ranks, table_axis if "tok" in name else int(".wo." in name or ".w2." in name))[rank]

    for rank in range(ranks):
        slices = {name: own(name, tensor, rank).clone() for name, tensor in whole.items()}
        torch.save(slices, folder / f"consolidated.{rank:02}.pth")
    (folder / "params.json").write_text(json.dumps({"dim": 8, "n_heads": 4, "n_kv_heads": kv_heads}))
    return whole


@pytest.mark.parametrize(("ranks", "kv_heads", "table_axis"), [(1, 4, 0), (2, 4, 1), (2, 2, 0), (4, 2, 0), (4, 1, 1)])
def test_metas_ranks(tmp_path, ranks, kv_heads, table_axis):
    whole = save_meta(tmp_path, ranks, kv_heads, table_axis)
    assert_same(wb.open(tmp_path).save(tmp_path / "out" / "joined.safetensors"), whole)
    assert_same(wb.open(f"{tmp_path}/consolidated.*.pth"), whole)


@pytest.mark.parametrize("lost", [[0], [1], [3], [2, 3], [1, 2, 3]])
def test_metas_missing_ranks_are_named(tmp_path, lost):
    save_meta(tmp_path, 4)
    for rank in lost:
        (tmp_path / f"consolidated.0{rank}.pth").unlink()
    store = damaged(tmp_path, f"consolidated.0{lost[0]}.pth")
    assert all(f"consolidated.0{rank}.pth" in "".join(store.check(values=False)["message"]) for rank in lost)
    assert_is_no_model(store, tmp_path / "out")


def test_metas_rank_alone_under_any_name_and_without_its_params(tmp_path):
    whole = save_meta(tmp_path, 2, kv_heads=2)
    (tmp_path / "params.json").unlink()
    assert_is_no_model(wb.open(shutil.copy(tmp_path / "consolidated.00.pth", tmp_path / "a.pt")), tmp_path / "out")
    assert_same(wb.open(tmp_path), whole)
    assert meta_cut("layers.0.attention.wk.weight", {"layers.0.attention.wk.weight": (128, 8)}, {}, ranks=16) is None


def test_any_other_ranks_are_asked_for(tmp_path):
    whole = {"h.0.qkv": np.arange(24.0).reshape(12, 2), "h.0.out": np.arange(8.0).reshape(2, 4), "norm": np.ones(2)}
    for rank in (0, 1):
        qkv = np.vstack([np.split(part, 2)[rank] for part in np.split(whole["h.0.qkv"], [8, 10])])
        own = whole | {"h.0.qkv": qkv, "h.0.out": np.hsplit(whole["h.0.out"], 2)[rank].copy()}
        save_file(own, tmp_path / f"rank{rank}.safetensors")
    for source in (tmp_path, f"{tmp_path}/rank*"):
        with pytest.raises(wb.WorkbenchError, match="ranks of a parallel run.*axes="):
            wb.open(source)
        with pytest.raises(wb.WorkbenchError, match=r"2 ranks share 2 tensors: .*h\.\*\.qkv \(6, 2\)"):
            wb.open(source, axes={"out": 1})
        assert_same(wb.open(source, axes={"qkv": (0, [4, 1, 1]), "out": -1, "*": None}), whole)
    for wrong, cause in [(2, "no axis 2"), ("rows", "gives 'rows'"), ((0, 5), "does not divide into 5")]:
        with pytest.raises(wb.WorkbenchError, match=cause):
            wb.open(tmp_path, axes={"*": wrong})
    assert_is_no_model(wb.open(tmp_path / "rank1.safetensors"), tmp_path / "out")
    (tmp_path / "rank1.safetensors").rename(tmp_path / "rank2.safetensors")
    with pytest.raises(FileNotFoundError, match="Rank 1 is missing"):
        wb.open(tmp_path, axes={"*": 0})


def test_a_loras_rank_is_no_parallel_rank(tmp_path):
    for rank in (4, 8):
        save_file({"w": np.ones(rank)}, tmp_path / f"style-rank{rank}.safetensors")
    assert wb.open(tmp_path / "style-rank4.safetensors").check().empty


def test_ranks_under_any_name_are_put_in_order_and_a_gap_is_found(tmp_path):
    for rank in range(11):
        save_file({"w": np.full(1, rank)}, tmp_path / f"v2-tp{rank}.safetensors")
    assert wb.open(tmp_path, axes={"w": 0})["w"].numpy().tolist() == list(range(11))
    (tmp_path / "v2-tp0.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="Rank 0 is missing"):
        wb.open(tmp_path, axes={"w": 0})
    assert wb.open(f"{tmp_path}/v2-*", axes={"w": 0})["w"].shape == (10,)
    (tmp_path / "v2-tp4.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="Rank 4 is missing"):
        wb.open(f"{tmp_path}/v2-*", axes={"w": 0})
