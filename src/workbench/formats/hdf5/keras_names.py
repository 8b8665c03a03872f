"""From the paths in a Keras weights file to the names that Keras shows: `dense/kernel`."""

import re
from collections import Counter
from collections.abc import Mapping

from workbench.core import limits
from workbench.core.arrays import LazyArray

# Keras 3 numbers a layer's variables, trainable ones first. A group is named after the layer's class, or after the
# attribute that holds it. These are the names for each count of variables; None where two layouts have that count.
_VARIABLES: dict[str, tuple[tuple[str | None, ...], ...]] = {
    r"(\w+_)?dense|(depthwise_)?conv[123]d(_transpose)?": (("kernel",), ("kernel", "bias")),
    r"separable_conv[12]d": (
        ("depthwise_kernel", "pointwise_kernel"),
        ("depthwise_kernel", "pointwise_kernel", "bias"),
    ),
    r"embedding": (("embeddings",),),
    r"batch_normalization": (
        ("moving_mean", "moving_variance"),
        (None, "moving_mean", "moving_variance"),
        ("gamma", "beta", "moving_mean", "moving_variance"),
    ),
    r"(layer|group)_normalization": (("gamma", "beta"),),
    r"cell": (("kernel", "recurrent_kernel"), ("kernel", "recurrent_kernel", "bias")),
    r"p_re_lu": (("alpha",),),
}
_WORD_START = re.compile(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])")


def of_keras_2(paths: list[str]) -> list[str]:
    """A path is `model_weights/<layer>/<variable>:0`, and the variable's name mostly repeats the layer's."""
    return _where_unique(paths, [_keras_2_name(path) for path in paths])


def _keras_2_name(path: str) -> str:
    path = path.removesuffix(":0")
    if path.startswith("optimizer_weights/"):
        return "optimizer/" + path.removeprefix("optimizer_weights/")
    parts = path.removeprefix("model_weights/").removeprefix("top_level_model_weights/").split("/")
    for count in range(len(parts) // 2, 0, -1):  # a layer's own name may hold slashes
        layer, variable = "/".join(parts[:count]), "/".join(parts[count:])
        if (start := f"/{variable}".find(f"/{layer}/")) >= 0:
            return variable[start:]  # what comes before is the model's name
    return "/".join(parts)


def layers_in_attributes(attributes: Mapping[str, object]) -> dict[str, str]:
    """Each layer's name by the path of its group, as newer files record it."""
    named = ((key.removesuffix("/vars/name"), name) for key, name in attributes.items() if key.endswith("/vars/name"))
    return {path: name for path, name in named if isinstance(name, str)}


def layers_in_config(model: object, prefix: str = "") -> dict[str, str]:
    """The same from a model's config. A group is named after the layer's class: dense, dense_1, and so on."""
    names: dict[str, str] = {}
    counts = Counter[str]()
    match model:
        case {"config": {"layers": list(layers)}} if len(prefix) < limits.NESTED_NAME // 4:
            for layer in layers:
                match layer:
                    case {"class_name": str(class_name), "config": {"name": str(name)}}:
                        kind = _WORD_START.sub("_", re.sub(r"\W", "", class_name)).lower()
                        path = f"{prefix}layers/{kind}_{counts[kind]}" if counts[kind] else f"{prefix}layers/{kind}"
                        counts[kind] += 1
                        names |= {path: name, **layers_in_config(layer, f"{path}/")}
    return names


def of_keras_3(arrays: Mapping[str, LazyArray], layers: Mapping[str, str], is_whole: bool) -> list[str]:
    """A path is `layers/<class>/vars/<number>`. `layers` gives the names of the layers.

    A variable's name follows from how many its layer has, so where some may be lost, all keep their numbers.
    """
    slashed = {path.replace("\\", "/"): array for path, array in arrays.items()}  # early versions on Windows
    if len(slashed) < len(arrays):
        return list(arrays)
    counts = Counter(path.rpartition("/")[0] for path in slashed)
    names = []
    for path in slashed:
        owner, _, number = path.rpartition("/vars/")
        if not owner or not number.isdecimal():
            names.append(path)
            continue
        variables = [slashed.get(f"{owner}/vars/{place}") for place in range(min(counts[f"{owner}/vars"], 5))]
        layout = _variable_names(owner.rpartition("/")[2], variables) if is_whole else ()
        known = dict(zip("0123", layout, strict=False))
        names.append(f"{_layer_path(owner, layers)}/{known.get(number) or f'vars/{number}'}")
    return _where_unique(list(arrays), names)


def _variable_names(group: str, variables: list[LazyArray | None]) -> tuple[str | None, ...]:
    """Empty for a layer that is not known, and for a quantised one, which keeps scales among its variables."""
    ranks = [len(array.shape) for array in variables if array and array.dtype.is_floating and array.dtype.bits > 8]
    kind = re.sub(r"_\d+$", "", group)
    layouts = next((layouts for pattern, layouts in _VARIABLES.items() if re.fullmatch(pattern, kind)), ())
    for names in layouts:
        if len(names) == len(variables) == len(ranks):
            fits = all(rank > 1 for name, rank in zip(names, ranks, strict=True) if name and name.endswith("kernel"))
            return names if fits else ()
    return ()


def _layer_path(owner: str, layers: Mapping[str, str]) -> str:
    parts = owner.replace("_layer_checkpoint_dependencies", "layers").split("/")  # the list's earlier name
    shown: list[str] = []
    for end, part in enumerate(parts, 1):
        if shown[-1:] == ["layers"] and (name := layers.get("/".join(parts[:end]))):
            shown[-1] = name
        else:
            shown.append(part)
    return "/".join(shown)


def _where_unique(paths: list[str], names: list[str]) -> list[str]:
    counts = Counter(names)
    return [name if counts[name] == 1 else path for path, name in zip(paths, names, strict=True)]
