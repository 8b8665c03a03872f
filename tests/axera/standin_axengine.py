"""A stand-in for pyaxengine 0.1.3: as strict as the real one, with the same traps, and doing real arithmetic.

`standin.install` copies it to where a worker imports it as `axengine`. A model's blob holds a program in JSON and its
weights. Device memory is counted, and shown in a stand-in for /proc/ax_proc.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np

MARK = b"\0stand-in program\0"
CHIP, CARD = "AxEngineExecutionProvider", "AXCLRTExecutionProvider"
_PROVIDER = CARD if os.environ.get("STANDIN_CARDS") else CHIP
_DTYPES = {name: np.dtype(name) for name in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32")}
_DTYPES["bfloat16"] = np.dtype(ml_dtypes.bfloat16)
_TOTAL_KB = int(os.environ.get("STANDIN_CMM_KB", 3 << 20))
_blocks = {}
_card_sessions = []


def _report():
    used = sum(_blocks.values())
    line = f" total size={_TOTAL_KB}KB(0MB),used={used}KB(0MB + 0KB),remain={_TOTAL_KB - used}KB(0MB + 0KB),"
    (Path(os.environ["STANDIN_PROC"]) / "mem_cmm_info").write_text(f"{line}block_number={len(_blocks)}\n")


def _allocate(size, failure):
    kilobytes = size // 1024 + 1
    if sum(_blocks.values()) + kilobytes > _TOTAL_KB:
        raise RuntimeError(failure)
    _blocks[address := max(_blocks, default=0) + 1] = kilobytes
    _report()
    return address


def _free(address, _virtual=None):
    if _blocks.pop(address, None) is None:
        os.abort()
    _report()


def get_available_providers():
    return [_PROVIDER]


class _Weights(dict):
    vector = dict.__getitem__

    def multiply(self, rows, name):
        return rows @ self[name].T


def _node(name, dtype, shape):
    if dtype not in _DTYPES:
        raise ValueError(f"Unsupported data type '{dtype}'.")
    return SimpleNamespace(name=name, dtype=_DTYPES[dtype], shape=list(shape))


class _Session:
    def __init__(self, path):
        self._handle = None
        data = Path(path).read_bytes()
        if (start := data.find(MARK)) < 0:
            raise RuntimeError("Failed to get model type." if _PROVIDER == CHIP else "axclrtEngineLoadFromFile failed.")
        end = data.index(b"\0", start + len(MARK))
        self.program = json.loads(data[start + len(MARK) : end])
        self._handle = _allocate(len(data), "Failed to load model.")
        self.weights, offset = _Weights(), end + 1
        for name, (dtype, shape) in self.program["tensors"].items():
            stored = np.frombuffer(data, _DTYPES[dtype], int(np.prod(shape)), offset)
            self.weights[name], offset = stored.reshape(shape).astype(np.float32), offset + stored.nbytes
        suffixed = self.program.get("suffixed")
        self.groups = [
            [
                [_node(name + f"_{index}" * bool(index and suffixed), *spec) for name, spec in side.items()]
                for side in group
            ]
            for index, group in enumerate(self.program["groups"])
        ]
        pools = [
            [([_allocate(0, "Failed to allocate memory for input.")], [0]) for _ in side] for side in self.groups[0]
        ]
        if _PROVIDER == CHIP:
            self._io_inputs_pool, self._io_outputs_pool = pools
        else:
            self._io = pools
            _card_sessions.append(self)

    def _unload(self):
        """On the chip this leaves the input and output buffers allocated."""
        if self._handle is not None:
            for address, _ in [([self._handle], 0), *(block for pool in getattr(self, "_io", ()) for block in pool)]:
                _free(address[0])
        self._handle = None

    def __del__(self):
        self._unload()

    def compute(self, feed, group):
        program = self.program
        time.sleep(program.get("seconds", 0))
        if program["kind"] == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if program["kind"] == "fail" or self._handle is None:
            raise RuntimeError("Failed to run model.")
        if program["kind"] == "matmul":
            product = feed["x"].astype(np.float32) @ feed["y"].astype(np.float32).T
            return {"r": product, "total": product.sum(keepdims=True)}
        from cpu_layers import Block, Recipe

        block = Block(recipe := Recipe(*program["recipe"]), self.weights)
        if program["kind"] == "post":
            return block.post(feed)
        if recipe.state_shapes:
            outputs = self._recurrent(block, recipe.state_shapes, feed, group)
        else:
            _check_protocol(feed, recipe.shares_cache)
            if program.get("own_tokens_first"):  # where a shared cache has them last
                feed |= {name: np.roll(feed[name], feed["input"].shape[1], 1) for name in ("K_cache", "V_cache")}
            outputs = block.layer(feed)
        if group in program.get("faulty_groups", ()):
            outputs["output"] = np.roll(outputs["output"], 1, axis=-1)
        return outputs

    def _recurrent(self, block, shapes, feed, group):
        rows = feed["input"].shape[1]
        mask = feed["mask"].reshape(-1).astype(np.float32) if "mask" in feed else np.ones(rows)
        count = int(mask.sum())
        assert count and (mask == (np.arange(rows) < count)).all(), "a mask is 1 for tokens, then 0 for padding"
        assert not feed["input"][0, count:].view(np.uint16).any(), "padding is zero"
        if self.program.get("ignores_mask"):
            count = rows
        used = feed | {"input": feed["input"][:, :count]}
        if group in self.program.get("stateless_groups", ()) or list(feed["V_cache"].shape) != shapes[1]:
            used |= {"K_cache": np.zeros(shapes[0]), "V_cache": np.zeros(shapes[1])}
        outputs = block.layer(used)
        outputs["output"] = np.pad(outputs["output"], [(0, 0), (0, rows - count), (0, 0)], constant_values=np.nan)
        return outputs


def _check_protocol(feed, shares_cache):
    """What a real layer would answer with garbage, or was never tried with."""
    mask = feed["mask"][0].view(np.uint16)
    rows, valid = len(mask), (mask == 0).any(axis=1)
    count, start = int(valid.sum()), int(feed["indices"][0, 0])
    assert np.isin(mask, (0, 0xC780)).all(), "a mask holds only 0 and -65536"
    assert count and valid[:count].all(), "padding comes last"
    assert (feed["indices"][:, :count] == start + np.arange(count)).all(), "positions are absolute, in every plane"
    assert (np.diagonal(mask[:, -rows:])[:count] == 0).all(), "a token sees itself"
    assert not feed["input"][0, count:].view(np.uint16).any(), "padding is zero"
    assert start <= mask.shape[1] - rows, "the history fits"
    for name in ("K_cache", "V_cache"):
        cache = feed[name][0].view(np.uint16)
        assert not cache[start : len(cache) - rows * shares_cache].any(), "unused cache rows are zero"


class InferenceSession:
    def __init__(self, path_or_bytes, sess_options=None, providers=None, provider_options=None):
        if providers not in (None, _PROVIDER, [_PROVIDER]):
            raise ValueError(f"No available provider found in {providers}.")
        print(f"[INFO] Using provider: {_PROVIDER}")
        os.write(1, b"a C library printing past Python\n")
        if type(path_or_bytes) is not str:  # bytes fail on the chip, and a Path on cards
            raise AttributeError("encode")
        if _PROVIDER == CARD:
            index = provider_options[0].get("device_id", 0) if provider_options else 0
            if index >= (cards := int(os.environ["STANDIN_CARDS"])):
                raise RuntimeError(f"Device index {index} is out of range, total {cards} device.")
            print(f"[INFO] On card {index}")
        self._sess = _Session(path_or_bytes)

    def _side(self, side, group):
        if group > len(self._sess.groups):
            raise ValueError(f"Shape group '{group}' is out of range.")
        return self._sess.groups[group][side]

    def get_inputs(self, shape_group=0):
        return self._side(0, shape_group)

    def get_outputs(self, shape_group=0):
        return self._side(1, shape_group)

    def run(self, output_names, input_feed, run_options=None, shape_group=0):
        if missing := [node.name for node in self.get_inputs() if node.name not in input_feed]:
            raise ValueError(f"Required inputs ({missing}) are missing from input feed.")
        if not 0 <= shape_group < len(self._sess.groups):
            raise ValueError(f"Invalid shape group: {shape_group}")
        feed = {}
        for node, plain in zip(self.get_inputs(shape_group), self.get_inputs(), strict=True):
            array = input_feed.get(node.name, np.zeros(node.shape, node.dtype))  # other names are ignored
            assert node.shape == list(array.shape) and node.dtype == array.dtype, f"model inputs({node.name}) differ"
            feed[plain.name] = np.frombuffer(array.tobytes("A"), node.dtype).reshape(node.shape)  # as raw memory
        computed = self._sess.compute(feed, shape_group)
        nodes = self.get_outputs(shape_group)
        pairs = zip(nodes, self.get_outputs(), strict=True)
        outputs = [computed[plain.name].astype(node.dtype).reshape(node.shape) for node, plain in pairs]
        return outputs if output_names is None else [outputs[output_names.index(node.name)] for node in nodes]


if __name__ == "axengine":
    free = (lambda *_: None) if os.environ.get("STANDIN_LEAKS") else _free
    sys.modules["axengine._axe"] = SimpleNamespace(sys_lib=SimpleNamespace(AX_SYS_MemFree=free))
    if facts := sys.modules.get("workbench_worker.facts"):
        facts.PROC = os.environ["STANDIN_PROC"]
    _report()
    print("[INFO] Available providers: ", [_PROVIDER])
