"""The static display of a store. It reads no values, and its size does not depend on the store's."""

import reprlib
from collections.abc import Mapping
from itertools import islice
from typing import Any

import pandas as pd

from workbench.analysis.summary import Summary, dtype_totals
from workbench.convert.packed import detect
from workbench.core.checkpoint import Checkpoint
from workbench.core.text import byte_size, plural, printable, short_count
from workbench.formats.gguf_metadata import peek
from workbench.views import html
from workbench.views.colours import PALETTE
from workbench.views.html import Html, tag

_MOST_MODULES, _MOST_FINDINGS, _MOST_SETTINGS = 40, 3, 30
_repr = reprlib.Repr()
_repr.maxlevel, _repr.maxother = 2, 100


def overview(checkpoint: Checkpoint) -> Html:
    listing = checkpoint.listing
    return html.page(
        _brief(checkpoint.name, 120) or "Store",
        kind_text(checkpoint),
        *findings(checkpoint, "error", "warning"),
        html.facts(totals(checkpoint)),
        *([_dtype_bar(dtype_totals(listing)), _module_tree(Summary(listing))] if len(listing) else []),
        *findings(checkpoint, "note"),
        _settings("Config", checkpoint.config),
        _settings("Metadata", checkpoint.metadata),
    )


def one_line(checkpoint: Checkpoint) -> str:
    figures = ", ".join(f"{value} {label}" for label, value in totals(checkpoint).items())
    damage = f"; damaged: {plural(len(checkpoint.damage), 'problem')}" if checkpoint.damage else ""
    return f"{printable(checkpoint.name, 200)} ({kind_text(checkpoint)}): {figures}{damage}".lstrip()


def kind_text(checkpoint: Checkpoint) -> str:
    """The format, the model's type and any packed quantisation."""
    packing = detect(checkpoint)
    parts = checkpoint.format, checkpoint.config.get("model_type"), packing and packing.scheme
    return " · ".join(_brief(part, 80) for part in parts if isinstance(part, str) and part)


def totals(checkpoint: Checkpoint) -> dict[str, str]:
    """Headline figures, by label. Tied tensors count once, and packed weights by what they stand for."""
    listing, packing = checkpoint.listing, detect(checkpoint)
    counted, files = listing.counted, len(pd.unique(listing.files))
    params = int(listing.params[counted].sum()) if packing is None or packing.params is None else packing.params
    figures = {
        "tensor" if len(listing) == 1 else "tensors": f"{len(listing):,}",
        "stored values" if packing and packing.params is None else "parameters": short_count(params),
        "in all": byte_size(int(listing.nbytes[counted].sum())),
    }
    more = {"files": files * (files > 1), "tied": int((~counted).sum()), "lost": len(checkpoint.absent)}
    return figures | {label: f"{count:,}" for label, count in more.items() if count}


def findings(checkpoint: Checkpoint, *severities: str) -> list[Html]:
    """Banners for the first few findings of these severities."""
    found = [finding for severity in severities for finding in checkpoint.findings if finding.severity == severity]
    banners = [
        html.banner(
            severity, *([] if severity == "note" else [tag("b", _brief(subject, 100)), ": "]), _brief(text, 600)
        )
        for severity, subject, text in found[:_MOST_FINDINGS]
    ]
    if len(found) > _MOST_FINDINGS:
        banners.append(html.banner(found[0].severity, f"store.check() lists {len(found) - _MOST_FINDINGS:,} more."))
    return banners


def share_text(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 or not share else "<0.1%"


def _brief(text: str, width: int) -> str:
    """Escapes make text longer, so it is cut again after them."""
    return printable(printable(text, width), width)


def _dtype_bar(dtypes: pd.DataFrame) -> Html:
    shown = list(zip(dtypes.index, dtypes["bytes"].tolist(), PALETTE, strict=False))
    parts = (tag("i", style=f"flex:{size};background:{colour}") for _, size, colour in shown)
    keys = (
        tag(
            "span",
            tag("i", style=f"background:{colour}"),
            _brief(name, 30),
            " ",
            tag("span", byte_size(size), cls="wb-quiet"),
            " ",
        )
        for name, size, colour in shown
    )
    rest = len(dtypes) - len(shown)
    more = tag("span", f"and {plural(rest, 'more dtype')}", cls="wb-quiet") if rest else None
    return tag("div", tag("div", *parts, cls="wb-stack"), tag("div", *keys, more, cls="wb-key"))


def _module_tree(summary: Summary) -> Html:
    outline = summary.outline(_MOST_MODULES)
    rows = []
    for row in outline.to_dict("records"):
        name = tag("span" if row["dtype"] else "b", _brief(row["label"], 56))
        repeats = tag("span", f" ×{row['repeats']:,}", cls="wb-repeats") if row["repeats"] > 1 else None
        tied = row["tied_to"] and tag("span", "tied to ", _brief(row["tied_to"], 40), cls="wb-quiet")
        rows.append(
            {
                "module": tag("span", Html("&emsp;" * row["depth"]), name, repeats, cls="wb-name"),
                "shape": tag("span", _brief(html.cell_text("shape", row["shape"]), 60), cls="wb-name"),
                "dtype": _brief(row["dtype"], 40),
                **{column: row[column] for column in ("tensors", "params", "bytes")},
                "share": tied or _share(row["share"], is_leaf=bool(row["dtype"])),
            }
        )
    formats: dict[str, Any] = dict.fromkeys(("module", "shape", "share"), Html) | {"params": short_count}
    hidden = int(summary.tensors.sum() - outline.loc[outline["dtype"] != "", "tensors"].sum())
    more = f"{plural(hidden, 'tensor')} not itemised; store.summary() has them all."
    note = tag("div", more, cls="wb-quiet") if hidden else None
    return html.section("Modules", html.table(pd.DataFrame(rows), _MOST_MODULES, formats), note)


def _share(share: float, is_leaf: bool) -> Html:
    bar = tag("i", style=f"width:{share:.1%}" + ("" if is_leaf else ";opacity:.35"))
    return tag("span", tag("span", bar), share_text(share), cls="wb-share")


def _settings(title: str, settings: Mapping[str, Any]) -> Html | None:
    if not settings:
        return None
    rows = []
    for key in islice(settings, _MOST_SETTINGS):
        value = peek(settings, key)
        rows.append((_brief(str(key), 40), _brief(value if isinstance(value, str) else _repr.repr(value), 120)))
    rest = len(settings) - len(rows)
    more = tag("div", f"… and {rest:,} more in store.{title.lower()}", cls="wb-quiet") if rest else None
    return html.section(title, html.table(pd.DataFrame(rows, columns=["key", "value"])), more, is_open=False)
