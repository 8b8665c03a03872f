"""Choosing the table where the user named none."""

from workbench import quantised
from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import ArgumentError, UnknownNameError
from workbench.core.text import plural, shape_text, some
from workbench.models.ends import matrices_of, token_tables
from workbench.models.positions import patch_tables
from workbench.models.roles import Role, role_of


def find_table(checkpoint: Checkpoint) -> str:
    """The name of the token table or, in a vision model that has none, of its one position table."""
    positions = [] if token_tables(checkpoint) or _packed_or_lost_tables(checkpoint) else patch_tables(checkpoint)
    return positions[0] if len(positions) == 1 else find_token_table(checkpoint)


def default_table(checkpoint: Checkpoint) -> str | None:
    """As `find_table`, with None where the user would have to choose."""
    try:
        return find_table(checkpoint)
    except (ArgumentError, UnknownNameError):
        return None


def _packed_or_lost_tables(checkpoint: Checkpoint) -> list[str]:
    packing = quantised.detect(checkpoint)  # its codes may go by another name, such as weight_packed
    names = [*(packing.modules if packing else ()), *checkpoint.absent]
    return [name for name in names if role_of(name) is Role.TOKEN_TABLE]


def find_token_table(checkpoint: Checkpoint) -> str:
    """The name of the token table: one of the usual names, or the only matrix.

    >>> tensors = {"model.embed_tokens_per_layer.weight": np.ones((9, 8)), "model.embed_tokens.weight": np.ones((9, 2))}
    >>> find_token_table(wb.open(tensors).checkpoint)
    'model.embed_tokens.weight'
    """
    if tables := token_tables(checkpoint):
        return tables[0]
    if tables := _packed_or_lost_tables(checkpoint):
        if tables[0] in checkpoint.absent:
            raise UnknownNameError(f"The token table {tables[0]!r} is lost: {checkpoint.absent[tables[0]]}.")
        return tables[0]
    matrices = matrices_of(checkpoint)
    if len(matrices) == 1:
        return next(iter(matrices))
    if not matrices:
        raise ArgumentError(f"{checkpoint.title} has no matrix among its {plural(len(checkpoint.listing), 'tensor')}.")
    tallest = sorted(matrices, key=lambda name: -matrices[name][0])[:3]
    raise UnknownNameError(
        f"No matrix in {checkpoint.title} has the usual name of a token table. Choose one with store.embeddings(name). "
        f"Those with the most rows: {some(f'{name} {shape_text(matrices[name])}' for name in tallest)}."
    )
