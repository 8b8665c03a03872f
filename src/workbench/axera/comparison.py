"""`wb.axera.compare`: one prompt through two models, layer by layer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.axera.arguments import checked, optional
from workbench.axera.cpu.reference import reference
from workbench.axera.errors import ContextError, DeviceError
from workbench.axera.language_model import LanguageModel
from workbench.axera.prompts import Prompt
from workbench.axera.worker.graphs import Array
from workbench.compare.relative_errors import row_errors, tolerance_above
from workbench.core.errors import ArgumentError
from workbench.core.progress import Progress
from workbench.core.text import some
from workbench.views import html

if TYPE_CHECKING:
    from matplotlib.figure import Figure

EMBEDDINGS, PER_LAYER, POST = "embeddings", "per-layer inputs", "post"
# Quantisation gives every layer some error, so a stage is judged against the better layers.
# The median would not do: a wrong window spoils five layers in six.
_GOOD_QUANTILE, _LEAST_TOLERANCE = 0.1, 0.02
_PIECE = 32  # tokens at a time, for a model that has no chunk of its own


class Trace(NamedTuple):
    states: Array  # (layers + 1, tokens, hidden)
    per_layer: Array | None
    logits: Array  # after the last token


def compare(
    a: Any,
    b: Any,
    prompt: Prompt,
    *,
    new_tokens: int = 3,
    tolerance: float | None = None,
    system: str | None = None,
    template: bool | Mapping[str, Any] = True,
) -> "Comparison":
    """Run a prompt through `a`, the baseline, and through `b`, and find the first stage where `b` goes wrong.

    Each is a language model, or a store to run on the CPU. Every layer of `b` is also run on the input that `a`'s
    had, so that its own error is told apart from what it inherits. `new_tokens` of `a`'s answer follow the prompt,
    to try the decode groups too. A stage is bad where its own relative error is above `tolerance`: by default five
    times that of the best tenth of the layers, but from 2% to 50%.
    `system` and `template` are as in `generate`.

    >>> wb.axera.compare(wb.example(), wb.example("tiny-llama-nan"), "the cat").first_bad
    'layer 3'
    """
    new_tokens, tolerance = checked("new_tokens", new_tokens), optional("tolerance", tolerance)
    a, b = (model if isinstance(model, LanguageModel) else reference(model) for model in (a, b))
    sizes = [f"{model.layers} layers of width {model.hidden_size} and {model.vocabulary:,} tokens" for model in (a, b)]
    if sizes[0] != sizes[1]:
        raise ArgumentError(f"{a.name} has {sizes[0]}, but {b.name} has {sizes[1]}. Compare two builds of one model.")
    tokens = (a if a.tokenizer else b).prompter.encode(prompt, system, template)
    context = min(a.context, b.context)
    if len(tokens) > context:
        raise ContextError(f"The prompt has {len(tokens):,} tokens, but the context holds {context:,}. Shorten it.")
    answer = _answer(a, tokens, min(new_tokens, context - len(tokens)))
    step = next((model.chunk for model in (b, a) if model.chunk > 1), _PIECE)
    pieces = [(tokens[start : start + step], start, True) for start in range(0, len(tokens), step)]
    pieces += [([token], start, False) for start, token in enumerate(answer, len(tokens))]

    # Two passes, so that memory holds only one piece's states.
    rows: list[tuple[str, str, float]] = []
    agreeing = 0
    with Progress("Comparing layers", 2 * (len(tokens) + len(answer)), "token") as progress:
        for alone, (piece, start, chunked) in product((False, True), pieces):
            first = trace(a, piece, start, chunked)
            second = trace(b, piece, start, chunked, first.states if alone else None)
            column = "accumulated" if not alone else "prefill" if chunked else "decode"
            rows += [(stage, column, error) for stage, errors in _errors(first, second) for error in errors]
            if not alone and start + len(piece) >= len(tokens):
                agreeing += bool(np.isfinite(second.logits).all() and first.logits.argmax() == second.logits.argmax())
            progress.advance(len(piece))

    table = _table(rows)
    own = table[["prefill", "decode"]].max(axis=1)
    if tolerance is None:
        good = np.quantile(own[table["layer"].notna()], _GOOD_QUANTILE, method="lower")
        tolerance = tolerance_above(float(good), _LEAST_TOLERANCE)
    baseline, other = (f"{model.name.rpartition('/')[2] or model.name} ({model.place})" for model in (a, b))
    return Comparison(table.assign(bad=own > tolerance), tolerance, baseline, other, len(tokens), len(answer), agreeing)


def _answer(model: LanguageModel, tokens: list[int], count: int) -> list[int]:
    """The baseline's next tokens. Where it is the broken one, any tokens will do."""
    if count < 1:
        return []
    try:
        return model.generate(tokens, count, stop=()).tokens
    except DeviceError:
        return tokens[-1:] * count


def trace(model: LanguageModel, tokens: Sequence[int], start: int, chunked: bool, forced: Any = None) -> Trace:
    with closing(model.runner.stream("trace", tokens=tokens, start=start, chunked=chunked, forced=forced)) as events:
        *steps, end = events
    per_layer = None if steps[0]["per_layer"] is None else np.concatenate([step["per_layer"] for step in steps])
    return Trace(np.concatenate([step["states"] for step in steps], axis=1), per_layer, end["logits"])


def _errors(first: Trace, second: Trace) -> Iterator[tuple[str, Array]]:
    yield EMBEDDINGS, row_errors(first.states[0], second.states[0])
    if first.per_layer is not None and second.per_layer is not None:
        yield PER_LAYER, row_errors(first.per_layer, second.per_layer)
    for layer in range(len(first.states) - 1):
        yield f"layer {layer}", row_errors(first.states[layer + 1], second.states[layer + 1])
    with np.errstate(invalid="ignore"):  # what all logits have in common changes no probability
        centred = [trace.logits[None] - trace.logits.mean() for trace in (first, second)]
    yield POST, row_errors(*centred)


def _table(rows: list[tuple[str, str, float]]) -> pd.DataFrame:
    errors = pd.DataFrame(rows, columns=["stage", "column", "error"])
    squares = np.square(errors["error"]).groupby([errors["stage"], errors["column"]])
    table = ((squares.sum() / squares.size()) ** 0.5).unstack()
    table = table.reindex(index=errors["stage"].unique(), columns=["prefill", "decode", "accumulated"])
    table.insert(0, "layer", pd.to_numeric(table.index.str.removeprefix("layer "), errors="coerce").astype("Int64"))
    return table.rename_axis(index="stage", columns=None)


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """`table` has a row for each stage, with the root mean square over tokens of |b - a| / |a|.

    `prefill` and `decode` are the stage's own error, on the baseline's input. `accumulated` is the error of a plain
    run. `bad` marks an own error above `tolerance`.
    """

    table: pd.DataFrame
    tolerance: float
    baseline: str
    other: str
    prompt_tokens: int
    new_tokens: int
    agreeing: int  # how many of the new_tokens + 1 greedy choices are the same

    @property
    def first_bad(self) -> str | None:
        """The first bad stage: "embeddings", "per-layer inputs", "layer 7" or "post". None where all is well."""
        return next(iter(self.table.index[self.table["bad"]]), None)

    @property
    def _typical(self) -> float:
        return float(self.table.dropna(subset="layer")[["prefill", "decode"]].max(axis=1).median())

    @property
    def has_shared_error(self) -> bool:
        """Whether the typical layer is off by more than 2%, so that a fault need not stand out."""
        return self._typical > _LEAST_TOLERANCE

    @property
    def verdict(self) -> str:
        if self.first_bad is None and self.has_shared_error:
            return (
                f"No stage stands out, but the typical layer is off by {self._typical:.2%}. 4-bit weights can do that. "
                "With 8 bits or more, look for a cause that all layers share: another checkpoint, or another config."
            )
        if (stage := self.first_bad) is None:
            worst = self.table[["prefill", "decode"]].max().max()
            return f"No stage stands out: the largest own error is {worst:.2%}, and the tolerance {self.tolerance:.2%}."
        own = self.table.loc[[stage], ["prefill", "decode"]].iloc[0].dropna()
        worst, bad = own.max(), own[own > self.tolerance]
        what = "gives NaN or Inf" if np.isinf(worst) else f"is off by {worst:.2%} (tolerance {self.tolerance:.2%})"
        when = f", in {bad.idxmax()!s} only" if len(bad) < len(own) and stage.startswith("layer") else ""
        later = some(self.table.index[self.table["bad"]][1:], 3)
        return f"The first bad stage is {stage}: it {what}{when}." + (f" Also bad: {later}." if later else "")

    def plot(self, *, ax: Any = None, title: str | None = None) -> "Figure":
        """Each stage's own error as bars, and the accumulated error as a line."""
        from workbench.axera.views.comparison_plot import plot_errors
        from workbench.views.figures import drawn

        return drawn(lambda: plot_errors(self.table, self.tolerance, self.first_bad), ax, title)

    @property
    def _sides(self) -> str:
        """An edited store keeps its name, so both may have the same."""
        return (
            f"two versions of {self.other}" if self.other == self.baseline else f"{self.other} against {self.baseline}"
        )

    def __repr__(self) -> str:
        return f"{self._sides}\n{self.verdict}"

    def _repr_html_(self) -> str:
        facts = {"prompt tokens": f"{self.prompt_tokens:,}", "decoded tokens": f"{self.new_tokens:,}"}
        facts["same next token"] = f"{self.agreeing} of {self.new_tokens + 1}"
        percent = dict.fromkeys(("prefill", "decode", "accumulated"), _percent)
        rows = html.table(self.table.drop(columns="layer"), most=130, formats=percent)
        tone = "error" if self.first_bad else "warning" if self.has_shared_error else "ok"
        return html.page(
            "Layer by layer",
            self._sides,
            html.facts(facts),
            html.banner(tone, self.verdict),
            html.picture(self.plot(), "Error by stage"),
            html.section("Every stage", rows, is_open=False),
        )


def _percent(error: float) -> str:
    return "" if np.isnan(error) else "NaN or Inf" if np.isinf(error) else f"{error:.2%}"
