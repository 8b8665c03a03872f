"""`compare` points to the fault that was planted."""

import numpy as np
import pytest

import workbench as wb
from tests.axera import standin

PROMPT = "the cat and the dog"


def compared(board, folder, store=None, **build):
    runtime = standin.compile_model(store or wb.example(), folder / "runtime", histories=(0, 8, 16, 24), **build)
    with board.load(runtime) as model:
        return wb.axera.compare(wb.axera.reference(wb.example()), model, PROMPT)


def test_a_sound_build_has_no_bad_stage(board, tmp_path):
    comparison = compared(board, tmp_path)
    assert comparison.first_bad is None and "No stage stands out" in repr(comparison)
    assert comparison.table.index.tolist() == ["embeddings", *(f"layer {n}" for n in range(6)), "post"]
    assert comparison.table.loc["layer 0":, "prefill"].between(1e-4, 1e-2).all()  # bfloat16's rounding
    assert "CPU reference" in comparison.baseline and "NPU" in comparison.other


@pytest.mark.parametrize(
    ("name", "stage"),
    [
        ("model.layers.0.self_attn.v_proj.weight", "layer 0"),
        ("model.layers.3.mlp.down_proj.weight", "layer 3"),
        ("model.layers.5.mlp.gate_proj.weight", "layer 5"),
        ("model.embed_tokens.weight", "embeddings"),
        ("lm_head.weight", "post"),
    ],
)
def test_a_planted_fault_is_the_only_bad_stage(board, tmp_path, name, stage):
    comparison = compared(board, tmp_path, wb.example().replace(name, lambda old: np.roll(old, 1, axis=0)))
    assert comparison.first_bad == stage
    assert comparison.table.query("bad").index.tolist() == [stage]
    assert (comparison.table.loc[stage:, "accumulated"] > comparison.tolerance).all()


def test_a_fault_in_the_decode_group_alone(board, tmp_path):
    comparison = compared(board, tmp_path, programs={2: {"faulty_groups": [0]}})
    assert comparison.first_bad == "layer 2" and "in decode only" in comparison.verdict


def test_faults_in_most_or_all_layers_are_not_taken_for_noise():
    def verdict(layers):
        damaged = wb.example().replace(f"model.layers.[{layers}].mlp.down_proj.weight", lambda old: 1.1 * old)
        return wb.axera.compare(wb.example(), damaged, [5, 6, 7]).verdict

    assert verdict("1-5").startswith("The first bad stage is layer 1")
    assert "the typical layer is off by" in verdict("0-5")


def test_nan_on_either_side_and_the_display():
    stores = wb.example(), wb.example("tiny-llama-nan")
    for a, b in (stores, stores[::-1]):
        comparison = wb.axera.compare(a, b, [5, 6, 7])
        assert comparison.first_bad == "layer 3" and "NaN" in comparison.verdict
    assert [text.get_text().strip() for text in comparison.plot().axes[0].texts] == ["first bad: layer 3"]
    page = comparison._repr_html_()
    assert "<img" in page and "<script" not in page and len(page) < 100_000


def test_the_error_is_as_defined():
    store = wb.example()
    scaled = store.replace("lm_head.weight", lambda old: 2 * old)
    table = wb.axera.compare(store, scaled, [5, 6, 7], new_tokens=0).table
    assert table["prefill"].tolist() == pytest.approx([0] * 7 + [1]) and table["decode"].isna().all()
    with pytest.raises(wb.WorkbenchError, match="512 tokens.*515 tokens"):
        wb.axera.compare(store, wb.example("tiny-llama-added-tokens"), [5])
