"""kohya's files for diffusion models: `lora_down`, `lora_up` and a scalar `alpha`, under flattened names."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from workbench.core.arrays import readable
from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import FormatError
from workbench.core.sources import reading
from workbench.core.text import shape_text
from workbench.lora import form
from workbench.lora.form import Lora, Parts, Update

_NAME = re.compile(r"(.+)\.(?:lora_(down|up)\.weight|alpha)")
_FLAT = re.compile(r"lora_(unet|te[123]?)_(?:text_model_)?([^.]+)")
# Where each network lies in a diffusers pipeline or a single-file checkpoint. Alone, it has no prefix.
_TEXT_ENCODER = r"text_encoder\.|cond_stage_model\.transformer\.|conditioner\.embedders\.0\.transformer\."
_NETWORK_PREFIXES = {
    "unet": r"unet\.|transformer\.|(model\.)?diffusion_model\.",
    "te": _TEXT_ENCODER,
    "te1": _TEXT_ENCODER,
    "te2": r"text_encoder_2\.",
    "te3": r"text_encoder_3\.",
}
ROLES = {"down": "a", "up": "b", None: "alpha"}


def parse(name: str) -> tuple[str, str] | None:
    found = _NAME.fullmatch(name)
    return found and (found[1], ROLES[found[2]])


def read(checkpoint: Checkpoint, config: Mapping[str, Any], needs_scale: bool) -> Lora:
    modules, others = form.gather(checkpoint, parse)
    with reading():
        updates = {module: update_of(module, parts) for module, parts in modules.items()}
    base = checkpoint.metadata.get("ss_sd_model_name") or checkpoint.metadata.get("ss_base_model_version") or ""
    return Lora(checkpoint, "kohya", updates, base_name=str(base), obstacles=form.unknown_tensors_obstacle(others))


def update_of(module: str, parts: Parts) -> Update:
    """An alpha that is absent or 0 stands for the rank."""
    update = Update(parts["a"], parts["b"], 1.0, form.kind_by_shape(parts["a"]), parts.get("magnitude"))
    update = form.checked(module, replace(update, bias=parts.get("bias")))
    if "alpha" not in parts:
        return update
    if parts["alpha"].size != 1:
        raise FormatError(f"{module!r:.300} has an alpha of shape {shape_text(parts['alpha'].shape)}, not one number.")
    alpha = form.stated_number(readable(f"{module}.alpha", parts["alpha"]).values().item(), "alpha", repr(module))
    return replace(update, scale=alpha / update.rank if alpha else 1.0)


def unflatten(modules: Iterable[str], weights: Iterable[str]) -> dict[str, str]:
    """The base's weight for each flat name that has exactly one. Only the base can say which `_` was a dot."""
    names = [name for name in weights if name.endswith(".weight")]
    by_network: dict[str, dict[str, list[str]]] = {}
    weight_of = {}
    for module in modules:
        if match := _FLAT.fullmatch(module):
            network, flat_name = match.groups()
            if network not in by_network:
                by_network[network] = _by_flat_name(names, network)
            if len(candidates := by_network[network].get(flat_name, [])) == 1:
                weight_of[module] = candidates[0]
    return weight_of


def _by_flat_name(weights: Iterable[str], network: str) -> dict[str, list[str]]:
    """The weights under the names that kohya would give them, as part of this network."""
    prefix = re.compile(rf"^({_NETWORK_PREFIXES[network]})?(text_model\.)?")
    groups: dict[str, list[str]] = {}
    for name in weights:
        flat_name = prefix.sub("", name).removesuffix(".weight").replace(".", "_")
        groups.setdefault(flat_name, []).append(name)
    return groups
