"""Which tokens of two vocabularies stand for the same text."""

import string
import unicodedata
from collections import Counter
from typing import NamedTuple

from workbench.core.errors import ArgumentError
from workbench.tokens.vocabulary import Tokenizer

_WORD_END = "</w>"  # CLIP's and the first GPT's


class _Text(NamedTuple):
    data: bytes  # with a leading space where it starts a word
    repeat: int  # how many tokens before it stand for the same bytes, as "A" does before <0x41>


class Shared(NamedTuple):
    pairs: list[tuple[int, int]]  # an id of each vocabulary; none comes twice
    by_case: int  # how many of them differ in case


def shared_tokens(first: Tokenizer, second: Tokenizer) -> Shared:
    """Tokens pair up if they stand for the same bytes, however each file spells them.

    Against a vocabulary with spaces, WordPiece's `cat` is " cat" and its `##s` is "s". A token of an uncased vocabulary
    stands for its text in any case, and pairs with the first such token of the other, which is usually the commonest.

    >>> bert = Tokenizer("bert", ["cat", "##s", "paris", ","], "wordpiece")
    >>> shared_tokens(bert, Tokenizer("t5", ["cat", "▁cat", "▁Paris", "s", ","], "marks"))
    Shared(pairs=[(0, 1), (1, 3), (2, 2), (3, 4)], by_case=1)
    """
    if _marks_word_ends(first) != _marks_word_ends(second):
        marking, other = (first, second) if _marks_word_ends(first) else (second, first)
        raise ArgumentError(
            f"{marking.name} marks where a word ends, as in cat{_WORD_END}, and {other.name} does not, so their "
            "tokens do not stand for the same text. Use .neighbors() on each."
        )
    words_only = _has_no_spaces(first), _has_no_spaces(second)
    mine = _texts(first, add_spaces=words_only[0] and not words_only[1])
    theirs = _texts(second, add_spaces=words_only[1] and not words_only[0])
    if _is_uncased(first) == _is_uncased(second):
        return Shared(sorted((token, theirs[text]) for text, token in mine.items() if text in theirs), 0)
    if _is_uncased(first):
        return _ignoring_case(mine, theirs)
    turned = _ignoring_case(theirs, mine)
    return turned._replace(pairs=sorted((cased, uncased) for uncased, cased in turned.pairs))


def _marks_word_ends(tokenizer: Tokenizer) -> bool:
    return f"a{_WORD_END}" in tokenizer.ids


def _has_no_spaces(tokenizer: Tokenizer) -> bool:
    """Whether a token that starts a word is written bare, as in WordPiece and in a list of words."""
    if tokenizer.spelling == "plain":
        return not any(piece.startswith(" ") for piece in tokenizer.ids)
    return tokenizer.spelling == "wordpiece"


def _is_uncased(tokenizer: Tokenizer) -> bool:
    words = (piece for piece, token in tokenizer.ids.items() if token not in tokenizer.added)
    return not any(letter in string.ascii_uppercase for word in words for letter in word.lstrip("▁Ġ ")[:1])


def _stands_alone(piece: str) -> bool:
    """Whether BERT cuts at this character, so that its token says nothing of a space before it."""
    if len(piece) != 1:
        return False
    is_punctuation = piece in string.punctuation or unicodedata.category(piece).startswith("P")
    return is_punctuation or unicodedata.name(piece, "").startswith(("CJK UNIFIED", "CJK COMPATIBILITY IDEOGRAPH"))


def _texts(tokenizer: Tokenizer, add_spaces: bool) -> dict[_Text, int]:
    pieces = {token: piece for token, piece in enumerate(tokenizer.pieces) if piece is not None}
    texts: dict[_Text, int] = {}
    seen: Counter[bytes] = Counter()
    # SentencePiece lists single bytes first, but uses them only for text that no other token spells.
    for token in sorted(pieces, key=lambda token: pieces[token].startswith("<0x")):
        piece, data = pieces[token], tokenizer.token_bytes(token)
        if add_spaces and token not in tokenizer.special and not _stands_alone(piece):
            continues = tokenizer.spelling == "wordpiece" and piece.startswith("##") and len(piece) > 2
            if continues and _stands_alone(piece[2:]):
                continue  # no text ever gives it
            data = data[2:] if continues else b" " + data
        texts[_Text(data, seen[data])] = token
        seen[data] += 1
    return texts


def _ignoring_case(uncased: dict[_Text, int], cased: dict[_Text, int]) -> Shared:
    unpaired, pairs, by_case = dict(uncased), [], 0
    for text, token in cased.items():
        letters = text.data.decode("utf-8", "surrogateescape")
        # Single letters are listed by their code, with "S" before "s", and not by how common they are.
        lower = letters.lower().encode("utf-8", "surrogateescape") if len(letters) > 1 else text.data
        wanted = text._replace(data=lower) if text._replace(data=lower) in uncased else text
        if wanted in unpaired:
            pairs.append((unpaired.pop(wanted), token))
            by_case += wanted != text
    return Shared(sorted(pairs), by_case)
