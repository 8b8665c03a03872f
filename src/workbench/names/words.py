"""Comparing two module names by their words."""

import re
from enum import IntEnum
from functools import lru_cache

from workbench.models import layer_names, spellings
from workbench.models.spellings import Meanings

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
# A norm after attention and a norm before the MLP may be the same norm.
_BETWEEN_SUBLAYERS = {("post", "attention"), ("pre", "mlp")}


class Likeness(IntEnum):
    """What their words say about whether two names mean one module. A higher one is stronger evidence."""

    CONFLICTING = 0  # q_proj and k_proj
    UNRELATED = 1
    RELATED = 2  # a word or a meaning in common: ln_f and final_norm
    SAME_ROLE = 3  # q_proj and query


@lru_cache(maxsize=4096)
def plain_leaf(segment: str) -> str | None:
    """The usual spelling of a last segment such as "kernel", or None where that segment is a name of its own."""
    if segment in spellings.TORCH_LEAVES:
        return spellings.TORCH_LEAVES[segment]
    return segment if layer_names.LEAF.search(segment) else None


@lru_cache(maxsize=4096)
def without_idioms(name: str) -> str:
    """The name with words that say what they mean: qkv for GPT-2's c_attn."""
    for idiom, meaning in spellings.IDIOMS.items():
        name = re.sub(rf"\b{idiom}\b", meaning, name)
    return name


def _words(name: str) -> set[str]:
    return {word.lower() for word in _WORD.findall(without_idioms(name))}


def _meant(words: set[str], meanings: Meanings) -> tuple[str, ...]:
    return tuple(meaning for meaning, its_words in meanings.items() if words & its_words)


def _place_in_block(words: set[str]) -> tuple[str, ...]:
    """Such as ("post", "attention"). Empty where the words say neither before nor after."""
    when = _meant(words, spellings.BEFORE_OR_AFTER)
    return (*when, *_meant(words, spellings.SUBLAYERS)) if when else ()


@lru_cache(maxsize=4096)
def likeness(first: str, second: str) -> Likeness:
    """How alike two module names are.

    >>> likeness("q_proj", "query").name, likeness("q_proj", "k_proj").name
    ('SAME_ROLE', 'CONFLICTING')
    """
    ours, theirs = _words(first), _words(second)
    share_a_role = False
    for meanings in spellings.EXCLUSIVE_MEANINGS:
        our_roles, their_roles = _meant(ours, meanings), _meant(theirs, meanings)
        if our_roles and their_roles:
            if our_roles != their_roles:
                return Likeness.CONFLICTING
            share_a_role = True

    our_place, their_place = _place_in_block(ours), _place_in_block(theirs)
    if our_place and their_place:
        if our_place == their_place:
            return Likeness.SAME_ROLE
        if {our_place, their_place} != _BETWEEN_SUBLAYERS:
            return Likeness.CONFLICTING
    if share_a_role:
        return Likeness.SAME_ROLE

    share_a_meaning = any(ours & synonyms and theirs & synonyms for synonyms in spellings.SYNONYMS)
    share_a_word = any(not word.isdecimal() for word in (ours & theirs) - spellings.FILLER_WORDS)
    return Likeness.RELATED if share_a_meaning or share_a_word else Likeness.UNRELATED
