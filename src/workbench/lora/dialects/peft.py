"""PEFT: `adapter_model.safetensors` with `adapter_config.json`, or the state dict of a wrapped model."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from statistics import mode
from typing import Any

from workbench.core import layout
from workbench.core.arrays import LazyArray
from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import FormatError
from workbench.core.text import some
from workbench.lora import form
from workbench.lora.dialects import peft_parameters, peft_tokens
from workbench.lora.dialects.exporting import Export, left_behind, public_base_name, refuse, without_rounding_error
from workbench.lora.form import CONFIG, Lora, Update
from workbench.lora.targets import require_peft_targets
from workbench.models.experts import STACKS
from workbench.models.roles import Role, role_of

WEIGHTS, OLD_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
_PREFIX = "base_model.model."
# A state dict has the adapter's own name, such as "default", after each role.
_NAME = re.compile(
    r"(?P<module>.+)\.lora_(?P<role>[AB]|embedding_[AB]|magnitude_vector)(\.(?!weight$|bias$)[^.]+)?"
    r"(\.(?P<leaf>weight|bias))?"
)
_SAVED_COPY = re.compile(r"\.modules_to_save(\.[^.]+)?(?=\.)")  # with bias="all", a bias has no adapter name
_FOREIGN = re.compile(r"(?<![^.])(lora_|trainable_tokens_|token_adapter)")
_UNSUPPORTED = (
    *("layer_replication", "use_qalora", "alora_invocation_tokens"),
    *("use_bdlora", "arrow_config", "kasa_config"),
)
# These take their first update out of the base weights, so B·A is not the difference from the published model.
_CHANGES_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
# The settings that a save carries over. Others may hold paths and training arguments, and loading needs none.
_CARRIED = ("task_type", "auto_mapping", "revision", "bias", "use_rslora", "lora_dropout", "ensure_weight_tying")


def parse(name: str) -> tuple[str, str] | None:
    if not (found := _NAME.fullmatch(name)):
        return None
    role = found["role"].removeprefix("embedding_").removesuffix("_vector").lower()
    return found["module"].removeprefix(_PREFIX), "bias" if found["leaf"] == "bias" else role


def read(checkpoint: Checkpoint, config: Mapping[str, Any], needs_scale: bool) -> Lora:
    if config.get("peft_type", "LORA") != "LORA":
        raise FormatError(f"{checkpoint.name} is a {config['peft_type']!r:.60} adapter, and only LORA is read.")
    config = config if "r" in config or "peft_type" in config else {}
    modules, others = form.gather(checkpoint, parse)
    embeddings = {
        place[0] for name in checkpoint.listing.names if ".lora_embedding_" in name and (place := parse(name))
    }
    parameters = peft_parameters.find_parameters(list(modules), config)
    updates, unclear = {}, []
    for module, parts in modules.items():
        kind = "embedding" if module in embeddings else form.kind_by_shape(parts["a"])
        update = Update(parts["a"], parts["b"], None, kind, parts.get("magnitude"), bias=parts.get("bias"))
        update = form.checked(module, update)
        if config.get("use_dora") and update.magnitude is None:
            raise FormatError(f"{module!r:.300} has no magnitudes, though {CONFIG} sets use_dora. Save it again.")
        name = module
        if parameter := parameters.get(module):
            name, update = _as_parameter(module, parameter, update, config)
        if module in parameters and not update.parameter:
            unclear.append(module)
        elif config and needs_scale:
            update = replace(update, scale=scale_of(name, update, config))
        updates[name] = update
    if needs_scale:
        require_peft_targets({name: updates[name] for name in modules if name not in parameters}, config)
    token_rows, others = peft_tokens.take_token_rows(
        {name.removeprefix(_PREFIX): array for name, array in others.items()}, config
    )
    foreign = [name for name in others if _FOREIGN.search(name)]
    whole, notes = _whole({name: array for name, array in others.items() if not _FOREIGN.search(name)}, updates, config)
    return Lora(
        checkpoint,
        "peft",
        updates,
        whole,
        config,
        token_rows,
        base_name=str(config.get("base_model_name_or_path") or ""),
        fan_in_fan_out=bool(config.get("fan_in_fan_out")),
        adapts_tied_head=bool(config.get("ensure_weight_tying")),
        why_no_scale=f"PEFT records it in {CONFIG}, as lora_alpha / r, and there is none beside these weights.",
        obstacles=(*_obstacles(config, unclear), *form.unknown_tensors_obstacle(foreign)),
        notes=notes,
    )


def _as_parameter(wrapper: str, parameter: str, update: Update, config: Mapping[str, Any]) -> tuple[str, Update]:
    """An update from `target_parameters`, with its name. A stack of unknown layout is left as it is."""
    owner = peft_parameters.owner_of(wrapper)
    name = f"{owner}.{parameter}"
    rank = int(form.stated_number(_setting(name, config, "rank_pattern", "r"), "the rank", CONFIG))
    if rank > 0 and update.rank % rank == 0:
        if parameter in STACKS:
            a, b = peft_parameters.unpacked_experts(update, rank)
            return name, Update(a, b, None, "experts", parameter=parameter)
        if update.rank != rank:
            return wrapper, update
    return name.removesuffix(".weight"), replace(update, parameter=parameter)


def scale_of(module: str, update: Update, config: Mapping[str, Any]) -> float:
    key = update.tensor_name(module) if update.parameter else module
    form.require_rank(module, update, _setting(key, config, "rank_pattern", "r"))
    alpha = form.stated_number(_setting(key, config, "alpha_pattern", "lora_alpha"), "lora_alpha", CONFIG)
    return alpha / _divisor(update, config)


def _divisor(update: Update, config: Mapping[str, Any]) -> float:
    return math.sqrt(update.rank) if config.get("use_rslora") else update.rank


@lru_cache(maxsize=1 << 16)  # a config may have one for each module, which is more than `re` keeps
def _pattern(key: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({key})$")


def _setting(module: str, config: Mapping[str, Any], patterns: str, default: str) -> Any:
    try:
        matches = (value for key, value in (config.get(patterns) or {}).items() if _pattern(key).match(module))
        return next(matches, config.get(default, 8))  # PEFT's default for both
    except (re.error, AttributeError) as error:
        raise FormatError(f"{patterns} in {CONFIG} should map regular expressions to numbers: {error}.") from None


def _obstacles(config: Mapping[str, Any], unclear: list[str]) -> list[str]:
    found = []
    if unclear:
        found.append(
            f"It adapts parameters of {some(unclear, 2)}, and target_parameters in {CONFIG} does not show which, or "
            "how they lie. With its own config, experts' gate_up_proj and down_proj are known. Or use PEFT itself."
        )
    if settings := [key for key in _UNSUPPORTED if config.get(key)]:
        found.append(f"Its config sets {some(settings)}, so its effect is not that of s·B·A. Use PEFT itself.")
    if (start := str(config.get("init_lora_weights")).lower()).startswith(_CHANGES_BASE):
        found.append(
            f"It was started with {start!r:.40}, which changes the base weights too. Have PEFT save it as a plain "
            "LoRA, with path_initial_model_for_weight_conversion, or merge it there."
        )
    return found


def _whole(
    named: Mapping[str, LazyArray], updates: Mapping[str, Update], config: Mapping[str, Any]
) -> tuple[dict[str, LazyArray], tuple[str, ...]]:
    """The tensors that were trained whole, under the names that PEFT saves them by, less its prefix."""
    notes = []
    # An adapter's own file has no frozen weight but those of the embedding and the output head.
    frozen = {name.removesuffix(".base_layer.weight") for name in named if name.endswith(".base_layer.weight")}
    has_frozen_stack = any(name.replace(".base_layer", "") in updates for name in named)
    if has_frozen_stack or any(
        module in updates and role_of(module) is not Role.HEAD and updates[module].kind != "embedding"
        for module in frozen
    ):
        biases = config.get("bias") != "none"
        trained = {name for name in named if _SAVED_COPY.search(name) or (biases and name.endswith(".bias"))}
        notes.append(
            f"The source is a whole model. {len(named) - len(trained):,} frozen tensors are not the adapter's."
        )
        named = {name: array for name, array in named.items() if name in trained}
    kept = {_SAVED_COPY.sub("", name): array for name, array in named.items() if ".original_module." not in name}
    return kept, tuple(notes)


def export(lora: Lora) -> Export:
    """`lora` has Hugging Face's names and row order."""
    updates = lora.updates
    stacks = [name for name, each in updates.items() if each.kind == "experts" and not each.parameter]
    refuse("PEFT", "another program's updates for stacked experts", stacks)
    refuse("PEFT", "DoRA by token", [name for name, each in updates.items() if each.magnitude and each.magnitude_axis])
    uses_dora = any(each.magnitude for each in updates.values())
    refuse(
        "PEFT", "plain LoRA beside DoRA", [name for name, each in updates.items() if uses_dora and not each.magnitude]
    )

    tensors: dict[str, LazyArray] = {}
    wrappers = peft_parameters.wrapper_names(updates)
    for module, update in updates.items():
        a, b = peft_parameters.packed_experts(update) if update.is_peft_stack else (update.a, update.b)
        roles = "embedding_{}" if update.kind == "embedding" else "{}.weight"
        named = {roles.format("A"): a, roles.format("B"): b, "B.bias": update.bias}
        if update.magnitude:
            kernel = [1] * (len(update.shape) - 2)
            named["magnitude_vector"] = layout.reshape(update.magnitude, (1, -1, *kernel) if kernel else (-1,))
        tensors |= {
            f"{_PREFIX}{wrappers.get(module, module)}.lora_{role}": array for role, array in named.items() if array
        }
    for name, array in lora.whole.items():
        module = name.partition(".base_layer.")[0]
        wrapped = module + peft_tokens.WRAPPER if module in lora.token_rows else module
        tensors[_PREFIX + wrapped + name.removeprefix(module)] = array
    tensors |= {_PREFIX + module + peft_tokens.SUFFIX: rows.values for module, rows in lora.token_rows.items()}
    return _with_config(lora, tensors)


def _with_config(lora: Lora, tensors: Mapping[str, LazyArray]) -> Export:
    stated = lora.config if lora.dialect == "peft" else {}
    # PEFT matches its patterns against a parameter's whole name.
    updates = {each.tensor_name(name) if each.parameter else name: each for name, each in lora.updates.items()}
    ranks = {name: each.rank for name, each in updates.items()}
    alphas = {
        name: without_rounding_error((each.scale or 0) * _divisor(each, stated)) for name, each in updates.items()
    }
    rank, alpha = mode(ranks.values()), mode(alphas.values())
    copies = {name.rpartition(".")[0] for name in lora.whole if ".base_layer." not in name and name.endswith(".weight")}
    config = {
        "peft_type": "LORA",
        "task_type": None,
        "base_model_name_or_path": public_base_name(lora),
        "inference_mode": True,
        "bias": "none",
        "modules_to_save": sorted(copies) or None,
        **{key: stated[key] for key in _CARRIED if key in stated},
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": [name for name, each in updates.items() if not each.parameter],
        "rank_pattern": {f"^{re.escape(name)}": own for name, own in ranks.items() if own != rank},
        "alpha_pattern": {f"^{re.escape(name)}": own for name, own in alphas.items() if own != alpha},
        "fan_in_fan_out": lora.fan_in_fan_out,
        "use_dora": any(each.magnitude for each in updates.values()),
    }
    if "modules_to_save" in stated:  # PEFT looks for each one's tensors, which `select` may have left out
        listed = stated["modules_to_save"] or ()
        config["modules_to_save"] = [key for key in listed if any(str(key) in name for name in lora.whole)] or None
    if parameters := [name for name, each in updates.items() if each.parameter]:
        config |= {"target_parameters": parameters, "peft_version": stated.get("peft_version")}
    if lora.token_rows:
        config[peft_tokens.SETTING] = {module: list(rows.ids) for module, rows in lora.token_rows.items()}
    if any(each.bias for each in updates.values()):
        config["lora_bias"] = True
    return Export(tensors, {"format": "pt"}, config, WEIGHTS, left_behind(lora, config))
