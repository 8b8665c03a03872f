"""One decoder layer as the loop drives it: which shape group fits, its masks, and its cache."""

from typing import NamedTuple

import numpy as np

from .graphs import MASKED, Array, Graph, Group, Port, Refusal

CACHES = ("K_cache", "V_cache")
_INPUTS = {*CACHES, "indices", "input", "mask"}
OUTPUTS = {"K_cache_out", "V_cache_out", "output"}


class Misfit(Refusal):
    """A layer whose inputs and outputs do not follow the protocol."""

    def __init__(self, name: str, problem: str) -> None:
        advice = "wb.axera.open(folder).check() lists what is wrong with the folder."
        super().__init__("protocol", f"{name} {problem}. {advice}")
        self.problem = problem


class Slot(NamedTuple):
    """A shape group: it takes `rows` tokens at once, after at most `history` earlier ones."""

    rows: int
    history: int
    group: int


class Step:
    """`count` tokens from position `start`, padded to `rows`. Layers of the same kind share its arrays."""

    def __init__(self, start: int, count: int, rows: int) -> None:
        self.start, self.count, self.rows = start, count, rows
        self._made: dict[tuple[Port, int | None], Array] = {}

    def padded(self, values: Array, port: Port) -> Array:
        if self.count == self.rows:
            return values.astype(port.dtype, copy=False).reshape(port.shape)
        array = np.zeros(port.shape, port.dtype)
        array[0, : self.count] = values
        return array

    def indices(self, port: Port) -> Array:
        if (port, None) not in self._made:
            indices = self._made[port, None] = np.zeros(port.shape, port.dtype)
            indices[..., : self.count] = np.arange(self.start, self.start + self.count)  # mRoPE has three such rows
        return self._made[port, None]

    def mask(self, port: Port, window: int) -> Array:
        """Earlier tokens fill the first columns, and this step's own tokens the last `rows`."""
        if (port, window) not in self._made:
            mask = self._made[port, window] = np.full(port.shape, MASKED, port.dtype)
            own = port.shape[-1] - self.rows
            for row, columns in enumerate(mask.reshape(self.rows, -1)[: self.count]):
                first = max(self.start + row + 1 - window, 0) if window else 0
                columns[first : self.start] = 0
                columns[own + max(first - self.start, 0) : own + row + 1] = 0
        return self._made[port, window]


class Cache:
    """One layer's keys and values. Unused rows are zero, since a NaN would pass through any mask."""

    def __init__(self, rows: int, port: Port) -> None:
        self._data = np.zeros((2, 1, rows, port.shape[-1]), port.dtype)
        self._filled = 0
        self._lent: dict[int, tuple[Array, int, slice]] = {}

    def rewind(self, length: int) -> None:
        if length < self._filled:
            self._data[:, :, length : self._filled] = 0
            self._filled = length
            self._lent.clear()

    def store(self, step: Step, keys: Array, values: Array) -> None:
        self._filled = step.start + step.count
        self._data[0, :, step.start : self._filled] = keys[:, : step.count]
        self._data[1, :, step.start : self._filled] = values[:, : step.count]

    def history(self, rows: int) -> Array:
        return self._data[:, :, :rows]

    def lend(self, step: Step, rows: int) -> Array:
        """For a layer that shares this cache: the history, and this step's own tokens in the last rows."""
        if rows in self._lent:
            copy, known, own = self._lent[rows]
            if known == step.start:
                return copy
            copy[:, :, own] = 0
        else:
            self._lent.clear()  # another group's copy will not be needed again soon
            copy, known = np.zeros((2, 1, rows, self._data.shape[-1]), self._data.dtype), 0
        own = slice(rows - step.rows, rows - step.rows + step.count)
        copy[:, :, known : step.start] = self._data[:, :, known : step.start]
        copy[:, :, own] = self._data[:, :, step.start : step.start + step.count]
        self._lent[rows] = copy, step.start, own
        return copy


class Layer:
    """A layer's graph, checked against the protocol. `cache_owner` is any other layer whose cache it reads."""

    def __init__(
        self, graph: Graph, window: int, cache_owner: "Layer | None", hidden: int, per_layer_size: int
    ) -> None:
        self.graph, self._window, self._shares = graph, window, cache_owner is not None
        self.slots = sorted(self._slot(index, hidden, per_layer_size) for index in range(len(graph.groups)))
        if self.slots[0].rows != 1:
            raise Misfit(self.graph.name, "has no shape group for one token at a time")
        self.width: int = graph.groups[0].outputs["K_cache_out"].shape[-1] if cache_owner is None else cache_owner.width
        for slot in self.slots:
            self._check_caches(slot)
        longest = max(slot.history + slot.rows for slot in self.slots)
        self.cache: Cache = cache_owner.cache if cache_owner else Cache(longest, graph.groups[0].outputs["K_cache_out"])

    def _slot(self, index: int, hidden: int, per_layer_size: int) -> Slot:
        """Groups are told apart by their shapes: their numbers differ from build to build."""
        group: Group = self.graph.groups[index]
        wanted = _INPUTS | {"per_layer_input"} if per_layer_size else _INPUTS
        if set(group.inputs) != wanted or not set(group.outputs) >= OUTPUTS:
            raise Misfit(
                self.graph.name,
                f"takes {sorted(group.inputs)} and gives {sorted(group.outputs)}, but by the config a layer takes "
                f"{sorted(wanted)} and gives {sorted(OUTPUTS)}",
            )
        rows, columns = group.inputs["indices"].shape[-1], group.inputs["mask"].shape[-1]
        expected = {"input": hidden, "output": hidden, "mask": max(columns, rows), "per_layer_input": per_layer_size}
        for name, port in (group.inputs | group.outputs).items():
            if name in expected and port.shape != (1, rows, expected[name]):
                raise Misfit(
                    self.graph.name, f"has {name} {port.shape} in group {index}, not {(1, rows, expected[name])}"
                )
        return Slot(rows, columns - rows, index)

    def _check_caches(self, slot: Slot) -> None:
        if not slot.history and not self._shares:
            return  # a placeholder, of any shape
        # A sharing layer's rows in decoding are not documented, so both possible counts are taken.
        heights = {slot.history + slot.rows if self._shares else slot.history}
        if slot.rows == 1:
            heights.add(slot.history)
        for name in CACHES:
            shape = self.graph.groups[slot.group].inputs[name].shape
            if shape not in [(1, height, self.width) for height in heights]:
                expected = (1, max(heights), self.width)
                raise Misfit(
                    self.graph.name, f"has {name} {shape} in group {slot.group}, but the config calls for {expected}"
                )

    def capacity(self, rows: int) -> int:
        """The longest history after which `rows` tokens can be run at once."""
        return max((slot.history for slot in self.slots if slot.rows == rows), default=-1)

    def run(self, step: Step, hidden: Array, per_layer: Array | None) -> Array:
        """From the valid rows that enter the layer to those that leave it."""
        needed = step.start + (step.rows == 1)  # a decoded token must itself fit in the cache
        slot = next(slot for slot in self.slots if slot.rows == step.rows and slot.history >= needed)
        ports = self.graph.groups[slot.group].inputs
        feed = {
            "input": step.padded(hidden, ports["input"]),
            "indices": step.indices(ports["indices"]),
            "mask": step.mask(ports["mask"], self._window),
        }
        if per_layer is not None:
            feed["per_layer_input"] = step.padded(per_layer, ports["per_layer_input"])
        if self._shares:
            feed["K_cache"], feed["V_cache"] = self.cache.lend(step, ports["K_cache"].shape[1])
        elif slot.history:
            feed["K_cache"], feed["V_cache"] = self.cache.history(slot.history)
        else:
            feed |= {name: np.zeros(ports[name].shape, ports[name].dtype) for name in CACHES}
        results = self.graph.run(feed, slot.group)
        if not self._shares:
            self.cache.store(step, results["K_cache_out"], results["V_cache_out"])
        return results["output"][0, : step.count]
