"""The first and largest step of a heatmap's reduction, in one pass."""

from workbench.core.dtypes import Array
from workbench.core.simd import kernel, larger


@kernel
def pool_row_keys(bits: Array, skipped: int, step: int, keys: Array) -> None:
    """The largest key in each `step` rows, into zeros. The first cell starts `skipped` rows before the block."""
    for row in range(bits.shape[0]):
        values, cell = bits[row], keys[(row + skipped) // step]
        for i in range(values.size):
            key = keys.dtype.type(values[i] << 1) | keys.dtype.type(values[i] >> 8 * keys.itemsize - 1)
            cell[i] = larger(cell[i], keys.dtype.type(key))
