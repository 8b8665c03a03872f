"""Which parameter each of an optimiser's numbered entries is for.

A group takes some of the model's parameters, in the model's order, and no parameter is in two groups. An entry is
settled only if every way to do that with the right shapes gives it the same parameter.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from workbench.core.tiles import Shape
from workbench.models.optimiser import Entry


class Parameter(NamedTuple):
    name: str
    shape: Shape
    is_trained: bool = True


class Doubt(NamedTuple):
    entry: Entry
    names: list[str]  # what it may be for; empty where nothing fits


class Pairing(NamedTuple):
    names: dict[str, str]  # by the entry's path
    doubts: list[Doubt]

    @property
    def fits(self) -> bool:
        return all(doubt.names for doubt in self.doubts)


def pair(groups: Sequence[Sequence[Entry]], parameters: Sequence[Parameter]) -> Pairing:
    """Pair entries with parameters that are in the model's order."""
    entries = [entry for group in groups for entry in group]
    trained = [parameter for parameter in parameters if parameter.is_trained]
    # detectron2 and mmengine make a group for each parameter as they walk the model. A stack of like layers would
    # also fit backwards, so some shape has to occur only once.
    is_walked = len(groups) == len(entries) and 1 in Counter(entry.shape for entry in entries if entry.slots).values()

    # An optimiser was given either all the parameters or only the trained ones. Where the count tells which, the
    # entries with no state hold places too, which settles more.
    for given in (parameters, trained):
        if len(given) == len(entries) and is_walked and not (found := _in_order([entries], given)).doubts:
            return found
        if len(given) == len(entries) and not (found := _in_order(groups, given)).doubts:
            return found
    found = _in_order([[entry for entry in group if entry.slots] for group in groups], trained)
    # If the trained ones cannot account for the state, the model is frozen otherwise than it was in the run.
    return found if found.fits else _in_order(groups, parameters)


def doubts_if_sorted(groups: Sequence[Sequence[Entry]], parameters: Sequence[Parameter], found: Pairing) -> list[Doubt]:
    """The entries that may get another name if the trainer sorted the parameters by name, where that fits too."""
    entries = [entry for group in groups for entry in group]
    if len(groups) == len(entries):  # a group for each parameter would fit in any order, so they count as one list
        groups = [entries]
    other = pair(groups, sorted(parameters, key=lambda parameter: parameter.name))
    if not other.fits:
        return []
    if_sorted = {path: [name] for path, name in other.names.items()}
    if_sorted |= {doubt.entry.path: doubt.names for doubt in other.doubts}
    doubts = []
    for entry in (entry for entry in entries if entry.slots):
        name = found.names[entry.path]
        if rivals := [rival for rival in if_sorted[entry.path] if rival != name]:
            doubts.append(Doubt(entry, [name, rivals[0]]))
    return doubts


def pair_by_shape(groups: Sequence[Sequence[Entry]], parameters: Sequence[Parameter]) -> Pairing:
    """For parameters whose order is lost: only a shape that occurs once settles anything."""
    by_shape: dict[Shape | None, list[str]] = {}
    for parameter in parameters:
        if parameter.is_trained:
            by_shape.setdefault(parameter.shape, []).append(parameter.name)
    found = Pairing({}, [])
    for entry in (entry for group in groups for entry in group if entry.slots):
        names = by_shape.get(entry.shape, [])
        if len(names) == 1:
            found.names[entry.path] = names.pop()
        else:
            found.doubts.append(Doubt(entry, names))
    return found


def _in_order(groups: Sequence[Sequence[Entry]], parameters: Sequence[Parameter]) -> Pairing:
    owners: dict[int, int] = {}  # by a parameter's position, the group that certainly has it
    while True:
        settled, found = len(owners), Pairing({}, [])
        for number, group in enumerate(groups):
            free = [place for place in range(len(parameters)) if owners.get(place, number) == number]
            earliest = _first_fit(group, free, parameters)
            if len(earliest) < len(group):
                return Pairing({}, [Doubt(group[len(earliest)], [])])
            latest = _first_fit(group[::-1], reversed(free), parameters)[::-1]
            for entry, first, last in zip(group, earliest, latest, strict=True):
                if first == last:
                    owners[first], found.names[entry.path] = number, parameters[first].name
                elif entry.slots:
                    found.doubts.append(Doubt(entry, [parameters[first].name, parameters[last].name]))
        if not found.doubts or len(owners) == settled:  # what one group has settled may settle another
            return found


def _first_fit(group: Sequence[Entry], places: Iterable[int], parameters: Sequence[Parameter]) -> list[int]:
    """For each entry in turn, the next place that has its shape, as far as there is one."""
    fit: list[int] = []
    for place in places:
        if len(fit) < len(group) and group[len(fit)].shape in (None, parameters[place].shape):
            fit.append(place)
    return fit
