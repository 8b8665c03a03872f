"""A solved case as tables."""

from collections.abc import Sequence

import pandas as pd

from workbench.analysis.diagnosis.case import VERDICTS, Case, Cause, Row
from workbench.core.listing import objects
from workbench.core.names import NameParts


def ranked_causes(case: Case) -> list[Cause]:
    """The worst first, and among equals in the order in which they would be mended."""
    return sorted(
        (cause for cause in case.causes.values() if cause.rows), key=lambda cause: VERDICTS.index(cause.verdict)
    )


def causes_table(causes: Sequence[Cause]) -> pd.DataFrame:
    rows = [(c.name, c.verdict, len(c.rows), c.evidence, c.advice, c.also) for c in causes]
    return pd.DataFrame(rows, columns=["cause", "verdict", "tensors", "evidence", "advice", "also"])


def tensors_table(case: Case, rows: Sequence[Row]) -> pd.DataFrame:
    """One row a tensor. One with several causes has them all, in order, and the worst of their verdicts."""
    order = NameParts([row.label for row in rows]).order.tolist() if rows else []
    rows = [rows[position] for position in order]
    described = {causes: _described(causes) for causes in {tuple(row.causes) for row in rows}}
    words = [described[tuple(row.causes)] for row in rows]
    columns = {
        "found": objects(row.found for row in rows),
        "expected": objects(case.want.get(row.now) if row.now is not None else None for row in rows),
        **{name: objects(entry[at] for entry in words) for at, name in enumerate(("cause", "verdict", "advice"))},
        "target": objects(row.now if row.now in case.want else None for row in rows),
    }
    index = pd.Index(objects(row.label for row in rows), name="name")
    return pd.DataFrame({name: pd.Series(column, index, object) for name, column in columns.items()}, index)


def _described(causes: Sequence[Cause]) -> tuple[str, str, str]:
    verdict = min((cause.verdict for cause in causes), key=VERDICTS.index)
    pressing = [cause for cause in causes if cause.verdict != "harmless"] or causes
    return (
        " + ".join(dict.fromkeys(c.name for c in causes)),
        verdict,
        " ".join(dict.fromkeys(c.advice for c in pressing)),
    )
