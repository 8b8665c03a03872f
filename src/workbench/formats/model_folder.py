"""Folders as people have them: which files are the checkpoint, and what is left out."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from workbench.core.checkpoint import Checkpoint, Finding, Gap
from workbench.core.errors import ArgumentError, FormatError, NotFoundError
from workbench.core.folders import Folder
from workbench.core.names import natural_sorted
from workbench.core.parallel import in_parallel
from workbench.core.text import plural, some
from workbench.formats import files, registry, unknown
from workbench.formats.base import Format
from workbench.formats.files import shard_set
from workbench.formats.hdf5 import keras_index
from workbench.formats.tensorflow import places as tensorflow
from workbench.storage.files import SHARD, STANDARD_STEMS, File, stem_of

# Names only narrow down and rank the candidates; a file's format is always told from its bytes.
WEIGHT_SUFFIXES = (
    *registry.suffixes_of("safetensors"),
    ".bin",
    *registry.suffixes_of("pytorch", "npz", "npy", "gguf", "sbs", "flax", "onnx", "axmodel"),
    *registry.suffixes_of("keras", "hdf5", "tflite"),
    ".ot",  # not read, but opening one says so
)
SIDE_FILE = re.compile(
    r"^\.|^events\.out|\.(jsonl?|txt|md|py|ipynb|jinja|ya?ml|toml|csv|tsv|log|html|png|jpe?g|gif|svg|pdf|model|spm"
    r"|tiktoken|onnx_data|data|meta|lock|part|partial|tmp|incomplete)$|^(LICENSE|NOTICE|README)|\.data-\d+-of-\d+$",
    re.I,
)
_TRAINING_STATE = re.compile(
    r"^(training_args|optimizer|scheduler|scaler|sampler|rng_state|random_states|dl_state_dict)([_-]?\d+)?[.-]"
    r"|_optim_states\.|\.pdopt$"
)
_INDEX = re.compile(r"(?P<weights>.+)\.index(?P<variant>\.\w+)?\.json")
_STEP = re.compile(r"(checkpoint|ckpt|step|global_step|epoch|iter)[-_=]?\d+.*|\d+/", re.I)
_CONFIGS = ("config.json", "adapter_config.json", "params.json")
# Formats that hold much else besides weights. Such a file is a folder's checkpoint only where nothing else is.
_LAST_RESORTS = ("pickle", "archive")
_MOST_PROBED = 200  # files of unknown kind, or subfolders, that are looked into


def open_folder(folder: Folder) -> Checkpoint:
    if format := registry.format_of_folder(folder, registry.BUILT_IN):
        return _read_folder(format, folder)
    entries = folder.entries()
    if not _has_usual_names(entries) and (format := registry.format_of_folder(folder, registry.plugins())):
        return _read_folder(format, folder)
    if "model_index.json" in entries and (pipeline := _open_pipeline(folder, entries)):
        return pipeline
    if not _has_usual_names(entries) and "variables/" in entries and tensorflow.is_saved_model(entries):
        return open_saved_model(folder)
    if kind := unknown.foreign_kind(_telling_names(folder, entries)):
        raise FormatError(f"{folder.name} is {kind}.")
    candidates = candidates_in(folder, entries)
    if not candidates and tensorflow.is_saved_model(entries):
        return open_saved_model(folder)
    if not candidates:
        raise _no_weights(folder, entries)
    if latest := tensorflow.latest(folder, candidates):
        chosen, others = latest, [name for name in candidates if name != latest]
    else:
        chosen, *others = _ranked(folder, candidates, entries)
    if _INDEX.fullmatch(chosen):
        checkpoint = files.open_index(File.inside(folder, chosen))
    elif SHARD.fullmatch(chosen):
        checkpoint = files.open_numbered(folder, chosen)
    else:
        checkpoint = files.open_part(File.inside(folder, chosen))
    used = set(checkpoint.listing.files.tolist()) | {finding.subject for finding in checkpoint.findings}
    # Shards of an earlier save, with another count, passed for this index's own.
    stale = [name for name in entries if SHARD.fullmatch(name) and _name_parts(name) == _name_parts(chosen)]
    used_sets = set(map(shard_set, used))
    others = [name for name in others + stale if shard_set(name) not in used_sets]
    return files.with_config(files.with_findings(checkpoint, _left_out(folder, entries, others)))


def open_saved_model(folder: Folder) -> Checkpoint:
    checkpoint = files.read_file(tensorflow.saved_model_index(folder))
    return files.with_config(replace(checkpoint, config=tensorflow.saved_model_config(folder)))


def _telling_names(folder: Folder, entries: Sequence[str]) -> Sequence[str]:
    """The names that show a Core ML package, which is a folder."""
    if "Manifest.json" in entries and "Data/" in entries:
        return folder.subfolder("Data").entries()
    return [] if _has_usual_names(entries) else entries


def _read_folder(format: Format, folder: Folder) -> Checkpoint:
    return files.with_config(replace(format.load_reader().read_folder(folder), folder=folder))


def _has_usual_names(entries: Sequence[str]) -> bool:
    """Whether it is a Hugging Face model or pipeline, which opens without a search for plugins."""
    weights = (name for name in entries if name.endswith(WEIGHT_SUFFIXES))
    return "model_index.json" in entries or any(stem_of(name) in STANDARD_STEMS for name in weights)


def candidates_in(folder: Folder, entries: Sequence[str]) -> list[str]:
    """One name for each checkpoint in the folder: its index, its first shard or its only file."""
    names = [name for name in entries if not name.endswith("/") and not _TRAINING_STATE.search(name)]
    indexes = [name for name in names if _INDEX.fullmatch(name) and not name.startswith(".")]
    names = [name for name in names if not SIDE_FILE.search(name)]
    weights = keras_index.with_indexes((name for name in names if name.endswith(WEIGHT_SUFFIXES)), entries)
    if not indexes and not any(stem_of(name) in STANDARD_STEMS for name in weights):
        unusual = islice((name for name in names if not name.endswith(WEIGHT_SUFFIXES)), _MOST_PROBED)
        sources = {name: source for name in unusual if (source := folder.find(name))}
        formats = {name: registry.format_of(File(source, name, folder)) for name, source in sources.items()}
        known = {name: format.name for name, format in formats.items() if format}
        weights += [name for name, format in known.items() if format not in _LAST_RESORTS]
        if not weights:
            weights = [name for name in known if name.endswith((".pdparams", ".nemo"))] or list(known)
    if any(name.endswith(".onnx") for name in weights):
        weights = [name for name in weights if not _is_external_data(folder, name)]
    shards = {index: _shards_of(folder, index, weights) for index in indexes}
    # An index whose shards were deleted, beside other weights, is a leftover.
    live = [index for index in indexes if shards[index] or not weights]
    indexed = {name for names in shards.values() for name in names}
    sets = {shard_set(name): name for name in reversed(weights) if name not in indexed}
    return natural_sorted([*live, *sets.values()])


def _is_external_data(folder: Folder, name: str) -> bool:
    """ONNX's raw values often go by a name such as weights.bin."""
    if not name.endswith(".bin") or stem_of(name) == "pytorch_model" or not (source := folder.find(name)):
        return False
    return not registry.format_of(File(source, name, folder))


def _shards_of(folder: Folder, index: str, weights: Sequence[str]) -> list[str]:
    """The files that belong to an index. It is large, so it is read only where their names do not tell."""
    if alike := [name for name in weights if SHARD.fullmatch(name) and _name_parts(name) == _name_parts(index)]:
        return alike
    try:
        named = sorted(set(files.read_index(File.inside(folder, index))[0].values())) if weights else []
    except FormatError:
        return [index]  # it stays a candidate, and opening it says what is wrong
    is_live = named and (not set(named).isdisjoint(weights) or folder.find(named[0]))
    return named if is_live else []


def _name_parts(name: str) -> frozenset[str]:
    """The parts that an index's name shares with its shards', in whatever order a variant puts them."""
    return frozenset(re.sub(r"-\d+-of-\d+", "", name).split(".")) - {"index", "json"}


class _Rank(NamedTuple):
    """Lower is preferred, field by field, as transformers does."""

    role: int  # a model's weights, then an adapter's, then those with any other name
    name_parts: int  # no variant before one such as .fp16
    suffix: int  # safetensors first
    stem: int
    packaging: int  # one file, then an index, then shards with none


def _rank(name: str) -> _Rank:
    stem, parts = stem_of(name), _name_parts(name)
    if stem in STANDARD_STEMS:
        stem_rank = STANDARD_STEMS.index(stem)
        role = 0 if stem_rank < STANDARD_STEMS.index("adapter_model") else 1
    else:
        stem_rank, role = len(STANDARD_STEMS), 2
    suffix_rank = next((n for n, suffix in enumerate(WEIGHT_SUFFIXES) if suffix[1:] in parts), len(WEIGHT_SUFFIXES))
    packaging = 0
    if SHARD.fullmatch(name):
        packaging = 2
    elif _INDEX.fullmatch(name):
        packaging = 1
    return _Rank(role, len(parts), suffix_rank, stem_rank, packaging)


def _ranked(folder: Folder, candidates: list[str], entries: Sequence[str]) -> list[str]:
    """The candidates with the one to open first, or an error where they are not copies of one model."""
    ranked = sorted(candidates, key=_rank)
    standard = [name for name in ranked if stem_of(name) in STANDARD_STEMS]
    same_name = len({_name_parts(name) - {suffix[1:] for suffix in WEIGHT_SUFFIXES} for name in ranked}) == 1
    declared = standard and (_INDEX.fullmatch(ranked[0]) or any(name in entries for name in _CONFIGS))
    tied = len(ranked) > 1 and _rank(ranked[0]) == _rank(ranked[1])
    if not tied and (same_name or len(standard) == len(ranked) or declared):
        return ranked
    files.refuse_ranks(candidates)
    if any(name.endswith("_together.axmodel") for name in candidates):
        raise ArgumentError(f"{folder.name} is an AXERA runtime folder. Open it with wb.axera.open().")
    raise ArgumentError(
        f"{folder.name} holds {len(ranked):,} separate checkpoints: {some(map(shard_set, candidates), 12)}. Open one "
        "of them. If they are parts of one model, open a glob or a list; if they are steps of a run, use wb.history()."
    )


def _subfolders_with_weights(folder: Folder, entries: Sequence[str]) -> list[str]:
    def has_weights(name: str) -> bool:
        try:
            inside = folder.subfolder(name).entries()
        except OSError:
            return False
        return any(
            entry.endswith((*WEIGHT_SUFFIXES, ".distcp", "_METADATA", ".index", "saved_model.pb")) for entry in inside
        )

    names = [name for name in entries if name.endswith("/") and not name.startswith(".")]
    return natural_sorted([name for name in names[:_MOST_PROBED] if _STEP.fullmatch(name) or has_weights(name)])


def _history_hint(folder: Folder, subfolders: Sequence[str]) -> str:
    steps = [name for name in subfolders if _STEP.fullmatch(name)]
    return f" To follow the training run, use wb.history({folder.name!r})." if len(steps) > 1 else ""


def _no_weights(folder: Folder, entries: Sequence[str]) -> Exception:
    if subfolders := _subfolders_with_weights(folder, entries):
        return ArgumentError(
            f"{folder.name} has no weights of its own, but has {plural(len(subfolders), 'subfolder')} with some: "
            f"{some(subfolders, 12)}. Open one of them.{_history_hint(folder, subfolders)}"
        )
    if "snapshots/" in entries:
        return ArgumentError(f"{folder.name} is a Hub cache entry. Open a folder under snapshots/, or hf://owner/name.")
    if data := next((name for name in entries if ".data-00000-of-" in name), None):
        return FormatError(
            f"{folder.name} holds {data}, the values of a TensorFlow checkpoint, but the .index file with their names "
            "is missing or damaged. Download or copy it again."
        )
    held = f"It holds {some(entries, 12)}" if entries else "It is empty, or cannot be listed"
    return NotFoundError(f"{folder.name} has no checkpoint in it. {held}.")


def _left_out(folder: Folder, entries: Sequence[str], others: Sequence[str]) -> list[Finding]:
    subfolders = _subfolders_with_weights(folder, entries)
    groups = (
        ("other weights", list(dict.fromkeys(map(shard_set, others))), ""),
        ("training state", [name for name in entries if _TRAINING_STATE.search(name)], ""),
        ("subfolders", subfolders, _history_hint(folder, subfolders)),
    )
    return [
        Finding("note", names[0], f"Left out, as {what}: {some(names, 8)}.{hint}")
        for what, names, hint in groups
        if names
    ]


def _open_pipeline(folder: Folder, entries: Sequence[str]) -> Checkpoint | None:
    """A diffusers pipeline: each component's tensors under its name."""
    config = folder.read_json("model_index.json") or {}
    subfolders = {name: folder.subfolder(name) for name in config if f"{name}/" in entries}
    components = [name for name, inside in subfolders.items() if candidates_in(inside, inside.entries())]
    if not components:
        return None
    opened = in_parallel(lambda name: open_folder(subfolders[name]), components, folder.remote)
    parts, absent = [], {}
    for name, part in zip(components, opened, strict=True):
        listing = replace(part.listing, names=f"{name}." + part.listing.names, files=f"{name}/" + part.listing.files)
        findings = tuple(finding._replace(subject=f"{name}/{finding.subject}") for finding in part.findings)
        parts.append(replace(part, listing=listing, findings=findings))
        absent.update({f"{name}.{tensor}": why for tensor, why in part.absent.items()})
        config[name] = dict(part.config) or config[name]
    rest = [name for name in entries if name.removesuffix("/") not in components]
    pipeline = replace(files.join(parts, {}), config=config, folder=folder, absent=absent)
    # Only a model has a config.json; a scheduler's or a tokenizer's has another name.
    weightless = [name for name, inside in subfolders.items() if name not in components and inside.find("config.json")]
    message = "This component has a config.json but no weights, so its tensors are missing. Download or copy them."
    missing = [Gap("warning", f"{name}/", message) for name in weightless]
    return files.with_findings(pipeline, [*missing, *_left_out(folder, rest, candidates_in(folder, rest))])
