"""Where a config contradicts the tensors beside it, going by names and shapes alone.

A false alarm would refuse a sound model, so each rule keeps to the models for which it is known to hold.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from workbench.core.checkpoint import Checkpoint
from workbench.core.text import plural, some
from workbench.core.tiles import Shape
from workbench.models import ends, hints, roles
from workbench.models.config import EXPERTS_KEYS, QUANTISATION_KEYS, stated_size, stated_tie, text_part
from workbench.models.description import describe
from workbench.models.families import family_of
from workbench.models.parts import ADAPTER, DERIVED_BUFFER
from workbench.models.roles import Role, role_of
from workbench.models.sizes import REGULAR_TYPES, Size, stated_sizes
from workbench.models.stacks import Depth, Stack, find_stacks, main_stacks, settings_in, stated_depths

# In other formats, names and layouts are another framework's.
_DESCRIBED_FORMATS = frozenset({"safetensors", "pytorch", "torch module", "memory", "npz", "gguf"})
_FORMATS_WITH_GRAPH = ("onnx", "tflite", "torch module")  # they hold the model itself, so no tensor can be left out
_GENERATES_TEXT = re.compile(r"(ForCausalLM|LMHeadModel)$")
_CLASSIFIES = re.compile(r"For(Sequence|Token|Image)Classification$")
_TASK_HEADS = ("classifier", "score")
_USUAL_STACK = re.compile(r"(\w+\.)*(layers?|h|blocks?|blk)\.")
_LAYER_NUMBER = re.compile(r"(?<=\.)(\d+|\*)(?=\.)")
_ROUTED_MLP = re.compile(r"\.(mlp|block_sparse_moe)\.")
_NUMBERED_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.")
_ROW_FOR_EACH_EXPERT = re.compile(r"\.(mlp|block_sparse_moe)\.(gate\.weight|experts\.(gate_up|down)_proj)$")
_TOKENS = "tokenizer.ggml.tokens"
_PART = "These tensors are a part of the model, such as one shard or a partial save."
# Model types whose count of layers is not that of their numbered blocks, and those whose token table has extra rows.
_COUNTS_OTHERWISE = ("albert", "dory", "efficientnet", "oneformer")
_SIZES_OTHERWISE = ("cpmant", "mllama", "mllama_text_model", "moshi")


class Fault(Enum):
    MISSING = auto()  # a partial save may have these
    MISSING_LAYERS = auto()  # and these
    MISMATCHED = auto()


class Contradiction(NamedTuple):
    fault: Fault
    subject: str
    message: str  # the cause and the way out


def has_loaders_config(checkpoint: Checkpoint) -> bool:
    """Whether transformers or llama.cpp would build a model from the config, and look for these tensors' names."""
    is_described = _DESCRIBED_FORMATS.issuperset(checkpoint.format.split(" + "))
    return is_described and isinstance(checkpoint.config.get("model_type"), str)


def model_classes(checkpoint: Checkpoint) -> list[str]:
    classes = checkpoint.config.get("architectures")
    return list(map(str, classes)) if isinstance(classes, list | tuple) else []


def can_untie(checkpoint: Checkpoint) -> bool:
    """Whether `tie_word_embeddings` is about the head alone. It also ties BART's tables, and scales T5's output."""
    classes = model_classes(checkpoint)
    if checkpoint.config.get("is_encoder_decoder"):
        return False
    is_multimodal = bool(text_part(checkpoint.config)) and any("Generation" in name for name in classes)
    return not classes or is_multimodal or any(map(_GENERATES_TEXT.search, classes))


def is_stray(name: str, checkpoint: Checkpoint) -> bool:
    """Whether the config's model surely has no use for a tensor, such as a value head or a buffer left by training.

    That is known only for the families that are converted, whose modules are all listed.
    """
    config, family = checkpoint.config, family_of(checkpoint.config)
    is_listed = family.conversion is not None and config.get("model_type") in REGULAR_TYPES
    if not is_listed or checkpoint.format == "gguf" or "auto_map" in config or config.get("add_cross_attention"):
        return False
    path = "." + _LAYER_NUMBER.sub("0", name)
    if any(f".{module.split('.', 1)[-1]}." in path for module in family.modules):
        return False
    if hints.is_any_head(name):
        return not hints.is_lm_head(name) and any(map(_GENERATES_TEXT.search, model_classes(checkpoint)))
    is_routed = family.experts is not None and bool(_ROUTED_MLP.search(name))
    return not is_routed and role_of(name) is None and not hints.is_norm(name)


def find_contradictions(checkpoint: Checkpoint) -> list[Contradiction]:
    if not has_loaders_config(checkpoint) or not len(checkpoint.listing):
        return []
    model = _Model(checkpoint)
    if any(ADAPTER.search(name) for name, _ in model.examples):
        return []  # the config is the base model's
    wrong = [*model.wrong_names(), *model.wrong_depths(), *model.wrong_sizes(), *model.wrong_experts()]
    return [*wrong, *model.missing_parts()]


def not_judged(checkpoint: Checkpoint) -> str:
    """What `find_contradictions` cannot tell of this model, with the way to find out; "" if it knows the model."""
    config = checkpoint.config
    if (
        not isinstance(config.get("model_type"), str)
        or checkpoint.format in _FORMATS_WITH_GRAPH
        or _is_regular(checkpoint)
    ):
        return ""
    if checkpoint.format == "gguf":
        way_out = "llama.cpp names any that it misses when it loads the file."
    elif has_loaders_config(checkpoint):
        way_out = "wb.diagnose(store) compares each tensor with the model that transformers builds."
    else:
        way_out = "Load it in the program that it is for to find out."
    return (
        f"Not checked: whether every tensor of this {config['model_type']:.60} model is there, in the shape that its "
        f"config gives it. {way_out}"
    )


def _is_regular(checkpoint: Checkpoint) -> bool:
    """Whether the tensors that the model needs, and their shapes, are known."""
    config, gguf = checkpoint.config, family_of(checkpoint.config).gguf
    if checkpoint.format == "gguf" and not (gguf and gguf.is_fully_known):
        return False
    return has_loaders_config(checkpoint) and config["model_type"] in REGULAR_TYPES and "auto_map" not in config


def wrong_size(name: str, shape: Shape, axis: int, size: Size) -> Contradiction:
    way_out = "Set the config to what the tensors are, with with_config()"
    if size.key and size.statement.startswith(f"{size.key}=") and shape[axis] % size.times == 0:
        way_out = f"Use with_config({size.key}={shape[axis] // size.times}) once every such tensor has that size"
    message = (
        f"Its shape is {shape}, but the config has {size.statement}, which makes axis {axis} {size.value} long. "
        f"{way_out}, or resize the tensor."
    )
    return Contradiction(Fault.MISMATCHED, name, message)


def missing_head(subject: str, classes: list[str], could_tie: bool) -> Contradiction:
    message = f"The config names {classes[0]}, whose head is not among the tensors, so a loader would make one up. "
    message += "Name a class that has no such head, with with_config(architectures=[...])"
    if could_tie:
        message += ", or use the token table as the head, with with_config(tie_word_embeddings=True)"
    return Contradiction(Fault.MISSING, subject, f"{message}.")


class _Model:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.listing, self.config = checkpoint, checkpoint.listing, checkpoint.config
        self.family = family_of(self.config)
        self.is_gguf = checkpoint.format == "gguf"
        self.stacks = find_stacks(self.listing)
        self.depths = stated_depths(self.config, self.stacks)
        self.has_own_code = "auto_map" in self.config
        self.is_regular = _is_regular(checkpoint)

    @cached_property
    def examples(self) -> list[tuple[str, Shape]]:
        """The first tensor of each module and shape."""
        columns = describe(self.listing).modules[::-1], self.listing.shapes[::-1], self.listing.names[::-1]
        first = {(module, shape): name for module, shape, name in zip(*columns, strict=True)}
        return [(name, shape) for (_, shape), name in reversed(first.items())]

    @cached_property
    def is_packed(self) -> bool:
        """Whether the matrices are codes, whose shapes are not the weights'."""
        return any(self.config.get(key) for key in QUANTISATION_KEYS) or any(
            name.endswith((".scales", ".qweight", ".absmax")) for name, _ in self.examples
        )

    def wrong_names(self) -> Iterator[Contradiction]:
        if not self.is_regular or self.is_gguf or not self.family.modules:
            return
        known = {module.rpartition(".")[2] for module in self.family.modules} - {"qkv_proj"} | set(self.family.fused)
        if "qkv_proj" in self.family.fused:
            known -= {"q_proj", "k_proj", "v_proj"}
        for name, _ in self.examples:
            is_judged = role_of(name) in (Role.TOKEN_TABLE, Role.QUERY, Role.QKV) and "crossattention" not in name
            if is_judged and name.endswith(".weight") and name.split(".")[-2] not in known:
                message = (
                    f"A {self.config['model_type']} model has no tensor of this name. "
                    "wb.diagnose(store, model).repair() translates names."
                )
                yield Contradiction(Fault.MISMATCHED, name, message)
                return

    def wrong_depths(self) -> Iterator[Contradiction]:
        for stack in self._counted_stacks():
            depth, numbers = self.depths[stack.prefix], stack.numbers
            stated = f"The config has {depth.keys[0]}={depth.layers}"
            present = [number for number in numbers if number < depth.layers]
            if len(present) < depth.layers:
                first = next((place for place, number in enumerate(present) if place != number), len(present))
                message = (
                    f"{stated}, but the tensors have {len(present)} of those layers: layer {first} is missing. For a "
                    f"model of those that are there, use keep_layers({_written(present)})."
                )
                yield Contradiction(Fault.MISSING_LAYERS, stack.title, message)
            elif numbers[-1] >= depth.layers + self._draft_layers(depth):
                message = (
                    f"{stated}, but the tensors go on to layer {numbers[-1]}, which a loader would not use. Use "
                    f"with_config({depth.keys[0]}={numbers[-1] + 1}), or keep_layers(range({depth.layers}))."
                )
                yield Contradiction(Fault.MISMATCHED, stack.title, message)
            layer_types = settings_in(self.config, depth.section).get("layer_types")
            if self.is_regular and isinstance(layer_types, list) and len(layer_types) != depth.layers:
                message = f"{stated}, but {len(layer_types)} layer_types. keep_layers() changes both together."
                yield Contradiction(Fault.MISMATCHED, stack.title, message)

    def _counted_stacks(self) -> list[Stack]:
        """Those whose count is beyond doubt."""
        model_type = self.config["model_type"]
        if model_type in _COUNTS_OTHERWISE or (self.has_own_code and not self.family.model_types):
            return []
        stacks = main_stacks(self.stacks)
        return [stack for stack in stacks if stack.prefix in self.depths and _USUAL_STACK.fullmatch(stack.prefix)]

    def _draft_layers(self, depth: Depth) -> int:
        settings = settings_in(self.config, depth.section)
        if self.is_regular:
            return 0
        counts = [count for key, count in settings.items() if re.search("nextn|mtp", key) and type(count) is int]
        return max([1, *counts])  # a config saved by transformers may have lost the setting

    def wrong_sizes(self) -> Iterator[Contradiction]:
        if self.is_gguf and (field := getattr(self.checkpoint.extra, "fields", {}).get(_TOKENS)):
            rows = next((shape[0] for name, shape in self.examples if name == "token_embd.weight" and shape), None)
            if rows not in (None, field.count):
                message = (
                    f"It has {rows} rows, but the tokenizer has {field.count} tokens, and llama.cpp needs a row for "
                    f"each. Resize it, and the head if there is one, to {field.count} rows."
                )
                yield Contradiction(Fault.MISMATCHED, "token_embd.weight", message)
                return
        is_known = self.is_regular or text_part(self.config).get("model_type") in REGULAR_TYPES or self._generates_text
        if not is_known or self.has_own_code or self.config["model_type"] in _SIZES_OTHERWISE:
            return
        main_table = next(iter(ends.token_tables(self.checkpoint)), None)
        reported = set()
        for name, shape in self.examples:
            is_sure = self._is_regular_tensor(name, main_table)
            for axis, size in stated_sizes(name, shape, self.config).items():
                is_table = size.is_vocabulary and name == main_table and hints.is_token_table(name)
                if (is_table or is_sure) and shape[axis] != size.value and size.statement not in reported:
                    reported.add(size.statement)
                    yield wrong_size(name, shape, axis, size)

    def wrong_experts(self) -> Iterator[Contradiction]:
        count = stated_size(self.config, *EXPERTS_KEYS)
        if count is None or not self.is_regular or self.is_gguf:
            return
        stated = f"the config has {count.key}={count.value}"
        numbers = defaultdict(set)
        for match in filter(None, map(_NUMBERED_EXPERT.match, self.listing.names.tolist())):
            numbers[match[1]].add(int(match[2]))
        for experts, present in numbers.items():
            if max(present) >= count.value:
                message = (
                    f"They go on to expert {max(present)}, but {stated}. Number them from 0 with rename(), or set the "
                    "count with with_config()."
                )
                yield Contradiction(Fault.MISMATCHED, experts, message)
                return
        for name, shape in self.examples:
            if _ROW_FOR_EACH_EXPERT.search(name) and not self.is_packed and shape[:1] != (count.value,):
                message = (
                    f"Its shape is {shape}, but {stated}, and it needs a row for each expert. Keep the rows of the "
                    "experts that stay, with resize() or replace(), or set the count with with_config()."
                )
                yield Contradiction(Fault.MISMATCHED, name, message)
                return
        if short := [experts for experts, present in numbers.items() if len(present) < count.value]:
            message = f"There are {len(numbers[short[0]])} of them, but {stated}. Set the count with with_config()."
            yield Contradiction(Fault.MISSING, short[0], message)

    def _is_regular_tensor(self, name: str, main_table: str | None) -> bool:
        """People add modules of their own to a model, with any sizes."""
        if not self.is_regular or self.is_packed or self.config.get("pruned_heads"):
            return False
        if name == main_table or name.startswith(tuple(self.depths)) or role_of(name) is Role.POSITION_TABLE:
            return True
        classes = model_classes(self.checkpoint)
        if name.startswith(_TASK_HEADS):
            return any(map(_CLASSIFIES.search, classes))
        return hints.is_lm_head(name) and (self.is_gguf or any("LM" in each for each in classes))

    @property
    def _generates_text(self) -> bool:
        return any(map(_GENERATES_TEXT.search, model_classes(self.checkpoint)))

    def missing_parts(self) -> Iterator[Contradiction]:
        names, classes = [name for name, _ in self.examples], model_classes(self.checkpoint)
        outside, has_head = self._outside_stacks, any(map(hints.is_lm_head, names))
        is_tied = ends.table_is_head(self.checkpoint) or stated_tie(self.config) is not False
        if not self.is_regular:  # its head may have a name of its own
            has_head |= self.has_own_code or any("head" in name or hints.is_any_head(name) for name in outside)
        if self._generates_text and not has_head and not is_tied:
            yield missing_head("lm_head", classes, could_tie=True)
        if not self.is_regular:
            return
        if any(map(_CLASSIFIES.search, classes)) and not any(head in name for name in names for head in _TASK_HEADS):
            yield missing_head("classifier", classes, could_tie=False)
        if not self.stacks:  # without any name of a model's, it is a container that only borrows the type
            if has_head or any(map(hints.is_token_table, names)) or any(map(hints.is_norm, names)):
                yield self._lacking("layer")
            return
        if "vocab_size" in self.config and not any(map(hints.is_token_table, outside)) and not (is_tied and has_head):
            yield self._lacking("token table")
        if self.config["model_type"] != "olmo" and not any(map(hints.is_norm, outside)):  # OLMo's have no weights
            yield self._lacking("norm outside its layers")
        for stack in self._counted_stacks():
            yield from self._incomplete_layers(stack)

    @cached_property
    def _outside_stacks(self) -> list[str]:
        prefixes = tuple(stack.prefix for stack in self.stacks)
        return [name for name, _ in self.examples if not name.startswith(prefixes)]

    def _lacking(self, what: str) -> Contradiction:
        message = f"The config describes a whole {self.config['model_type']} model, but there is no {what}. {_PART}"
        return Contradiction(Fault.MISSING, "config", message)

    def _is_optional(self, name: str) -> bool:
        """Whether one layer may have a tensor that the others lack, such as the scale beside an fp8 weight."""
        module, _, leaf = name.rpartition(".")
        is_beside_weight = leaf not in ("weight", "bias") and f"{module}.weight" in self.listing
        is_buffer = bool(DERIVED_BUFFER.search(name)) or name.endswith(".attn.bias")
        return is_beside_weight or is_buffer or is_stray(name, self.checkpoint)

    def _incomplete_layers(self, stack: Stack) -> Iterator[Contradiction]:
        """Compare the layers' modules. Quantised modules have several tensors, and some layers may be left plain."""
        modules, members = defaultdict(set), defaultdict(set)
        is_optional: dict[str, bool] = {}
        for name in self.listing.names[stack.rows]:
            if place := stack.split(name):
                number, rest = place
                if rest not in is_optional:
                    is_optional[rest] = self._is_optional(name)
                if not is_optional[rest]:
                    members[number].add(hints.module_of(rest) if self.is_packed else rest)
                    modules[number].add(hints.module_of(rest))
        # Layers with experts are compared with each other.
        kinds = {number: any("exp" in rest for rest in rests) for number, rests in members.items()}
        whole = {kind: set().union(*(members[n] for n in members if kinds[n] == kind)) for kind in (False, True)}
        lacking = [f"{stack.prefix}{n}{rest}" for n in sorted(members) for rest in sorted(whole[kinds[n]] - members[n])]
        if lacking:
            message = f"Layers lack {plural(len(lacking), 'tensor')} that others have: {some(lacking, 3)}. {_PART}"
            yield Contradiction(Fault.MISSING, lacking[0], message)
            return
        paths = set().union(*modules.values())
        found = set(map(role_of, paths))
        if not any(map(roles.ATTENTION.search, paths)):
            yield self._lacking("attention in its layers")
        elif Role.QUERY in found and not found >= {Role.KEY, Role.VALUE}:
            yield self._lacking("key or no value projection in its layers")
        elif self.family.modules and not any(kinds.values()):
            needed = {Role.ATTENTION_OUTPUT, Role.DOWN, Role.GATE_UP if Role.GATE_UP in found else Role.UP}
            needed.add(Role.QKV if Role.QKV in found else Role.QUERY)
            if absent := needed - found:
                yield self._lacking(f"{min(absent)} projection in its layers")


def _written(numbers: list[int]) -> str:
    if numbers == list(range(len(numbers))):
        return f"range({len(numbers)})"
    return str(numbers)
