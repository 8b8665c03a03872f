"""The tensors of a model on both sides: which it needs, their names and shapes, and their layouts."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from workbench.core import dtypes, layout
from workbench.core.arrays import LazyArray
from workbench.core.casting.arrays import CastArray
from workbench.core.equality import same_values
from workbench.core.listing import Listing
from workbench.core.scan import ExecutorLike
from workbench.core.text import plural, shape_text, some
from workbench.core.tiles import Shape
from workbench.models import gguf_names
from workbench.models.experts import DOWN, GATE_UP, GGUF_STACK
from workbench.models.gguf_names import HEAD, TABLE
from workbench.models.parts import Part, part_of, tower_of
from workbench.saving.llama_cpp.settings import CannotConvertError, Settings

# What transformers, torch.compile and DistributedDataParallel put in front of a language model's names.
_WRAPPERS = re.compile(r"^((model|transformer|language_model|text_model|_orig_mod|module)\.)+")
_ROUTER = re.compile(r"blk\.(?P<layer>\d+)\.ffn_gate_inp\.weight")


def expected_shapes(settings: Settings) -> dict[str, Shape]:
    """Every weight that llama.cpp loads, by GGUF's name. Whether there is a head is left to the caller."""
    hidden, mlp, experts, width = settings.hidden, settings.mlp, settings.experts, settings.expert_width
    queries, keys = settings.heads * settings.head_size, settings.kv_heads * settings.head_size
    conversion = settings.conversion
    holds_gate = "ffn_gate" not in conversion.block and settings.family.order_of("gate_up_proj") is not None
    in_block: dict[str, Shape] = {
        **dict.fromkeys(("attn_norm", "ffn_norm", "post_attention_norm", "post_ffw_norm"), (hidden,)),
        **dict.fromkeys(("attn_q_norm", "attn_k_norm"), (settings.head_size,)),
        "attn_q": (queries, hidden),
        "attn_k": (keys, hidden),
        "attn_v": (keys, hidden),
        "attn_qkv": (queries + 2 * keys, hidden),
        "attn_output": (hidden, queries),
        "ffn_gate": (mlp, hidden),
        "ffn_up": (2 * mlp if holds_gate else mlp, hidden),
        "ffn_down": (hidden, mlp),
        "ffn_gate_inp": (experts, hidden),
        "ffn_gate_exps": (experts, width, hidden),
        "ffn_up_exps": (experts, width, hidden),
        "ffn_down_exps": (experts, hidden, width),
    }
    modules: dict[str, Shape] = {"token_embd": (settings.vocabulary, hidden)}
    if not settings.has_rope:
        modules["position_embd"] = (settings.positions, hidden)
    modules |= {f"blk.{n}.{name}": in_block[name] for n in range(settings.layers) for name in conversion.block}
    modules |= {"output_norm": (hidden,), "output": (settings.vocabulary, hidden)}

    biased = set(conversion.biased).union(
        *(has for key, has in conversion.biased_if.items() if settings.config.get(key))
    )
    shapes = {}
    for module, shape in modules.items():
        shapes[f"{module}.weight"] = shape
        if module.rpartition(".")[2] in biased:
            shapes[f"{module}.bias"] = shape[:1]
    return shapes


def _hugging_face_names(name: str, settings: Settings) -> list[str]:
    """What published checkpoints call a GGUF tensor. A stack of experts has a name for each."""
    experts = settings.family.experts
    if experts and (match := _ROUTER.fullmatch(name)):
        return [f"model.layers.{match['layer']}.{experts.path.removesuffix('.experts')}.gate.weight"]
    if experts and (match := GGUF_STACK.fullmatch(name)):
        path, module = f"model.layers.{match['layer']}.{experts.path}", getattr(experts, match["projection"])
        return [f"{path}.{expert}.{module}.weight" for expert in range(settings.experts)]
    if name == HEAD:  # gguf's table has none for Gemma 2
        return ["lm_head.weight"]
    translated = gguf_names.from_gguf_name(name, settings.gguf.architecture)
    assert translated, name
    return [translated]


def _key(name: str) -> str:
    """A name without what differs between two checkpoints of one model. transformers 5 renames Mixtral's MLP."""
    return _WRAPPERS.sub("", name).replace(".block_sparse_moe.", ".mlp.")


def _under_casts(change: Callable[..., LazyArray], *arrays: LazyArray) -> LazyArray:
    """Make a change before the casts that the arrays end in, so that each value is rounded once, in its new block."""
    first = arrays[0]
    is_cast = isinstance(first, CastArray) and all(
        isinstance(array, CastArray)
        and (array.dtype, array.clamp, array.parts[0].dtype) == (first.dtype, first.clamp, first.parts[0].dtype)
        for array in arrays
    )
    if not isinstance(first, CastArray) or not is_cast:
        return change(*arrays)
    changed = _under_casts(change, *(array.parts[0] for array in arrays))
    if changed.dtype is first.dtype or changed.shape[-1] % first.dtype.block_values:
        return changed
    return CastArray(changed, first.dtype, first.clamp, first.name)


def _in_other_layout(array: LazyArray, name: str, settings: Settings, to_gguf: bool) -> LazyArray:
    architecture, heads = settings.gguf.architecture, (settings.heads, settings.kv_heads)
    change = partial(
        gguf_names.in_other_layout, gguf_name=name, architecture=architecture, heads=heads, to_gguf=to_gguf
    )
    return _under_casts(change, array)


def _require_shape(name: str, array: LazyArray, shape: Shape) -> None:
    if array.shape != shape:
        raise CannotConvertError(
            f"{name!r} has shape {shape_text(array.shape)}, and by the config it should have {shape_text(shape)}. "
            "Put the config right with with_config(), or the tensor with resize()."
        )


def _require_whole(missing: list[str], extra: list[str], partial: bool) -> None:
    if towers := [name for name in extra if tower_of(name) or "projector" in name]:
        patterns = dict.fromkeys(f"*{_key(name).partition('.')[0]}.*" for name in towers)
        raise CannotConvertError(
            f"it also takes images or sound ({some(towers, 2)}), and a GGUF model holds only the language model. To "
            f"convert that alone, use drop({list(patterns)[:4]}), or --select on the command line."
        )
    if extra:
        raise CannotConvertError(
            f"the model that its config describes has no place for {plural(len(extra), 'tensor')} ({some(extra, 3)}). "
            "Use drop() for what the model does not need, and merge an adapter first."
        )
    if missing and not partial:
        raise CannotConvertError(
            f"it is only a part of a model, without {plural(len(missing), 'tensor')} ({some(missing, 3)}). To write it "
            "even so, pass partial=True (--partial on the command line)."
        )


class _Source:
    """A Hugging Face model's tensors, which keeps track of those that were asked for."""

    def __init__(self, listing: Listing, settings: Settings) -> None:
        self.listing, self.settings = listing, settings
        self.names = {_key(name): name for name in listing.names.tolist()}
        self.used: set[str] = set()
        self.missing: list[str] = []

    def take(self, wanted: str, shape: Shape) -> LazyArray | None:
        if (name := self.names.get(_key(wanted))) is None:
            self.missing.append(wanted)
            return None
        self.used.add(name)
        _require_shape(name, self.listing[name], shape)
        return self.listing[name]

    def tensor(self, name: str, shape: Shape) -> LazyArray | None:
        if match := GGUF_STACK.fullmatch(name):
            return self._stack(name, shape, match["layer"], match["projection"])
        (wanted,) = _hugging_face_names(name, self.settings)
        array = self.take(wanted, shape[::-1] if self.settings.family.is_transposed(wanted) else shape)
        return array and _in_other_layout(array, name, self.settings, to_gguf=True)

    def _stack(self, name: str, shape: Shape, layer: str, projection: str) -> LazyArray | None:
        """Published checkpoints have a tensor an expert. A live transformers 5 model stacks them, gate with up."""
        stacked = f"layers.{layer}.mlp.experts.{DOWN if projection == 'down' else GATE_UP}"
        if stacked not in self.names:
            parts = [self.take(wanted, shape[1:]) for wanted in _hugging_face_names(name, self.settings)]
            found = [part for part in parts if part is not None]
            return _under_casts(lambda *each: layout.stack(each), *found) if len(found) == len(parts) else None
        if projection == "down":
            return self.take(stacked, shape)
        experts, width, hidden = shape
        both, start = self.take(stacked, (experts, 2 * width, hidden)), 0 if projection == "gate" else width
        return both and _under_casts(partial(layout.crop_axis, axis=1, start=start, stop=start + width), both)

    def extra(self) -> list[str]:
        """What was not asked for, less the buffers that llama.cpp works out for itself."""
        pairs = zip(self.listing.names.tolist(), self.listing.shapes, strict=True)
        return [name for name, shape in pairs if name not in self.used and part_of(name, len(shape)) != Part.BUFFERS]


def for_gguf(listing: Listing, settings: Settings, partial: bool, executor: ExecutorLike) -> dict[str, LazyArray]:
    source, shapes = _Source(listing, settings), expected_shapes(settings)
    (table_key,) = map(_key, _hugging_face_names(TABLE, settings))
    if settings.is_tied and "lm_head.weight" not in source.names:
        del shapes[HEAD]
    elif settings.is_tied and table_key not in source.names:  # safetensors keeps either name of a tie
        source.names[table_key] = source.names["lm_head.weight"]
    found = {name: source.tensor(name, shape) for name, shape in shapes.items()}
    _require_whole(source.missing, source.extra(), partial)
    arrays = {name: array for name, array in found.items() if array is not None}

    takes_head = "output" in settings.gguf.known_modules
    if HEAD in arrays and TABLE in arrays and (settings.is_tied or not takes_head):
        if same_values(arrays[HEAD], arrays[TABLE], executor):
            del arrays[HEAD]
        elif not takes_head:
            raise CannotConvertError(
                "its output head differs from its token table, and llama.cpp uses the table as this family's head."
            )
    return arrays


def for_hugging_face(arrays: Mapping[str, LazyArray], settings: Settings, partial: bool) -> dict[str, LazyArray]:
    shapes = expected_shapes(settings)
    if settings.is_tied:
        del shapes[HEAD]
    missing = [name for name in shapes if name not in arrays]
    _require_whole(missing, [name for name in arrays if name not in shapes], partial)
    translated: dict[str, LazyArray] = {}
    for name, shape in shapes.items():
        if name in arrays:
            _require_shape(name, arrays[name], shape)
            parts = _unstacked(arrays[name]) if GGUF_STACK.fullmatch(name) else [arrays[name]]
            changed = (_decoded(_in_other_layout(part, name, settings, to_gguf=False)) for part in parts)
            translated |= zip(_hugging_face_names(name, settings), changed, strict=True)
    return translated


def _unstacked(stack: LazyArray) -> Iterator[LazyArray]:
    def expert(number: int, whole: LazyArray) -> LazyArray:
        return layout.reshape(layout.crop_axis(whole, 0, number, number + 1), whole.shape[1:])

    return (_under_casts(partial(expert, number), stack) for number in range(stack.shape[0]))


def _decoded(array: LazyArray) -> LazyArray:
    """safetensors has no quantised blocks, and float32 holds their values exactly."""
    return CastArray(array, dtypes.FLOAT32, False, "") if array.dtype.kind == "block" else array
