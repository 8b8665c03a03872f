"""What a parsed pickle's records stand for, where that is not a tensor: text, attributes and plain data."""

from collections.abc import Callable
from typing import Any

from workbench.formats.pickles.objects import Call, Global, Pairs
from workbench.formats.pytorch.tensors import entries

SCALARS = (str, int, float, bytes, type(None))
DICTS = ("collections.OrderedDict", "collections.defaultdict", "builtins.dict", "__builtin__.dict")
_DEEPEST_PLAIN = 8
_LARGEST_KEY = 1 << 60  # larger integers can be chosen so that their hashes collide


class NotPlain(Exception):
    """The value holds something besides numbers, text, lists and dicts."""


def described(value: Any, depth: int = 0) -> str:
    """A short stand-in for something that is not rebuilt."""
    if type(value) is Global:
        return value.path
    if isinstance(value, SCALARS):
        return repr(value[:200] if isinstance(value, str | bytes) else value)
    if depth < 2 and type(value) in (tuple, list):
        items = [described(item, depth + 1) for item in value[:8]]
        if len(value) > 8:
            items.append("…")
        return f"({', '.join(items)})"
    if depth < 2 and type(value) is Call:
        return (value.path or "object") + described(value.args, depth + 1)
    return "…"


def attributes(value: Any) -> dict[str, Any]:
    """The entries of a recorded dict, or the attributes of a recorded object, that have text for a key."""
    if type(value) is Call:
        value = value.pairs if value.path in DICTS else value.state
    return {key: item for key, item in entries(value) if isinstance(key, str)} if type(value) is Pairs else {}


def plain(value: Any, count_work: Callable[[int], None], depth: int = 0) -> Any:
    """Numbers, text, and lists and dicts of them, as Python's own objects."""
    count_work(1)
    if isinstance(value, SCALARS):
        return str(value) if isinstance(value, str) else value
    if type(value) is Call and value.path in DICTS and not value.args:
        value = value.pairs or Pairs()
    if depth > _DEEPEST_PLAIN or type(value) not in (list, tuple, Pairs):
        raise NotPlain
    items = [plain(item, count_work, depth + 1) for item in value]
    if type(value) is not Pairs:
        return type(value)(items)
    if not all(type(key) is str or (type(key) is int and abs(key) < _LARGEST_KEY) for key in items[::2]):
        raise NotPlain
    return dict(entries(items))
