"""`wb.axera.reference`: the worker's generation loop, in this process, over NumPy layers."""

import threading
import weakref
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workbench import quantised
from workbench.axera import settings
from workbench.axera.arguments import checked
from workbench.axera.cpu.architecture import Architecture
from workbench.axera.cpu.layers import Block, Recipe, Weights
from workbench.axera.cpu.weights import LayerWeights, held
from workbench.axera.errors import refused
from workbench.axera.language_model import CPU, LanguageModel
from workbench.axera.prompts import Prompter
from workbench.axera.runtime.runtime import Runtime
from workbench.axera.worker.decoder import Decoder
from workbench.axera.worker.graphs import Array, Event, Graph, Group, Port, Refusal, dtype_named
from workbench.axera.worker.inputs import PerLayerInputs, Rows, TokenInputs
from workbench.core import dtypes, indexing
from workbench.core.arrays import LazyArray
from workbench.core.errors import ArgumentError
from workbench.core.scan import usable_cores
from workbench.core.text import shown_name
from workbench.core.threads import Threads
from workbench.store.store import open as open_store

_MOST_GROUPS = 4096
_MOST_THREADS = 8  # enough to keep the memory busy


def reference(
    store: Any,
    *,
    tokenizer: Any = None,
    config: Any = None,
    context: int = 2047,
    chunk: int = 128,
    dtype: Any = "float32",
    memory: float = 2e9,
) -> LanguageModel:
    """A Llama, Qwen 2, 3 or 3.5, or Gemma 3 or 4 model on the CPU, run by the same loop as on an NPU.

    `context` and `chunk` are as in a compiled model. `dtype="bfloat16"` rounds what passes between layers as an NPU's
    interface does; the arithmetic is always float32. Up to `memory` bytes of weights are kept, 16-bit ones as they
    are and others in float32, and the rest are read again for each token. A remote store is downloaded first.

    >>> model = wb.axera.reference(wb.example())
    >>> model.place, model.layers, model.logits("the cat").shape
    ('CPU reference', 6, (512,))
    """
    if (dtype := dtypes.get(dtype).name) not in ("float32", "bfloat16"):
        raise ArgumentError(f'dtype= takes "float32" or "bfloat16", not {dtype!r}.')
    context, chunk, memory = checked("context", context), checked("chunk", chunk), checked("memory", memory)
    if chunk > 1 and context > chunk * _MOST_GROUPS:
        raise ArgumentError(f"context can be at most {_MOST_GROUPS:,} chunks, but is {context:,} with chunk={chunk}.")
    if isinstance(store, Runtime):
        raise ArgumentError(
            "Compiled layers run only on an NPU: use device.load(folder). The CPU takes the Hugging Face model."
        )
    checkpoint = open_store(store).download().checkpoint
    if config is not None:
        checkpoint = replace(checkpoint, config=settings.flat_config(config))
    model = Architecture(quantised.unpacked(checkpoint))
    prompter = Prompter.find(checkpoint.folder, model.config, tokenizer)

    kind, threads = dtype_named(dtype), Threads(max(min(usable_cores(), _MOST_THREADS) - 1, 1))
    in_use = held([tensors for _, tensors in (*model.layers, model.post)], memory)
    weights = [LayerWeights(tensors, threads) for tensors in in_use]
    steps = [(1, context), *((chunk, history) for history in range(0, context if chunk > 1 else 0, chunk))]
    layers: list[Graph] = [
        _RecurrentGraph(f"layer {index}", recipe, weights[index], model.hidden, chunk, kind)
        if recipe.state_shapes
        else _LayerGraph(f"layer {index}", recipe, weights[index], model, width, steps, kind)
        for index, ((recipe, _), width) in enumerate(zip(model.layers, model.widths, strict=True))
    ]
    post = _PostGraph(model, weights[-1], kind)
    decoder = Decoder(layers, post, _token_inputs(model), model.windows, model.owners)
    weakref.finalize(decoder, threads.no_more)
    return LanguageModel(
        _CpuRunner(decoder), decoder.facts(), prompter, shown_name(checkpoint.name) or model.family.name, CPU
    )


def _floats(array: LazyArray, key: Any = ...) -> Array:
    return np.array(array.dtype.values(indexing.index(array, key)), np.float32)


def _rows(array: LazyArray) -> Rows:
    return lambda tokens: _floats(array, list(tokens))


def _token_inputs(model: Architecture) -> TokenInputs:
    embeddings = _rows(model.embeddings), model.embeddings.shape
    if not model.per_layer:
        return TokenInputs(*embeddings)
    table, projection, norm = model.per_layer.values()
    return PerLayerInputs(*embeddings, _rows(table), _floats(projection), _floats(norm), model.eps)


class _LayerGraph:
    """A NumPy layer with the shape groups that Pulsar2 would give it: one for each of `steps`, (rows, history)."""

    def __init__(
        self,
        name: str,
        recipe: Recipe,
        weights: Weights,
        model: Architecture,
        width: int,
        steps: Sequence[tuple[int, int]],
        dtype: np.dtype[Any],
    ) -> None:
        self.name, self._block, self._shares = name, Block(recipe, weights), recipe.shares_cache
        self.groups: list[Group] = []
        for rows, history in steps:
            sizes = {"input": model.hidden, "mask": history + rows, "per_layer_input": model.per_layer_size}
            inputs = {name: Port((1, rows, size), dtype) for name, size in sizes.items() if size}
            cached = history + rows * self._shares
            inputs["K_cache"] = inputs["V_cache"] = Port((1, cached, width) if cached else (1, 1, model.hidden), dtype)
            inputs["indices"] = Port((1, rows), np.dtype(np.uint32))
            sizes = {"K_cache_out": width, "V_cache_out": width, "output": model.hidden}
            self.groups.append(Group(inputs, {name: Port((1, rows, size), dtype) for name, size in sizes.items()}))

    def run(self, feed: Mapping[str, Array], group: int) -> dict[str, Array]:
        """Padding rows, and cache rows that no token sees, are left out of the arithmetic."""
        visible = feed["mask"][0] == 0
        count, (columns,) = np.count_nonzero(visible.any(axis=1)), visible.any(axis=0).nonzero()
        used = {name: array[:, :count] for name, array in feed.items()}
        used["mask"] = used["mask"].take(columns, axis=2)
        history = slice(columns[0], columns[0] + len(columns) - count)  # one run, before this step's own columns
        for name in ("K_cache", "V_cache"):
            used[name] = feed[name][:, columns if self._shares else history]
        with np.errstate(all="ignore"):  # NaN from a damaged weight is for `compare` to show
            results = self._block.layer(used)
            outputs = {name: np.zeros(*port) for name, port in self.groups[group].outputs.items()}
            for name, array in outputs.items():
                array[:, :count] = results[name]
        return outputs


class _RecurrentGraph:
    """A NumPy linear-attention layer, with a shape group for one token and one for a chunk."""

    def __init__(
        self, name: str, recipe: Recipe, weights: Weights, hidden: int, chunk: int, dtype: np.dtype[Any]
    ) -> None:
        self.name, self._block = name, Block(recipe, weights)
        past, memory = (Port(tuple(shape), dtype) for shape in recipe.state_shapes)
        self.groups: list[Group] = []
        for rows in sorted({1, chunk}):
            tokens = Port((1, rows, hidden), dtype)
            inputs = {"K_cache": past, "V_cache": memory, "input": tokens, "mask": Port((1, rows), dtype)}
            self.groups.append(Group(inputs, {"K_cache_out": past, "V_cache_out": memory, "output": tokens}))

    def run(self, feed: Mapping[str, Array], group: int) -> dict[str, Array]:
        count, port = np.count_nonzero(feed["mask"]), self.groups[group].outputs["output"]
        with np.errstate(all="ignore"):
            results = self._block.layer({**feed, "input": feed["input"][:, :count]})
            output = np.zeros(*port)
            output[:, :count] = results.pop("output")
            return {name: state.astype(port.dtype, copy=False) for name, state in results.items()} | {"output": output}


class _PostGraph:
    name = "post"

    def __init__(self, model: Architecture, weights: Weights, dtype: np.dtype[Any]) -> None:
        self._block, self._dtype = Block(model.post[0], weights), dtype
        hidden, logits = (Port((1, 1, size), dtype) for size in (model.hidden, model.vocabulary))
        self.groups = [Group({"input": hidden}, {"output": logits})]

    def run(self, feed: Mapping[str, Array], group: int) -> dict[str, Array]:
        with np.errstate(all="ignore"):
            return {"output": self._block.post(feed)["output"].astype(self._dtype, copy=False)}


class _CpuRunner:
    """Takes one step at a time, since a chat widget's thread and a cell may both want the model."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder: Decoder | None = decoder
        self._lock = threading.Lock()

    def stream(self, op: str, **arguments: Any) -> Generator[Event, None, None]:
        if self._decoder is None:
            raise ArgumentError("This model was closed. Make it again with wb.axera.reference(store).")
        events = getattr(self._decoder, op)(**arguments)
        while True:
            try:
                with self._lock:
                    event = next(events, None)
            except Refusal as error:
                raise refused(error.kind, str(error)) from None
            if event is None:
                return
            yield event

    def close(self) -> None:
        self._decoder = None
