"""Casting, converting and saving."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import gguf
import torch
from safetensors.numpy import save_file
from safetensors.torch import load_file
from safetensors.torch import save_file as save_torch_file

import workbench as wb
from benchmarks.harness import Case, peer_path
from benchmarks.inputs import TOKEN_TABLE, random_values
from benchmarks.targets import at_most_times, bounded_memory, faster
from tests.builders.llama_gguf import finish
from workbench.formats.sbs.hf_config import to_hf


def saving_case(inputs, title, *, source, suffix, ours, peer, peer_name, same, ratio=2):
    """`ours` and `peer` each write to the path that they are given, and `same` checks the two paths."""
    our_path, peer_path = inputs.output(f"ours{suffix}"), inputs.output(f"peer{suffix}")

    def agree(*_):
        ours(our_path)  # it was cleared before the peer's run
        same(our_path, peer_path)

    return Case(
        title,
        ours=lambda: ours(our_path),
        peer=lambda: peer(peer_path),
        peer_name=peer_name,
        agree=agree,
        targets=[faster(ratio), bounded_memory],
        reads=[source],
        before=inputs.clear_outputs,
    )


def cast_case(inputs, old, new):
    source = inputs.gigabyte(old)

    def with_torch(path):
        save_torch_file({name: tensor.to(getattr(torch, new)) for name, tensor in load_file(source).items()}, path)

    def same_tensors(our_path, peer_path):
        ours, theirs = load_file(our_path), load_file(peer_path)
        assert ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in theirs)

    return saving_case(
        inputs,
        f"Cast and save, 1 GB {old} to {new}",
        source=source,
        suffix=".safetensors",
        ours=lambda path: wb.open(source).cast(new).save(path),
        peer=with_torch,
        peer_name="torch",
        same=same_tensors,
    )


def time_cast_bfloat16(inputs):
    return cast_case(inputs, "bfloat16", "float16")


def time_cast_float32(inputs):
    return cast_case(inputs, "float32", "bfloat16")


def time_quantise(inputs):
    source, kind = inputs.gigabyte("float32"), gguf.GGMLQuantizationType.Q8_0

    def with_gguf(path):
        writer = gguf.GGUFWriter(path, "llama")
        for name, tensor in load_file(source).items():
            if tensor.ndim > 1:
                writer.add_tensor(name, gguf.quants.quantize(tensor.numpy(), kind), raw_dtype=kind)
            else:
                writer.add_tensor(name, tensor.numpy())
        finish(writer)

    def blocks_in(path):
        return {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(path).tensors}

    def same_blocks(our_path, peer_path):
        assert blocks_in(our_path) == blocks_in(peer_path)

    return saving_case(
        inputs,
        "Quantise and save, 1 GB float32 to Q8_0",
        source=source,
        suffix=".gguf",
        ours=lambda path: wb.open(source).cast("Q8_0").save(path),
        peer=with_gguf,
        peer_name="gguf",
        same=same_blocks,
    )


def time_huge_tensor(inputs):
    """The hardest case for memory: each row that is written takes values from the whole file."""
    shape = inputs.scaled(50_000), 20_000
    source = inputs.made("huge.safetensors", lambda path: save_file({"w": random_values(shape, "float16")}, path))
    target = inputs.output("transposed.safetensors")
    return Case(
        "Transpose and save one 2 GB tensor",
        ours=lambda: wb.open(source).transpose("w").save(target),
        targets=[bounded_memory],
        reads=[source],
        before=inputs.clear_outputs,
    )


def time_gemma(inputs):
    config = wb.gemma.config("Gemma3_1B").replace(num_layers=inputs.scaled(26), vocab_size=4 * inputs.scaled(65_536))

    def write(folder):
        named_like = wb.open({TOKEN_TABLE: torch.ones(1)}).checkpoint
        shapes = wb.gemma.index(config).expected_shapes(named_like)
        weights = {name: random_values(shape, "bfloat16") for name, shape in shapes.items()}
        folder.mkdir(exist_ok=True)
        save_file(weights, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(to_hf(config)))

    folder, target = inputs.made("gemma3-1b", write), inputs.output("model.sbs")
    return Case(
        "Gemma 3 1B (2 GB) to SFP .sbs",
        ours=lambda: wb.gemma.plan(folder, config).save(target, "sfp", tokenizer=False),
        peer=lambda: shutil.copyfile(folder / "model.safetensors", target),
        peer_name="copying",
        targets=[at_most_times(2), bounded_memory],
        before=inputs.clear_outputs,
    )


def time_lora_merge(inputs):
    from peft import LoraConfig, PeftModel, get_peft_model  # slow to import, and only this job needs them
    from transformers import AutoModelForCausalLM
    from transformers.utils import logging

    logging.disable_progress_bar()
    base = inputs.smollm2()

    def write_adapter(path):
        torch.manual_seed(0)
        config = LoraConfig(r=16, lora_alpha=16, target_modules="all-linear", init_lora_weights=False)
        get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(path)

    def with_peft(path):
        model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
        model.merge_and_unload().save_pretrained(path)

    def same_weights(our_path, peer_path):
        assert wb.diff(peer_path, our_path).table["rel_l2"].fillna(1).max() < 1e-4

    adapter = inputs.made("adapter-16", write_adapter)
    return saving_case(
        inputs,
        "Merge a LoRA of rank 16 into SmolLM2-135M and save",
        source=base / "model.safetensors",
        suffix="",
        ours=lambda path: wb.lora.open(adapter).merge(base).save(path),
        peer=with_peft,
        peer_name="peft",
        same=same_weights,
        ratio=4,
    )


def time_to_gguf(inputs):
    """WORKBENCH_CONVERTER is a folder with llama.cpp's converter; .ci/run shows how to get one."""
    converter = peer_path("WORKBENCH_CONVERTER", "a folder with convert_hf_to_gguf.py")
    source = inputs.smollm2()

    def run(*arguments, **environment):
        subprocess.run([sys.executable, *arguments], env=os.environ | environment, check=True, capture_output=True)

    def with_llama_cpp(path):
        script = converter / "convert_hf_to_gguf.py"
        run(script, source, "--outtype", "q8_0", "--outfile", path, PYTHONPATH=str(converter))

    def same_model(our_path, peer_path):
        ours, theirs = wb.open(our_path), wb.open(peer_path)
        assert wb.diff(ours, theirs).same and ours.config == theirs.config
        assert all(ours.metadata[key] == theirs.metadata[key] for key in theirs.metadata if "tokenizer" in key)

    case = saving_case(
        inputs,
        "SmolLM2-135M to a Q8_0 GGUF that runs, whole process",
        source=source / "model.safetensors",
        suffix=".gguf",
        ours=lambda path: run("-m", "workbench", "convert", source, path, "--dtype", "Q8_0"),
        peer=with_llama_cpp,
        peer_name="convert_hf_to_gguf",
        same=same_model,
    )
    # Memory is traced in this process, so the same job is done here for it.
    here = replace(case, ours=lambda: wb.open(source).cast("Q8_0").save(inputs.output("ours.gguf")))
    return replace(case, targets=[faster(3), lambda _, times: bounded_memory(here, times)])
