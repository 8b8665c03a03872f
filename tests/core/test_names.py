import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from workbench.core.names import NameParts, close_matches, natural_sorted


@given(
    st.lists(st.lists(st.sampled_from(["a", "b", "_", "é", ".", "0", "1", "2", "10", "007"]), max_size=6).map("".join))
)
def test_natural_order_equals_a_plain_python_key(names):
    def key(name):
        return [(ord("0"), int(part)) if part.isdigit() else (ord(part), 0) for part in re.findall(r"\d+|.", name)]

    assert natural_sorted(names) == sorted(names, key=key)


@given(st.lists(st.text(st.characters(), max_size=8) | st.just("1" * 300)))
def test_any_text_keeps_one_row_a_name(names):
    parts = NameParts(names)
    assert sorted(parts.order) == list(range(len(names)))
    assert [len(column) for column in parts.modules_and_layers] == [len(names)] * 2


CASES = [
    ("model.layers.12.mlp.experts.3.w1.weight", "model.layers.*.mlp.experts.*.w1.weight", 12),
    ("h.0.ln_2.bias", "h.*.ln_2.bias", 0),
    ("blk.7.attn_q.weight", "blk.*.attn_q.weight", 7),
    ("transformer/layer_11/mlp/Dense_0/kernel", "transformer/layer_*/mlp/Dense_0/kernel", 11),
    ("0.auto_model.encoder.layer.5.output.weight", "*.auto_model.encoder.layer.*.output.weight", 5),
    ("encoder.block.3.layer.1.wo.weight", "encoder.block.*.layer.*.wo.weight", 3),
    ("features.4.weight", "features.*.weight", 4),
    ("linear_0_w_26", "linear_0_w_*", 26),
    ("fc1.weight", "fc1.weight", -1),
    ("lm_head.weight", "lm_head.weight", -1),
]


@pytest.mark.parametrize("cases", [CASES, CASES[2:3], []])
def test_modules_and_layers(cases):
    modules, layers = NameParts([case[0] for case in cases]).modules_and_layers
    assert list(zip(modules, layers, strict=True)) == [case[1:] for case in cases]


def test_close_matches_among_many():
    names = [
        f"model.layers.{n}.experts.{e}.{p}_proj.weight" for n in range(60) for e in range(99) for p in ("up", "down")
    ]
    assert (
        close_matches("model.layers.41.experts.7.dwn_proj.weight", names)[0]
        == "model.layers.41.experts.7.down_proj.weight"
    )
    assert close_matches("layers.4.experts.70.up_proj.weight", names)[0] == "model.layers.4.experts.70.up_proj.weight"
