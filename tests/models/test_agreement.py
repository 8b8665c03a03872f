"""Every feature is given every known name for a role, and every family, and they all agree."""

import itertools

import gguf
import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.builders import shapes
from tests.builders.diagnosing import assert_same, causes, store
from tests.lora.makers import gguf_rows, peft_names
from workbench.axera.cpu.architecture import Architecture
from workbench.lora.fitting import find_ends
from workbench.models import families, gguf_names, roles
from workbench.models.axes import axis_labels
from workbench.models.families import FAMILIES
from workbench.models.family import Order
from workbench.models.roles import Role, role_of

SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 88}
CONFIG = {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 100, **SIZES}
BLOCK = "model.layers.0."
PAIR = np.ones((2, 32), "f4"), np.arange(64, dtype="f4").reshape(32, 2)


def each_family(keep):
    return pytest.mark.parametrize("family", list(filter(keep, FAMILIES)), ids=lambda family: family.name)


def llama(*changes, **sizes):
    return shapes.renamed(shapes.llama(layers=1, **sizes), *changes)


def gguf_name(name, architecture="llama"):
    """By the gguf package's own table, which lacks many names."""
    return gguf_names.gguf_names_of([name], architecture).get(name)


def check_ends(changes, table, head):
    model = store(llama(*changes), **CONFIG)
    assert model.embeddings().name == table
    assert model.embeddings().tied is False  # None if the head were not found
    assert find_ends(model.checkpoint) == (table, head, False)
    for name in (table, head):
        assert axis_labels(name, (100, 32), CONFIG) == ["vocabulary", "hidden"]
    grown = wb.diagnose(store(llama(*changes, vocab=103)), model)
    assert causes(grown) == {("vocabulary grown", "fix_config")}
    assert gguf_name(table) in (None, "token_embd.weight")
    return model


@pytest.mark.parametrize("module", roles.NAMES[Role.TOKEN_TABLE])
def test_token_tables(module, tmp_path):
    table = f"model.{module}.weight"
    model = check_ends([("embed_tokens", module)], table, "lm_head.weight")
    adapter = wb.lora.open({f"model.{module}.lora_a": np.ones((100, 2)), f"model.{module}.lora_b": PAIR[0]}, 1)
    assert np.allclose(adapter.merge(model)[table].numpy(), model[table].numpy() + 2)
    wb.axera.prepare(model.with_config(model_type="minicpm"), tmp_path, run=False)  # Llama has one name for it
    written = np.fromfile(tmp_path / "model.embed_tokens.weight.bfloat16.bin", ml_dtypes.bfloat16)
    assert np.array_equal(written, model[table].numpy().astype(ml_dtypes.bfloat16).ravel())


@pytest.mark.parametrize("module", roles.NAMES[Role.HEAD])
def test_heads(module, tmp_path):
    head = f"{module}.weight"
    model = check_ends([("lm_head", module)], "model.embed_tokens.weight", head)
    assert gguf_name(head) in (None, "output.weight")
    _, tensors = Architecture(model.checkpoint).post
    assert np.array_equal(tensors["lm_head.weight"].values(), model[head].numpy())
    adapter = wb.lora.open(peft_names({module: (PAIR[0], np.ones((100, 2), "f4"))}), 1)
    with pytest.raises(wb.WorkbenchError, match="head is tied"):
        adapter.save(tmp_path / "mlx", format="mlx", base=CONFIG | {"tie_word_embeddings": True})


@pytest.mark.parametrize("module", roles.NAMES[Role.POSITION_TABLE])
def test_position_tables(module):
    name = f"model.{module}.weight"
    model = store({name: (100, 32)} | llama(), **CONFIG)
    assert model.embeddings().name == "model.embed_tokens.weight"
    assert axis_labels(name, (100, 32), CONFIG | {"max_position_embeddings": 100}) == ["positions", "hidden"]
    longer = wb.diagnose(store({name: (103, 32)} | llama()), model)
    assert ["position" in cause for cause, _ in causes(longer)] == [True]
    assert gguf_name(name, "gpt2") in (None, "position_embd.weight")


@pytest.mark.parametrize("modules", roles.QKV_APART, ids=lambda modules: modules[0])
def test_q_k_and_v(modules):
    changes = list(zip(("q_proj", "k_proj", "v_proj"), modules, strict=True))
    names = [f"{BLOCK}self_attn.{module}.weight" for module in modules]
    model = store(llama(*changes), **CONFIG)
    labels = [axis_labels(name, model[name].shape, CONFIG) for name in names]
    assert labels == [["4 heads × 8", "hidden"], ["2 kv heads × 8", "hidden"], ["2 kv heads × 8", "hidden"]]
    assert causes(wb.diagnose(store(llama(*changes, kv_heads=1)), model)) == {("key/value heads", "fix_config")}
    for module in roles.QKV_FUSED:
        fused = f"{BLOCK}self_attn.{module}.weight"
        found = {name: shape for name, shape in llama(*changes).items() if name not in names} | {fused: (64, 32)}
        assert axis_labels(fused, (64, 32), CONFIG) == ["q, k and v", "hidden"]
        assert causes(wb.diagnose(store(found), model)) == {("fused q/k/v", "convert")}, module


def test_gate_and_up():
    for (gate, up), module in itertools.product(roles.GATE_UP_APART, roles.GATE_UP_FUSED):
        model = store(llama(("gate_proj", gate), ("up_proj", up)), **CONFIG)
        found = llama(("gate_proj", module)) | {f"{BLOCK}mlp.{module}.weight": (176, 32)}
        del found[f"{BLOCK}mlp.up_proj.weight"]
        assert causes(wb.diagnose(store(found), model)) == {("fused gate/up", "convert")}, (gate, module)


@each_family(lambda family: family.gguf and family.modules)
def test_a_name_and_its_gguf_name_have_one_role(family):
    architecture = family.gguf.architecture

    assert families.architecture_for(families.model_type_for(architecture)) == architecture
    for module in family.modules:
        if theirs := gguf_name(f"{module}.weight", architecture):
            # llama.cpp calls Phi-3's fused gate and up ffn_up.
            assert role_of(theirs) is (Role.UP if role_of(module) is Role.GATE_UP else role_of(module)), module


def write_gguf(path, architecture, tensors):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    for name, values in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(values))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return wb.open(path)


@each_family(lambda family: family.gguf and family.modules and family.gguf.known_modules >= {"attn_q", "attn_norm"})
def test_diff_diagnosis_and_lora_lay_gguf_out_alike(family, tmp_path):
    architecture = family.gguf.architecture
    gguf_module = "blk.0.attn_output" if family.transposed else "blk.0.attn_q"
    module, norm = (gguf_names.from_gguf_name(name, architecture) for name in (gguf_module, "blk.0.attn_norm.weight"))

    def converted(matrix):
        if family.transposed:
            return matrix.T
        return gguf_rows(matrix, 4) if family.gguf.permutes_q_and_k else matrix

    values = {f"{module}.weight": np.arange(1024, dtype="f4").reshape(32, 32)}
    tensors = {f"{gguf_module}.weight": converted(values[f"{module}.weight"])}
    if norm:  # OLMo has none there
        values[norm] = np.arange(32, dtype="f4")
        tensors["blk.0.attn_norm.weight"] = values[norm] + (1 if family.norms_add_one else 0)
    model = store(values, model_type=family.model_types[0], **SIZES)
    file = write_gguf(tmp_path / "model.gguf", architecture, tensors)
    assert wb.diff(model, file).same
    if family.gguf.is_fully_known:
        assert_same(wb.diagnose(file, model).repair().to_numpy(), values)
    update = PAIR[1] @ PAIR[0]
    expected = converted(values[f"{module}.weight"] + (update.T if family.transposed else update))
    merged = wb.lora.open(peft_names({module: PAIR}), 1).merge(file)
    assert np.array_equal(merged[f"{gguf_module}.weight"].numpy(), expected)


@each_family(lambda family: any(role_of(f"attn.{module}") is Role.QKV for module in family.fused))
def test_a_fused_tensor_is_split_in_its_familys_order(family):
    (module,) = (module for module in family.fused if role_of(f"attn.{module}") is Role.QKV)
    values = shapes.arrays(llama())
    parts = [values[f"{BLOCK}self_attn.{part}_proj.weight"] for part in "qkv"]
    groups = 2 if family.order_of(module) is Order.INTERLEAVED else 1
    fused = np.concatenate([part.reshape(groups, -1, 32) for part in parts], axis=1).reshape(64, 32)
    found = {name: array for name, array in values.items() if role_of(name) not in (Role.QUERY, Role.KEY, Role.VALUE)}
    found = store(found | {f"{BLOCK}self_attn.{module}.weight": fused}, model_type=family.model_types[0], **SIZES)
    assert_same(wb.diagnose(found, store(values, **CONFIG)).repair().to_numpy(), values)


@each_family(lambda family: True)
def test_the_cpu_reference_runs_the_families_that_describe_their_blocks(family):
    block = {"self_attn.q_norm": 8, "self_attn.k_norm": 8} if family.decoder and family.decoder.norms_q_and_k else {}
    if family.decoder and family.decoder.norms_outputs:
        block |= {"pre_feedforward_layernorm": 32, "post_feedforward_layernorm": 32}
    tensors = llama() | {f"{BLOCK}{name}.weight": (size,) for name, size in block.items()}
    if family.decoder and family.decoder.gates_attention:
        tensors[f"{BLOCK}self_attn.q_proj.weight"] = 64, 32
    for model_type in family.model_types:
        checkpoint = store(tensors, **CONFIG | {"model_type": model_type, "full_attention_interval": 1}).checkpoint
        if family.decoder:
            assert Architecture(checkpoint).family is family
        else:
            with pytest.raises(wb.WorkbenchError, match="The reference runs llama, qwen2"):
                Architecture(checkpoint)
