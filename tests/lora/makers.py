"""Adapters for wb.example(), made with NumPy alone."""

import json
import struct

import numpy as np
from safetensors.numpy import save_file

import workbench as wb

PROJECTIONS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.down_proj")
Q = "model.layers.1.self_attn.q_proj"


def factors(modules=None, rank=4, dtype=np.float32, seed=0):
    """(A, B) for each module."""
    base, rng = wb.example(), np.random.default_rng(seed)
    pairs = {}
    for module in modules or [f"model.layers.{layer}.{name}" for layer in (1, 2) for name in PROJECTIONS]:
        rows, columns = base[f"{module}.weight"].shape
        pairs[module] = tuple(rng.normal(0, 0.05, shape).astype(dtype) for shape in ((rank, columns), (rows, rank)))
    return pairs


def mlx_names(pairs):
    return {f"{module}.lora_{role}": f.T for module, pair in pairs.items() for role, f in zip("ab", pair, strict=True)}


def peft_names(pairs):
    return {
        f"base_model.model.{module}.lora_{role}.weight": factor
        for module, pair in pairs.items()
        for role, factor in zip("AB", pair, strict=True)
    }


def write_folder(folder, tensors, config, file="adapter_model.safetensors"):
    folder.mkdir(exist_ok=True)
    save_file({name: np.ascontiguousarray(array) for name, array in tensors.items()}, folder / file)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def write_peft(folder, pairs, extra=None, **settings):
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, **settings}
    return write_folder(folder, peft_names(pairs) | (extra or {}), config)


def product(pair, scale):
    return scale * pair[1].astype(np.float64) @ pair[0].astype(np.float64)


def assert_close(found, expected, tolerance=1e-6):
    np.testing.assert_allclose(np.asarray(found), expected, rtol=0, atol=tolerance * np.abs(expected).max())


def assert_same_weights(found, expected, tolerance=1e-6):
    assert set(found) == set(expected)
    for name in expected:
        assert_close(found[name], np.asarray(expected[name]), tolerance)


def ggla_bytes(rank, alpha, arrays):
    data = struct.pack("<4I", 0x67676C61, 1, rank, alpha)
    for name, array in arrays.items():
        numbers = [array.ndim, len(name.encode()), int(array.dtype == np.float16), *array.shape[::-1]]
        data += struct.pack(f"<{len(numbers)}i", *numbers) + name.encode()
        data += bytes(-len(data) % 32) + array.tobytes()
    return data


def gguf_rows(matrix, heads):
    """In each head of d rows, new row 2i is old row i, and new row 2i + 1 is old row d/2 + i."""
    size = len(matrix) // heads
    return matrix[[head * size + i // 2 + i % 2 * size // 2 for head in range(heads) for i in range(size)]]
