"""A user's arrays, checked against a model and put in the form that it takes."""

from collections.abc import Mapping

import numpy as np

from .graphs import Array, Graph, Port, Refusal


def group_for(graph: Graph, inputs: Mapping[str, Array], group: int | None) -> int:
    """The group that was named, or else the first whose shapes are those of the inputs."""
    if group is not None:
        if not 0 <= group < len(graph.groups):
            raise Refusal("argument", f"{graph.name} has shape groups 0 to {len(graph.groups) - 1}, and no {group}.")
        return group
    matches = [
        sum(name in inputs and inputs[name].shape == port.shape for name, port in each.inputs.items())
        for each in graph.groups
    ]
    return matches.index(max(matches))


def checked(graph: Graph, inputs: Mapping[str, Array], group: int) -> dict[str, Array]:
    ports = graph.groups[group].inputs
    where = graph.name + (f" (shape group {group})" if len(graph.groups) > 1 else "")
    problems = [f"{name!r} is missing" for name in ports if name not in inputs]
    problems += [f"{name!r} is not one of them" for name in inputs if name not in ports]
    problems += [
        f"{name!r} has shape {inputs[name].shape}"
        for name, port in ports.items()
        if name in inputs and inputs[name].shape != port.shape
    ]
    if problems:
        taken = ", ".join(f"{name!r} {port.dtype.name} {port.shape}" for name, port in ports.items())
        raise Refusal("argument", f"{where} takes {taken}, but {', and '.join(problems)}.")
    return {name: _converted(inputs[name], port, f"Input {name!r} of {where}") for name, port in ports.items()}


def _converted(array: Array, port: Port, what: str) -> Array:
    """Floats may be rounded to the model's float type. Nothing else may change a value."""
    if array.dtype == port.dtype:
        return array
    if port.dtype.name == "bfloat16" and array.dtype.name in ("uint16", "int16"):
        raise Refusal(
            "argument",
            f"{what} is {array.dtype.name}, but should be bfloat16. If it holds bit patterns, pass "
            ".view(ml_dtypes.bfloat16); if it holds numbers, .astype(float).",
        )
    with np.errstate(all="ignore"):
        wide = array.astype(np.float64)
        result = wide.astype(port.dtype)
        back = result.astype(np.float64)
    lost = back != wide if port.dtype.kind in "iu" else np.isfinite(wide) & ~np.isfinite(back)
    if lost.any():
        raise Refusal(
            "argument",
            f"{what} should be {port.dtype.name}, which cannot hold its {array.dtype.name} value "
            f"{wide[lost].flat[0]:g}. Scale or round the array first.",
        )
    return result
