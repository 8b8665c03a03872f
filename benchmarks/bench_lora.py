"""Merging, measuring and converting LoRA adapters."""

import json
from pathlib import Path

import gguf
import numpy as np
import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.utils import logging

import workbench as wb
from benchmarks.harness import Case, command, python

CONFIG = "adapter_config.json"
SCRIPT = """
from peft import PeftModel
from transformers import AutoModelForCausalLM
from transformers.utils import logging
logging.disable_progress_bar()
model = AutoModelForCausalLM.from_pretrained({base!r})
PeftModel.from_pretrained(model, {adapter!r}).merge_and_unload().save_pretrained({target!r})
"""


def same_weights(ours, theirs):
    """DoRA's norms are summed in another order, so a value's last bit may differ."""
    assert wb.diff(theirs, ours).table["rel_l2"].fillna(1).max() < 1e-4


def same_spectra(ours, theirs):
    for module, values in theirs.items():
        np.testing.assert_allclose(ours.loc[module, "singular_values"], values, rtol=1e-3)


def torch_spectra(adapter):
    tensors, spectra = load_file(adapter / "adapter_model.safetensors"), {}
    for name, a in tensors.items():
        if name.endswith(".lora_A.weight"):
            core = torch.linalg.qr(tensors[name.replace("_A", "_B")], "r").R @ torch.linalg.qr(a.T, "r").R.T
            spectra[name.removeprefix("base_model.model.").removesuffix(".lora_A.weight")] = torch.linalg.svdvals(core)
    return spectra


def gguf_script(adapter, base, path):
    """The least that llama.cpp's convert_lora_to_gguf.py does: rename, reorder the rows of q and k, and write."""
    config, settings = (json.loads(Path(file).read_text()) for file in (f"{base}/config.json", adapter / CONFIG))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", settings["lora_alpha"])
    for name, tensor in load_file(adapter / "adapter_model.safetensors").items():
        module, _, role = name.removeprefix("base_model.model.").removesuffix(".weight").rpartition(".")
        if role == "lora_B" and (count := heads.get(module.rpartition(".")[2])):
            tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        writer.add_tensor(f"{names.get_name(module)}.weight.{role.lower()}", tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def cases(inputs):
    logging.disable_progress_bar()
    patterns = ["model.safetensors", "*config.json", "tokenizer*"]
    base = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns, ignore_patterns=["*/*"])
    ours, theirs = (inputs.folder / "scratch" / name for name in ("ours", "theirs"))

    def adapter_with(rank, dora=False, model=base):
        def write(path):
            torch.manual_seed(0)
            config = LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear", use_dora=dora)
            config.init_lora_weights = False
            get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(path)

        return inputs.made(f"adapter-{rank}{'-dora' * dora}{'-tiny' * (model != base)}", write)

    def merging(name, adapter, base=base):
        def with_peft():
            model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
            model.merge_and_unload().save_pretrained(theirs)

        def with_workbench():
            wb.lora.open(adapter).merge(base).save(ours)

        def agree(*_):
            inputs.scratch(), with_workbench(), with_peft()  # each run empties the folder
            same_weights(ours, theirs)

        reads = [f"{base}/model.safetensors", adapter / "adapter_model.safetensors"]
        return Case(name, with_workbench, with_peft, "peft", agree, reads, 2, before=inputs.scratch)

    def measuring(name, adapter):
        sides = (lambda: wb.lora.open(adapter).table), (lambda: torch_spectra(adapter))
        return Case(name, *sides, "torch, by QR", same_spectra, target=2)

    def converting(name, adapter, base=base):
        sides = (
            (lambda: wb.lora.open(adapter).save(ours, "gguf", base=base)),
            (lambda: gguf_script(adapter, base, theirs)),
        )

        def agree(*_):
            inputs.scratch(), sides[0](), sides[1]()
            assert set(wb.diff(theirs, ours).table["status"]) == {"same"}

        return Case(name, *sides, "gguf script", agree, target=2, before=inputs.scratch)

    plain = adapter_with(16)
    yield merging("Merge a LoRA and save, SmolLM2-135M, rank 16", plain)
    yield merging("The same at rank 128", adapter_with(128))
    yield merging("The same with DoRA, rank 16", adapter_with(16, dora=True))
    yield Case(
        "workbench convert --merge, rank 16",
        lambda: command("convert", plain, ours, "--merge", "--base", base),
        lambda: python(SCRIPT.format(base=base, adapter=str(plain), target=str(theirs))),
        "peft script",
        before=inputs.scratch,
        own_process=True,
    )
    yield measuring("Singular values of 210 updates", plain)
    yield converting("PEFT to GGUF", plain)

    tiny_base = inputs.made("tiny-llama", lambda path: wb.example().save(f"{path}/", overwrite=True))
    tiny = adapter_with(8, model=tiny_base)
    yield merging("Tiny model, rank 8: merge and save", tiny, tiny_base)
    yield measuring("Tiny model, rank 8: singular values", tiny)
    yield converting("Tiny model, rank 8: PEFT to GGUF", tiny, tiny_base)

    def write_huge(path):
        rows, columns = inputs.scaled(50_000), 20_000
        path.mkdir(exist_ok=True)
        save_file({"fc.weight": torch.full((rows, columns), 0.01, dtype=torch.half)}, path / "model.safetensors")
        # An embedding's norms run down its columns, through the whole file: the hardest case for memory.
        shapes = {"embedding_A": (16, rows), "embedding_B": (columns, 16), "magnitude_vector": (columns,)}
        tensors = {f"fc.lora_{role}": torch.rand(shape) for role, shape in shapes.items()}
        save_file(tensors, path / "adapter_model.safetensors")
        (path / CONFIG).write_text(json.dumps({"r": 16, "lora_alpha": 16, "use_dora": True}))

    huge = inputs.made("huge-dora", write_huge)
    yield Case(
        "Merge DoRA into one 2 GB tensor and save",
        lambda: wb.lora.open(huge).merge(huge).save(ours),
        reads=[huge / "model.safetensors"],
        before=inputs.scratch,
    )
    inputs.scratch()
