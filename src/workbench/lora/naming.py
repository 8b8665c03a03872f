"""Which of a base model's tensors an adapter's names mean, and the way between Hugging Face's scheme and GGUF's."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace

from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import ArgumentError
from workbench.core.text import some
from workbench.lora import experts
from workbench.lora.dialects import kohya
from workbench.lora.form import ROW_ORDER_ADVICE, Lora, Update
from workbench.models import families, gguf_names
from workbench.models.config import HEAD_SIZE_KEYS, HIDDEN_KEYS, size_of
from workbench.models.experts import from_mlx_name
from workbench.models.parts import tower_of
from workbench.models.renamed_on_load import names_on_load
from workbench.models.roles import Role, role_of
from workbench.models.spellings import WRAPPERS

Segments = tuple[str, ...]

# Segments that libraries put around one and the same model.
_WRAPPING = frozenset({"model", "base_model", "transformer", "diffusion_model", "text_model", "module"})
# Those that torch puts around any part of it, such as each block. No real module has such a name.
_INNER_WRAPPING = frozenset(segment for segment in WRAPPERS if segment.startswith("_"))
_METAS_Q_OR_K = re.compile(r"\.attention\.w[qk]$")  # Meta's own files have GGUF's row order already
_KEEP_ROWS_ADVICE = "permute=False (--no-permute) to keep the rows as they are"


def _split(name: str) -> tuple[Segments, Segments]:
    """A name's path to its list of blocks, without wrapping, and the rest of it.

    >>> _split("base_model.model.language_model.layers.3.mlp.weight")
    (('language_model',), ('layers', '3', 'mlp', 'weight'))
    """
    segments = [part for part in name.split(".") if part not in _INNER_WRAPPING]
    first_number = next((index for index, part in enumerate(segments) if part.isdecimal()), len(segments) - 1)
    cut = max(first_number - 1, 0)
    return tuple(part for part in segments[:cut] if part not in _WRAPPING), tuple(segments[cut:])


def _end_alike(first: Segments, second: Segments) -> bool:
    """Whether the longer path ends with the shorter."""
    return all(ours == theirs for ours, theirs in zip(reversed(first), reversed(second), strict=False))


def match_paths(names: Iterable[str], theirs: Collection[str]) -> dict[str, str]:
    """For each name, the one of `theirs` that differs from it at most in what wraps the model."""
    names = list(names)
    matches = {name: name for name in names if name in theirs}
    others = [name for name in names if name not in matches]
    if not others:
        return matches
    paths_by_end: dict[Segments, dict[str, Segments]] = {}
    for other in theirs:
        path, end = _split(other)
        paths_by_end.setdefault(end, {})[other] = path
    for name in others:
        path, end = _split(name)
        rivals = {other: own for other, own in paths_by_end.get(end, {}).items() if _end_alike(own, path)}
        if tower_of(name):  # a bare path is the language model's
            rivals = {other: own for other, own in rivals.items() if own}
        best = [other for other, own in rivals.items() if own == path] or list(rivals)
        if len(best) > 1:  # a text model's adapter, on a model that also has a vision tower
            best = [other for other in best if "language_model" in other]
        if len(best) == 1:
            matches[name] = best[0]
    return matches


def architecture_for(lora: Lora, base: Checkpoint | None) -> str | None:
    """GGUF's name for the architecture, on which the adapter and its base must agree."""
    theirs = gguf_names.architecture_of(base) if base else None
    if lora.architecture and theirs and not gguf_names.is_architecture(theirs):
        return lora.architecture  # the base's model type has no entry, so it says nothing against that
    if lora.architecture and theirs and theirs != lora.architecture:
        raise ArgumentError(
            f"{lora.title} is for the architecture {lora.architecture!r:.60}, and the base model is {theirs!r:.60}. "
            "Use the model that it was trained on."
        )
    return theirs or lora.architecture


def to_gguf_names(names: Iterable[str], architecture: str | None) -> dict[str, str]:
    """GGUF's name for each tensor that has one. With no architecture, names are taken to be like Llama's."""
    spelt = {from_mlx_name(name): name for name in names if not tower_of(name)}
    found = gguf_names.gguf_names_of(spelt, architecture or "llama")
    # In GGUF every matrix is a "weight", and transformers' stacks of experts are not.
    return {spelt[name]: new if new.endswith((".weight", ".bias")) else f"{new}.weight" for name, new in found.items()}


def _match_as_loaded(names: Collection[str], base: Checkpoint) -> dict[str, str]:
    """`match_paths`, and for the rest by the names that both sides would have in today's transformers."""
    matches = match_paths(names, base.listing.rows)
    if others := names_on_load([name for name in names if name not in matches], base.config):
        stored = {loaded: name for name, loaded in names_on_load(base.listing.rows, base.config).items()}
        found = match_paths(others.values(), stored)
        matches |= {name: stored[found[loaded]] for name, loaded in others.items() if loaded in found}
    return matches


def find_tensors(lora: Lora, names: Collection[str], base: Checkpoint) -> dict[str, str]:
    """The base's name for each of `names` that it has. They are tensors' names, in the adapter's scheme."""
    theirs = base.listing.rows
    if lora.dialect == "kohya":
        flat = kohya.unflatten((name.removesuffix(".weight") for name in names), theirs)
        return match_paths(names, theirs) | {f"{module}.weight": name for module, name in flat.items()}
    architecture = architecture_for(lora, base)
    if lora.has_gguf_names == gguf_names.has_gguf_names(theirs):
        return _match_as_loaded(names, base)
    if lora.has_gguf_names:
        back = {target: name for name, target in to_gguf_names(theirs, architecture).items()}
        return {name: back[name] for name in names if name in back}
    return {name: target for name, target in to_gguf_names(names, architecture).items() if target in theirs}


def require_known_layout(name: str, gguf_name: str, architecture: str | None, can_keep_rows: bool = True) -> None:
    """Raise unless it is known how GGUF stores this module. `name` is what the adapter calls it."""
    if gguf_names.is_layout_known(gguf_name, architecture):
        return
    if architecture:
        problem = f"it is not known how GGUF lays that out for {architecture!r:.60}"
        advice = "Merge the adapter into a base in its own format, and convert the result"
    else:
        problem = "how GGUF lays that out depends on the architecture, which nothing here names"
        advice = "Pass base= (--base): the base model's folder, config.json or a GGUF file that names it"
    otherwise = f" Or, if llama.cpp's converter leaves it alone, pass {_KEEP_ROWS_ADVICE}." if can_keep_rows else ""
    raise ArgumentError(f"{name!r:.300} is adapted, and {problem}. {advice}.{otherwise}")


def in_row_order_of(
    other_name: str, to_gguf: bool, lora: Lora, module: str, base: Checkpoint | None, architecture: str | None
) -> Update:
    """A module's update in the row order of the scheme in which it is called `other_name`. Only B's rows move."""
    update, other_module = lora.updates[module], other_name.removesuffix(".weight")
    if not (lora.has_gguf_names or to_gguf):
        return update
    gguf_name = module if lora.has_gguf_names else other_module
    is_metas = any(map(_METAS_Q_OR_K.search, (module, other_module)))
    is_q_or_k = role_of(gguf_name) in (Role.QUERY, Role.KEY)
    has_gguf_rows = lora.has_gguf_rows if lora.has_gguf_names else is_metas
    needs_gguf_rows = to_gguf or is_metas
    moves = is_q_or_k and has_gguf_rows != needs_gguf_rows
    if moves or (to_gguf != lora.has_gguf_names and not is_metas):
        require_known_layout(module, gguf_name, architecture)
    if not (moves and architecture and families.gguf_facts(architecture).permutes_q_and_k):
        return update
    if has_gguf_rows is None:
        raise ArgumentError(
            f"{lora.title} adapts {module!r:.300}, and a GGLA file does not say in which order the rows of q and k "
            f"are. The wrong one gives wrong answers with no other sign. {ROW_ORDER_ADVICE}"
        )
    heads = gguf_names.head_counts(base) if base else None
    if not base or not heads:
        why = "The base model does not give them" if base else "No adapter file has them"
        raise ArgumentError(
            f"{module!r:.300} is adapted, and GGUF orders the rows of q and k in its own way, which depends on the "
            f"numbers of heads. {why}. Pass base= (--base): the base model's folder, "
            f"config.json or GGUF file. Or pass {_KEEP_ROWS_ADVICE}."
        )
    if not (count := gguf_names.permuted_heads(f"{gguf_name}.weight", architecture, *heads)):
        return update
    query_heads, _ = heads
    _require_rows(module, update, count, query_heads, base)
    reorder = gguf_names.from_gguf_rows if has_gguf_rows else gguf_names.to_gguf_rows
    b, magnitude, bias = (part and reorder(part, count) for part in (update.b, update.magnitude, update.bias))
    assert b
    return replace(update, b=b, magnitude=magnitude, bias=bias)


def _require_rows(module: str, update: Update, count: int, query_heads: int, base: Checkpoint) -> None:
    """Another model's config would shuffle the rows with no other sign of it."""
    stated_width = size_of(base.config, *HIDDEN_KEYS)
    if not stated_width and len(base.listing):
        return
    width = stated_width or update.shape[1]
    head_size = size_of(base.config, *HEAD_SIZE_KEYS) or width // query_heads
    expected = (count * head_size, width)
    if update.shape != expected:
        raise ArgumentError(
            f"The update of {module!r:.300} has shape {update.shape}, and the config of {base.name or 'the base'} "
            f"gives that weight {expected}. Use the whole config of the model that the adapter was trained on."
        )


def translated(lora: Lora, to_gguf: bool, base: Checkpoint | None, architecture: str | None, permute: bool) -> Lora:
    """The adapter under GGUF's names and row order, or under Hugging Face's."""
    keeps_names = to_gguf == lora.has_gguf_names and lora.dialect != "kohya"
    if keeps_names and not to_gguf:
        return lora
    if to_gguf:
        lora = experts.by_projection(experts.upright(lora, base), base)
    weights = [f"{module}.weight" for module in lora.updates]
    found = find_tensors(lora, weights, base) if base and not to_gguf else {}
    if keeps_names:
        names = {name: name for name in weights}
    elif to_gguf:
        names = to_gguf_names(weights, architecture)
    elif lora.dialect == "kohya":
        names = found or {name: name for name in weights if not name.startswith("lora_")}
    else:
        usual = {name: gguf_names.from_gguf_name(name, architecture or "llama") for name in weights}
        names = {name: own for name, own in found.items() if own != name}
        names |= {name: own for name, own in usual.items() if own}
    if lacking := [name.removesuffix(".weight") for name in weights if name not in names]:
        advice = "Pass base= (--base), the model that it was trained on"
        if base and (to_gguf or len(base.listing)):
            advice = "Merge the adapter instead"
        if any(map(tower_of, lacking)):
            advice = "Only the language model can be adapted there: choose its modules with adapter.select()"
        scheme = "GGUF" if to_gguf else "Hugging Face"
        raise ArgumentError(f"Cannot convert: no {scheme} name is known for {some(lacking, 3)}. {advice}.")
    updates = {}
    for (module, update), name in zip(lora.updates.items(), weights, strict=True):
        new = in_row_order_of(names[name], to_gguf, lora, module, base, architecture) if permute else update
        updates[names[name].removesuffix(".weight")] = new
    has_conv1d = bool(families.by_architecture(architecture).transposed)
    return replace(lora, updates=updates, fan_in_fan_out=has_conv1d and not to_gguf)
