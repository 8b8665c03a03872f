"""What a person should know of a pickle besides its tensors."""

import re
from collections.abc import Iterable, Iterator

from workbench.core.checkpoint import Finding, Gap
from workbench.core.text import plural, some
from workbench.storage.files import File

# Names that need no mention: dtypes, storage classes, layers, and the plumbing of tensors and arrays.
_FAMILIAR = re.compile(
    r"torch\.((cuda\.|storage\.)?\w*Storage|(b?float|q?u?int|complex)\d\w*|bool|device|Tensor|per_\w+_affine"
    r"|nn\.modules\.\w+\.[A-Z]\w*|serialization\._get_layout)|__torch__\..*|numpy\.(dtype|ndarray)|ml_dtypes\.\w+"
    r"|numpy\.ma\.(core\.)?MaskedArray|torch\.storage\._load_from_bytes"
)


def notes(file: File, unhandled: Iterable[str], unlisted: int, quantised: list[str]) -> Iterator[Finding]:
    """`unhandled` names classes and functions, `unlisted` counts storages, and `quantised` names tensors."""
    foreign = [path for path in unhandled if not _FAMILIAR.fullmatch(path)]
    if foreign:
        message = (
            f"The pickle names {plural(len(foreign), 'class or function', 'classes or functions')} that "
            f"plain weights do not need: {some(foreign, 12)}. None was imported or called here. "
            "pickle.load and torch.load(weights_only=False) would run them, so use those only on a file that "
            "you trust."
        )
        yield Finding("note", file.name, message)
    if any(path.endswith((".DTensor", ".ShardedTensor")) for path in foreign):
        message = (
            "It holds tensors that were spread over ranks, so only this rank's slice of each is here. For the "
            "whole model, gather the state dict before saving, or save with torch.distributed.checkpoint."
        )
        yield Gap("note", file.name, message)
    if unlisted:
        message = (
            f"Left out, as a state dict leaves them out: {plural(unlisted, 'storage')} of buffers that are "
            "not persistent, or of other attributes of modules and tensors."
        )
        yield Finding("note", file.name, message)
    if quantised:
        message = (
            f"Quantised by PyTorch, and listed as the stored integers: {some(quantised)}. Each value is "
            "(integer - q_zero_point) * q_scale; those two are beside the tensor, or in the metadata."
        )
        yield Finding("note", quantised[0], message)
