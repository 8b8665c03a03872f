"""Names for the variables of an object-based checkpoint, as TensorFlow 2 writes it.

A key there is the path of attributes that leads to the variable. Keras's paths only count, as in
`layer_with_weights-0/kernel`, so those give way to the variable's own name, which the object graph records.
"""

import re
from collections import Counter
from collections.abc import Mapping

from workbench.formats.protobuf import Span
from workbench.models.parts import OPTIMISER

GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
_VALUE, _SLOT = "/.ATTRIBUTES/VARIABLE_VALUE", "/.OPTIMIZER_SLOT/"
_COUNTING = re.compile(r"(?<![^/])(layer(_with_weights)?-\d+|(\w*variables|_operations|_layers)/\d+)(?![^/])")
_NODES, _NODE_ATTRIBUTES, _FULL_NAME, _CHECKPOINT_KEY = 1, 2, 2, 3


def variable_names(graph: Span) -> dict[str, str]:
    """Each variable's own name, by its key."""
    tensors = (tensor.fields() for node in graph.messages(_NODES) for tensor in node.messages(_NODE_ATTRIBUTES))
    return {tensor.text(_CHECKPOINT_KEY): tensor.text(_FULL_NAME) for tensor in tensors}


def shown_names(keys: list[str], own_names: Mapping[str, str]) -> list[str]:
    paths = [key.removesuffix(_VALUE) for key in keys]
    proposed = {}
    counters = (path for path in paths if path.endswith("/_iterations"))  # an optimiser's, whatever it was called
    optimisers = {f"{path.rpartition('/')[0]}/_variables" for path in counters}
    for key, path in zip(keys, paths, strict=True):
        name = own_names.get(key, "")
        is_metric = "keras_api/metrics/" in path
        if _SLOT not in path and _COUNTING.search(path) and "/" in name and not is_metric:
            is_state = OPTIMISER.search(path) or path.rpartition("/")[0] in optimisers
            proposed[path] = f"optimizer/{name}" if is_state and not OPTIMISER.search(name) else name
    counts = Counter(proposed.get(path, path) for path in paths)
    names = {path: name for path, name in proposed.items() if counts[name] == 1}

    def shown(path: str) -> str:
        variable, is_slot, slot = path.partition(_SLOT)
        variable = names.get(variable, variable)
        if not is_slot:
            return variable
        optimiser, _, slot = slot.rpartition("/")
        return f"{optimiser if OPTIMISER.search(optimiser) else f'optimizer/{optimiser}'}/{variable}/{slot}"

    return list(map(shown, paths))
