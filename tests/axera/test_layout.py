"""Finding a runtime folder's files."""

import json
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from workbench.axera import settings
from workbench.axera.layout import EMBEDDINGS_BIN, EMBEDDINGS_NPY, KNOWN_SUBFOLDERS, Layout

TABLE = np.arange(24, dtype=np.float32).reshape(6, 4)


def models(folder, layers=(0, 1), prefix="llama_p8"):
    folder.mkdir(exist_ok=True)
    for name in [*(f"{prefix}_l{layer}_together.axmodel" for layer in layers), "llama_post.axmodel"]:
        (folder / name).touch()


def test_search_order(tmp_path):
    def chosen():
        return Layout.find(tmp_path).folder.path

    (tmp_path / "half").mkdir()
    (tmp_path / "half" / "llama_post.axmodel").touch()
    assert chosen() == tmp_path
    models(tmp_path / "a")
    assert chosen() == tmp_path / "a"
    models(tmp_path / "b")
    assert chosen() == tmp_path
    with pytest.raises(FileNotFoundError, match=f"{KNOWN_SUBFOLDERS[2]}.*half"):
        Layout.find(tmp_path).layers()
    for name in [*reversed(KNOWN_SUBFOLDERS), "."]:
        models(tmp_path / name)
        assert chosen() == tmp_path / name


def test_layers_come_in_numeric_order_and_gaps_are_named(tmp_path):
    models(tmp_path, range(12))
    layout = Layout.find(tmp_path)
    assert [file.name for file in layout.layers()][9:11] == [f"llama_p8_l{n}_together.axmodel" for n in (9, 10)]
    assert layout.post().name == "llama_post.axmodel"
    (tmp_path / "llama_p8_l3_together.axmodel").unlink()
    layout = Layout.find(tmp_path, {"axmodel_num": 13})
    assert layout.missing_layers == [3, 12]
    with pytest.raises(FileNotFoundError, match="lacks 2 of 13 layers: llama_p8_l3_"):
        layout.layers()


def test_the_config_chooses_among_builds(tmp_path):
    models(tmp_path)
    models(tmp_path, prefix="llama_p16")
    with pytest.raises(wb.WorkbenchError, match="several builds"):
        Layout.find(tmp_path).layers()
    (tmp_path / "llama_l0.axmodel").touch()  # a build with no prefill groups
    for template in ("llama_p16_l%d_together.axmodel", "llama_l%d.axmodel"):
        assert Layout.find(tmp_path, {"template_filename_axmodel": template}).layers()[0].name == template % 0


def test_every_form_of_config(tmp_path):
    class Attributes:
        hidden_size = 4

    nested = {"eos_token_id": [1, 106], "text_config": {"hidden_size": 4, "eos_token_id": 1}}
    (tmp_path / "other.json").write_text(json.dumps(nested), encoding="utf-8-sig")
    (tmp_path / "config.json").touch()
    assert Layout.find(tmp_path).config == {}
    for config in (tmp_path / "other.json", nested, SimpleNamespace(text_config=Attributes()), Attributes()):
        assert Layout.find(tmp_path, config).config["hidden_size"] == 4
    assert Layout.find(tmp_path, nested).config["eos_token_id"] == [1, 106]


def test_embedding_order_and_the_places_checked(tmp_path):
    models(tmp_path / "build")
    config = {"hidden_size": 4, "filename_tokens_embed": "named.bin"}
    with pytest.raises(FileNotFoundError) as caught:
        Layout.find(tmp_path, config).embeddings()
    for name in (EMBEDDINGS_NPY, "named.bin", EMBEDDINGS_BIN):
        assert all(f"{place}/{name}" in str(caught.value) for place in (tmp_path, tmp_path / "build"))
    for scale, name in enumerate((EMBEDDINGS_BIN, "named.bin"), 1):
        (scale * TABLE).astype(ml_dtypes.bfloat16).tofile(tmp_path / name)
        np.testing.assert_array_equal(Layout.find(tmp_path, config).embeddings().values(), scale * TABLE)
    assert Layout.find(tmp_path, config | {"filename_tokens_embed": ""}).embeddings_file().name == EMBEDDINGS_BIN
    bits = TABLE.astype(ml_dtypes.bfloat16)
    for saved in (TABLE, bits, bits.view(np.uint16)):
        np.save(tmp_path / EMBEDDINGS_NPY, saved)
        np.testing.assert_array_equal(Layout.find(tmp_path, config).embeddings().values(), TABLE)


def test_vocabulary_is_inferred_or_checked(tmp_path):
    TABLE.astype(ml_dtypes.bfloat16).tofile(tmp_path / EMBEDDINGS_BIN)
    for stated in ({}, {"vocab_size": None}, {"vocab_size": 0}, {"tokens_embed_num": -1}, {"tokens_embed_num": 6}):
        assert Layout.find(tmp_path, {"tokens_embed_size": 4} | stated).embeddings().shape == (6, 4)
    for config, message in (
        ({"hidden_size": 4, "vocab_size": 7}, r"48 bytes.*6 rows.*\(7, 4\).*56 bytes"),
        ({"hidden_size": 5}, "48 bytes.*4 rows and 8 bytes over"),
        ({}, "tokens_embed_size or hidden_size"),
        ({"hidden_size": "wide"}, "whole number"),
    ):
        with pytest.raises(ValueError, match=message):
            Layout.find(tmp_path, config).embeddings()


def test_a_folder_s_own_config_cannot_point_outside(tmp_path):
    (inner := tmp_path / "inner").mkdir()
    TABLE.astype(ml_dtypes.bfloat16).tofile(tmp_path / "outside.bin")
    config = {"hidden_size": 4, "filename_tokens_embed": str(tmp_path / "outside.bin")}
    (inner / "config.json").write_text(json.dumps(config))
    with pytest.raises(wb.WorkbenchError, match="points outside"):
        Layout.find(inner).embeddings()
    assert Layout.find(inner, config).embeddings().shape == (6, 4)


def test_the_projection_may_be_saved_layer_by_layer(tmp_path):
    layout = Layout.find(tmp_path, {"axmodel_num": 2, "hidden_size_per_layer_input": 3, "hidden_size": 4})
    np.save(path := tmp_path / "per_layer_model_projection.weight.npy", TABLE.reshape(2, 3, 4))
    np.testing.assert_array_equal(layout.side_file("projection").values(), TABLE)
    for wrong in (TABLE.reshape(3, 2, 4), np.asfortranarray(TABLE.reshape(2, 3, 4))):
        np.save(path, wrong)
        with pytest.raises(wb.WorkbenchError, match=r"calls for \(6, 4\)"):
            layout.side_file("projection")


def test_gemma_4_e2b_shares_from_layers_13_and_14():
    kinds = ["full_attention" if layer % 5 == 4 else "sliding_attention" for layer in range(35)]
    config = {"layer_types": kinds, "sliding_window": 512, "num_kv_shared_layers": 20}
    assert settings.cache_owners(config, 35) == [*range(15), *[13, 13, 13, 13, 14] * 4]
    assert settings.windows(config, 35) == [512, 512, 512, 512, 0] * 7
    with pytest.raises(wb.WorkbenchError, match="has mamba layers"):
        settings.windows({"layer_types": ["mamba", "full_attention"]}, 2)
