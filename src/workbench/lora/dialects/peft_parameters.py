"""PEFT's `target_parameters`, which adapts a parameter where there is no linear layer: stacked experts and routers.

The file names only the module that owns the parameter. Each further parameter of that module is wrapped around the
one before, so the first has the most `.base_layer`s after its name. The experts' factors lie side by side in one pair.
"""

from collections.abc import Mapping
from typing import Any

from workbench.core import layout
from workbench.core.arrays import LazyArray
from workbench.lora.form import Update
from workbench.lora.targets import is_named, modules_setting
from workbench.models.experts import GATE_UP, STACKS

_INNER = ".base_layer"


def owner_of(wrapper: str) -> str:
    while wrapper.endswith(_INNER):
        wrapper = wrapper.removesuffix(_INNER)
    return wrapper


def find_parameters(modules: list[str], config: Mapping[str, Any]) -> dict[str, str | None]:
    """For each of the file's modules that wraps a parameter, that parameter's name, or None if it cannot be told."""
    targets = [str(target).rpartition(".") for target in modules_setting(config, "target_parameters") or ()]
    ordinary = modules_setting(config, "target_modules") or set()
    wrappers: dict[str, list[str]] = {}
    for module in sorted(modules, key=len, reverse=True):
        wrappers.setdefault(owner_of(module), []).append(module)
    found: dict[str, str | None] = {}
    for owner, innermost_first in wrappers.items():
        named = {name for path, _, name in targets if path and f".{owner}".endswith(f".{path}")}
        anywhere = {name for path, _, name in targets if not path}
        if owner.endswith(".experts"):
            names = [name for name in STACKS if name in named | anywhere]
            if GATE_UP in names:  # a config may list gate_proj and up_proj too, which then match nothing
                names = [name for name in names if name in (GATE_UP, STACKS[-1])]
        elif named or (anywhere.difference(STACKS) and not is_named(owner, ordinary)):
            names = list(named or anywhere.difference(STACKS))
            names = names if len(names) == 1 else []  # only the model's code has their order
        else:
            continue
        is_clear = len(names) == len(innermost_first)
        found |= zip(innermost_first, names, strict=True) if is_clear else dict.fromkeys(innermost_first)
    return found


def unpacked_experts(update: Update, rank: int) -> tuple[LazyArray, LazyArray]:
    """A as (experts, r, in) and B as (experts, out, r). In the file, A goes expert by expert and B rank by rank."""
    a = layout.reshape(update.a, (-1, rank, update.a.shape[1]))
    return a, layout.transpose(layout.reshape(update.b, (update.b.shape[0], rank, -1)), (2, 0, 1))


def packed_experts(update: Update) -> tuple[LazyArray, LazyArray]:
    """The inverse of `unpacked_experts`."""
    b = layout.transpose(update.b, (1, 2, 0))
    return layout.reshape(update.a, (-1, update.a.shape[2])), layout.reshape(b, (b.shape[0], -1))


def wrapper_names(updates: Mapping[str, Update]) -> dict[str, str]:
    """What the file calls each update that is to a parameter."""
    names = {}
    for module, update in updates.items():
        if update.parameter:
            owner = update.tensor_name(module).rpartition(".")[0]
            later = STACKS[STACKS.index(update.parameter) + 1 :] if update.is_peft_stack else ()
            names[module] = owner + _INNER * sum(f"{owner}.{name}" in updates for name in later)
    return names
