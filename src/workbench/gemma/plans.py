"""`wb.gemma.plan`."""

import os
import re
from dataclasses import replace
from typing import Any, Literal

import pandas as pd

from workbench.core.checkpoint import findings_table
from workbench.core.errors import ArgumentError
from workbench.core.scan import ExecutorLike
from workbench.core.text import byte_size, plural, printable, shape_text
from workbench.gemma import configs
from workbench.gemma.conversion import planning, writing
from workbench.gemma.conversion.planning import Draft
from workbench.gemma.indexes import folded_name, wide_cell
from workbench.store.store import Store
from workbench.store.store import open as open_store
from workbench.views import html


class Plan:
    """How a checkpoint becomes a `.sbs` file. Making it reads no values."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self.config = configs.Config.of(draft.config, getattr(draft.config, "stated", None))
        self.dialect = draft.dialect

    @property
    def table(self) -> pd.DataFrame:
        """One row for each tensor of the file, then one for each source that is left over.

        `status` is ok, missing, wrong, unused or tied. `sources` are names, with their shapes as `found` and as
        `expected`. `steps` lead from them to `shape`, the rows and columns in the file. `message` says what is amiss.
        """
        return self._draft.table()

    @property
    def findings(self) -> pd.DataFrame:
        """What stops the conversion or is worth knowing, worst first: `severity`, `subject`, `message`."""
        return findings_table(self._draft.findings)

    @property
    def ok(self) -> bool:
        """Whether names, shapes and config allow saving."""
        return all(found.severity != "error" for found in self._draft.findings)

    def save(
        self,
        path: str | os.PathLike[str],
        dtype: Any = None,
        tokenizer: Any = None,
        *,
        overwrite: bool = False,
        executor: ExecutorLike = None,
    ) -> Store:
        """Write the `.sbs` file, with its config and tokenizer, and open it.

        `dtype` is "float32", "bfloat16" or "sfp"; by default the source's precision is kept. `tokenizer` is a
        SentencePiece model or its folder, by default the `tokenizer.model` beside the weights; False leaves it out.
        NaN or Inf in a source is refused, and so is an `lm_head` that differs from the embedding.
        """
        written = writing.save(self._draft, path, dtype, tokenizer, overwrite, executor)
        return Store(replace(written, opened=written.listing))

    def check(
        self,
        path: str | os.PathLike[str] | None = None,
        dtype: Any = None,
        tokenizer: Any = None,
        *,
        overwrite: bool = False,
        executor: ExecutorLike = None,
    ) -> pd.DataFrame:
        """`findings`, and what else `save` would refuse with these arguments. It reads every value and writes none."""
        return findings_table(writing.check(self._draft, path, dtype, tokenizer, overwrite, executor))

    def __repr__(self) -> str:
        return self.describe(self.findings)

    def describe(self, findings: pd.DataFrame) -> str:
        """The plan as text, with `findings`, such as those of `check`."""
        counts = ", ".join(f"{count:,} {status}" for status, count in self.table["status"].value_counts().items())
        lines = [f"<Plan for {self.config.name}, {self.dialect} dialect: {counts}>"]
        lines += [
            f"{severity}: {planning.about(subject, message)}" for severity, subject, message in findings.to_numpy()
        ]
        return "\n".join(printable(line, 1200) for line in lines)

    def _repr_html_(self) -> str:
        draft, table = self._draft, self.table
        counts = table["status"].value_counts()
        figures: dict[str, object] = {"tensors ready": f"{counts.get('ok', 0):,} of {len(draft.targets):,}"}
        figures |= {status: f"{counts[status]:,}" for status in ("missing", "wrong", "unused") if status in counts}
        sizes = {"as it is": writing.stored_bytes(draft), "in sfp": writing.stored_bytes(draft, "sfp")}
        figures |= {label: byte_size(nbytes) for label, nbytes in sizes.items()}
        banners = html.findings(draft.findings, 8, ".findings")
        if self.ok:
            loader = configs.loader_of(self.config, self.dialect)
            banners.insert(0, html.banner("ok", f"Ready: save() writes the {self.dialect} dialect, for {loader}."))
        faults, fine = table.query("status in ('missing', 'wrong')"), table.query("status == 'ok'")
        spare = table.query("status in ('unused', 'tied')")
        return html.page(
            f"{draft.checkpoint.name or 'Store'} → {self.config.name}",
            f"{draft.naming.title} names; config {draft.origin}; prompt wrapping “{self.config.wrapping}”",
            html.facts(figures),
            *banners,
            *(
                html.section(title, html.table(rows[["status", "message"]], 12), is_open=False)
                for title, rows in (("What does not fit", faults), (f"{plural(len(spare), 'tensor')} left out", spare))
                if len(rows)
            ),
            html.section("Sources and steps", _folded(fine), is_open=self.ok) if len(fine) else None,
        )


def _folded(table: pd.DataFrame) -> html.Html:
    """Rows that differ only in their layer, as one."""
    alike: dict[tuple[str, ...], list[str]] = {}
    for name, sources, found, steps, shape in table[["sources", "found", "steps", "shape"]].itertuples():
        short = [re.sub(r".*(layers?|block|blocks|attention_type)([._/]\d+)?[./]", "", source) for source in sources]
        lines = "\n".join(f"{source} {shape_text(size)}" for source, size in zip(short, found, strict=True))
        key = re.sub(r"_\d+$", "_*", name), shape_text(shape), lines, re.sub(r"slice \d+", "its slice", steps)
        alike.setdefault(key, []).append(name)
    rows = [(folded_name(names[0], name, len(names)), *rest) for (name, *rest), names in alike.items()]
    formats: dict[str, html.Format] = {
        "target": html.Html,
        "shape": html.unbroken,
        "steps": wide_cell,
        "sources": lambda lines: html.tag("div", *(html.tag("div", html.unbroken(line)) for line in lines.split("\n"))),
    }
    return html.table(pd.DataFrame(rows, columns=["target", "shape", "sources", "steps"]), formats=formats)


def plan(store: Any, config: Any = None, *, dialect: Literal["current", "early"] | None = None) -> Plan:
    """Map a Hugging Face, Flax or `.sbs` checkpoint on to the tensors that gemma.cpp loads.

    `config` is whatever `wb.gemma.config` takes; by default it is the checkpoint's own, or is inferred from its
    shapes. The dialect is the current one, except for the models that only release v0.1.4 loads. Gemma 3 from 4B up,
    without its vision tower, gets a model id of 2026; naming a dialect gives an id that all its loaders know.

    >>> tiny = wb.gemma.config("GemmaTiny")
    >>> weights = {e.key: np.ones(e.matrix_shape, np.float32) for e in wb.gemma.index(tiny, layer="all")}
    >>> plan = wb.gemma.plan(weights)
    >>> plan
    <Plan for GemmaTiny, early dialect: 20 ok>
    >>> plan.save("tiny.sbs", "sfp", tokenizer=False)["linear_w_0"].dtype
    'sfp'
    """
    if hasattr(store, "merge") and hasattr(store, "delta"):
        raise ArgumentError("gemma.cpp loads whole weights, not an adapter. Use wb.gemma.plan(adapter.merge(base)).")
    checkpoint = open_store(store).checkpoint
    given = None if config is None else configs.config(config)
    if given and given.stated and "model_type" not in checkpoint.config and checkpoint.format != "sbs":
        checkpoint = replace(checkpoint, config=given.stated)
    return Plan(planning.draft(checkpoint, given, dialect))
