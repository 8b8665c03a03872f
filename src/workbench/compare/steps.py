"""Finding the checkpoints of a training run, and the step of each."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from workbench.core.errors import ArgumentError, NotFoundError, warn
from workbench.core.folders import Folder
from workbench.core.text import public_url, some
from workbench.formats.model_folder import WEIGHT_SUFFIXES
from workbench.storage.files import File
from workbench.storage.locating import locate

_THOUSANDS = re.compile(r"(\d{1,9}(?:\.\d{1,3})?)k(?![a-z])", re.I)
_LABELS = [  # the most telling first
    re.compile(pattern, re.I)
    for pattern in (
        r"(?<![a-z])(?:global_?)?(?:steps?|iter(?:ation)?s?)[-_=.]?(\d+)",
        r"(?<![\d.])(\d+)[-_]?(?:steps|iters|iterations)(?![a-z])",
        r"(?<![a-z])ep(?:och)?s?[-_=.]?(\d+)",
    )
]
_CHECKPOINT = re.compile(r"checkpoint|ckpt|(global_?)?step|iter|epoch", re.I)
_WITHOUT_SUFFIX = re.compile(rf"({_CHECKPOINT.pattern})[-_=]?\d+", re.I)  # as Flax names its files
_METRIC = re.compile(r"(?<![a-z])(?:loss|acc(?:uracy)?|ppl|score|f1|wer|bleu)[-_=]?\d+(?:\.\d+)?", re.I)
_DECIMAL = re.compile(r"(?<![a-z\d.])\d+\.\d+(?:e[-+]?\d+)?|(?<!\d)0\.\d+", re.I)  # a metric or a rate
_DIGITS = re.compile(r"\d+")
_LONE_NUMBER = re.compile(r"(?<![a-z\d])\d+(?![a-z\d])", re.I)  # unlike those of "seed3" or of a hash


class Steps(NamedTuple):
    sources: dict[int, Any]  # each step's `File`, `Folder` or whatever else was given, in step order
    left_out: Sequence[str] = ()  # the checkpoints that were found, but have no step number


def find_steps(sources: Any) -> Steps:
    if isinstance(sources, Mapping):
        if not sources or not all(hasattr(step, "__index__") for step in sources):
            raise ArgumentError("A mapping given to wb.history() goes from whole step numbers to checkpoints.")
        return Steps({int(step): sources[step] for step in sorted(sources)})
    if isinstance(sources, str | os.PathLike):
        return _numbered(*_places(sources), public_url(os.fspath(sources)))
    given = list(sources) if isinstance(sources, Iterable) else []
    if not given:
        raise ArgumentError("wb.history() takes a glob, a run's folder, a list of checkpoints or a mapping from steps.")
    if all(isinstance(source, str | os.PathLike) for source in given):
        steps = step_numbers([public_url(os.fspath(source)) for source in given])
        if None not in steps and len(set(steps)) == len(steps):
            return Steps(dict(sorted(zip(steps, given, strict=True))))  # type: ignore[arg-type]
    return Steps(dict(enumerate(given)))


def _places(source: str | os.PathLike[str]) -> tuple[dict[str, File | Folder], list[str]]:
    """What may be a step, by name, and the names of the other checkpoints in a run's folder."""
    found = locate(source)
    others: list[str] = []
    if len(found) == 1 and isinstance(run := found[0], Folder) and not any(mark in os.fspath(source) for mark in "*?"):
        names, others = _in_run_folder(run.entries())
        found = [run.subfolder(name) if name.endswith("/") else File.inside(run, name) for name in names]
    return {place.source.name if isinstance(place, File) else place.name: place for place in found}, others


def _in_run_folder(entries: Sequence[str]) -> tuple[list[str], list[str]]:
    """The numbered checkpoints, and the others, such as last.ckpt."""
    folders = [name for name in entries if name.endswith("/") and not name.startswith(".")]
    files = [name for name in entries if _may_hold_weights(name) and not name.startswith(".")]
    numbered_folders, numbered_files = (list(filter(_DIGITS.search, names)) for names in (folders, files))
    # Logs and evaluations often lie beside the checkpoints, with numbers of their own.
    chosen = list(filter(_CHECKPOINT.match, numbered_folders)) or max(numbered_folders, numbered_files, key=len)
    suffixes = tuple({os.path.splitext(name)[1].lower() for name in chosen} - {""})
    alike = {name for name in (*folders, *files) if _CHECKPOINT.match(name) or name.lower().endswith(suffixes)}
    return chosen, sorted(alike - set(chosen))


def _may_hold_weights(name: str) -> bool:
    return name.lower().endswith((*WEIGHT_SUFFIXES, ".index")) or bool(_WITHOUT_SUFFIX.fullmatch(name))


def _numbered(places: Mapping[str, File | Folder], others: Sequence[str], asked: str) -> Steps:
    steps = dict(zip(places, step_numbers(list(places)), strict=True))
    numbered = {name: step for name, step in steps.items() if step is not None}
    if not numbered:
        raise NotFoundError(
            f"No checkpoint with a step number in its name was found at {asked}, or the names do not say which of "
            "their numbers is the step. Give a glob such as 'run/checkpoint-*', a list of checkpoints in order, or a "
            "mapping from step to checkpoint."
        )
    if len(set(numbered.values())) < len(numbered):
        raise ArgumentError(
            f"The names at {asked} do not give each checkpoint its own step: {some(numbered)}. "
            "Narrow the glob, or give a mapping from step to checkpoint."
        )
    left_out = [*(name for name in steps if name not in numbered), *others]
    if left_out:
        warn(f"Left out, since their names have no step number: {some(left_out)}.")
    return Steps({step: places[name] for name, step in sorted(numbered.items(), key=lambda item: item[1])}, left_out)


def step_numbers(paths: Sequence[str]) -> list[int | None]:
    """The number that each path calls a step, or else the first whole number in the part where the paths differ.

    >>> step_numbers(["llama-7b/checkpoint-100/model.bin", "llama-7b/checkpoint-1000/model.bin", "llama-7b/best"])
    [100, 1000, None]
    >>> step_numbers(["epoch=0-step=50.ckpt", "epoch=1-step=100.ckpt"])
    [50, 100]
    """
    tails = [_THOUSANDS.sub(_written_out, tail) for tail in _without_shared_folders(paths)]
    for label in _LABELS:
        named = [label.search(tail) for tail in tails]
        distinct = {match[1] for match in named if match}
        if len(distinct) > 1 or (distinct and len(paths) == 1):
            return [int(match[1]) if match else None for match in named]
    tails = [_DECIMAL.sub("", _METRIC.sub("", tail)) for tail in tails]
    if _orders_disagree(tails):
        return [None] * len(paths)
    return _first_varying_numbers(tails)


def _without_shared_folders(paths: Sequence[str]) -> list[str]:
    """Numbers in the folders that all paths share, as in llama-7b/, say nothing of the step."""
    split_paths = [re.split(r"[/\\]", path.rstrip("/\\")) for path in paths]
    shared = 0
    for folders in zip(*(parts[:-1] for parts in split_paths), strict=False):
        if len(set(folders)) > 1:
            break
        shared += 1
    return ["/".join(parts[shared:]) for parts in split_paths]


def _written_out(thousands: re.Match[str]) -> str:
    """1500 for 1.5k."""
    return str(round(1000 * float(thousands[1])))


def _first_varying_numbers(texts: Sequence[str]) -> list[int | None]:
    """Each text's number in the first place where they differ, or else its last number."""
    numbers = [list(map(int, _DIGITS.findall(text))) for text in texts]
    columns = zip(*(found for found in numbers if found), strict=False)
    varying = next((place for place, column in enumerate(columns) if len(set(column)) > 1), -1)
    return [found[varying] if found else None for found in numbers]


def _orders_disagree(names: Sequence[str]) -> bool:
    """Whether one number falls as another rises, as in model-71-1000 and model-45-2000. Either may be the step."""
    rows = sorted(filter(None, (list(map(int, _LONE_NUMBER.findall(name))) for name in names)))
    return any(later < earlier for column in zip(*rows, strict=False) for earlier, later in pairwise(column))
