"""The rows of a token table, with the text of each."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from workbench.core.checkpoint import Checkpoint, findings_table
from workbench.core.errors import ArgumentError
from workbench.core.scan import ExecutorLike
from workbench.core.text import byte_size, plural, printable
from workbench.core.types import Array
from workbench.embeddings import neighbours, rows
from workbench.embeddings.projection import TSNE_COLUMNS, check_options, principal_components
from workbench.embeddings.queries import Queries
from workbench.embeddings.source import TokenTable, open_table
from workbench.embeddings.tsne import Layout, tsne
from workbench.embeddings.views.display import Projection, Similarities, TokenFrame, embeddings_html
from workbench.tokens.vocabulary import SPACE, Tokenizer, visible

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from workbench.embeddings.views.explorer import EmbeddingExplorer

_MOST_COMPARED = 4096  # rows in a similarity matrix, which then fills 134 MB


def find_embeddings(
    checkpoint: Checkpoint, name: str | None = None, tokenizer: Any = None, grid: Any = None
) -> "Embeddings":
    return Embeddings(open_table(checkpoint, name, tokenizer, grid))


class Embeddings:
    """A matrix with one row a token. Rows are read where they are stored, and only when asked for.

    A token is an id, or its text as typed (" cat"), as shown ("␣cat") or as the tokenizer stores it ("Ġcat").

    >>> emb = wb.example().embeddings()
    >>> emb.shape, emb[" cat"].shape, emb[[" cat", " dog", 7]].shape
    ((512, 128), (128,), (3, 128))
    """

    def __init__(self, source: TokenTable) -> None:
        self._source, self._queries = source, Queries(source)
        self._table: TokenFrame | None = None
        self._norms: Array | None = None
        self._map: tuple[str, Layout] | None = None

    @property
    def name(self) -> str:
        """The tensor's name."""
        return self._source.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self._source.array.shape

    @property
    def dtype(self) -> str:
        """The stored dtype's name."""
        return self._source.stored_as

    @property
    def tokenizer(self) -> Tokenizer | None:
        """Has `encode(text)` and `decode(ids)`; None where no tokenizer was found."""
        return self._source.tokenizer

    @property
    def grid(self) -> tuple[int, int] | None:
        """For a picture's position table, the number of patches down and across; None where that is not known."""
        return self._source.grid[:2] if self._source.grid else None

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Array:
        """One token's row, or the rows of several, as float32 (float64 for wider types). A tuple adds columns."""
        return self._queries.read(key)

    def __contains__(self, token: object) -> bool:
        try:
            self._queries.id(token)
        except (LookupError, ArgumentError):
            return False
        return True

    def id(self, token: int | str | bytes) -> int:
        """A token's row number. For text that is several tokens, the error shows the split.

        >>> emb = wb.example().embeddings()
        >>> emb.token(emb.id(" cat"))
        '␣cat'
        """
        return self._queries.id(token)

    def token(self, token: int | str | bytes) -> str:
        """A token as it is shown: `␣` for a space, and escapes for newlines and raw bytes. "" where there is none."""
        return self._source.texts([self.id(token)])[0]

    def _frame(self, ids: Any, **columns: Any) -> TokenFrame:
        ids = np.asarray(ids, np.int64)
        return TokenFrame({"id": ids, "token": pd.Series(self._source.texts(ids.tolist()), dtype=str), **columns})

    @cached_property
    def _vocabulary(self) -> TokenFrame:
        return self._frame(np.arange(len(self)))

    @cached_property
    def _folded(self) -> tuple[list[str], Array]:
        """What `search` looks through: each token in lower case, and its length without a leading space."""
        texts = [text.casefold() for text in self._vocabulary["token"].tolist()]
        return texts, np.array([len(text.removeprefix(SPACE)) for text in texts])

    def tokenize(self, text: str) -> pd.DataFrame:
        """The tokens that `text` splits into: `id`, `token`.

        >>> wb.example().embeddings().tokenize(" the cats")["token"].tolist()
        ['␣the', '␣cat', 's']
        """
        return self._frame(self._queries.tokenizer(text).encode(self._queries.text(text)))

    def search(self, text: str) -> pd.DataFrame:
        """The tokens that contain `text` in any case, the closest match first: `id`, `token`.

        >>> wb.example().embeddings().search("pari")["token"].tolist()
        ['␣Pari', '␣Paris']
        """
        exact = self._queries.tokenizer(text).find(self._queries.text(text))
        as_typed, as_shown = visible(text.encode("utf-8", "backslashreplace")).casefold(), text.casefold()
        texts, lengths = self._folded
        matches = np.array([as_typed in shown or as_shown in shown for shown in texts])
        if exact is not None and exact < len(self):
            matches[exact] = True
        found = np.flatnonzero(matches)
        return self._vocabulary.take(found[np.lexsort((lengths[found], found != exact))]).reset_index(drop=True)

    @property
    def table(self) -> pd.DataFrame:
        """One row an id: `id`, `token`, `norm`, `flag` (in words), and a boolean column for each flag.

        - `special`: a control token, such as `<s>`
        - `padding`: a row that no token uses
        - `zero`, `nan`: all zero; holding NaN or Inf
        - `duplicate`: equal to another row
        - `untrained`: probably never trained, since it is nearly zero or huddles with other such rows

        >>> wb.example().embeddings().table.query("untrained")["token"].iloc[0]
        '<|reserved_0|>'
        """
        return (self.stats() if self._table is None else self._table).copy()

    def stats(self, *, executor: ExecutorLike = None) -> pd.DataFrame:
        """`table`, worked out afresh, on an executor if one is given."""
        source = self._source
        columns = rows.row_table(source.scanned(), source.tokenizer, source.of_tokens, source.initial_std, executor)
        words = pd.Series(rows.flag_text(columns), dtype=str)
        table = TokenFrame({**self._vocabulary, "norm": columns.pop("norm"), "flag": words, **columns})
        table.attrs["notes"] = [(found.severity, found.message) for found in source.findings(executor)]
        self._table = None if source.is_live else table.copy()
        return table

    @property
    def tied(self) -> bool | None:
        """Whether the output head is this table; None where the store does not tell. A stored head is compared.

        >>> wb.example().embeddings().tied
        False
        """
        return self._source.tie()[0]

    def check(self, *, executor: ExecutorLike = None) -> pd.DataFrame:
        """What the table's flags and its fit with the tokenizer and head mean: `severity`, `subject`, `message`.

        >>> wb.example().embeddings().check()["severity"].tolist()
        ['warning', 'note']
        """
        table = self.stats(executor=executor) if self._table is None else self._table
        return findings_table([*self._source.row_findings(table), *self._source.findings(executor)])

    def neighbors(
        self,
        query: Any = None,
        k: int = 10,
        *,
        metric: str = "cosine",
        positive: Any = (),
        negative: Any = (),
        executor: ExecutorLike = None,
    ) -> pd.DataFrame:
        """The `k` nearest rows, by an exact search of every row: `id`, `token`, `similarity`.

        `query` is an id, a token or a vector of floats. Several of them share one scan, and add a `query` column.
        `positive` and `negative` are added and subtracted to make one query; for the cosine, each at length 1.
        `metric` is "cosine", "dot" or "euclidean", for which `similarity` is minus the `distance`.
        A query's own rows are left out, and so are rows that are zero or hold NaN or Inf.

        >>> emb = wb.example().embeddings()
        >>> emb.neighbors(positive=[" king", " woman"], negative=" man", k=1)["token"].tolist()
        ['␣queen']
        """
        neighbours.metric_number(metric)
        if not isinstance(k, int | np.integer) or k < 1:
            raise ArgumentError(f"k is the number of neighbours, a whole number from 1 up, not {k!r:.60}.")
        asked = self._queries.parse(query, positive, negative, metric)
        most = int(k) + max(map(len, asked.own_rows))
        found = neighbours.nearest(self._source.scanned(), asked.vectors, most, metric, executor, self._norms)
        self._norms = None if self._source.is_live else found.norms
        kept = found.ids >= 0
        for number, own in enumerate(asked.own_rows):
            kept[number] &= ~np.isin(found.ids[number], own)
        kept &= kept.cumsum(axis=1) <= min(k, len(self))
        scores = found.scores[kept]
        result = self._frame(found.ids[kept], similarity=scores.clip(-1, 1) if metric == "cosine" else scores)
        if metric == "euclidean":
            result["distance"] = np.abs(scores)
        if asked.labels is not None:
            result.insert(0, "query", np.repeat(asked.labels, kept.sum(axis=1)))
        return result

    def compare(self, other: Any, token: Any = None, k: int = 10, *, executor: ExecutorLike = None) -> pd.DataFrame:
        """The tokens that two models share, those whose `k` neighbours differ most first; or one `token`'s two lists.

        `other` is an `Embeddings`, or anything that `wb.open` takes. Widths and tokenizers may differ. Neighbours are
        the nearest by cosine among the shared tokens, and `overlap` is the share of them that both models have.

        >>> store = wb.example()
        >>> float(store.embeddings().compare(store)["overlap"].min())
        1.0
        >>> store.embeddings().compare(store.cast("Q8_0"), " cat", k=3)["in_both"].tolist()
        [True, True, True]
        """
        from workbench.embeddings.comparing import MOST_NEIGHBOURS, Comparison
        from workbench.embeddings.views import comparison

        if not isinstance(k, int | np.integer) or not 1 <= k <= MOST_NEIGHBOURS:
            raise ArgumentError(f"k is the number of neighbours, from 1 to {MOST_NEIGHBOURS}, not {k!r:.60}.")
        row = None if token is None else self.id(token)
        table = self._source
        other_table = other._source if isinstance(other, Embeddings) else table.counterpart(other)
        return comparison.result(Comparison(table, other_table, int(k), executor), row)

    def similarity(self, tokens: Any = None, others: Any = None, *, metric: str = "cosine") -> pd.DataFrame:
        """Each of `tokens` against each of `others`, or against each other. The result's `.plot()` draws it.

        No tokens means every row. For a grid of patches, the plot then has a small map at each patch's place.

        >>> wb.example().embeddings().similarity([" cat", " dog", " red"]).round(0).abs()
              ␣cat  ␣dog  ␣red
        ␣cat   1.0   1.0   0.0
        ␣dog   1.0   1.0   0.0
        ␣red   0.0   0.0   1.0
        """
        tokens = slice(None) if tokens is None else tokens
        sides = [self._queries.some_ids(side) for side in (tokens, tokens if others is None else others)]
        if max(map(len, sides)) > _MOST_COMPARED:
            raise ArgumentError(
                f"A similarity matrix takes up to {_MOST_COMPARED:,} tokens a side, not {max(map(len, sides)):,}. "
                "To hold tokens against the whole table, use .neighbors()."
            )
        scores = neighbours.pairwise(self[sides[0]], self[sides[1]], metric)
        down, across = ([self._source.label(token) for token in side.tolist()] for side in sides)
        result = Similarities(scores, down, across)
        result.attrs["metric"] = metric
        if self._source.positions:
            result.attrs["positions"] = self._source.positions
        return result

    def project(
        self,
        tokens: Any = None,
        components: int = 2,
        *,
        method: str = "pca",
        perplexity: float | None = None,
        seed: int = 0,
        executor: ExecutorLike = None,
    ) -> pd.DataFrame:
        """Some tokens' rows, or every row, as points. The result's `.plot()` draws them with labels.

        "pca" gives `id`, `token`, `pc1`, `pc2`, and `.attrs["explained"]` has each component's share of the variance.
        "tsne" gives `tsne1`, `tsne2`, and keeps rows together that are near by cosine. Its `perplexity` (30) is about
        how many neighbours count, and the same `seed` gives the same map. A dict of lists adds a `group` column.

        >>> emb = wb.example().embeddings()
        >>> list(emb.project({"animals": [" cat", " dog"], "colours": [" red", " blue"]}).columns)
        ['id', 'token', 'pc1', 'pc2', 'group']
        """
        check_options(method, components, self.shape[1], perplexity)
        groups = tokens if isinstance(tokens, Mapping) and tokens else {"": slice(None) if tokens is None else tokens}
        members = [self._queries.some_ids(group) for group in groups.values()]
        ids = np.concatenate(members)
        array = self._source.scanned() if tokens is None else self._source.array
        facts: dict[str, Any]
        if method == "tsne":
            if tokens is None:
                layout = self._whole_map(perplexity, seed, executor)
            else:
                layout = tsne(array, ids, perplexity, seed, executor)
            columns = dict(zip(TSNE_COLUMNS, layout.coordinates.T, strict=True))
            facts = {"perplexity": layout.perplexity, "seed": seed}
        else:
            found = principal_components(array, ids, components, executor)
            columns = {f"pc{number + 1}": column for number, column in enumerate(found.coordinates.T)}
            facts = {"explained": tuple(found.explained.tolist())}
        if groups is tokens:
            columns["group"] = np.repeat(list(map(str, groups)), list(map(len, members)))
        result = Projection(self._frame(ids, **columns))
        result.attrs.update(facts)
        if self._source.positions:
            result.attrs["positions"] = self._source.positions
        return result

    def _whole_map(self, perplexity: float | None, seed: int, executor: ExecutorLike) -> Layout:
        """It takes long, so the last one is kept for the explorer and for the next call."""
        settings, kept = repr((perplexity, seed)), self._map  # read once, since the explorer's thread may replace it
        if self._source.is_live or kept is None or kept[0] != settings:
            kept = self._map = settings, tsne(self._source.scanned(), np.arange(len(self)), perplexity, seed, executor)
        return kept[1]

    def plot(self, tokens: Any = None, *, ax: Any = None, title: str | None = None) -> "Figure":
        """A histogram of the rows' norms, or the rows of `tokens` as coloured strips.

        >>> figure = wb.example().embeddings().plot([" cat", " dog", " red"])
        """
        from workbench.embeddings.views import plots
        from workbench.views.figures import drawn

        if tokens is None:
            return drawn(lambda: plots.norms(self.table, self.name), ax, title)
        ids = self._queries.some_ids(tokens, plots.MOST_STRIPS)
        return drawn(lambda: plots.strips(self[ids], [self._source.label(token) for token in ids.tolist()]), ax, title)

    def explore(self, token: Any = None) -> "EmbeddingExplorer":
        """A widget to search tokens, read rows, follow neighbours and roam a map of them all, starting at `token`.

        Its `.selected` is the current id, `.pinned` the pinned ids, and `.selection` a table of them all.
        """
        from workbench.embeddings.views.explorer import EmbeddingExplorer

        if self._source.fetched_each_time:
            raise ArgumentError(
                f"Each click would fetch {self.name!r} again, and it has {byte_size(self._source.array.nbytes)}. "
                "Fetch it once: store.download().embeddings().explore()."
            )
        return EmbeddingExplorer(self, None if token is None else self.id(token))

    def __repr__(self) -> str:
        tokens = plural(len(self.tokenizer), "token") if self.tokenizer else "no tokenizer"
        if self._source.positions:
            tokens = f"{self.grid[0]} × {self.grid[1]} patches" if self.grid else "positions"
        return printable(f"<Embeddings {self.name!r}: {self.shape[0]:,} × {self.shape[1]:,} {self.dtype}, {tokens}>")

    def _repr_html_(self) -> str:
        source = self._source
        ids = np.unique(np.linspace(0, min(len(self), len(self.tokenizer or self)) - 1, 6).astype(int))
        return embeddings_html(source, ids)
