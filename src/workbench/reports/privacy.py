"""Keeping local paths and credentials out of a report."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape, unescape
from pathlib import Path, PurePath

from workbench.core.secrets import masked_text
from workbench.core.text import printable, public_message, shown_name
from workbench.reports.hidden_folders import HiddenFolders

_PATH_START = r"(?<![\w/\\.~*…)\]}-])"  # not the middle of a URL, or of a name such as params/dense/kernel
_FOLDER = r"""[^\s/\\'"`<>|]+[/\\]+"""
_LAST_PART = r"""(?:[^\s/\\'"`<>|]*[^\s/\\'"`<>|.,:;)\]}])?"""  # less the sentence's punctuation
_ROOTS = (
    rf"(?:file://)?/{_FOLDER}",
    r"(?:~\w*|\.\.?|[A-Za-z]:)/(?!/)",
    r"""(?:[A-Za-z]:|\\|\.\.?)\\+(?=\w\w|\.\.\\)(?:[^\n\\/:'"<>|]+\\+)+""",  # Windows, with spaces
)
_HOME = re.compile(r"(?:/home|/Users|[A-Za-z]:[/\\]+Users)[/\\]+[^/\\]+")
_TWO_FOLDERS = re.compile(r"(/[^/]+/)[^/]+/")
_NARROWEST_CUT = 20  # characters that any display leaves of a long name
_MARKUP = re.compile(r"(<style>.*?</style>|<[^>]*>)", re.DOTALL)
_BREAK = "<i></i>"  # where a display lets a long name wrap
_BROKEN_TEXT = re.compile(rf"(?<=>)[^<>]*(?:{_BREAK}[^<>]*)+")
_TEXT_ATTRIBUTE = re.compile(r'( (?:title|alt|aria-label)=")([^"]*)')


class Redactor:
    """Hides credentials, and cuts each path down to its last part.

    `opened` are the paths that stores were opened by, and `files` those that they read. Both are found even where they
    are relative or hold spaces. `tensor_names` may look like paths, as ONNX's do, and are left as they are unless they
    lead into a home folder or a folder of this machine.

    >>> Redactor().text("Saved /home/ada/runs/7/model.gguf with --hub-token abc.")
    'Saved model.gguf with --hub-token <hidden>'
    """

    def __init__(self, opened: Iterable[str] = (), files: Iterable[str] = (), tensor_names: Iterable[str] = ()) -> None:
        paths = [path for path in dict.fromkeys(opened) if len(PurePath(path).parts) > 1 and os.path.lexists(path)]
        self._short_names = _distinct_names(paths)
        folders = {Path.cwd(), Path.home(), *(Path(path).absolute().parent for path in (*paths, *files))}
        self._folders = tuple(f"{folder}{os.sep}" for folder in folders if folder != folder.parent)
        names = list(dict.fromkeys(tensor_names))
        self._name_roots = _graph_roots(names)
        any_path = rf"(?:{_one_of(self._folders)}|{'|'.join(_ROOTS)})(?:{_FOLDER})*{_LAST_PART}"
        self._path = re.compile(rf"{_PATH_START}(?:(?:{_one_of(self._short_names)})(?![\w/\\-]|\.\w)|{any_path})")
        listed = "\n".join(names)
        has_paths = "/" in listed or "\\" in listed
        self._hidden_folders = HiddenFolders(listed, self._without_paths(listed) if has_paths else listed)

    def text(self, text: str) -> str:
        return self._hidden_folders.hide(self._without_paths(text))

    def _without_paths(self, text: str) -> str:
        if "…" in text:
            for path in self._short_names:
                text = _uncut(text, path)
        text = masked_text(public_message(text))
        return self._path.sub(self._shortened, text) if "/" in text or "\\" in text else text

    def texts(self, texts: list[str]) -> list[str]:
        """A table's column. Nearly always it holds nothing to hide, which one search of all its text shows."""
        joined = "\n".join(texts)
        return texts if self.text(joined) == joined else [self.text(text) for text in texts]

    def markup(self, markup: str) -> str:
        """One of the workbench's own displays, with its tags left as they are."""
        pieces = _MARKUP.split(_BROKEN_TEXT.sub(self._whole_if_private, markup))
        pieces[::2] = map(self._escaped, pieces[::2])
        pieces[1::2] = (_TEXT_ATTRIBUTE.sub(lambda found: found[1] + self._escaped(found[2]), t) for t in pieces[1::2])
        return "".join(pieces)

    def _whole_if_private(self, found: re.Match[str]) -> str:
        """A path or a credential is recognised only in one piece."""
        whole = found[0].replace(_BREAK, "")
        return found[0] if self.text(unescape(whole)) == unescape(whole) else whole

    def _escaped(self, text: str) -> str:
        return text and escape(self.text(unescape(text)))

    def _shortened(self, found: re.Match[str]) -> str:
        path = found[0]
        if path in self._short_names:
            return self._short_names[path]
        if not any(map(str.isalnum, path)):  # a vocabulary has tokens such as ../
            return path
        if path.startswith(self._name_roots) and not path.startswith(self._folders):
            return path
        return _last_parts(path, 1)


def _graph_roots(tensor_names: Sequence[str]) -> tuple[str, ...]:
    """The first segments, such as /encoder/, of names that start with a slash and are not paths."""
    rooted = [name for name in tensor_names if name.startswith("/")]
    roots = {name[: name.find("/", 1) + 1] for name in rooted}
    # One folder proves little, since a container may well have a /model.
    first_two = {found[0]: found[1] for found in map(_TWO_FOLDERS.match, rooted) if found}
    local = {root for folders, root in first_two.items() if os.path.isdir(folders)}
    return tuple(roots - local - {"", "/home/", "/Users/"})


def _uncut(text: str, path: str) -> str:
    """Text with `path` whole wherever a display has cut out its middle, so that it can be recognised."""
    if path[: _NARROWEST_CUT // 2] in text:
        for width in range(_NARROWEST_CUT, len(path)):
            text = text.replace(printable(path, width), path)
    return text


def _one_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of these that is there."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def _last_parts(path: str, count: int) -> str:
    """A home folder is named for its owner, so it never counts as a part. The Hub's cache gives the model's name."""
    if (name := shown_name(path)) != printable(path):
        return name
    own_home = str(Path.home())
    if f"{path}{os.sep}".startswith(f"{own_home}{os.sep}"):
        path = "~" + path.removeprefix(own_home)
    elif home := _HOME.match(path):
        path = "~" + path[home.end() :]
    return "/".join(re.findall(r"[^/\\]+", path)[-count:])


def _distinct_names(paths: Sequence[str]) -> dict[str, str]:
    """Each path's last part, or its last two where that would not tell one model.safetensors from another."""
    names = {path: _last_parts(path, 1) for path in paths}
    uses = Counter(name for name, _ in {(name, os.path.abspath(path)) for path, name in names.items()})
    return {path: name if uses[name] == 1 else _last_parts(path, 2) for path, name in names.items()}
