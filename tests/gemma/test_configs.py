import json
import struct

import numpy as np
import pytest

import workbench as wb
from tests import needs
from tests.builders.gemma import make_config
from workbench.formats.sbs.hf_config import from_hf, to_hf

NAMES = list(wb.gemma.models().index)


def blobs(name):
    return {key: bytes.fromhex(text) for key, text in json.loads(needs.sample(f"gemma/{name}").read_text()).items()}


def with_words(blob, change):
    """A record with words added at its end, or taken from it."""
    body = blob[4:] + struct.pack(f"<{len(change)}I", *change) if isinstance(change, list) else blob[4 : 4 * change]
    return struct.pack("<I", len(body) // 4) + body


def test_configs_serialise_to_the_blobs_of_gemma_cpp():
    reference = blobs("config_blobs_hex.json")
    assert len(reference) == 12
    for specifier, blob in reference.items():
        config = wb.gemma.config(specifier)
        before_the_flag = config.replace(use_global_timescale=False)
        assert before_the_flag.to_bytes() == blob
        assert wb.gemma.Config.from_bytes(blob) == before_the_flag
        assert config.to_bytes() == (with_words(blob, [1]) if "gemma3" in specifier else blob)


def test_configs_serialise_to_the_early_blobs():
    reference = blobs("config_blobs_early_hex.json")
    assert len(reference) == 17
    for name, blob in reference.items():
        config = wb.gemma.config(name).replace(wrapping="pt", use_global_timescale=False)
        assert with_words(config.to_bytes("early"), -2) == blob  # release v0.1.4 added the two eos ids
        assert wb.gemma.Config.from_bytes(blob) == config.replace(secondary_eos_id=1)


def test_fields_from_newer_writers_are_skipped():
    config = wb.gemma.config("Gemma3_1B")
    layer = config.layers[0].to_bytes(0)
    longer = config.to_bytes().replace(layer, with_words(layer, [0, 0, 0, 0, 2**32 - 1, *[7] * 18]))
    as_before = struct.unpack("<4I", struct.pack("<fIIf", 1, 0, 0, 1e4))
    assert wb.gemma.Config.from_bytes(with_words(longer, [*as_before, *[9] * 10])) == config


@pytest.mark.parametrize(
    ("text", "name", "wrapping"),
    [
        ("gemma2-2b", "Gemma2_2B", "it"),
        ("google/gemma-2-2b-pt", "Gemma2_2B", "pt"),
        ("gemma-2b", "Gemma2B", "it"),
        ("27b-sfp-pt", "Gemma2_27B", "pt"),
        ("gemma-3-4b-it", "Gemma3_4B", "vlm"),
        ("paligemma2-3b-pt-448", "PaliGemma2_3B_448", "paligemma"),
        ("recurrentgemma-2b-it", "Griffin2B", "it"),
    ],
)
def test_names(text, name, wrapping):
    assert (wb.gemma.config(text).name, wb.gemma.config(text).wrapping) == (name, wrapping)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(KeyError, match="Gemma3_270M"):
        wb.gemma.config("gemma5")


def test_parameter_counts_are_those_of_the_model_cards():
    counts = wb.gemma.models()["params"]
    assert counts[["Gemma2B", "Gemma2_2B", "Gemma3_1B"]].tolist() == [2_506_172_416, 2_614_341_888, 999_885_952]


@pytest.mark.parametrize("name", [name for name in NAMES if name != "GemmaTiny"])
def test_every_model_survives_hugging_face_names(name):
    config = wb.gemma.config(name)
    assert wb.gemma.config(to_hf(config)).replace(wrapping=config.wrapping) == config


@pytest.mark.parametrize("kind", ["gemma", "gemma2", "gemma3_text", "recurrent_gemma", "gemma3"])
def test_settings_left_out_have_the_defaults_of_transformers(kind):
    full = needs.package("transformers").AutoConfig.for_model(kind).to_dict()
    assert from_hf({"model_type": kind}) == from_hf(full)


def test_a_sparse_gemma3_config_json_as_released(tmp_path):
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    text["rope_scaling"] = {"factor": 8.0, "rope_type": "linear"}
    vision = {"hidden_size": 1152, "image_size": 896, "intermediate_size": 4304, "num_attention_heads": 16}
    vision |= {"num_hidden_layers": 27, "patch_size": 14}
    settings = {"model_type": "gemma3", "text_config": text, "vision_config": vision, "eos_token_id": [1, 106]}
    (tmp_path / "config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    expected = wb.gemma.config("Gemma3_4B").replace(max_seq_len=131072)
    assert wb.gemma.config(tmp_path / "config.json") == wb.gemma.config(tmp_path) == expected
    assert [(found.severity, found.subject) for found in from_hf(settings).findings] == [("warning", "rope_scaling")]


def test_a_local_window_is_never_taken_for_a_global_one():
    assert wb.gemma.config(make_config("gemma3", sliding_window=64)).table["kind"].tolist() == [
        "local",
        "global",
        "local",
    ]


@pytest.mark.parametrize(
    ("files", "wrapping"),
    [
        ({}, "it"),
        ({"tokenizer_config.json": "{}"}, "pt"),
        ({"tokenizer_config.json": "{}", "chat_template.jinja": "x"}, "it"),
    ],
)
def test_a_chat_template_decides_the_wrapping(tmp_path, files, wrapping):
    for name, text in {"config.json": '{"model_type": "gemma2"}', **files}.items():
        (tmp_path / name).write_text(text)
    assert wb.gemma.config(tmp_path).wrapping == wrapping


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "llama"}, "'llama', which cannot be converted"),
        ({"model_type": "gemma4_text"}, "'gemma4_text', which cannot be converted"),  # gemma.cpp itself runs it
        ({"model_type": "gemma2", "hidden_size": "wide"}, "hidden_size"),
        ({"model_type": "gemma2", "num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"model_type": "gemma3", "vision_config": {"patch_size": 0}}, "patch_size"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.gemma.config(settings)


def hollow(shapes):
    return wb.open({name: np.broadcast_to(np.float32(0), shape) for name, shape in shapes.items()})


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("seed", ["model.embed_tokens.weight", "transformer/embedder/input_embedding"])
def test_every_model_is_inferred_from_its_shapes_alone(name, seed):
    store = hollow(wb.gemma.index(name).expected_shapes(hollow({seed: (1, 1)}).checkpoint))
    plan = wb.gemma.plan(store)
    assert (plan.config.name, plan.ok, set(plan.table["status"])) == (name, True, {"ok"})


def test_a_gemma3_without_its_tower_is_inferred_as_text_only():
    text = wb.gemma.config("Gemma3_27B").without_vit()
    shapes = wb.gemma.index(text).expected_shapes(hollow({"model.embed_tokens.weight": (262208, 1)}).checkpoint)
    assert shapes["model.embed_tokens.weight"] == (262208, 5376)
    assert wb.gemma.config(hollow(shapes)) == text.replace(query_scale=1)


def test_unknown_shapes_are_ambiguous():
    with pytest.raises(wb.WorkbenchError, match=r"ambiguous.*width 64, 2 layers.*config="):
        wb.gemma.config(needs.sample("gemma/tiny_gemma2_hf.safetensors"))


def test_replace_checks_its_arguments():
    for changes in ({"depth": 2}, {"wrapping": "chat"}, {"num_layers": 0}):
        with pytest.raises(wb.WorkbenchError):
            wb.gemma.config("Griffin2B").replace(**changes)
    assert wb.gemma.config("Griffin2B").replace(model_dim=80).table["griffin_dim"][:3].tolist() == [80, 80, 0]


@pytest.mark.parametrize(
    "change", [{"heads": "4"}, {"att_cap": None}, {"windows": [0]}, {"num_layers": 2.0}, {"query_scale": 0.0625}]
)
def test_a_setting_of_the_wrong_kind_is_named(change):
    with pytest.raises(wb.WorkbenchError, match=f"{next(iter(change))}=.* does not fit"):
        wb.gemma.config("gemma2-2b").replace(**change)


def test_natural_spellings():
    config = wb.gemma.config("google/gemma-1.1-7b-it").replace(num_layers=2, windows=512, att_cap=50)
    assert (config.name, config.windows, config.att_cap) == ("Gemma7B", (512, 512), 50.0)
