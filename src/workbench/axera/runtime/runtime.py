"""`wb.axera.open`, and the runtime folder that it gives."""

import os
from collections.abc import Iterable
from pathlib import Path
from statistics import mode
from typing import TYPE_CHECKING, Any

import pandas as pd

from workbench.axera import fit, settings
from workbench.axera.device.transfer import DevicePath
from workbench.axera.layout import Layout
from workbench.axera.model import CompiledModel
from workbench.axera.runtime import mending
from workbench.axera.runtime.check import check, geometry, state_bytes
from workbench.axera.runtime.survey import EMBEDDINGS, Survey
from workbench.core.checkpoint import Checkpoint, findings_table
from workbench.core.errors import ArgumentError, NotFoundError, warn
from workbench.core.folders import Folder
from workbench.core.listing import Listing
from workbench.core.scan import ExecutorLike
from workbench.core.text import byte_size, plural, printable, some
from workbench.storage.files import File
from workbench.storage.local import LocalFolder
from workbench.storage.locating import locate
from workbench.views import html

if TYPE_CHECKING:
    from workbench.embeddings.embeddings import Embeddings

_COLUMNS = ("name", "role", "layer", "bytes", "shape", "dtype", "chip", "cores", "compiler", "groups")
_GEOMETRY = ("hidden_size", "kv_width", "context", "chunk", "prefill", "state_bytes")


def open(path: Any, config: Any = None) -> Any:
    """An `.axmodel` as a `CompiledModel`, or a folder as a `Runtime`. Only headers are read, and no device is needed.

    `path` may be a URL or hf://owner/name. A folder's `config` is a path, a mapping or an object, in the runtime's
    terms or in Hugging Face's, and takes the place of its `config.json`.
    """
    if isinstance(path, CompiledModel | Runtime):
        return path if config is None else open(path.path, config)
    if isinstance(path, DevicePath) or not isinstance(path, str | os.PathLike):
        raise ArgumentError(
            f"{path!r:.200} is no path on this machine or URL. For a model on a device, use device.describe()."
        )
    place, *others = locate(path)
    if others:
        raise ArgumentError(f"{path} matches {len(others) + 1:,} files. Open one .axmodel, or their folder.")
    if isinstance(place, Folder):
        return Runtime(place, config)
    if config is not None:
        raise ArgumentError(f"config= describes a runtime folder, but {place.source.name} is one file.")
    model = CompiledModel(place)
    if model.is_damaged:
        warn(f"{model.name}: {model._findings()[0].message}")
    return model


class Runtime:
    """A compiled language model's folder. A local one is looked at afresh each time, so it can be mended in place."""

    def __init__(self, root: Folder, config: Any = None) -> None:
        self._root, self._config = root, None if config is None else settings.flat_config(config)
        self._first = Layout.find(root, self._config)
        self._surveyed: Survey | None = None

    @property
    def layout(self) -> Layout:
        """Where each file is."""
        return self._first if self._root.remote else Layout.find(self._root, self._config)

    @property
    def path(self) -> Any:
        """The folder with the compiled models, which may be a subfolder of the one opened: a `Path`, or an address."""
        folder = self.layout.folder
        return folder.path if isinstance(folder, LocalFolder) else folder.name

    @property
    def config(self) -> dict[str, Any]:
        """The config, with the keys of any `text_config` at the top; empty where there is none."""
        return dict(self.layout.config)

    def _survey(self) -> Survey:
        if self._surveyed is None or not self._root.remote:
            self._surveyed = Survey(self.layout)
        return self._surveyed

    @property
    def table(self) -> pd.DataFrame:
        """One row a file: its `role`, `layer` and `bytes`, a table's `shape` and `dtype`, and how a model was built.

        For a layer, `context` is the rows of its cache, `chunk` the prompt tokens that it takes at once, and
        `prefill` the longest prompt that it takes in chunks. A linear-attention layer has `state_bytes` instead.
        """
        return _table(self._survey())

    def model(self, which: int | str) -> CompiledModel:
        """A layer by its number, or "post"."""
        layout = self.layout
        if which == "post":
            return CompiledModel(layout.post())
        if isinstance(which, str) or which not in layout.layer_names:
            there = some(layout.layer_names, 40) or "none"
            error = ArgumentError if isinstance(which, str) else NotFoundError
            raise error(f'{layout.folder.name} has no layer {which!r}. Give "post" or a number: {there}.')
        return CompiledModel(File.inside(layout.folder, layout.layer_names[which]))

    def embeddings(self, name: str | None = None, tokenizer: Any = None) -> "Embeddings":
        """The token table, or with "per_layer" Gemma 4's table of inputs to each layer. Rows are read on demand.

        `tokenizer` is a file, a folder or an object; by default the folder's `tokenizer.json` is used.
        """
        from workbench.embeddings.embeddings import find_embeddings

        if name not in (None, "per_layer"):
            raise ArgumentError(f'A runtime folder has its token table and "per_layer", but no {name!r:.60}.')
        layout = self.layout
        array = layout.side_file("table") if name else layout.embeddings()
        tensor = "embed_tokens_per_layer.weight" if name else "model.embed_tokens.weight"
        listing = Listing.of({tensor: array}, os.path.basename(array.source.name))
        checkpoint = Checkpoint(listing, "axera", name=layout.folder.name, folder=layout.tokenizer_folder())
        return find_embeddings(checkpoint, tensor, tokenizer)

    def check(self, device: Any = None) -> pd.DataFrame:
        """What would stop or spoil a run, worst first: `severity`, `subject`, `message`. Nothing is loaded.

        Given a `Device`, also whether its chip, CMM and disk will do.
        """
        survey = self._survey()
        is_gemma4 = survey.has_per_layer_inputs or bool(survey.attempt("layers", lambda: survey.layout.is_gemma4))
        needs = [model._needs() for model in survey.models]
        return findings_table(check(survey) + fit.findings(device, needs, survey.sources, is_gemma4))

    def mend(self, store: Any, executor: ExecutorLike = None) -> list[str]:
        """Write the embeddings, side files, tokenizer and configs that the folder lacks, and give their names.

        `store` is the Hugging Face model that the folder was compiled from. No file that is there is changed, so
        delete a damaged one first.
        """
        from workbench.store.store import open as open_store

        return mending.mend(self._survey(), open_store(store).checkpoint, executor)

    def _title(self) -> str:
        return printable(str(self.config.get("model_name") or Path(self._root.name).name), 120)

    def __repr__(self) -> str:
        survey = self._survey()
        facts = ", ".join(f"{label} {value}" for label, value in _headline(survey).items())
        errors = sum(finding.severity == "error" for finding in check(survey))
        return printable(f"<{type(self).__name__} {self._title()}: {facts}; {plural(errors, 'error')}>")

    def _repr_html_(self) -> str:
        survey = self._survey()
        findings = check(survey)
        is_sound = all(finding.severity == "note" for finding in findings)
        return html.page(
            self._title(),
            "AXERA runtime folder",
            html.facts(_headline(survey)),
            html.banner("ok", "Every file is there, and their shapes agree.") if is_sound else None,
            *html.findings(findings),
            files_section(survey),
        )


def _table(survey: Survey) -> pd.DataFrame:
    def built(model: CompiledModel) -> dict[str, Any]:
        facts = {key: getattr(model, key) for key in ("name", "chip", "cores", "compiler")}
        return facts | {"bytes": model.source.size, "groups": len(model.build.groups)}

    rows = []
    for number, model in survey.layers.items():
        shapes = geometry(model)
        sizes = shapes._asdict() if shapes else {"state_bytes": state_bytes(model)}
        rows.append(built(model) | {"role": "layer", "layer": number} | sizes)
    if survey.post:
        rows.append(built(survey.post) | {"role": "post"})
    for role, array in survey.tables.items():
        stored = {"name": os.path.basename(array.source.name), "bytes": array.source.size}
        rows.append(stored | {"role": role, "shape": array.shape, "dtype": array.dtype.name})
    table = pd.DataFrame(
        [[row.get(key) for key in _COLUMNS + _GEOMETRY] for row in rows], None, _COLUMNS + _GEOMETRY, object
    )
    counts = dict.fromkeys(("layer", "cores", "groups", *_GEOMETRY), "Int64")
    return table.astype(counts | {"bytes": "int64"}).set_index("name")


def _commonest(values: Iterable[Any]) -> Any:
    return mode(list(filter(None, values)) or [None])


def _headline(survey: Survey) -> dict[str, str]:
    present, table = len(survey.layers), survey.tables.get(EMBEDDINGS)
    shapes = _commonest(map(geometry, survey.layers.values()))
    facts = {
        "layers": f"{present:,}" if present == survey.count else f"{present:,} of {survey.count:,}",
        "vocabulary": table is not None and f"{table.shape[0]:,}",
        "hidden size": table is not None and f"{table.shape[1]:,}",
        "context": shapes and f"{shapes.context:,}",
        "prefill": shapes and shapes.prefill and f"{shapes.prefill:,}",
        "chip": _commonest(model.chip for model in survey.models),
        "Pulsar2": _commonest(model.compiler for model in survey.models),
        "on disk": byte_size(sum(source.size for source in survey.sources)),
        "CMM at least": survey.models and byte_size(sum(model.cmm_bytes for model in survey.models)),
    }
    return {label: printable(value, 40) for label, value in facts.items() if value}


def files_section(survey: Survey) -> html.Html | None:
    """The files, with layers that are alike folded into one row."""
    alike: dict[tuple[str, str, str], list[tuple[str, int]]] = {}
    for name, row in zip((table := _table(survey)).index, table.to_dict("records"), strict=True):
        cell = {key: html.cell_text(key, value) for key, value in row.items()}
        holds = f"{cell['dtype']} {cell['shape']}" if cell["dtype"] else ""
        if cell["hidden_size"]:
            holds = f"{plural(row['groups'], 'group')}, KV {cell['context']} × {cell['kv_width']}"
        elif cell["state_bytes"]:
            holds = f"{plural(row['groups'], 'group')}, state of {byte_size(row['state_bytes'])}"
        cores = cell["cores"] and plural(row["cores"], "core")
        made = ", ".join(filter(None, [cell["chip"], cores, cell["compiler"] and f"Pulsar2 {cell['compiler']}"]))
        alike.setdefault((row["role"], holds, made), []).append((name, row["bytes"]))
    rows = []
    for (role, holds, made), files in alike.items():
        repeats = html.tag("span", f" ×{len(files):,}", cls="wb-repeats") if files[1:] else None
        name = html.tag("span", printable(files[0][0], 60), repeats, cls="wb-name")
        rows.append((name, role, holds, made, sum(size for _, size in files)))
    frame = pd.DataFrame(rows, columns=["file", "role", "holds", "built for", "bytes"])
    formats: dict[str, Any] = dict.fromkeys(("role", "holds", "built for"), html.unbroken)
    return html.section("Files", html.table(frame, formats=formats | {"file": html.Html})) if rows else None
