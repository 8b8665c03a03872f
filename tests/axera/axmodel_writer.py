"""Writes files shaped as Pulsar2's are: an ONNX model with one opaque node for each shape group."""

import base64
import json

import numpy as np
from onnx import TensorProto, helper

CHIPS = {"AX650": 0, "AX620E": 1, "M76H": 2, "LAMBERT": 3}
_TYPES = {
    "bfloat16": (TensorProto.BFLOAT16, "BF16"),
    "float32": (TensorProto.FLOAT, "FP32"),
    "float16": (TensorProto.FLOAT16, "FP16"),
    "uint32": (TensorProto.UINT32, "U32"),
    "int8": (TensorProto.INT8, "S8"),
    "uint8": (TensorProto.UINT8, "U8"),
}


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, value):
    """One protobuf field. Zero is left out, as the compiler leaves it out."""
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value) if value else b""
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def write_axmodel(path, groups, params=b"", code=b"code", chip="AX650", cores=3, compiler="5.1"):
    """`groups` is a list of (inputs, outputs), each a dict from name to (dtype name, shape)."""
    nodes, sides, extras, subgraphs = [], ([], []), b"", b""
    blobs = {"npu_params": params, "npu_dyn_params": b""}
    for index, group in enumerate(groups):
        inputs, outputs = ({name + f"_{index}" * (index > 0): spec for name, spec in side.items()} for side in group)
        for listed, tensors in zip(sides, (inputs, outputs), strict=True):
            for name, (dtype, shape) in tensors.items():
                listed.append(helper.make_tensor_value_info(name, _TYPES[dtype][0], shape))
                extras += _field(1, _field(1, name) + _field(5, index))
        name = f"subgraph_npu_{index}"
        blobs[key := f"{name}_b1_neu"] = code
        dotneu = {"neu_key": key, "batch": 1, "extra_inputs": [{"name": "params", "const_data_key": "npu_params"}]}
        attributes = {
            "neu_name": name,
            "npu_graph_info": json.dumps({"name": name, "dotneus": [dotneu]}),
            "outputs_info": json.dumps({out: [_TYPES[dtype][1], shape] for out, (dtype, shape) in outputs.items()}),
            "version": 1,
        }
        nodes.append(helper.make_node("neu mode", list(inputs)[::-1], list(outputs), name, **attributes))
        extra_input = _field(3, _field(1, "params") + _field(2, "npu_params"))
        subgraphs += _field(3, _field(1, name) + _field(10, _field(1, key) + _field(2, 1) + extra_input))
    tensors = [helper.make_tensor(name, TensorProto.UINT8, [len(data)], data, True) for name, data in blobs.items()]
    model = helper.make_model(
        helper.make_graph(nodes, "ax-model", *sides, tensors),
        producer_name="Pulsar2",
        ir_version=10,
        doc_string=f"Pulsar2 Version:  {compiler}\nPulsar2 Commit: 0000aaaa",
    )
    extra = extras + _field(2, "1") + subgraphs + _field(4, _field(3, cores - 1)) + _field(5, CHIPS[chip])
    helper.set_model_props(model, {"extra_data": base64.b64encode(extra).decode()})
    path.write_bytes(model.SerializeToString())
    return path


def layer_groups(hidden, width, chunk=8, histories=(0, 8, 16), contexts=(63,), per_layer=0, shared=False, planes=1):
    """A layer's shape groups: decode for each of `contexts`, then prefill for each of `histories`.

    `width` is KV heads x head size. `planes` is 3 for the position rows of an mRoPE model.
    """
    groups = []
    for rows, history in [*((1, context) for context in contexts), *((chunk, history) for history in histories)]:
        cache = [1, history + rows, width] if shared else [1, history, width] if history else [1, 1, hidden]
        shapes = {"K_cache": cache, "V_cache": cache, "indices": [planes if rows > 1 else 1, rows]}
        shapes |= {"input": [1, rows, hidden], "mask": [1, rows, history + rows]}
        shapes |= {"per_layer_input": [1, rows, per_layer]} if per_layer else {}
        inputs = {name: ("uint32" if name == "indices" else "bfloat16", shape) for name, shape in shapes.items()}
        widths = {"K_cache_out": width, "V_cache_out": width, "output": hidden}
        groups.append((inputs, {name: ("bfloat16", [1, rows, size]) for name, size in widths.items()}))
    return groups


def recurrent_groups(hidden, states, chunk=8, prefills=2, placeholder=False, dtype="bfloat16", bare=False):
    """A linear-attention layer's shape groups: decode, then `prefills` for a chunk. `states` has two shapes.

    With `placeholder`, the first prefill group takes no state. With `bare`, decoding takes no indices and no mask.
    """
    groups = []
    for index, rows in enumerate([1] + [chunk] * prefills):
        taken = [[1, 1, hidden]] * 2 if placeholder and index == 1 else states
        tokens = "bfloat16", [1, rows, hidden]
        inputs = {"K_cache": (dtype, taken[0]), "V_cache": (dtype, taken[1]), "input": tokens}
        if not bare:
            inputs |= {"indices": ("uint32", [1, rows]), "mask": ("bfloat16", [1, rows])}
        groups.append(
            (inputs, {"K_cache_out": (dtype, states[0]), "V_cache_out": (dtype, states[1]), "output": tokens})
        )
    return groups


def post_groups(hidden, vocabulary):
    return [({"input": ("bfloat16", [1, 1, hidden])}, {"output": ("bfloat16", [1, 1, vocabulary])})]


def write_hollow_folder(folder, layers=3, hidden=16, width=8, vocabulary=32, per_layer=0, **model):
    """A runtime folder whose shapes agree and whose models hold no weights. `per_layer` makes it Gemma 4's."""
    folder.mkdir(parents=True, exist_ok=True)
    prefix = "gemma4_text" if per_layer else "llama"
    config = {
        "template_filename_axmodel": f"{prefix}_p8_l%d_together.axmodel",
        "axmodel_num": layers,
        "filename_post_axmodel": f"{prefix}_post.axmodel",
        "filename_tokens_embed": "model.embed_tokens.weight.bfloat16.bin",
        "tokens_embed_num": vocabulary,
        "tokens_embed_size": hidden,
    }
    for layer in range(layers):
        groups = layer_groups(hidden, width, per_layer=per_layer)
        write_axmodel(folder / (config["template_filename_axmodel"] % layer), groups, **model)
    write_axmodel(folder / config["filename_post_axmodel"], post_groups(hidden, vocabulary), **model)
    np.zeros((vocabulary, hidden), np.uint16).tofile(folder / config["filename_tokens_embed"])
    if per_layer:
        config["hidden_size_per_layer_input"] = per_layer
        np.save(folder / "embed_tokens_per_layer.weight.npy", np.zeros((vocabulary, layers * per_layer), np.float16))
        np.save(folder / "per_layer_model_projection.weight.npy", np.zeros((layers * per_layer, hidden), np.float32))
        np.save(folder / "per_layer_projection_norm.weight.npy", np.ones(per_layer, np.float32))
    (folder / "config.json").write_text(json.dumps(config))
    return folder
