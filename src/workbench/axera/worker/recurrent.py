"""Linear-attention layers, as in Qwen3.5. In place of a KV cache, each has a state that every step replaces."""

from collections.abc import Sequence
from math import prod

import numpy as np

from .graphs import Array, Graph, Group, Refusal
from .layers import CACHES, OUTPUTS, Misfit, Slot, Step

State = tuple[Array, ...] | None  # what K_cache and V_cache are fed; None before the first token

_NEEDED = {*CACHES, "input"}
_OPTIONAL = {"indices", "mask"}  # some decode-only builds have neither
_ANY_HISTORY = 2**31 - 1
# A snapshot takes tens of megabytes, and a board has about 2 GB. A chat's next prompt differs from the last one only
# near its end, so it finds one of the last two.
_KEPT_SNAPSHOTS = 2


def _carries_state(group: Group) -> bool:
    """Whether the group takes in what it gives out. One that only starts a prompt may take placeholders."""
    pairs = [(group.inputs.get(name), group.outputs.get(f"{name}_out")) for name in CACHES]
    return all(taken and given and prod(taken.shape) == prod(given.shape) for taken, given in pairs)


def _rows(group: Group) -> int:
    return prod(group.inputs["input"].shape[:-1]) if "input" in group.inputs else 0


def is_recurrent(graph: Graph) -> bool:
    """For one token, a layer with a KV cache takes many rows and gives one."""
    decode_groups = [group for group in graph.groups if _rows(group) == 1]
    return bool(decode_groups) and all(map(_carries_state, decode_groups))


class RecurrentLayer:
    """A layer's graph, checked against the protocol. The state is opaque: its shapes and dtypes are the compiler's."""

    def __init__(self, graph: Graph, hidden: int) -> None:
        self.graph = graph
        self.state: State = None
        for index in range(len(graph.groups)):
            self._check(index, hidden)
        prefill = [index for index, group in enumerate(graph.groups) if _rows(group) > 1]
        # As in AXERA's runtime, the first of several prefill groups only starts a prompt, whatever it takes.
        starters = [index for index in prefill if not _carries_state(graph.groups[index])]
        if not starters and len(prefill) > 1:
            starters = prefill[:1]
        self.slots = sorted(
            Slot(_rows(group), 0 if index in starters else _ANY_HISTORY, index)
            for index, group in enumerate(graph.groups)
        )

    def _check(self, index: int, hidden: int) -> None:
        name, group = self.graph.name, self.graph.groups[index]
        if set(group.inputs) - _OPTIONAL != _NEEDED or not set(group.outputs) >= OUTPUTS:
            raise Misfit(
                name,
                f"takes {sorted(group.inputs)} and gives {sorted(group.outputs)}, but a linear-attention layer takes "
                f"{sorted(_NEEDED | _OPTIONAL)} and gives {sorted(OUTPUTS)}",
            )
        rows, ports = _rows(group), group.inputs | group.outputs
        for port in ("input", "output"):
            if ports[port].shape != (1, rows, hidden):
                raise Misfit(name, f"has {port} {ports[port].shape} in group {index}, not {(1, rows, hidden)}")
        if "indices" in ports and ports["indices"].shape[-1] != rows:
            raise Misfit(name, f"has indices {ports['indices'].shape} in group {index}, for {rows} tokens")
        if rows > 1 and ("mask" not in ports or prod(ports["mask"].shape) < rows):
            raise Misfit(name, f"has no mask for the {rows} tokens of group {index}, so padding would enter its state")
        decode = next(each for each in self.graph.groups if _rows(each) == 1)
        for cache in CACHES:
            state, passed = decode.inputs[cache], [f"{cache}_out"]
            if _carries_state(group):
                passed.append(cache)
            for port in passed:
                shape, dtype = ports[port]
                if prod(shape) != prod(state.shape) or dtype != state.dtype:
                    problem = f"has {port} {shape} in group {index}, of another size or dtype than its state"
                    raise Misfit(name, f"{problem} {state.shape}")

    def capacity(self, rows: int) -> int:
        """The longest history after which `rows` tokens can be run at once."""
        return max((slot.history for slot in self.slots if slot.rows == rows), default=-1)

    def run(self, step: Step, hidden: Array, per_layer: Array | None) -> Array:
        """From the valid rows that enter the layer to those that leave it."""
        slot = next(slot for slot in self.slots if slot.rows == step.rows and slot.history >= step.start)
        ports = self.graph.groups[slot.group].inputs
        feed = {"input": step.padded(hidden, ports["input"])}
        if "indices" in ports:
            feed["indices"] = step.indices(ports["indices"])
        if "mask" in ports:  # unlike an attention mask, 1 for a token and 0 for padding
            feed["mask"] = np.ones(*ports["mask"])
            if step.rows > 1:
                feed["mask"].reshape(-1)[step.count :] = 0
        for place, name in enumerate(CACHES):
            feed[name] = np.zeros(*ports[name]) if self.state is None else self.state[place].reshape(ports[name].shape)
        results = self.graph.run(feed, slot.group)
        self.state = tuple(results[f"{name}_out"] for name in CACHES)
        return results["output"][0, : step.count]


class Snapshots:
    """The recurrent layers' states at a few positions. A state cannot be cut back, so a run resumes only at these.

    No state is changed in place, so a snapshot needs no copy, and a step that is interrupted cannot spoil one.
    """

    def __init__(self, layers: Sequence[RecurrentLayer]) -> None:
        self._layers = layers
        self._saved: dict[int, list[State]] = {}

    def save(self, position: int) -> None:
        self._saved[position] = [layer.state for layer in self._layers]
        for old in sorted(self._saved)[:-_KEPT_SNAPSHOTS]:
            del self._saved[old]

    def latest(self, limit: int) -> int:
        """The last position, up to `limit`, at which a run can resume."""
        if not self._layers:
            return limit
        return max((position for position in self._saved if position <= limit), default=0)

    def restore(self, position: int) -> None:
        if self.latest(position) != position:
            raise Refusal("argument", "This model was given another prompt before it finished this one.")
        self._saved = {kept: states for kept, states in self._saved.items() if kept <= position}
        for place, layer in enumerate(self._layers):
            layer.state = self._saved[position][place] if position else None
