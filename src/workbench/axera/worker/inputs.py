"""From token ids to what the layers take: embedding rows, and Gemma 4's input to each layer."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from .files import stamp
from .graphs import Array, Refusal, dtype_named

Rows = Callable[[Sequence[int]], Array]  # ids to their float32 rows
_REMEMBERED_TOKENS = 512


class FileTable:
    """A row-major table in a file, read a row at a time: Gemma 4's is larger than a board's memory."""

    def __init__(self, path: str, offset: int, shape: Sequence[int], dtype: str) -> None:
        self.shape = tuple(shape)
        self._path, self._offset, self._dtype, self._stamp = path, offset, dtype_named(dtype), stamp(path)[:2]

    def __call__(self, tokens: Sequence[int]) -> Array:
        rows = np.empty((len(tokens), self.shape[-1]), self._dtype)
        with open(self._path, "rb") as file:
            for token, row in zip(tokens, rows.view(np.uint8), strict=True):
                file.seek(self._offset + token * row.size)
                if file.readinto(row.data) != row.size:
                    raise Refusal("device", f"{self._path} ends before row {token:,}. Upload it again.")
        if stamp(self._path)[:2] != self._stamp:
            raise Refusal("device", f"{self._path} changed after the model was loaded. Load the model again.")
        return rows.astype(np.float32, copy=False)

    def whole(self) -> Array:
        return self(range(self.shape[0] if len(self.shape) > 1 else 1)).reshape(self.shape)


class TokenInputs:
    """Embedding rows as they are stored. Gemma 3's scale is part of its first layer."""

    per_layer_size = 0

    def __init__(self, embeddings: Rows, shape: Sequence[int]) -> None:
        self._embeddings = embeddings
        self.vocabulary, self.hidden = shape

    def __call__(self, tokens: Sequence[int]) -> tuple[Array, Array | None]:
        """(tokens, hidden) for the first layer, and (tokens, layers, size) for each layer where there is one."""
        return self._embeddings(tokens), None


class PerLayerInputs(TokenInputs):
    """Gemma 4: the host scales the embeddings, and mixes a projection of them with a second table."""

    def __init__(
        self, embeddings: Rows, shape: Sequence[int], table: Rows, projection: Array, norm: Array, eps: float
    ) -> None:
        super().__init__(embeddings, shape)
        self.per_layer_size = len(norm)
        self._table, self._projection, self._norm, self._eps = table, projection, norm, eps
        # The projection is most of the host's work for a token, and text repeats its tokens.
        self._one = lru_cache(_REMEMBERED_TOKENS)(lambda token: self._compute([token]))

    def __call__(self, tokens: Sequence[int]) -> tuple[Array, Array]:
        return self._one(tokens[0]) if len(tokens) == 1 else self._compute(tokens)

    def _compute(self, tokens: Sequence[int]) -> tuple[Array, Array]:
        rows, shape = self._embeddings(tokens), (len(tokens), -1, self.per_layer_size)
        # The scale of the embeddings and that of the projection cancel.
        projected = rms_norm((rows @ self._projection.T).reshape(shape), self._eps) * self._norm
        looked_up = self._table(tokens).reshape(shape) * self.per_layer_size**0.5
        return rows * self.hidden**0.5, (projected + looked_up) * 0.5**0.5


def rms_norm(values: Array, eps: float) -> Array:
    return values / np.sqrt(np.mean(values * values, axis=-1, keepdims=True) + eps)
