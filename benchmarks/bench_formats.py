"""Listing and statistics for PyTorch, NumPy, ONNX, Flax and Orbax files, beside each format's own library."""

import math
import warnings

import numpy as np
import onnx
import pandas as pd
import torch
from safetensors.torch import load_file

import workbench as wb
from benchmarks.bench_core import same_stats
from benchmarks.harness import Case, command, python

warnings.filterwarnings("ignore", "The given NumPy array is not writable")


def shapes(path):
    return wb.open(path).table["shape"]


def same_shapes(ours, theirs):
    assert ours.to_dict() == theirs


def shapes_of(arrays):
    return {name: tuple(array.shape) for name, array in arrays.items()}


def torch_load(path):
    return torch.load(path, mmap=True, weights_only=True)


def stats_of(arrays):
    """The fastest that we could write with the whole array in hand."""
    rows = {}
    for name, array in arrays:
        flat = torch.as_tensor(array).reshape(-1).float()
        low, high = torch.aminmax(flat)
        zeros = len(flat) - torch.count_nonzero(flat).item()
        rows[name] = low.item(), high.item(), flat.mean().item(), math.sqrt(torch.dot(flat, flat)), zeros
    return pd.DataFrame.from_dict(rows, "index", columns=["min", "max", "mean", "norm", "zeros"])


def listing(name, path, peer, peer_name, target=2):
    return Case(f"List {name}", lambda: shapes(path), lambda: peer(path), peer_name, same_shapes, target=target)


def statistics(name, path, load, peer_name, target=2):
    reads = [path] if path.is_file() else []
    ours, peer = (lambda: wb.open(path).stats()), (lambda: stats_of(load(path).items()))
    return Case(f"Statistics, {name}", ours, peer, f"{peer_name}, then torch", same_stats, reads, target)


def cases(inputs):
    def quarter():
        """250 MB, since most of these peers hold several copies in memory."""
        return {name: array[: max(1, len(array) // 4)] for name, array in inputs.weights("float32").items()}

    def write_many(path):
        torch.save({name: tensor.clone() for name, tensor in load_file(inputs.many()).items()}, path)

    many = inputs.made("many.pt", write_many)
    yield listing("PyTorch zip, 90,000 tensors", many, lambda path: shapes_of(torch_load(path)), "torch.load", 5)
    yield statistics("PyTorch zip, 90,000 tiny tensors", many, torch_load, "torch.load")
    large = inputs.made("quarter.pt", lambda path: torch.save(wb.open(quarter()).to_torch(), path))
    yield statistics("PyTorch zip, 250 MB", large, torch_load, "torch.load")
    yield Case(
        "Command line: check a PyTorch zip",
        lambda: command("check", large),
        lambda: python(f"import torch; [t.isfinite().all() for t in torch.load({str(large)!r}, mmap=True).values()]"),
        "torch.load, isfinite",
        target=2,
        own_process=True,
    )

    for kind, save in (("stored", np.savez), ("deflated", np.savez_compressed)):
        path = inputs.made(f"{kind}.npz", lambda path, save=save: save(path, **quarter()))
        yield listing(f"{kind} .npz, 250 MB", path, lambda path: shapes_of(np.load(path)), "numpy.load")
        yield statistics(f"{kind} .npz, 250 MB", path, np.load, "numpy.load")

    def write_onnx(path):
        tensors = [onnx.numpy_helper.from_array(array, name) for name, array in quarter().items()]
        onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "weights", [], [], tensors)), path)

    def onnx_shapes(path):
        return {tensor.name: tuple(tensor.dims) for tensor in onnx.load(path).graph.initializer}

    def onnx_arrays(path):
        return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}

    path = inputs.made("quarter.onnx", write_onnx)
    yield listing("ONNX, 250 MB", path, onnx_shapes, "onnx.load")
    yield statistics("ONNX, 250 MB", path, onnx_arrays, "onnx.load")
    yield from jax_cases(inputs, quarter)


def jax_cases(inputs, weights):
    import orbax.checkpoint as ocp
    from flax import serialization

    def restore(path):
        return serialization.msgpack_restore(path.read_bytes())

    path = inputs.made("quarter.msgpack", lambda path: path.write_bytes(serialization.msgpack_serialize(weights())))
    yield listing("Flax msgpack, 250 MB", path, lambda path: shapes_of(restore(path)), "msgpack_restore")
    yield statistics("Flax msgpack, 250 MB", path, restore, "msgpack_restore")

    def orbax_shapes(path):
        return shapes_of(checkpointer.metadata(path).item_metadata.tree)

    checkpointer = ocp.PyTreeCheckpointer()
    path = inputs.made("quarter.orbax", lambda path: checkpointer.save(path.absolute(), weights(), force=True))
    yield listing("Orbax, 250 MB", path.absolute(), orbax_shapes, "Orbax's metadata")
    # Both sides spend their time in tensorstore's zstd decoder.
    yield statistics("Orbax, 250 MB", path.absolute(), checkpointer.restore, "Orbax's restore", None)
