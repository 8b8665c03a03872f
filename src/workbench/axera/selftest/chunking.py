"""A model's prefill groups held against its own decode groups, which needs no source."""

from collections.abc import Sequence

import numpy as np

from workbench.axera.comparison import trace
from workbench.axera.language_model import LanguageModel
from workbench.axera.worker.graphs import Array
from workbench.compare.relative_errors import row_errors

_ROUNDING = 2.0**-7  # one step of bfloat16, as a share of the value


def chunking_errors(model: LanguageModel, prompt: Sequence[int], after: Sequence[int]) -> Array:
    """For each layer, the worst token's error when the prompt is read in chunks and not one token at a time.

    The tokens `after` it are decoded both times, and show what the chunks left behind. An error is relative to what
    the layer adds to its input, since a lost state would hardly show beside the input itself.
    """
    baseline = trace(model, [*prompt, *after], 0, chunked=False).states
    pieces = [(prompt[start : start + model.chunk], start, True) for start in range(0, len(prompt), model.chunk)]
    errors = []
    for tokens, start, chunked in [*pieces, (after, len(prompt), False)]:
        expected = baseline[:, start : start + len(tokens)]
        found = trace(model, tokens, start, chunked, forced=expected).states
        with np.errstate(invalid="ignore"):
            added = expected[1:] - expected[:-1]
            gaps = np.maximum(np.abs(found[1:] - expected[1:]) - _ROUNDING * np.abs(expected[1:]), 0)
            errors.append([row_errors(rows, rows + gap).max() for rows, gap in zip(added, gaps, strict=True)])
    return np.max(errors, axis=0)
