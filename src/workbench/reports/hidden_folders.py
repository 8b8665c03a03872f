"""Where a tensor's name is itself a path, hiding its folders in the pieces of that name that a result quotes.

A diagnosis or a diff takes names apart and respells them, so /home/ada/run/w may show as '.home.ada.run', as 'ada' or
as "*/ada/*". None of those looks like a path, so the folders are known by their own names.
"""

import re

_PUNCTUATION = r"""\s'"`,()\[\]{}"""  # what stands around a name in a sentence or in code
_WORD = re.compile(rf"[^{_PUNCTUATION}]+")
_SEGMENT = re.compile(rf"[^{_PUNCTUATION}./\\]+")
_SEPARATOR = re.compile(r"[./\\]")
_HIDDEN_RUN = re.compile(r"[./\\]*…(?:[\d*./\\]+…)*")
_QUOTES = ("'", '"', "`")
_LINE_ENDS = ("", "\n")


def _letters(segment: str) -> str:
    """What respelling and folding leave alone: run_7 may become run.7 or run_*."""
    return "".join(filter(str.isalpha, segment))


def _segments(names: str) -> set[str]:
    return set(map(_letters, set(_SEGMENT.findall(names))))


def _is_name(word: re.Match[str]) -> bool:
    """Whether it has several segments, is in quotes or fills a cell. A folder called `data` leaves prose as it is."""
    before, after = word.string[word.start() - 1 : word.start()], word.string[word.end() : word.end() + 1]
    has_segments = bool(_SEPARATOR.search(word[0].removesuffix(".")))
    is_quoted = before in _QUOTES and after in _QUOTES
    return has_segments or is_quoted or (before in _LINE_ENDS and after in _LINE_ENDS)


class HiddenFolders:
    """The segments that `names` have and `public_names`, which are the same names as a report shows them, lack.

    >>> HiddenFolders("/home/ada/run/w fc.bias", "w fc.bias").hide("A run has '.home.ada.run.w' under 'ada'.")
    "A run has '….w' under '…'."
    """

    def __init__(self, names: str, public_names: str) -> None:
        self._hidden = set() if names == public_names else _segments(names) - _segments(public_names) - {""}

    def hide(self, text: str) -> str:
        return _WORD.sub(self._public_word, text) if self._hidden else text

    def _public_word(self, word: re.Match[str]) -> str:
        if not _is_name(word):
            return word[0]
        public = _SEGMENT.sub(self._public_segment, word[0])
        return public if public == word[0] else _HIDDEN_RUN.sub("…", public)

    def _public_segment(self, segment: re.Match[str]) -> str:
        return "…" if _letters(segment[0]) in self._hidden else segment[0]
