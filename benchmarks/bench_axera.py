"""The host's share of running a model on an AXERA NPU, and the CPU reference. No job here times an NPU."""

import itertools
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np

import workbench as wb
from benchmarks.harness import Case
from tests.axera import standin
from tests.axera.axmodel_writer import layer_groups, post_groups
from workbench.axera import settings
from workbench.axera.worker.decoder import Decoder
from workbench.axera.worker.graphs import Group, Port, dtype_named
from workbench.axera.worker.inputs import FileTable, PerLayerInputs

# Gemma 4 E2B, as the vendor builds it.
LAYERS, HIDDEN, VOCABULARY, PER_LAYER, CHUNK, CONTEXT = 35, 1536, 262_144, 256, 128, 2047
KINDS = [settings.FULL if layer % 5 == 4 else settings.SLIDING for layer in range(LAYERS)]
CONFIG = {"layer_types": KINDS, "sliding_window": 512, "num_kv_shared_layers": 20}
TOKENS, PROMPT, LIMIT_MS = 100, 1024, 5
ROWS = 2048  # of each table, that hold values; the rest of their files are holes


class InstantGraph:
    """Gives ready-made outputs, so that only the host's work is timed."""

    name = "instant"

    def __init__(self, groups):
        self.groups = [
            Group(
                *(
                    {name: Port(tuple(shape), dtype_named(kind)) for name, (kind, shape) in side.items()}
                    for side in group
                )
            )
            for group in groups
        ]
        self.outputs = [{name: np.ones(*port) for name, port in group.outputs.items()} for group in self.groups]

    def run(self, feed, group):
        return self.outputs[group]


class InstantPost(InstantGraph):
    """Favours another token each time, so that no token's per-layer input is ever found in the cache."""

    def __init__(self, rng):
        super().__init__(post_groups(HIDDEN, VOCABULARY))
        self.logits = rng.normal(0, 2.5, (1, 1, VOCABULARY)).astype(ml_dtypes.bfloat16)
        self.favoured, self.starts = slice(0, 0), itertools.cycle(range(0, ROWS, 2))

    def run(self, feed, group):
        self.logits[..., self.favoured] = 0
        start = next(self.starts)
        self.favoured = slice(start, start + 2)
        self.logits[..., self.favoured] = 18
        return {"output": self.logits}


def table(path, width, dtype, rng):
    with open(path, "wb") as file:
        rng.standard_normal((ROWS, width), np.float32).astype(dtype_named(dtype)).tofile(file)
        file.truncate(2 * VOCABULARY * width)
    return FileTable(str(path), 0, (VOCABULARY, width), dtype)


def gemma_4_e2b(folder):
    rng, owners = np.random.default_rng(0), settings.cache_owners(CONFIG, LAYERS)
    build = {"histories": range(0, 1025, CHUNK), "contexts": [CONTEXT], "per_layer": PER_LAYER}
    layers = [
        InstantGraph(layer_groups(HIDDEN, 512 if kind == settings.FULL else 256, CHUNK, shared=owner != index, **build))
        for index, (kind, owner) in enumerate(zip(KINDS, owners, strict=True))
    ]
    embeddings = table(folder / "embeddings", HIDDEN, "bfloat16", rng)
    per_layer = table(folder / "per-layer", LAYERS * PER_LAYER, "float16", rng)
    projection = rng.standard_normal((LAYERS * PER_LAYER, HIDDEN), np.float32).astype(ml_dtypes.bfloat16).astype("f4")
    inputs = PerLayerInputs(embeddings, embeddings.shape, per_layer, projection, np.ones(PER_LAYER, np.float32), 1e-6)
    return Decoder(layers, InstantPost(rng), inputs, settings.windows(CONFIG, LAYERS), owners)


def host_work(folder):
    decoder, running = gemma_4_e2b(folder), {}
    prompt = list(range(PROMPT))

    def read_prompt(sampling):
        running["events"] = decoder.generate(prompt, TOKENS + 1, (), sampling)
        next(event for event in running["events"] if "token" in event)

    for name, sampling in (
        ("greedy", {}),
        ("top-k 64 and top-p 0.95", {"temperature": 1, "top_k": 64, "top_p": 0.95, "seed": 0}),
        ("top-p 0.95", {"temperature": 1, "top_p": 0.95, "seed": 0}),
    ):
        yield Case(
            f"Host work for {TOKENS} tokens of Gemma 4 E2B, {name}",
            lambda: list(running["events"]),
            before=lambda sampling=sampling: read_prompt(sampling),
            limit_ms=LIMIT_MS * TOKENS,
            own_process=True,
        )
    yield Case(
        f"Host work for a prompt of {PROMPT:,} tokens of Gemma 4 E2B",
        lambda: read_prompt({}),
        before=prompt.reverse,
        limit_ms=LIMIT_MS * PROMPT,
    )


def link(folder):
    env = standin.install(folder / "npu")
    python = os.environ.get("WORKBENCH_WORKER_PYTHON", sys.executable)
    model = standin.write_matmul(folder / "matmul.axmodel")
    (payload := folder / "payload").write_bytes(np.random.default_rng(0).bytes(256 << 20))
    inputs = {"x": np.ones((2, 3), np.float32), "y": np.ones((4, 3), np.float32)}

    def connect():
        return wb.axera.connect(python=python, env=env, folder=folder / "uploads")

    def copy_and_sync():
        with open(shutil.copyfile(payload, folder / "copy"), "r+b") as file:
            os.fsync(file.fileno())

    yield Case("Start and end a local worker", lambda: connect().close(), own_process=True)
    with connect() as device:
        yield Case(
            "100 runs of a tiny model through the worker", lambda: [device.run(model, inputs) for _ in range(100)]
        )
        yield Case(
            "Upload 256 MB to a local worker",
            lambda: device.upload(payload, folder / "to"),
            copy_and_sync,
            "a copy, synced",
            before=lambda: [(folder / name).unlink(missing_ok=True) for name in ("to/payload", "copy")],
            reads=[payload],
        )
        yield Case("Upload it again", lambda: device.upload(payload, folder / "to"))


def cpu_reference(inputs):
    import torch
    from huggingface_hub import snapshot_download
    from transformers import AutoModelForCausalLM

    smol = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    tiny = inputs.made("tiny-llama", lambda path: wb.example().save(f"{path}/", overwrite=True))
    count = 16

    def peer(path, prompt):
        model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
        return model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :].tolist()

    for name, path, first in (("SmolLM2-135M", smol, 1000), ("a tiny Llama", tiny, 100)):
        prompt = list(range(first, first + 40))
        yield Case(
            f"CPU reference: load {name} and generate {count} tokens",
            lambda path=path, prompt=prompt: wb.axera.reference(path).generate(prompt, count).tokens,
            partial(peer, path, prompt),
            "transformers",
            np.testing.assert_array_equal,
            target=2,
        )


def cases(inputs):
    with tempfile.TemporaryDirectory() as folder:
        yield from host_work(Path(folder))
        yield from link(Path(folder))
    yield from cpu_reference(inputs)
