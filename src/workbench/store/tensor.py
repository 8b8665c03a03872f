"""One tensor of a store."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from workbench.core import indexing, loading, torch_loading
from workbench.core.arrays import LazyArray, readable
from workbench.core.errors import ArgumentError
from workbench.core.scan import ExecutorLike
from workbench.core.text import printable, shape_text
from workbench.core.types import Array
from workbench.edits.arithmetic.expression import UFUNCS, Operator
from workbench.edits.arithmetic.operators import Arithmetic, as_number, on_arrays
from workbench.measures.histogram import histogram
from workbench.measures.stats import array_stats
from workbench.models.axes import axis_labels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from workbench.views.widgets.explorer import DetailPane


class Tensor(Arithmetic):
    """A lazy tensor: NumPy indexing reads only what it needs.

    bfloat16, smaller floats and quantised blocks come back as float32, since NumPy's sums in them are badly wrong.
    `+ - * /` with a number or another `Tensor` give a lazy tensor.

    >>> tensor = wb.open({"w": np.arange(6).reshape(2, 3)})["w"]
    >>> tensor.shape, tensor.dtype, tensor[1, ::2]
    ((2, 3), 'int64', array([3, 5]))
    """

    def __init__(self, name: str, lazy: LazyArray, config: Mapping[str, Any]) -> None:
        self.name, self.lazy, self._config = name, lazy, config

    def _readable(self) -> LazyArray:
        """The lazy array, or an error that says why its values cannot be read."""
        return readable(self.name, self.lazy)

    def _axis_labels(self) -> list[str]:
        return axis_labels(self.name, self.lazy.shape, self._config)

    # What the header says

    @property
    def shape(self) -> tuple[int, ...]:
        return self.lazy.shape

    @property
    def dtype(self) -> str:
        """The stored dtype's name, such as "bfloat16" or "Q4_K"."""
        return self.lazy.dtype.name

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.lazy.size

    @property
    def nbytes(self) -> int:
        return self.lazy.nbytes

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self.name!r} is a scalar, so it has no length.")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True  # so that `if store.get(name)` works for scalars and empty tensors too

    # Reading values

    def __getitem__(self, key: Any) -> Any:
        block = indexing.index(self._readable(), key)
        values = self.lazy.dtype.values(block) if self.lazy.dtype.is_coded else np.array(block)  # never a view
        return values if values.ndim else values[()]

    def numpy(self, raw: bool = False) -> Array:
        """Every value, in a new array. `raw=True` keeps bfloat16 and smaller floats in their ml_dtypes type."""
        return loading.as_numpy(self.lazy.dtype, loading.load(self._readable(), widen=not raw))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ArgumentError(f"{self.name!r} is lazy, so it cannot become an array without a copy.")
        return np.asarray(self.numpy(), dtype)

    def to_torch(self, device: Any = None) -> Any:
        """A new torch tensor in the stored dtype, bit for bit; quantised blocks become float32.

        It is on the CPU, or goes to `device` a block at a time.
        """
        return torch_loading.tensor(self._readable(), device)

    def item(self) -> Any:
        """The value of a tensor that has just one."""
        if self.size != 1:
            raise ArgumentError(f"{self.name!r} has {self.size:,} values, not one.")
        return self.numpy().item()

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    # Arithmetic

    def _operate(self, operator: Operator, other: Any, *, is_reflected: bool = False) -> Self:
        operand = other.lazy if isinstance(other, Tensor) else as_number(other)
        if operand is None:
            return NotImplemented  # type: ignore[no-any-return]
        left, right = (operand, self.lazy) if is_reflected else (self.lazy, operand)
        return type(self)(self.name, on_arrays(self.name, left, operator, right), self._config)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """NumPy's functions get the values, but `np.float32(2) * tensor`, which also comes here, stays lazy."""
        operator = next((symbol for symbol, known in UFUNCS.items() if known is ufunc), None)
        has_scalar_first = isinstance(inputs[0], np.generic) and as_number(inputs[0]) is not None
        if operator and method == "__call__" and not options and has_scalar_first and self.lazy.dtype.is_floating:
            return self._operate(operator, inputs[0], is_reflected=True)
        written = (*options.get("out", ()), inputs[0] if method == "at" else None)
        if any(isinstance(target, Tensor) for target in written):
            return NotImplemented
        if isinstance(options.get("where"), Tensor):
            options["where"] = options["where"].numpy()
        arrays = [value.numpy() if isinstance(value, Tensor) else value for value in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    # Measuring

    def stats(self, by: int | None = None, *, executor: ExecutorLike = None) -> Any:
        """This tensor's row of `Store.stats`. With `by`, a DataFrame with a row for each index along that axis.

        >>> wb.open({"w": np.array([[3.0, 0.0], [4.0, 0.0]])})["w"].stats(by=1)[["norm", "zeros"]]
               norm  zeros
        index
        0       5.0      0
        1       0.0      2
        """
        if by is None:
            return pd.Series(array_stats(self._readable(), executor), name=self.name, dtype=object)
        if isinstance(by, str):
            raise ArgumentError(
                f"A tensor's by= takes the number of an axis, not {by!r:.60}. "
                'For heads or experts, use store.select(name).stats(by="head") or by="expert".'
            )
        from workbench.measures.by_axis import axis_stats

        return axis_stats(self._readable(), by, executor)

    def quantile(self, q: float | Sequence[float] | Array, *, executor: ExecutorLike = None) -> Any:
        """Exact quantiles in float64, as `numpy.quantile` gives them, in bounded memory. A NaN makes all of them NaN.

        >>> wb.open({"w": np.array([4.0, 1.0, 2.0, 3.0])})["w"].quantile([0, 0.5, 1])
        array([1. , 2.5, 4. ])
        """
        from workbench.measures.quantiles import quantile

        return quantile(self._readable(), q, executor)

    def singular_values(self, *, executor: ExecutorLike = None) -> Array:
        """All of them in float64, largest first. They are NaN if any value is not finite.

        A convolution counts as one matrix with a row for each filter. Stacked experts give a row of values each.

        >>> wb.open({"w": np.diag([3.0, -4.0])})["w"].singular_values()
        array([4., 3.])
        """
        from workbench.measures.spectra import tensor_singular_values

        return tensor_singular_values(self.name, self._readable(), executor)

    def histogram(
        self,
        bins: int | Sequence[float] | None = None,
        range: tuple[float, float] | None = None,
        *,
        executor: ExecutorLike = None,
    ) -> pd.DataFrame:
        """Exact counts of the finite values, one row a bin: `left`, `right`, `count`.

        `bins` and `range` are as for `numpy.histogram`. By default there are 80 bins, or one for each integer
        where they span fewer than 256. Complex values count by their magnitude.

        >>> wb.open({"w": np.array([0.0, 0.5, 1.0, 4.0, np.nan])})["w"].histogram(2)
           left  right  count
        0   0.0    2.0      3
        1   2.0    4.0      1
        """
        return histogram(self._readable(), bins, range, executor)

    # Showing

    def __repr__(self) -> str:
        return f"<Tensor {printable(self.name, 200)}: {shape_text(self.lazy.shape)} {self.lazy.dtype}>"

    def _repr_html_(self) -> str:
        from workbench.views.tensor import tensor_page

        return str(tensor_page(self.name, self.lazy, self._axis_labels()))

    def plot(
        self, kind: str | None = None, *, ax: Any = None, title: str | None = None, executor: ExecutorLike = None
    ) -> "Figure":
        """A matplotlib figure: the "heatmap", the "histogram", or by default both; or "filters", or the "spectrum".

        Each cell of the heatmap shows the largest magnitude that it covers, so no outlier or NaN is missed.
        By default, a vector's values are drawn as points in place of the heatmap. A long vector shows each
        cell's minimum and maximum. A convolution's filters take the heatmap's place, in colour for three inputs.

        >>> wb.example()["model.layers.0.self_attn.o_proj.weight"].plot().savefig("banded.png")
        """
        from workbench.store.views.tensor_plots import tensor_figure
        from workbench.views.figures import drawn

        return drawn(lambda: tensor_figure(self.name, self._readable(), self._axis_labels(), kind, executor), ax, title)

    def explore(self, *, executor: ExecutorLike = None) -> "DetailPane":
        """A widget: statistics, the histogram, row and column norms, and a heatmap that zooms down to single values.

        >>> wb.example()["lm_head.weight"].explore().close()
        """
        from workbench.store.views.explorer import tensor_detail
        from workbench.store.views.profiles import with_profiles
        from workbench.views.widgets.explorer import DetailPane

        detail = tensor_detail(self.name, self.lazy, self._axis_labels(), executor)
        return DetailPane(executor=executor, first=with_profiles(detail, self.name, self._config, executor))
