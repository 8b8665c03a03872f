import pytest

import workbench as wb


@pytest.mark.parametrize(
    ("pattern", "count"),
    [("layers.*.mlp", 18), ("layers.*.mlp.", 18), ("layers.[01].mlp", 6), ("*.mlp.*", 18), ("layers.1.mlp", 3)],
)
def test_every_call_reads_a_pattern_alike(pattern, count):
    store = wb.example()
    chosen = set(store.select(pattern))
    assert len(chosen) == count and all(".mlp." in name for name in chosen)
    for given in (pattern, (pattern,)):
        assert set(store.select(given)) == chosen
        assert set(store) - set(store.drop(given)) == chosen
        assert set(store.cast({given: "float64"}).select(dtype="float64")) == chosen
        turned = store.transpose(given)
        assert {name for name in store if turned[name].shape != store[name].shape} == chosen


def test_segments_are_tried_only_where_no_whole_name_matches():
    store = wb.open(dict.fromkeys(["a.0.w", "a.0.w.scale", "b.a.0.w", "ba.0.x"], wb.example()["model.norm.weight"]))
    assert list(store.select(["a.*.w"])) == ["a.0.w"]
    assert not store.select(["a.*.x"])


def test_each_pattern_of_an_edit_must_match():
    store = wb.example()
    for edit in (store.drop, lambda patterns: store.cast({patterns: "float16"})):
        with pytest.raises(KeyError, match="mpl"):
            edit(("*.self_attn.*", "*.mpl.*"))
