"""`wb.open`, and the `Store` that it gives.

Each method hands `self.checkpoint` to the package for that feature, and imports it on first use so that opening a file
stays quick. A method that gives a store makes it with `_derive`, so that subclasses keep working.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from workbench.core import layout, loading, torch_loading
from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import UnknownNameError, warn
from workbench.core.scan import ExecutorLike
from workbench.core.settings import own_copy
from workbench.core.text import plural
from workbench.core.types import Array
from workbench.edits import resizing, selecting, splitting, tensors
from workbench.edits.arithmetic.expression import Operator
from workbench.edits.arithmetic.operators import Arithmetic, as_number, on_checkpoints
from workbench.formats import registry
from workbench.formats.memory import as_lazy
from workbench.formats.opening import open_checkpoint
from workbench.measures.check import check
from workbench.measures.stats import listing_stats
from workbench.models.description import tensor_table
from workbench.names.selection import Selector, ShapeFilter
from workbench.saving.options import SaveOptions
from workbench.saving.saved_metadata import private_keys
from workbench.store.given_values import explorer_columns
from workbench.store.tensor import Tensor

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from workbench.core.casting.arrays import Overflow
    from workbench.embeddings.embeddings import Embeddings
    from workbench.saving.preview import Preview
    from workbench.views.widgets.explorer import Explorer


class Store(Mapping[str, Tensor], Arithmetic):
    """A checkpoint: a read-only mapping from name to `Tensor`. Values are read only when asked for.

    `+ - * /` with a number or another store give a lazy store, with the names and config of the leftmost.

    >>> base, tuned = wb.open({"w": np.array([1.0, 2.0])}), wb.open({"w": np.array([3.0, 2.0])})
    >>> (base + 0.5 * (tuned - base))["w"].numpy()
    array([2., 2.])
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        # Users may change a store's config and metadata, so no two stores share them.
        self.checkpoint = replace(
            checkpoint,
            config=own_copy(checkpoint.config),
            metadata=own_copy(checkpoint.metadata),
            private_keys=private_keys(checkpoint),
        )

    def _derive(self, checkpoint: Checkpoint) -> Self:
        """A store like this one, over another checkpoint. Every selection, edit and save makes its result here.

        A subclass keeps its class and its attributes, whatever its constructor takes. Its cached properties are worked
        out afresh. It can override this to change an attribute that depends on the tensors.
        """
        derived = object.__new__(type(self))
        for name, value in vars(self).items():
            if not isinstance(getattr(type(self), name, None), cached_property):
                vars(derived)[name] = value
        Store.__init__(derived, checkpoint)
        return derived

    def _edited(self, verb: str, edit: Callable[..., Checkpoint], *arguments: Any) -> Self:
        """The result of `edit(checkpoint, *arguments)`, which is refused if it would spoil quantised weights."""
        from workbench.quantised.guard import guarded

        return self._followed(guarded(verb, self.checkpoint, edit(self.checkpoint, *arguments)))

    def _followed(self, edited: Checkpoint) -> Self:
        """The store of an edited checkpoint, with a config that has followed the edit."""
        from workbench.edits.following import followed

        return self._derive(followed(self.checkpoint, edited))

    def _own_diff(self, other: "Store", atol: float, rtol: float, executor: ExecutorLike) -> Any:
        """What `wb.diff(self, other)` gives, where a subclass has its own way to compare. None for the usual way."""
        return None

    # The mapping from name to tensor

    __eq__ = object.__eq__  # Mapping would compare every tensor
    __hash__ = object.__hash__

    def __len__(self) -> int:
        return len(self.checkpoint.listing)

    def __iter__(self) -> Iterator[str]:
        listing = self.checkpoint.listing
        return iter(listing.names[listing.order].tolist())

    def __contains__(self, name: object) -> bool:
        return name in self.checkpoint.listing

    def __getitem__(self, name: str) -> Tensor:
        if name not in self and isinstance(name, str) and name in self.checkpoint.absent:
            raise UnknownNameError(f"{name!r} is lost: {self.checkpoint.absent[name]}.")
        return Tensor(name, self.checkpoint.listing[name], self.checkpoint.config)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)

    # What the headers say

    @property
    def table(self) -> pd.DataFrame:
        """One row a tensor, in natural order: `shape`, `dtype`, `params`, `bytes`, `file`, `layer`, `module`."""
        return tensor_table(self.checkpoint.listing).copy()

    @property
    def format(self) -> str:
        """The name of the format that was opened."""
        return self.checkpoint.format

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The file's own metadata, and whatever it holds that is not a tensor.

        Its display hides credentials, and indexing gives the real values.
        """
        return self.checkpoint.metadata

    @property
    def config(self) -> Mapping[str, Any]:
        """The model's configuration, from `config.json` or from the file itself; empty where there is none."""
        return self.checkpoint.config

    # Showing

    def __repr__(self) -> str:
        from workbench.store.views.overview import one_line

        return f"<Store {one_line(self.checkpoint)}>"

    def _repr_html_(self) -> str:
        from workbench.store.views.overview import overview

        return str(overview(self.checkpoint))

    def summary(self, depth: int | None = None) -> pd.DataFrame:
        """The module tree with totals, down to `depth` levels. Repeated layers fold into one row, marked `*`.

        A branch's row comes before its children and includes them; only leaves have a `shape` and a `dtype`.
        `params` counts weights, and `share` is of all weights; `optimiser` and `other` count the remaining values.
        Tied tensors count once, and `tied_to` names the one that counts.

        >>> wb.example().summary(depth=2)[["repeats", "tensors", "params"]]
                                   repeats  tensors   params
        module
        lm_head.weight                   1        1    65536
        model                            1       56  1173120
        model.embed_tokens.weight        1        1    65536
        model.layers.*                   6       54  1107456
        model.norm.weight                1        1      128
        """
        from workbench.store.summary import Summary

        return Summary(self.checkpoint.listing).table(depth)

    def plot(
        self,
        kind: Any = "params",
        *,
        by: str | None = None,
        ax: Any = None,
        title: str | None = None,
        executor: ExecutorLike = None,
    ) -> "Figure":
        """A matplotlib figure.

        "params" shows where the parameters are, and "dtypes" each module's dtypes; neither reads values.
        Any column of `stats()` or `spectra()`, such as "std" or "alpha", is drawn by layer and module, and so is any
        Series indexed by name. A statistic with `by="head"` or `by="expert"` is drawn as layers by those.

        >>> wb.example().select("*.mlp.*").plot("std").savefig("std.png")
        """
        from workbench.store.views.store_plots import store_figure
        from workbench.views.figures import drawn

        return drawn(lambda: store_figure(self.checkpoint, kind, by, executor), ax, title)

    def explore(self, *, stats: bool = False, columns: Any = None, executor: ExecutorLike = None) -> "Explorer":
        """A widget: the table with filters and a module tree, and the statistics and heatmap of the row clicked.

        Its `selection` is a store of the ticked rows, or where none is ticked, of all that pass the filters.
        Its `current` is the name of the row clicked. `stats=True` scans every tensor first, for columns to sort by.
        `columns` adds your own: a Series or a DataFrame indexed by name, such as `apply` and `spectra` give.

        >>> explorer = wb.example().explore()
        >>> explorer.table.filters = {"name": "mlp", "shape": "(128, *)"}
        >>> len(explorer.selection)
        6
        >>> explorer.close()
        """
        from workbench.store.views.explorer import store_explorer

        given = explorer_columns(self.checkpoint.listing, {} if columns is None else columns)
        scanned = listing_stats(self.checkpoint.listing, executor) if stats else None
        return store_explorer(self.checkpoint, self.select, scanned, given, executor)

    # Measuring

    def stats(self, by: str | None = None, *, executor: ExecutorLike = None) -> pd.DataFrame:
        """Exact statistics, one row a tensor. `by="head"` or `by="expert"` gives a row for each of those in a tensor.

        `min`, `max`, `abs_max`, `mean`, `std` (population) and `norm` are over the finite values; `zeros`, `nans`
        and `infs` are counts. Complex values count by their magnitude.

        >>> wb.open({"w": np.array([3.0, -4.0, np.nan])}).stats()[["abs_max", "norm", "nans"]]
              abs_max  norm  nans
        name
        w         4.0   5.0     1
        >>> list(wb.example().stats(by="head").index.names)
        ['name', 'projection', 'head']
        """
        if by is None:
            return listing_stats(self.checkpoint.listing, executor)
        from workbench.measures.by_unit import unit_stats

        return unit_stats(self.checkpoint, by, executor)

    def spectra(self, *, executor: ExecutorLike = None) -> pd.DataFrame:
        """One row a matrix, from its singular values s. A convolution is one matrix, and so is each expert of a stack.

        `spectral_norm` is the largest s, and `stable_rank` is the sum of (s / largest)². `effective_rank` is e to the
        entropy of s / sum(s). `alpha` is the exponent of the power law that best fits the `tail` largest of s².

        >>> wb.open({"w": np.diag([2.0, 2.0, 0.0])}).spectra()[["spectral_norm", "stable_rank", "effective_rank"]]
              spectral_norm  stable_rank  effective_rank
        name
        w               2.0          2.0             2.0
        """
        from workbench.measures.spectra import spectra

        return spectra(self.checkpoint, executor)

    def apply(self, function: Callable[[Array], Any], *, executor: ExecutorLike = None) -> Any:
        """A function of each tensor's NumPy array: a Series if it returns a number, a DataFrame if a mapping.

        It runs on several threads, each with one tensor in memory. The array is a copy, with narrow floats widened to
        float32. Returning None leaves a row empty. `plot` draws the result, and `explore(columns=)` sorts by it.

        >>> wb.open({"a": np.array([0.0, 1.0]), "b": np.ones(2)}).apply(lambda w: (w == 0).mean()).to_dict()
        {'a': 0.5, 'b': 0.0}
        """
        from workbench.measures.applying import apply

        return apply(self.checkpoint.listing, function, executor)

    def check(self, values: bool = True, *, executor: ExecutorLike = None) -> pd.DataFrame:
        """What is wrong, worst first: `severity`, `subject`, `message`. `values=False` reads headers only.

        >>> wb.open({"w": np.array([1.0, np.nan])}).check()["severity"].tolist()
        ['error']
        """
        return check(self.checkpoint, values, executor)

    def embeddings(
        self, name: str | None = None, tokenizer: Any = None, *, grid: tuple[int, int] | None = None
    ) -> "Embeddings":
        """The token table, or the matrix called `name`, with token text beside each row.

        `tokenizer` is a file, a folder or a `tokenizers` object; by default it is looked for beside the weights.
        A position table will do too. `grid` is its number of patches down and across, where no config gives that.
        """
        from workbench.embeddings.embeddings import find_embeddings

        return find_embeddings(self.checkpoint, name, tokenizer, grid)

    def optimizer(self, model: Any = None, *, frozen: Selector = None, names: Sequence[str] | None = None) -> "Store":
        """The optimiser's state as a store, named by parameter, as in `model.norm.weight.exp_avg_sq`.

        The state is in this store, or in an `optimizer.pt` beside it. Where it was saved without names, they come from
        the order and shapes of the parameters of `model`, by default this store's own. `frozen` selects those that
        were not trained, as a torch module's `requires_grad` does. Where that leaves a doubt, this raises.
        `names` settles any case: the name of each parameter, in the order in which the optimiser was given them.

        >>> state = {"state": {0: {"exp_avg": np.ones(3)}}, "param_groups": [{"params": [0]}]}
        >>> list(wb.open({"model": {"w": np.ones((3, 2)), "b": np.ones(3)}, "opt": state}).optimizer())
        ['b.exp_avg']
        """
        from workbench.edits.optimiser.naming import named_state

        return Store(named_state(self.checkpoint, model, frozen, names))

    # Loading

    def to_numpy(self, raw: bool = False) -> dict[str, Array]:
        """A dict of new arrays, each as `Tensor.numpy` gives it. Tied tensors share one."""
        return loading.load_all(self.checkpoint, not raw, loading.as_numpy)

    def to_torch(self, device: Any = None) -> dict[str, Any]:
        """A state dict in the stored dtypes, bit for bit. Tied tensors stay tied; quantised blocks become float32.

        It is on the CPU, or goes to `device` a block at a time, so that it need not fit in the host's memory.
        """
        return torch_loading.state_dict(self.checkpoint, device)

    def download(self) -> Self:
        """Fetch a remote store's files into the usual cache, and return the store, which reads them from there."""
        from workbench.storage.remote.download import download

        download(self.checkpoint)
        return self

    def copy(self) -> Self:
        """A snapshot in memory, which later changes to the files or arrays do not reach."""
        return self._derive(replace(self.checkpoint, listing=loading.snapshot(self.checkpoint.listing), opened=None))

    # Selecting and editing. Each gives a new store, and nothing is read until values are asked for.

    def select(self, pattern: Selector = None, *, dtype: Any = None, shape: ShapeFilter | None = None) -> Self:
        """The tensors that pass every filter given, as a smaller store.

        `pattern` is a glob, whole segments of a name ("layers.1"), a compiled regex, a list of those, a boolean
        Series or a filtered table. A glob that matches no whole name is tried on segments.
        `shape` is a size on any axis, or a shape with "*", None or -1 for any size.

        >>> store = wb.open({"a.weight": np.ones((2, 3)), "a.bias": np.ones(2), "b.weight": np.ones((3, 3))})
        >>> list(store.select("*.weight", shape=("*", 3)))
        ['a.weight', 'b.weight']
        >>> list(store.select(store.table.query("params < 5")))
        ['a.bias']
        """
        return self._followed(selecting.select(self.checkpoint, pattern, dtype, shape))

    def drop(self, pattern: Selector) -> Self:
        """The store without some tensors, which are chosen as in `select`.

        >>> list(wb.open({"body.w": np.ones(2), "head.w": np.ones(2)}).drop("head.*"))
        ['body.w']
        """
        from workbench.quantised.guard import guarded_drop

        return self._followed(guarded_drop(self.checkpoint, tensors.drop(self.checkpoint, pattern)))

    def rename(self, rule: tensors.Rule, replacement: Any = None) -> Self:
        r"""Other names: from a mapping, a regex with its replacement, or a function. A collision is an error.

        In a mapping, each `*` of a new name takes what the same `*` of the old name stood for, and the first key
        that matches wins. A function may return None to leave a name alone.

        >>> store = wb.open({"module.h.0.w": np.ones(2), "module.h.1.w": np.ones(2)})
        >>> list(store.rename({"module.h.*.w": "layers.*.weight"}))
        ['layers.0.weight', 'layers.1.weight']
        >>> list(store.rename(r"^module\.", ""))
        ['h.0.w', 'h.1.w']
        """
        return self._edited("rename", tensors.rename, rule, replacement)

    def replace(self, pattern: Selector, value: Any = None, *, add: bool = False) -> Self:
        """Other values: an array or tensor of any shape, or a function of the old NumPy array that keeps its shape.

        A mapping from name to value replaces several. With `add=True`, a name that the store lacks is added.
        A function is given integers as int64 and narrow floats as float32. A result that the tensor's dtype cannot
        hold is an error when it is read or saved.

        >>> wb.open({"norm": np.ones(2)}).replace("norm", lambda old: old - 1)["norm"].numpy()
        array([0., 0.])
        """
        values = pattern.items() if isinstance(pattern, Mapping) and value is None else [(pattern, value)]
        return self._edited("replace", tensors.replace, values, add)

    def tie(self, copies: Mapping[str, str]) -> Self:
        """Further names for tensors, from `{new: existing}`. They share their storage, as tied weights do.

        >>> list(wb.open({"embed.weight": np.ones((4, 2))}).tie({"lm_head.weight": "embed.weight"}))
        ['embed.weight', 'lm_head.weight']
        """
        return self._edited("tie", tensors.tie, copies)

    def transpose(self, pattern: Selector, axes: Sequence[int] | None = None) -> Self:
        """The chosen tensors with their axes reversed, or put in the order `axes`.

        >>> wb.open({"conv": np.ones((3, 3, 4, 8))}).transpose("conv", (3, 2, 0, 1))["conv"].shape
        (8, 4, 3, 3)
        """
        return self._edited("transpose", tensors.each, pattern, lambda array, _: layout.transpose(array, axes))

    def reshape(self, pattern: Selector, shape: int | Sequence[int]) -> Self:
        """The chosen tensors' values, in row-major order, under another shape. One size may be -1.

        >>> wb.open({"w": np.ones((4, 2, 1, 1))}).reshape("w", (4, -1))["w"].shape
        (4, 2)
        """
        sizes = shape if isinstance(shape, Iterable) else [shape]
        return self._edited("reshape", tensors.each, pattern, lambda array, _: layout.reshape(array, sizes))

    def split(
        self,
        pattern: str,
        into: str | Sequence[str],
        sizes: Sequence[int] | None = None,
        *,
        axis: int = 0,
        groups: int = 1,
    ) -> Self:
        """Cut a tensor, or each that a `*` matches, into parts: equal ones unless `sizes` is given.

        With `groups`, the parts take turns that many times along the axis, as q, k and v do once a head in GPT-NeoX.
        Where `into` is one name, its last `*` numbers the parts; without `sizes`, the axis is then unstacked.

        >>> store = wb.open({"h.0.qkv": np.arange(6)})
        >>> store.split("*.qkv", ["*.q", "*.k", "*.v"], groups=2)["h.0.k"].numpy()
        array([1, 4])
        >>> list(wb.open({"experts": np.ones((2, 4, 4))}).split("experts", "experts.*.w"))
        ['experts.0.w', 'experts.1.w']
        """
        return self._edited("split", splitting.split, pattern, into, sizes, axis, groups)

    def concat(
        self, parts: str | Sequence[str], into: str, *, axis: int = 0, stack: bool = False, groups: int = 1
    ) -> Self:
        """Join tensors along an axis, or with `stack=True` along a new one. It undoes `split`.

        One tensor is made for each value of the `*` in `into`. A further `*` runs over the parts, in natural order.

        >>> store = wb.open({"h.0.gate": np.ones((3, 2)), "h.0.up": np.ones((3, 2))})
        >>> store.concat(["*.gate", "*.up"], "*.gate_up")["h.0.gate_up"].shape
        (6, 2)
        """
        return self._edited("concat", splitting.concat, parts, into, axis, stack, groups)

    def resize(self, pattern: Selector, size: int, *, axis: int = 0, fill: str = "zero") -> Self:
        """Crop or pad the end of one axis. New entries are "zero", or the "mean" of the old ones along that axis.

        >>> wb.open({"embed": np.array([[1.0], [3.0]])}).resize("embed", 3, fill="mean")["embed"][2]
        array([2.])
        """
        resize = partial(resizing.resize, size=size, axis=axis, fill=fill)
        return self._edited("resize", tensors.each, pattern, resize)

    def interpolate(self, pattern: Selector, size: int, *, axis: int = 0, grid: bool = True, keep: int = 0) -> Self:
        """Resample a position table to `size` entries: bicubically as a square grid, or linearly with `grid=False`.

        The first `keep` entries, such as a class token's, stay as they are.

        >>> wb.open({"pos": np.ones((1, 1 + 4, 8))}).interpolate("pos", 1 + 9, axis=1, keep=1)["pos"].shape
        (1, 10, 8)
        """
        interpolate = partial(resizing.interpolate, size=size, axis=axis, grid=grid, keep=keep)
        return self._edited("interpolate", tensors.each, pattern, interpolate)

    def keep_layers(self, numbers: Iterable[int], *, stack: str | None = None) -> Self:
        """The model with only these layers, in this order and numbered from 0. A number may come twice.

        The config follows, with its per-layer lists. The layers are the language model's, unless `stack` has a part
        of another stack's name, such as "vision". An encoder-decoder needs "encoder" or "decoder".

        >>> small = wb.example().keep_layers([0, 1, 5])
        >>> small.config["num_hidden_layers"], small.table["layer"].max().item()
        (3, 2)
        """
        from workbench.edits.layers import keep_layers

        return self._derive(keep_layers(self.checkpoint, numbers, stack))

    def with_config(self, **changes: Any) -> Self:
        """The same tensors with other settings. A nested config, such as `vision_config`, keeps those not given.

        >>> wb.example().with_config(rope_theta=5e5).config["rope_theta"]
        500000.0
        """
        from workbench.edits.configuring import with_config

        return self._derive(with_config(self.checkpoint, changes))

    def cast(self, dtype: Any, overflow: "Overflow" = "error", *, executor: ExecutorLike = None) -> Self:
        """A lazy store with its floating tensors in another dtype, rounded as torch rounds.

        `dtype` may map patterns to dtypes; the first that matches decides, and None leaves a tensor as it is.
        Other tensors than floating ones are cast only where a pattern names them, and a floating one becomes an
        integer only under its full name. A quantised type, such as "Q8_0", passes over vectors and over rows that do
        not divide into its blocks.

        A value that does not fit is an error when it is read or saved. With `overflow="clamp"` it becomes the nearest
        that fits. With `overflow="keep"` its tensor keeps its dtype, and finding those reads the values now.

        >>> store = wb.open({"w": np.ones(2), "norm": np.ones(2), "mask": np.array([1e30]), "ids": np.arange(2)})
        >>> store.cast({"norm": "float32", "*": "float16"}, overflow="keep").table["dtype"].to_dict()
        {'ids': 'int64', 'mask': 'float64', 'norm': 'float32', 'w': 'float16'}
        """
        from workbench.edits.recasting import cast_checkpoint

        return self._derive(
            replace(self.checkpoint, listing=cast_checkpoint(self.checkpoint, dtype, overflow, executor))
        )

    def dequantize(self, dtype: Any = None) -> Self:
        """A lazy store of ordinary weights under their ordinary names, in float32 unless `dtype` is given."""
        from workbench.quantised import dequantize

        return self._derive(replace(dequantize(self.checkpoint, dtype), baseline=None))

    # Arithmetic

    __array_ufunc__ = None  # so that a NumPy scalar on the left hands over to the store

    def _operate(self, operator: Operator, other: Any, *, is_reflected: bool = False) -> Self:
        operand: Checkpoint | float | None = as_number(other)
        if operand is None:
            if other is None or isinstance(other, complex) or as_lazy(other) is not None:
                return NotImplemented  # type: ignore[no-any-return]
            operand = open(other).checkpoint
        left, right = (operand, self.checkpoint) if is_reflected else (self.checkpoint, operand)
        return self._derive(on_checkpoints(left, operator, right))

    # Saving

    def preview(
        self,
        path: str | os.PathLike[str] | None = None,
        format: str | None = None,
        *,
        profile: str | None = None,
        max_shard_size: int | str | None = None,
        overwrite: bool = False,
        metadata: bool | Mapping[str, Any] | None = None,
        partial: bool = False,
        quantize: str | None = None,
        executor: ExecutorLike = None,
    ) -> "Preview":
        """What `save` would change, lose or refuse, given the same arguments. Nothing is written.

        Its `.table` has each tensor's dtype and bytes before and after its cast, the values that would overflow or
        become zero, and the error. With `profile="sd.cpp"`, it shows how stable-diffusion.cpp sees the store now.

        >>> preview = wb.open({"w": np.array([1e30, 1e-30, 1.0])}).cast("float16").preview()
        >>> preview.ok, preview.table[["overflows", "zeroed"]].to_dict("records")
        (False, [{'overflows': 1, 'zeroed': 1}])
        """
        from workbench.saving.forecast import forecast
        from workbench.saving.preview import Preview

        options = SaveOptions(
            format=format,
            profile=profile,
            max_shard_size=max_shard_size,
            overwrite=overwrite,
            metadata=metadata,
            partial=partial,
            quantize=quantize,
        )
        return Preview(forecast(self.checkpoint, path, options, executor))

    def save(
        self,
        path: str | os.PathLike[str],
        format: str | None = None,
        *,
        profile: str | None = None,
        max_shard_size: int | str | None = None,
        overwrite: bool = False,
        metadata: bool | Mapping[str, Any] | None = None,
        partial: bool = False,
        quantize: str | None = None,
        executor: ExecutorLike = None,
    ) -> "Store":
        """Write the store, all or nothing and in bounded memory, and return the written one.

        The suffix or `format` chooses among "safetensors", "gguf", "pytorch" (.pt), "npz", "npy" and "headerless"
        (.bin). A path with no suffix is a Hugging Face folder, with the config and the tokenizer. `max_shard_size`,
        such as "2GB", splits safetensors and GGUF.
        `profile="sd.cpp"` writes only dtypes that stable-diffusion.cpp loads unchanged.

        A language model is converted between its folder and GGUF, so that llama.cpp or transformers runs the result,
        or it is refused. `quantize="Q4_K_M"` has llama-quantize make that mix. `profile="plain"` writes names and
        values as they are, for no loader in particular.

        Metadata that came from a file's header, or that you put in a mapping, is written. That of a pickle or a
        training tree stays behind. `metadata=True` writes all of it, a mapping writes that instead, and False only
        what a loader needs.

        A source is never written over, and another file only with `overwrite=True`.

        >>> saved = wb.example().cast("float16").save("half", max_shard_size="1MB")
        >>> saved.table["file"].nunique() > 1, set(saved.table["dtype"])
        (True, {'float16'})
        """
        from workbench.saving.planning import save

        options = SaveOptions(
            format=format,
            profile=profile,
            max_shard_size=max_shard_size,
            overwrite=overwrite,
            metadata=metadata,
            partial=partial,
            quantize=quantize,
        )
        written = save(self.checkpoint, path, options, executor)
        if registry.store_class(self.checkpoint) or registry.store_class(written):
            return _store_of(written)  # the class goes with the format
        return self._derive(written)


def open(
    source: Any,
    *,
    dtype: Any = None,
    shape: int | Sequence[int] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    axes: Mapping[str, Any] | None = None,
) -> Store:
    """Open a checkpoint, reading headers only.

    `source` is a file, folder, shard index, glob, list of files, URL, `hf://owner/name[@revision][/file]`,
    a nested mapping of arrays, or a torch module. `dtype` and `shape` (one -1 allowed) describe a headerless file.
    `storage_options` go to fsspec; for HTTP they take `headers`, and for the Hub `token`.

    A folder with one file a rank opens as the joined model. Where nothing records how a tensor was cut, `axes` maps
    patterns to the axis, to None for a whole copy on each rank, or to `(axis, parts)` for a fused tensor.

    >>> wb.open({"block": {"weight": np.zeros((2, 3), np.float16)}}).table[["shape", "dtype", "bytes"]]
                   shape    dtype  bytes
    name
    block.weight  (2, 3)  float16     12
    """
    if isinstance(source, Store) and dtype is None and shape is None and axes is None:
        return source
    checkpoint = open_checkpoint(source, dtype, shape, storage_options or {}, axes)
    if damage := checkpoint.damage:
        more = f" store.check() lists {plural(len(damage) - 1, 'more problem')}." if len(damage) > 1 else ""
        warn(f"{damage[0].subject}: {damage[0].message}{more}")
    return _store_of(replace(checkpoint, opened=checkpoint.listing))


def _store_of(checkpoint: Checkpoint) -> Store:
    """A store of the class that the checkpoint's format names."""
    store_class: type[Store] = registry.store_class(checkpoint) or Store
    return store_class(checkpoint)
