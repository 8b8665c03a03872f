import gzip
import json
from itertools import groupby

import pytest

import workbench as wb
from tests import needs

MIN_SIZES = {1: "float32", 2: "bfloat16", 4: None}
# Where gemma.cpp's index is knowingly not copied.
QUIRKS = {
    ("gr_gate_b", "source_names"): "it repeats gr1_gate_b's source, and is only ever the result of a join",
    ("gr_gate_b", "axes"): "it has two axes for a shape of rank 1",
    **{(f"gating{n}_w", "source_names"): "the source 'none' would match paths that end so" for n in (1, 2)},
    **{(f"gating{n}_w", "axes"): "with no source there is nothing to transpose" for n in (1, 2)},
    ("q_ein", "shape"): "it assumes that heads * qkv_dim equals model_dim",
    **{(name, "shape"): "it assumes one kv head" for name in ("k_ein", "v_ein")},
}


def test_the_index_equals_gemma_cpps_apart_from_the_quirks():
    with gzip.open(needs.sample("gemma/early_index.jsonl.gz")) as file:
        reference = [json.loads(line) for line in file]
    assert len(reference) == 1592
    differing = set()
    for (model, llm, img, reshape), group in groupby(reference, lambda row: list(row.values())[:4]):
        rows = list(group)
        index = wb.gemma.index(model, None if llm < 0 else llm, None if img < 0 else img, bool(reshape))
        assert list(index.table.index) == [row["name"] for row in rows]
        for entry, row in zip(index, rows, strict=True):
            row["min_size"] = MIN_SIZES[row["min_size"]]
            for field, value in list(row.items())[4:]:
                if getattr(entry, field) != (tuple(value) if isinstance(value, list) else value):
                    differing.add((entry.name, field))
                    assert (model, field) != ("Griffin2B", "shape")  # the one model that uses q_ein
    assert differing == set(QUIRKS)


def test_names_are_found_with_or_without_the_layer():
    index = wb.gemma.index("Gemma2_2B", layer=3)
    assert index.find("qkv_ein") is index.find("qkv_ein_3")
    assert (index.find("qkv_ein").key, index.find("qkv_ein").shape) == ("qkv_ein_3", (4096, 2304))
    assert [index.find(name) for name in ("qkv_ein_4", "c_embedding", "")] == [None] * 3


@pytest.mark.parametrize(
    ("scope", "path", "key"),
    [
        ({"layer": 3}, "transformer/layer_3/attn/q_einsum/w", "qkv1_w_3"),
        ({"layer": 3}, "params.layer_3.mlp.linear", "linear_w_3"),
        ({"layer": 3}, "params/llm/layers/attn/attn_vec_einsum/w", "att_ein_3"),
        ({"layer": 3, "reshape_att": True}, "blocks.3/attention_block/proj_final/kernel", "att_w_3"),
        ({"layer": 3}, "blocks.3/recurrent_block/rg_lru/input_gate/b", "gr1_gate_b_3"),
        ({"layer": 3}, "layer_9/mlp/linear", None),
        ({"layer": 3}, "xmlp/linear", None),
        ({"layer": 3}, "foo_none", None),
        ({"layer": 3}, "", None),
        ({"vit_layer": 1}, "params/img/Transformer/encoderblock/LayerNorm_1/bias", "ln_1_bias_1"),
        (
            {"vit_layer": 1},
            "vision_encoder/siglip_encoder/Transformer/encoderblock_1/LayerNorm_0/scale",
            "ln_0_scale_1",
        ),
        ({"vit_layer": 1}, "img/Transformer/encoderblock_12/MlpBlock_0/Dense_0/bias", None),
        ({}, "SigLiPFromPatches_0/siglip_encoder/pos_embedding", "img_pos_emb"),
        ({"layer": "all"}, "layer_12/attn/kv_einsum/w", "qkv2_w_12"),
    ],
)
def test_lookup_by_source_path(scope, path, key):
    entry = wb.gemma.index("Gemma3_4B", **scope).from_source(path)
    assert (entry and entry.key) == key


@pytest.mark.parametrize(
    ("scope", "message"),
    [
        ({"layer": 0, "vit_layer": 0}, "not both"),
        ({"layer": 26}, "layers 0 to 25"),
        ({"layer": -1}, "out of range"),
        ({"layer": "first"}, "out of range"),
        ({"vit_layer": 0}, "no vision tower"),
    ],
)
def test_a_bad_scope_is_an_error(scope, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.gemma.index("gemma2-2b", **scope)


@pytest.mark.parametrize("generation", [2, 3])
def test_all_layers_give_what_gemma_cpp_wrote(generation):
    store = wb.open(needs.sample(f"gemma/tiny_gemma{generation}_sfp.sbs"))
    assert wb.gemma.index(store, layer="all").table["matrix_shape"].to_dict() == store.table["shape"].to_dict()


def test_griffin_layers_need_attention_or_recurrence():
    tables = [wb.gemma.index("Griffin2B", layer=layer).table.query("needed") for layer in (0, 2)]
    assert [(table.index.str.startswith("gr_").sum(), "attn_ob" in table.index) for table in tables] == [
        (11, 0),
        (0, 1),
    ]


def test_displays_are_small_and_escaped():
    config = wb.gemma.config("Gemma3_27B").replace(name="<script>")
    for shown in (config, *(wb.gemma.index(config, layer) for layer in (None, 0, "all"))):
        page = shown._repr_html_()
        assert len(page) < 30_000 and "<script" not in page and "&lt;script&gt;" in page
        assert len(repr(shown)) < 200
