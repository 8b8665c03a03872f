"""A checkpoint mapped on to the index: each target with its sources, and all that is missing, unused or wrong."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import pandas as pd

from workbench.core.checkpoint import Checkpoint, Finding
from workbench.core.errors import ArgumentError
from workbench.core.text import plural, shape_text, some
from workbench.formats.sbs.config import TEXT_ONLY_IDS, Dialect, ModelConfig
from workbench.formats.sbs.index import Entry, scopes
from workbench.formats.sbs.models import as_trained
from workbench.gemma.conversion import sources
from workbench.gemma.conversion.derivations import Derivation, Naming, Read
from workbench.gemma.conversion.flax import Flax
from workbench.gemma.conversion.huggingface import HuggingFace
from workbench.gemma.conversion.native import Native
from workbench.models.config import stated_tie
from workbench.saving.completeness import require_complete
from workbench.saving.forecast import noting_refusal

_WIDEST_HEAD, _WIDEST_INPUT = 1024, 36864  # compiled into gemma.cpp
_GEMMA3_1B, _GEMMA3_270M = 15, 18
_NOT_GEMMA = "No Gemma has such a tensor."
_COMPARED = ("vocab_size", "att_cap", "final_cap")  # shapes show no difference in the last two


class PlannedTensor(NamedTuple):
    entry: Entry
    derivation: Derivation
    status: str  # ok, missing or wrong
    message: str


class Leftover(NamedTuple):
    name: str
    status: str  # unused, tied, or wrong for a weight that the config has no place for
    message: str


@dataclass(frozen=True)
class Draft:
    checkpoint: Checkpoint
    config: ModelConfig
    origin: str  # of the config
    dialect: Dialect
    naming: Naming
    targets: list[PlannedTensor]
    leftovers: list[Leftover]
    findings: list[Finding]

    def table(self) -> pd.DataFrame:
        rows: dict[str, tuple[object, ...]] = {}
        for entry, derivation, status, message in self.targets:
            names = tuple(read.name for read in derivation.reads)
            found = tuple(read.found for read in derivation.reads)
            expected = tuple(read.expected for read in derivation.reads)
            rows[entry.key] = status, names, found, expected, "; ".join(derivation.steps), entry.matrix_shape, message
        for name, status, message in self.leftovers:
            rows[name] = status, (name,), (self.naming.shape_of(name),), (), "", None, message
        columns = ["status", "sources", "found", "expected", "steps", "shape", "message"]
        return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="name"), columns)


def derive_all(naming: Naming, config: ModelConfig, dialect: str, reshape_att: bool) -> list[tuple[Entry, Derivation]]:
    require_sizes(config)
    found = scopes(config, reshape_att)
    return [(entry, naming.derive(scope, entry, dialect)) for scope in found for entry in scope.needed]


def draft(checkpoint: Checkpoint, given: ModelConfig | None = None, dialect: str | None = None) -> Draft:
    sources.require_plain_weights(checkpoint)
    sources.require_convertible(checkpoint)
    naming = sources.find_naming(checkpoint)
    sources.require_gemma(checkpoint, naming)
    if given is None:
        config, origin, findings = sources.find_config(checkpoint)
        config = replace(config, use_global_timescale=config.use_global_timescale or config.family == "gemma3")
        findings = [_refused_unless_given(found) if found.severity == "warning" else found for found in findings]
    else:
        config, origin, findings = given, "as given", _against_own_config(checkpoint, given)
    config = _with_true_query_scale(checkpoint, naming, config, findings)
    chosen = _choose_dialect(config, dialect)
    if dialect is not None:  # every loader of that dialect must know the id
        config = config.with_id_of_2025()
    if config.model_id == _GEMMA3_270M and config.use_global_timescale:
        config = replace(config, model_id=_GEMMA3_1B)
        message = "It is written under Gemma3_1B's id, since gemma.cpp up to October 2025 gives its own the wrong RoPE."
        findings.append(Finding("note", config.name, message))

    derivations = derive_all(naming, config, chosen, chosen == "early")
    targets = [_planned_tensor(checkpoint, entry, derivation) for entry, derivation in derivations]
    leftovers = find_leftovers(naming, config, (derivation for _, derivation in derivations))
    findings += [*_tensor_findings(config, targets, leftovers), *_model_findings(config, chosen)]
    with noting_refusal(findings, "files"):
        require_complete(checkpoint)
    if guess := _square_gating(config, naming):
        findings.append(guess if given else _refused_unless_given(guess))
    if naming.head and stated_tie(checkpoint.config) is False:
        message = "The config says that it is not tied to the embedding. Saving is refused unless the two are equal."
        findings.append(Finding("warning", naming.head, message))
    return Draft(checkpoint, config, origin, chosen, naming, targets, leftovers, findings)


def _refused_unless_given(finding: Finding) -> Finding:
    """The file might compute another model than the source. Passing the config is how a user accepts that."""
    way_out = "To convert all the same, pass config=wb.gemma.config(store), or --config with the model's folder."
    return Finding("error", finding.subject, f"{finding.message} {way_out}")


def _with_true_query_scale(
    checkpoint: Checkpoint, naming: Naming, config: ModelConfig, findings: list[Finding]
) -> ModelConfig:
    """Shapes do not show the query scale, and only Hugging Face weights with a config of their own are rescaled."""
    stated = sources.translation_of(checkpoint)
    if isinstance(naming, Native) or (stated and isinstance(naming, HuggingFace)):
        return config
    if stated and stated.query_scalar != config.query_scalar:
        message = (
            f"The model has {stated.query_scalar:g}, and gemma.cpp would use {config.query_scalar}. Only Hugging Face "
            "weights are rescaled for that, so convert from those."
        )
        findings.append(Finding("error", "query_pre_attn_scalar", message))
    elif not stated and (trained := as_trained(config)) != config:
        message = "Its queries are scaled as in Flax and transformers. gemma.cpp's own config for it has another scale."
        findings.append(Finding("note", config.name, message))
        return trained
    return config


def _choose_dialect(config: ModelConfig, dialect: str | None) -> Dialect:
    if config.family is None:
        raise ArgumentError(
            f"{config.name} has the model id {config.model_id}, and only those of wb.gemma.models() can be written. "
            "Pass config=."
        )
    if dialect not in (None, "early", "current"):
        raise ArgumentError(f'dialect= takes "current" or "early", not {dialect!r:.60}.')
    if dialect == "current" and config.dialect != "current":
        raise ArgumentError(f'gemma.cpp dropped {config.name} after release v0.1.4, which needs dialect="early".')
    return "early" if dialect == "early" else config.dialect


def require_sizes(config: ModelConfig) -> None:
    """Refuse sizes that make no model, before any shape is worked out from them."""
    vit = config.vit
    for layer in {*config.layers, *vit.layers}:
        sizes = [config.model_dim, config.vocab_size, layer.ff_hidden_dim, layer.heads, layer.kv_heads, layer.qkv_dim]
        if vit.layers:
            sizes += [vit.model_dim, vit.seq_len, vit.patch_width]
        if layer.griffin_dim:
            sizes.append(layer.conv1d_width)
        if min(sizes) < 1 or layer.heads % layer.kv_heads or layer.griffin_dim % layer.heads:
            raise ArgumentError(
                f"{config.name} has {layer}. Every size must be positive, kv_heads must divide heads, and heads "
                "must divide griffin_dim. Correct the config."
            )
        if layer in vit.layers and layer.heads != layer.kv_heads:
            raise ArgumentError(
                f"The vision tower of {config.name} needs as many kv_heads as heads. Correct the config."
            )
        if layer.griffin_dim not in (0, config.model_dim):
            raise ArgumentError(
                f"The recurrent blocks of {config.name} are {layer.griffin_dim:,} wide, but gemma.cpp runs only "
                f"those as wide as the model, {config.model_dim:,}."
            )


def _against_own_config(checkpoint: Checkpoint, given: ModelConfig) -> list[Finding]:
    """A config that is given has the last word, but where it differs from the checkpoint's own, that is said."""
    if (stated := sources.translation_of(checkpoint)) is None:
        return []

    def settings(config: ModelConfig) -> dict[str, object]:
        local = [None if window == config.max_seq_len else window for window in config.windows]
        heads = {name: getattr(config.layers[0], name) for name in ("heads", "kv_heads", "qkv_dim")}
        return {name: getattr(config, name) for name in _COMPARED} | heads | {"windows": local[:6]}

    ours, theirs = settings(given), settings(stated.config)
    findings = [found._replace(severity="warning") for found in stated.findings]
    if differences := [f"{key} is {ours[key]}, not {theirs[key]}" for key in ours if ours[key] != theirs[key]]:
        message = f"The config given differs from the checkpoint's own: {'; '.join(differences)}."
        findings.append(Finding("warning", "config", message))
    return findings


def _planned_tensor(checkpoint: Checkpoint, entry: Entry, derivation: Derivation) -> PlannedTensor:
    faults = [fault for read in derivation.reads if (fault := _fault(checkpoint, read))]
    if any(read.found is None for read in derivation.reads):
        status = "missing"
    elif faults:
        status = "wrong"
    else:
        status = "ok"
    return PlannedTensor(entry, derivation, status, " ".join(faults))


def _fault(checkpoint: Checkpoint, read: Read) -> str:
    name, found, expected = read
    if found is None:
        return f"{name} is missing{f', since {checkpoint.absent[name]}' if name in checkpoint.absent else ''}."
    if found != expected:
        hint = ""
        if len(found) == len(expected) > 1 and found[1:] == expected[1:]:
            surplus = found[0] - expected[0]
            hint = f": {plural(abs(surplus), 'row')} too {'many' if surplus > 0 else 'few'}"
        elif sorted(found) == sorted(expected):
            hint = ": its axes are in another order"
        return f"{name} has shape {shape_text(found)}, expected {shape_text(expected)}{hint}."
    array = checkpoint.listing[name]
    if array.why_unreadable:
        return f"{name} cannot be read: {array.why_unreadable}."
    return "" if array.dtype.is_floating else f"{name} is {array.dtype}, expected floats. Dequantise it first."


def find_leftovers(naming: Naming, config: ModelConfig, derivations: Iterable[Derivation]) -> list[Leftover]:
    used, listing = {read.name for derivation in derivations for read in derivation.reads}, naming.listing

    def leftover(name: str) -> Leftover:
        part = naming.part_of(name)
        if name == naming.head:
            return Leftover(name, "tied", "gemma.cpp uses the embedding in its place; saving checks that they agree.")
        if part == "llm" or (part == "vit" and config.vit.layers):
            return Leftover(name, "wrong", f"{name} is part of the model, but {config.name} has no place for it.")
        reasons = {"spare": "Not a weight that the model runs with.", "vit": "The config has no vision tower."}
        return Leftover(name, "unused", reasons.get(part, _NOT_GEMMA))

    return [leftover(name) for name in listing.names[listing.order].tolist() if name not in used]


def about(subject: str, message: str) -> str:
    """A message that names its subject once."""
    return message if subject in message else f"{subject}: {message}"


def _tensor_findings(config: ModelConfig, targets: list[PlannedTensor], leftovers: list[Leftover]) -> list[Finding]:
    findings = []
    missing = [target for target in targets if target.status == "missing"]
    wrong = [(target.entry.key, target.message) for target in targets if target.status == "wrong"]
    wrong += [(name, message) for name, status, message in leftovers if status == "wrong"]
    no_tower = config.vit.layers and all(
        target.status == "missing" for target in targets if target.entry.scope == "vit"
    )
    advice = "For the text model alone, pass config=plan.config.without_vit()." if no_tower else ""
    for faults, what, way_out in (
        ([(target.entry.key, target.message) for target in missing], "missing", advice),
        (wrong, "wrong", "Check that the config is this checkpoint's, or drop() what the model does not use."),
    ):
        if faults:
            first = " ".join(dict.fromkeys(about(key, message) for key, message in faults[:3]))
            message = f"{plural(len(faults), 'tensor is', 'tensors are')} {what}. {first} {way_out}"
            findings.append(Finding("error", faults[0][0], message.strip()))
    if foreign := [name for name, _, message in leftovers if message == _NOT_GEMMA]:
        message = (
            f"No Gemma has {plural(len(foreign), 'tensor')} of this model ({some(foreign)}), so gemma.cpp would "
            "compute another one. To convert the rest, drop() them first, or choose the others with --select."
        )
        findings.append(Finding("error", foreign[0], message))
    return findings


def _model_findings(config: ModelConfig, dialect: Dialect) -> list[Finding]:
    findings, layer = [], config.layers[0]
    widths = {"vocab_size": config.vocab_size, "model_dim": config.model_dim, "ff_hidden_dim": layer.ff_hidden_dim}
    unfit = [f"{name} {size:,} is no multiple of 4" for name, size in widths.items() if size % 4]
    limited = ("qkv_dim", layer.qkv_dim, _WIDEST_HEAD), ("ff_hidden_dim", layer.ff_hidden_dim, _WIDEST_INPUT)
    unfit += [f"{name} {size:,} is above {most:,}" for name, size, most in limited if size > most]
    if unfit:
        message = f"gemma.cpp would refuse to run this model: {'; '.join(unfit)}. Use another runtime, or other sizes."
        findings.append(Finding("error", "config", message))
    if config.family == "gemma3" and not config.use_global_timescale:
        message = "The config lacks use_global_timescale, so newer gemma.cpp will give global layers the wrong RoPE."
        findings.append(Finding("note", "config", message))
    if config.model_id in TEXT_ONLY_IDS.values():
        message = (
            f"It has the model id {config.model_id}, for Gemma 3 without its vision tower, and a gemma.cpp of 2025 "
            'aborts on that. For such a build, pass dialect="current".'
        )
        findings.append(Finding("note", config.name, message))
    elif (
        dialect == "current"
        and config.family == "gemma3"
        and config.wrapping == "pt"
        and config.model_id != _GEMMA3_270M
    ):
        message = (
            "A gemma.cpp that has Gemma 4 puts every prompt for this model id into chat turns, though this is a base "
            "model. For such a build, pass config=plan.config.replace(model_id=20) and no dialect."
        )
        findings.append(Finding("note", config.name, message))
    if dialect == "current" and layer.heads == layer.kv_heads:
        message = 'gemma.cpp no longer supports as many kv_heads as heads; release v0.1.4 does, with dialect="early".'
        findings.append(Finding("note", "config", message))
    return findings


def _square_gating(config: ModelConfig, naming: Naming) -> Finding | None:
    layer = config.layers[0]
    if not isinstance(naming, Flax) or layer.ff_hidden_dim != config.model_dim:
        return None
    order = "(2, ff_hidden_dim, model_dim)" if layer.optimized_gating else "(2, model_dim, ff_hidden_dim)"
    message = f"Its matrices are square, so the config's optimized_gating decides: it is read as {order}."
    return Finding("warning", "gating_ein", message)
