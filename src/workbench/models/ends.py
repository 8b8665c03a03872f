"""The two ends of a language model: which tensor is the token table, and which is the output head."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from workbench.core.checkpoint import Checkpoint
from workbench.core.tiles import Shape
from workbench.models import roles
from workbench.models.config import stated_tie, text_part
from workbench.models.parts import Part, part_of, tower_of
from workbench.models.roles import Role

Shapes = Mapping[str, Shape]

_HAS_HEAD = re.compile(r"CausalLM|MaskedLM|LMHead|ConditionalGeneration")  # in the name of a transformers class
_DRAFT_MODEL = re.compile(r"mtp|draft")  # extra layers that guess further tokens
_TAKES_THE_INPUT = re.compile(r"encoder|language_model")


class _Doubts(NamedTuple):
    """Reasons against a matrix being the main token table, the weightiest first. The lowest wins."""

    is_not_weights: bool
    has_vague_name: bool
    is_another_networks: bool
    place_among_names: int
    is_after_the_input: bool
    shortness: int
    name_length: int


def matrices_of(checkpoint: Checkpoint) -> dict[str, Shape]:
    listing = checkpoint.listing
    pairs = zip(listing.names.tolist(), listing.shapes.tolist(), strict=True)
    return {name: shape for name, shape in pairs if len(shape) == 2}


def names_with_role(role: Role, matrices: Shapes) -> dict[str, str]:
    """The matrices that have a role, each with the ending that says so."""
    # One quick search for the endings' last words spares most of 100,000 names the full match.
    last_words = {ending if "." not in ending else ending.partition(".")[0] for ending in roles.NAMES[role]}
    likely = filter(re.compile("|".join(sorted(last_words))).search, matrices)
    return {name: known[1] for name in likely if (known := roles.known_ending(name)) and known[0] is role}


def rank_token_tables(matrices: Shapes) -> list[str]:
    """Those that have the name of a token table, the main one first.

    >>> rank_token_tables({"model.embed_tokens_per_layer.weight": (9, 8), "model.embed_tokens.weight": (9, 2)})
    ['model.embed_tokens.weight']
    """
    doubts = {
        name: _Doubts(
            is_not_weights=part_of(name, 2) is not Part.WEIGHTS,
            has_vague_name=ending in roles.VAGUE_TOKEN_TABLES,
            is_another_networks=bool(tower_of(name) or _DRAFT_MODEL.search(name)),
            place_among_names=roles.NAMES[Role.TOKEN_TABLE].index(ending),
            is_after_the_input=not _TAKES_THE_INPUT.search(name),
            shortness=-matrices[name][0],
            name_length=len(name),
        )
        for name, ending in names_with_role(Role.TOKEN_TABLE, matrices).items()
    }
    return sorted(doubts, key=lambda name: (doubts[name], name))


def token_tables(checkpoint: Checkpoint) -> list[str]:
    return rank_token_tables(matrices_of(checkpoint))


def find_output_head(checkpoint: Checkpoint, table: str) -> str | None:
    """The matrix that turns hidden states into token scores, where one is stored. Flax stores it transposed."""
    matrices = matrices_of(checkpoint)
    rows, width = matrices[table]

    def fits(name: str, ending: str) -> bool:
        """A head has a row for each token. One that is called lm_head may be padded, or for another vocabulary."""
        return rows in matrices[name] or (ending.startswith("lm_head") and width in matrices[name])

    heads = [
        name
        for name, ending in names_with_role(Role.HEAD, matrices).items()
        if fits(name, ending) and part_of(name, 2) is part_of(table, 2)
    ]
    return min(heads, key=lambda name: (rows not in matrices[name], len(name)), default=None)


def table_is_head(checkpoint: Checkpoint) -> bool:
    """For a checkpoint that stores no output head: whether the model is known to use its token table as one."""
    config = checkpoint.config
    # Before transformers 5, LLaVA and Qwen-VL were saved as untied, with the tie in their language model's settings.
    stated = stated_tie(text_part(config)) or stated_tie(config)
    if stated is False:
        return False
    # transformers leaves the setting out of a config where it has its default, which is true.
    classes = config.get("architectures")
    return checkpoint.format == "sbs" or bool(_HAS_HEAD.search(str(classes)) if classes else stated)
