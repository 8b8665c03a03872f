"""Choosing the next token from logits."""

import random
from collections.abc import Sequence

import numpy as np

from .graphs import Array, Refusal

_STRIDE = 64


class Sampler:
    """Greedy at temperature 0. Otherwise the penalty, temperature, top-k and top-p apply in transformers' order."""

    def __init__(
        self,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
    ) -> None:
        self._temperature, self._top_k, self._top_p, self._penalty = temperature, top_k, top_p, repetition_penalty
        self._random = random.Random(seed)  # its stream is the same in every Python, which NumPy's need not be

    def __call__(self, logits: Array, history: Sequence[int]) -> int:
        """`logits` is a float32 vector, which may be written to."""
        if self._penalty != 1:
            seen = np.array(history)
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / self._penalty, logits[seen] * self._penalty)
        best = int(logits.argmax())  # a NaN counts as the largest
        if not np.isfinite(logits[best]):
            raise Refusal(
                "device",
                f"The logits after {len(history):,} tokens hold {logits[best]}. wb.axera.compare shows which layer "
                "first goes wrong.",
            )
        if not self._temperature:
            return best
        tokens, weights = self.weights(logits, best)
        totals = np.cumsum(weights, dtype=np.float64)
        return int(tokens[np.searchsorted(totals, self._random.random() * totals[-1], side="right")])

    def weights(self, logits: Array, best: int) -> tuple[Array, Array]:
        """The tokens that may be drawn, and their weights. No step sorts the whole vocabulary's indices."""
        top_k, top_p = self._top_k, self._top_p
        tokens = None
        if top_k and top_k < len(logits):
            # The k-th largest of a sample cannot exceed the k-th largest of all.
            sample = logits[::_STRIDE] if top_k * _STRIDE <= len(logits) else logits
            tokens = np.flatnonzero(logits >= np.partition(sample, -top_k)[-top_k])
            tokens = tokens[_largest(logits[tokens], top_k)]
        with np.errstate(over="ignore"):
            gaps = (logits if tokens is None else logits[tokens]) - logits[best]
            weights = np.exp(gaps / max(self._temperature, 1e-30))
        if top_p is None or top_p >= 1:
            return np.arange(len(logits)) if tokens is None else tokens, weights
        total = float(weights.sum())
        # Tokens this unlikely cannot add up to what is cut off, so none of them is in the nucleus.
        likely = np.flatnonzero(weights >= min((1 - top_p) * total / len(weights), 1.0))
        totals = np.cumsum(np.sort(weights[likely])[::-1], dtype=np.float64)
        kept = likely[_largest(weights[likely], min(int(np.searchsorted(totals, top_p * total)) + 1, len(likely)))]
        return kept if tokens is None else tokens[kept], weights[kept]


def _largest(values: Array, count: int) -> Array:
    """Which are the `count` largest. Ties are common in bfloat16, and go to the lower id as in greedy choice."""
    least = np.partition(values, -count)[-count]
    chosen = values > least
    chosen[np.flatnonzero(values == least)[: count - np.count_nonzero(chosen)]] = True
    return chosen
