"""Numbered lists of layers or experts: another length, or other numbers."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence

from workbench.core.text import plural, some
from workbench.diagnosis import settings
from workbench.diagnosis.case import Case
from workbench.diagnosis.kinds import INDEX, by_kind, fold
from workbench.diagnosis.records import Sizes, Verdict, by_sizes
from workbench.models import hints, layer_names, meanings
from workbench.models.config import EXPERTS_KEYS, LAYERS_KEYS

Members = dict[int, list[str]]  # the names under each number of a list
_MOST_LISTS = 500  # each costs a pass over the names


def _lists(names: Iterable[str]) -> dict[str, Members]:
    """The names under each number of each list, by the text before the number."""
    lists: dict[str, Members] = {}
    for name in names:
        for number in INDEX.finditer(name):
            lists.setdefault(name[: number.start()], {}).setdefault(int(number[0]), []).append(name)
    return lists


def _lacks_a_number(side: Iterable[str], names: Sequence[str]) -> bool:
    """Whether a side has nothing at all of some layer or expert that one of these names lies in."""
    ordered = sorted(side) if names else []
    for start in (f"{name}."[: match.end() + 1] for name in names for match in INDEX.finditer(name)):
        at = bisect_left(ordered, start)
        if at == len(ordered) or not ordered[at].startswith(start):
            return True
    return False


def renumbered(case: Case) -> None:
    if case.from_error or not case.extra() or not case.missing() or len(case.have) > 2 * len(case.want):
        return
    if not _lacks_a_number(case.have, case.missing()):
        return
    theirs = _lists(case.want)
    for start in sorted(theirs, key=len) if len(theirs) < _MOST_LISTS else ():
        if all(name in case.have for names in theirs[start].values() for name in names):
            continue
        ours = _lists(name for name in case.have if name.startswith(start)).get(start, {})
        if len(ours) != len(theirs[start]) or ours.keys() == theirs[start].keys():
            continue
        numbers = dict(zip(sorted(ours), sorted(theirs[start]), strict=True))
        moves = {
            name: f"{start}{new}{name[len(f'{start}{old}') :]}" for old, new in numbers.items() for name in ours[old]
        }
        wanted = {name: case.want[name] for names in theirs[start].values() for name in names}
        if {new: case.have[old] for old, new in moves.items()} != wanted:
            continue
        is_unbroken = len(ours) > 1 and max(ours) - min(ours) == len(ours) - 1
        if hints.is_in_block(start + "*") and is_unbroken and min(ours) > 1 and min(theirs[start]) == 0:
            case.close(
                "later layers only",
                "unknown",
                [*moves, *(name for name in wanted if name not in case.have)],
                f"The checkpoint's layers in {start + '*'!r} start at {min(ours)}, as in one stage of a deeper model.",
                "Open all the files together, and check the number of layers.",
                "If the model is meant to be just these layers, renumber them with store.rename.",
            )
        else:
            evidence = (
                f"In {start + '*'!r} the checkpoint has {some(numbers)} and the model {some(numbers.values())}, "
                "with the same tensors in the same order. Modules without weights take up numbers too."
            )
            cause = case.report("renumbered", "convert", (), evidence, "Renumber them.")
            case.rename(cause, {old: new for old, new in moves.items() if old != new})


def other_length(case: Case) -> None:
    if not (_lacks_a_number(case.want, case.extra()) or _lacks_a_number(case.have, case.missing())):
        return
    ours, theirs = _lists(case.have), _lists(case.want)
    for start in sorted(ours.keys() | theirs.keys(), key=lambda start: (len(start), start)):
        have, want = ours.get(start, {}), theirs.get(start, {})
        more, fewer = have.keys() - want.keys(), want.keys() - have.keys()
        names = [name for number in sorted(more or fewer) for name in (have if more else want)[number]]
        names = [name for name in names if name not in case.closed]
        if not names or (more and fewer) or not ((have and want) or case.from_error):
            continue
        noun = "expert" if "expert" in start.rstrip("./").rpartition(".")[2] else "layer"
        numbers, kept = sorted(more or fewer), want if more else have
        named = noun == "expert" or hints.is_in_block(start + "*")
        if case.from_error:
            if not named or numbers[0] == 0 or len(names) < 2:
                continue
        elif not named and kept and by_kind(names).keys().isdisjoint(by_kind(kept[max(kept)])):
            continue  # no word says that this list repeats one module, and its entries are not alike
        shorter = numbers[0] if case.from_error else len(kept)
        if numbers == list(range(shorter, shorter + len(numbers))):
            counts = (shorter + len(numbers), shorter) if more else (shorter, shorter + len(numbers))
            _report_length(case, start, noun, names, *counts)
        elif fewer and named and not case.from_error:
            evidence = f"The checkpoint has no {noun} {some(numbers)} in {fold(start + '0')!r}, and has others."
            advice = "A shard, or another pipeline or expert-parallel rank, holds them. Open all the files together."
            case.close(f"missing {noun}s", "data_missing", names, evidence, advice)


def _report_length(case: Case, start: str, noun: str, names: list[str], ours: int, theirs: int) -> None:
    keys: tuple[str, ...] = EXPERTS_KEYS if noun == "expert" else (*LAYERS_KEYS, "num_decoder_layers")
    if noun == "layer" and (INDEX.search(start) or not layer_names.LIST_OF_BLOCKS.search(start)):
        keys = ()  # one stage, or some other list than the blocks
    sizes, place = Sizes(ours, theirs), fold(start + "0")
    evidence = f"The checkpoint has {plural(ours, noun)} in {place!r}; the model was built with {theirs:,}."
    advice, also = (
        settings.advice_for(case, start, keys, sizes, f"Build the model with {plural(ours, noun)} there."),
        "",
    )
    verdict: Verdict = "fix_config"
    if ours < theirs and (saved := case.saved_setting(*keys)) != ours:
        # The last shard holds the last layers together with the final norm.
        tail = [name for name in case.missing(hints.is_norm) if "*" not in fold(name) and not hints.is_lm_head(name)]
        if tail or saved == theirs:
            why = f"It also lacks {some(tail, 2)}." if tail else f"Its own config says {theirs:,} too."
            verdict, evidence, names = "data_missing", f"{evidence} {why}", names + tail
            advice = "The rest is in another shard or rank, or was not saved. Open all the files together."
        else:
            also = (
                f"The last {noun}s may be in a shard that was left out. The config saved with the weights settles it."
            )
    case.close(f"number of {noun}s", verdict, names, evidence, advice, also).sizes = sizes


def expert_count(case: Case) -> None:
    """The axis that counts the experts, in stacked weights and in the router."""
    counts = [
        change
        for change in case.changes(meanings.ROUTED.search)
        if change.axis == 0 and ("exp" not in change.kind or len(change.shape) == 3 or change.kind.endswith("_bias"))
    ]
    earlier = next((cause for cause in case.causes.values() if cause.name == "number of experts"), None)
    for (ours, theirs), changes in by_sizes(counts).items():
        if earlier and earlier.sizes == (ours, theirs):
            case.add_to(earlier, case.settle(changes))
        elif any(len(change.shape) == 3 and "exp" in change.kind for change in changes):
            routed = any(len(change.shape) == 2 for change in changes)
            evidence = f"The checkpoint stacks {plural(ours, 'expert')}; the model was built with {theirs:,}."
            if routed or case.from_error or ours > theirs:
                otherwise = f"Build the model with {plural(ours, 'expert')}."
                advice = settings.advice_for(case, changes[0].names[0], EXPERTS_KEYS, Sizes(ours, theirs), otherwise)
                case.report("number of experts", "fix_config", case.settle(changes), evidence, advice)
            else:
                advice = "The other experts are in another shard or expert-parallel rank. Gather them."
                evidence += " The router's size agrees with the model."
                case.report("missing experts", "data_missing", case.settle(changes), evidence, advice)
