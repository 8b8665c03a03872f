"""Holding a runtime folder's files against each other and against its config."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from math import prod
from statistics import mode
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from workbench.axera import settings, tokenizer_check
from workbench.axera.layout import EMBEDDINGS_BIN, EMBEDDINGS_NPY
from workbench.axera.model import CompiledModel
from workbench.axera.runtime.survey import EMBEDDINGS, Survey
from workbench.axera.worker import graphs
from workbench.axera.worker.layers import CACHES, Layer, Misfit
from workbench.axera.worker.recurrent import RecurrentLayer, is_recurrent
from workbench.core.checkpoint import Finding, Severity
from workbench.core.errors import FormatError
from workbench.core.text import plural, shape_text, some
from workbench.formats import unknown
from workbench.models.layer_settings import LINEAR
from workbench.storage.files import File

_WRITE_AGAIN = "Delete it, and wb.axera.open(folder).mend(store) writes it again."
_SAME_BUILD = "Take every file from one run of the compiler."
_NO_BYTES = np.dtype([])  # so that a layer's cache takes no memory
_LARGEST_SIDE = 1 << 24


class Geometry(NamedTuple):
    """What a layer's shapes come to. `chunk` and `prefill` are 0 where it has no prefill group."""

    hidden_size: int
    kv_width: int
    context: int
    chunk: int
    prefill: int
    steps: tuple[tuple[int, int], ...]  # for each group, the tokens at once and the history


def shape_of(model: CompiledModel, name: str) -> tuple[int, ...]:
    """In the first group; empty where there is no such input or output."""
    return next((port.shape for port in model.build.ports if port.name == name), ())


def state_bytes(model: CompiledModel) -> int | None:
    """The size of a linear-attention layer's state. None for any other model."""
    with suppress(Misfit):
        if is_recurrent(_graph(model)):
            first = next(iter(model.build.groups.values()))
            return sum(port.nbytes for port in first if port.name in [f"{name}_out" for name in CACHES])
    return None


def geometry(model: CompiledModel) -> Geometry | None:
    """None for a model that is not shaped like a layer with a KV cache."""
    masks = [port.shape for port in model.build.ports if port.name == "mask" and len(port.shape) == 3]
    hidden, keys = shape_of(model, "input"), shape_of(model, "K_cache_out")
    if not (masks and hidden and keys) or state_bytes(model):
        return None
    steps = tuple(sorted((rows, columns - rows) for _, rows, columns in masks))
    context = max((history for rows, history in steps if rows == 1), default=0)
    chunk, history = steps[-1] if steps[-1][0] > 1 else (0, 0)
    return Geometry(hidden[-1], keys[-1], context, chunk, min(chunk + history, context), steps)


def check(survey: Survey) -> list[Finding]:
    sound = {number: model for number, model in survey.layers.items() if number < survey.count and not model.is_damaged}
    found = [*_builds(survey), *_sizes(survey, sound), *_layers(survey, sound), *_files(survey), *_tokenizer(survey)]
    found += _config(survey)
    return [*survey.findings, *found]


def _config(survey: Survey) -> Iterator[Finding]:
    for error in survey.layout.unread_configs:
        yield Finding("warning", "config", f"A config beside a tokenizer was passed over. {error}")
    if doubt := survey.attempt("config", lambda: survey.layout.doubt_about_layers):
        yield Finding("warning", "layers", doubt)


def _outliers(values: Mapping[str, Hashable], severity: Severity, wording: str, advice: str) -> Iterator[Finding]:
    """A finding for each value but the commonest. `values` go by file name; `wording` has a place for one."""
    counts = Counter(value for value in values.values() if value is not None).most_common()
    for value, _ in counts[1:]:
        names = [name for name in values if values[name] == value]
        usual = f"{counts[0][0]} in {plural(counts[0][1], 'other file')}"
        message = f"{wording} is {value} in {some(names, 3)}, but {usual}. {advice}"
        yield Finding(severity, names[0], message)


def _builds(survey: Survey) -> Iterator[Finding]:
    models = survey.models
    yield from _outliers({model.name: model.chip for model in models}, "error", "The chip", _SAME_BUILD)
    compilers = {model.name: model.compiler for model in models}
    yield from _outliers(compilers, "warning", "The compiler's version", _SAME_BUILD)
    cores = {model.name: model.cores for model in survey.layers.values()}
    yield from _outliers(cores, "warning", "The number of cores", _SAME_BUILD)


def _sizes(survey: Survey, layers: Mapping[int, CompiledModel]) -> Iterator[Finding]:
    """Sizes that show in several files. Each table was held against the config when it was opened."""
    hidden, vocabulary, width = {}, {}, {}
    if (table := survey.tables.get(EMBEDDINGS)) is not None:
        vocabulary["the embeddings"], hidden["the embeddings"] = table.shape
    if size := survey.stated(*settings.HIDDEN_KEYS):
        hidden["the config"] = size
    if size := survey.stated(*settings.VOCABULARY_KEYS):
        vocabulary["the config"] = size
    if sizes := [shapes.hidden_size for shapes in map(geometry, layers.values()) if shapes]:
        hidden["the layers"] = mode(sizes)
    if (projection := survey.tables.get("per-layer projection")) is not None:
        width["the per-layer projection"], hidden["the per-layer projection"] = projection.shape
    if (per_layer := survey.tables.get("per-layer table")) is not None:
        vocabulary["the per-layer table"], width["the per-layer table"] = per_layer.shape
    if survey.layers and survey.per_layer_size:
        width[f"{plural(survey.count, 'layer')} of {survey.per_layer_size}"] = survey.count * survey.per_layer_size

    if (post := survey.post) and not post.is_damaged:
        taken, given = shape_of(post, "input"), shape_of(post, "output")
        inputs = {port.name for port in post.build.ports if port.side == "input"}
        if inputs == {"input"} and taken[:-1] == given[:-1] == (1, 1):
            hidden[post.name], vocabulary[post.name] = taken[-1], given[-1]
        else:
            ports = some(f"{port.name} {shape_text(port.shape)}" for port in post.build.ports)
            message = (
                f"A post model turns input (1, 1, hidden) into output (1, 1, vocabulary), but this has {ports}. "
                "Compile it again, without --post_topk."
            )
            yield Finding("error", post.name, message)

    for subject, places in (("hidden size", hidden), ("vocabulary", vocabulary), ("per-layer width", width)):
        if len(set(places.values())) > 1:
            listed = ", ".join(f"{size:,} in {place}" for place, size in places.items())
            yield Finding("error", subject, f"The {subject} is {listed}. Check that all come from the same model.")


def _graph(model: CompiledModel) -> Any:
    """For the generation loop's own checks of a layer, so that what passes here also loads."""
    groups = []
    for ports in model.build.groups.values():
        groups.append(group := graphs.Group({}, {}))
        for port in ports:
            if not port.shape or not all(0 < size <= _LARGEST_SIDE for size in port.shape):
                raise Misfit(model.name, f"has {port.name} {shape_text(port.shape)}, which no layer has")
            # The name keeps dtypes apart, and takes no bytes.
            dtype = np.dtype([(port.dtype.name, _NO_BYTES)])
            (group.inputs if port.side == "input" else group.outputs)[port.name] = graphs.Port(port.shape, dtype)
    return SimpleNamespace(name=model.name, groups=groups)


def _layers(survey: Survey, layers: Mapping[int, CompiledModel]) -> Iterator[Finding]:
    config, count = survey.config, survey.count
    windows = survey.attempt("config", survey.layout.windows) if count else None
    owners = survey.attempt("config", lambda: settings.cache_owners(config, count)) if windows else None
    survey.attempt("config", lambda: settings.norm_eps(config))
    if survey.has_per_layer_inputs and not survey.per_layer_size:
        message = (
            "The layers take Gemma 4's per_layer_input, but the config has no hidden_size_per_layer_input. "
            "Pass the model's own config as config=."
        )
        yield Finding("error", "config", message)
        return
    if not windows or not owners:
        return

    shapes = {number: geometry(model) for number, model in layers.items()}
    states = {number: size for number, model in layers.items() if (size := state_bytes(model))}
    passed: dict[int, Layer] = {}
    refused: dict[str, list[str]] = {}
    for number, model in layers.items():
        if owners[number] != number and owners[number] not in passed:
            continue  # the layer whose cache it reads has a finding of its own
        try:
            if number in states:
                RecurrentLayer(_graph(model), shape_of(model, "input")[-1])
            else:
                hidden = own.hidden_size if (own := shapes[number]) else 0
                cache_owner = passed.get(owners[number])
                passed[number] = Layer(_graph(model), windows[number], cache_owner, hidden, survey.per_layer_size)
        except Misfit as misfit:
            refused.setdefault(misfit.problem, []).append(model.name)
    for why, names in refused.items():
        alike = f" So {'does' if len(names) == 2 else 'do'} {some(names[1:], 3)}." if names[1:] else ""
        advice = "Check that the config and the layers come from the same model."
        yield Finding("error", names[0], f"{names[0]} {why}.{alike} {advice}")

    known = {number: own for number, own in shapes.items() if own}
    names_of = {number: layers[number].name for number in sorted(known | states)}
    inputs = {name: [port for port in layers[n].build.ports if port.name == "input"] for n, name in names_of.items()}
    sizes = {name: ports[0].shape[-1] for name, ports in inputs.items()}
    yield from _outliers(sizes, "error", "The hidden size", _SAME_BUILD)
    rows = {name: max(prod(port.shape[:-1]) for port in ports) for name, ports in inputs.items()}
    yield from _outliers({name: n if n > 1 else 0 for name, n in rows.items()}, "error", "The chunk", _SAME_BUILD)
    kinds = {name: ports[0].dtype.name for name, ports in inputs.items()}
    yield from _outliers(kinds, "error", "The dtype of the hidden state", _SAME_BUILD)
    yield from _outliers({names_of[n]: size for n, size in states.items()}, "error", "The state's size", _SAME_BUILD)
    yield from _linear_layers(survey, {number: number in states for number in names_of})
    for window in sorted(set(windows)):  # Gemma 4's two kinds of layer have caches of their own sizes
        kind = {names_of[n]: own for n, own in known.items() if windows[n] == window}
        widths = {name: own.kv_width for name, own in kind.items()}
        yield from _outliers(widths, "error", "The KV cache's width", f"{_SAME_BUILD} Check the config's layer_types.")
        reach = {name: some((f"{history}+{rows}" for rows, history in own.steps), 40) for name, own in kind.items()}
        yield from _outliers(reach, "error", "The list of shape groups (cached + new tokens)", _SAME_BUILD)

    heads, size = survey.stated("num_key_value_heads"), survey.stated("head_dim")
    found = {own.kv_width for own in known.values()}
    if heads and size and found and heads * size not in found:
        message = (
            f"The config has {plural(heads, 'KV head')} of {size}, or a cache {heads * size:,} wide, but the layers "
            f"have {some(sorted(found))}. Check that both come from the same model."
        )
        yield Finding("error", "config", message)


def _linear_layers(survey: Survey, is_linear: Mapping[int, bool]) -> Iterator[Finding]:
    """The loop here tells linear attention by its shapes, whereas axllm goes by the config."""
    config = survey.config
    if not (config.get("layer_types") or survey.stated("full_attention_interval")):
        if any(is_linear.values()):
            message = "Some layers have linear attention, so axllm needs layer_types or full_attention_interval."
            yield Finding("warning", "config", message)
        return
    kinds = settings.layer_types(config, survey.count)
    if others := [number for number, linear in is_linear.items() if linear != (kinds[number] == LINEAR)]:
        found = "a linear-attention state" if is_linear[others[0]] else "a KV cache"
        message = (
            f"By the config, layer {others[0]} is {kinds[others[0]]}, but it has {found}. Layers that differ: "
            f"{some(others)}. Check that both come from the same model."
        )
        yield Finding("error", "config", message)


def _files(survey: Survey) -> Iterator[Finding]:
    layout = survey.layout
    for role, table in survey.tables.items():
        if not table.is_plain:
            message = f"{table.source.name} is not little-endian and in C order. {_WRITE_AGAIN}"
            yield Finding("error", role, message)

    stated = str(survey.config.get("template_filename_axmodel") or "")
    if survey.layers and stated and not stated.endswith(str(layout.template)):
        message = f"template_filename_axmodel is {stated}, but the layers are {layout.template}. axllm needs it mended."
        yield Finding("warning", "config", message)

    # The .npy comes first here, whereas axllm reads only the headerless file.
    embeddings = survey.tables.get(EMBEDDINGS)
    if embeddings is not None and embeddings.source.name.endswith(EMBEDDINGS_NPY):
        raw = layout.folder.find(EMBEDDINGS_BIN)
        if raw and raw.size != 2 * embeddings.size:
            message = (
                f"It has {raw.size:,} bytes, but the {shape_text(embeddings.shape)} of {EMBEDDINGS_NPY} take "
                f"{2 * embeddings.size:,} in bfloat16. axllm reads this file. Delete both, and "
                "wb.axera.open(folder).mend(store) writes it again."
            )
            yield Finding("warning", EMBEDDINGS_BIN, message)
    elif embeddings is not None and not embeddings.offset and embeddings.source.size > 2 * embeddings.size:
        rows, width = embeddings.shape
        message = (
            f"The file has {plural(embeddings.source.size // (2 * width) - rows, 'spare row')} after the vocabulary's "
            f"{rows:,}, which nothing reads. axllm takes such a file only with use_mmap_load_embed in the config."
        )
        is_mapped = survey.config.get("b_use_mmap_load_embed", survey.config.get("use_mmap_load_embed"))
        yield Finding("note" if is_mapped else "warning", EMBEDDINGS, message)


def _tokenizer(survey: Survey) -> Iterator[Finding]:
    layout, table = survey.layout, survey.tables.get(EMBEDDINGS)
    rows = None if table is None else table.shape[0]
    prompter = survey.attempt("tokenizer", lambda: tokenizer_check.own_prompter(layout, rows))
    if prompter and prompter.tokenizer and prompter.template:
        survey.attempt("chat template", lambda: prompter.encode("Hello"))

    export = str(survey.config.get("url_tokenizer_model") or "")
    for place in layout.places if export.endswith(".txt") else []:
        with suppress(FormatError):  # a path outside the folder is not ours to read
            source = place.find(export)
            if source and (why := unknown.placeholder(File(source, export), "the tokenizer that axllm reads")):
                yield Finding("warning", export, why)
    if survey.layers and layout.tokenizer_folder() is None:
        message = 'There is no tokenizer.json. For prompts as text, use device.load(..., tokenizer="hf://owner/name").'
        yield Finding("note", "tokenizer", message)
