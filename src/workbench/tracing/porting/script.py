"""From recipes to the calls of a store's edits that carry them out, with wildcards for the layers."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations, islice, product
from typing import Any, NamedTuple

import numpy as np

from workbench.edits.calls import Call, Code, literal
from workbench.names.patterns import Pattern
from workbench.store.store import Store, open
from workbench.tracing.porting.recipes import Recipe, Verb

Names = tuple[str, ...]
_LONGEST_LITERAL = 64
_MOST_READINGS = 16  # of which number is the layer's, where names hold the same number several times


class _Edit(NamedTuple):
    depth: int  # edits of one depth do not depend on each other
    step: Recipe  # without its parts, so that the same edit in every layer is equal
    taken: Names
    given: Names


class Script:
    """`run` and `source` come from the same calls, so what is printed is what was proved."""

    def __init__(self, recipes: Mapping[str, Recipe], source: Store, target: Store, prefix: str) -> None:
        self._source, self._target, self._prefix = source, target, prefix
        self._calls: list[Call] = []
        self._names = {name.removeprefix(prefix) for name in source}
        self._edits: list[_Edit] = []
        self._made: dict[Recipe, tuple[str, int]] = {}  # with the depth at which each is there
        self._cuts: dict[tuple[Any, ...], _Edit] = {}
        self._copies: Counter[str] = Counter()
        if prefix:
            self._calls.append(
                Call("rename", (_code(f"lambda name: name.removeprefix({literal(prefix)})", self._bare),), {})
            )
        firsts: dict[Recipe, str] = {}
        for name, recipe in recipes.items():
            if recipe.sources:
                firsts.setdefault(recipe, name)
        moves = {self._take(recipe)[0]: name for recipe, name in firsts.items()}
        self._make_calls()
        self._renames = {old: new for old, new in _folded(list(moves.items()), self._names, taken=1)}  # noqa: C416
        self._calls.append(Call("select", (_code("list(names)", list(self._renames)),), {}))
        self._calls.append(Call("rename", (_code("names", self._renames),), {}))
        ties = {name: firsts[recipe] for name, recipe in recipes.items() if firsts.get(recipe, name) != name}
        if ties:
            self._calls.append(Call("tie", (ties,), {}))
        constants = {name: self._constant(recipe) for name, recipe in recipes.items() if not recipe.sources}
        self._calls += _additions(constants)

    def _bare(self, name: str) -> str:
        return name.removeprefix(self._prefix)

    def run(self) -> Store:
        store = open(dict(self._source))
        for call in self._calls:
            store = call.run(store)
        return store

    def source(self) -> str:
        lines = ["names = {", *(f"    {literal(old)}: {literal(new)}," for old, new in self._renames.items()), "}"]
        lines += ["ported = (", "    wb.open(dict(store))  # the tensors, without the source's config"]
        text = "\n".join([*lines, *(call.source() for call in self._calls), ")"])
        imports = ["import numpy as np"] if " np." in text else []
        return "\n".join([*imports, "import workbench as wb", "", text])

    def _take(self, recipe: Recipe) -> tuple[str, int]:
        """The name of a tensor that holds this, for one edit to use up."""
        if recipe not in self._made:
            name, depth = self._made[recipe] = self._make(recipe)
            return name, depth + 1  # which leaves room to copy it first
        name, depth = self._made[recipe]
        self._copies[name] += 1
        copy = f"{name}.copy{self._copies[name]}"
        self._edits.append(_Edit(depth + 1, Recipe(Verb.SOURCE, ()), (name,), (copy,)))
        return copy, depth + 1

    def _make(self, recipe: Recipe) -> tuple[str, int]:
        if recipe.verb is Verb.SOURCE:
            return self._bare(recipe.name), 0
        cut = (recipe.parts, recipe.sizes, recipe.groups)
        if recipe.verb is Verb.SPLIT and cut in self._cuts:
            return self._cuts[cut].given[recipe.index], self._cuts[cut].depth
        found = {at: self._take(part) for at, part in enumerate(recipe.parts) if part.verb is not Verb.FILLED}
        first, depth = next(iter(found.values()))[0], max(depth for _, depth in found.values()) + 1
        for at, part in enumerate(recipe.parts):
            if at not in found:  # zeros that are joined to other biases
                found[at] = (f"{first}.zeros{at}", 0)
                like = Recipe(Verb.FILLED, part.shape, name=self._source[recipe.sources[0]].dtype, amount=part.amount)
                self._edits.append(_Edit(depth - 1, like, (), (found[at][0],)))
        taken = tuple(found[at][0] for at in sorted(found))
        given = {
            Verb.SPLIT: tuple(f"{first}.{at}" for at in range(len(recipe.sizes))),
            Verb.CONCAT: (f"{first}.joined",),
        }.get(recipe.verb, taken)
        shape = recipe.shape if recipe.verb is Verb.RESHAPE else ()
        dtype = self._source[recipe.sources[0]].dtype if recipe.verb is Verb.ADD else ""
        step = Recipe(recipe.verb, shape, (), dtype, recipe.sizes, 0, recipe.groups, recipe.axes, recipe.amount)
        self._edits.append(edit := _Edit(depth, step, taken, given))
        if recipe.verb is Verb.SPLIT:
            self._cuts[cut] = edit
        return given[recipe.index], depth

    def _make_calls(self) -> None:
        alike: dict[tuple[int, Recipe, int], list[_Edit]] = {}
        for edit in sorted(self._edits, key=lambda edit: edit.depth):
            alike.setdefault((edit.depth, edit.step, len(edit.taken)), []).append(edit)
        for (_, step, count), edits in alike.items():
            if step.verb is Verb.FILLED:
                self._calls += _additions({edit.given[0]: _full(step.shape, step.amount, step.name) for edit in edits})
            elif step.verb is Verb.SOURCE:
                self._calls.append(Call("tie", ({edit.given[0]: edit.taken[0] for edit in edits},), {}))
            else:
                rules = _folded([edit.taken + edit.given for edit in edits], self._names, count)
                self._calls += _calls(step, rules)
            if step.verb is not Verb.SOURCE:
                self._names.difference_update(name for edit in edits for name in edit.taken)
            self._names.update(name for edit in edits for name in edit.given)

    def _constant(self, recipe: Recipe) -> Code:
        """The shortest Python for a tensor that does not come from the source."""
        if recipe.verb is not Verb.KEPT:
            return _full(recipe.shape, float(recipe.evaluate({}).flatten()[0]), "float32")
        tensor = self._target[recipe.name]
        values, shape = tensor.numpy(), tensor.shape
        dtype = values.dtype.name
        if values.size and (values == values.flat[0]).all() and np.isfinite(values.flat[0]):
            return _full(shape, values.flat[0].item(), dtype)
        if np.array_equal(values.ravel(), np.arange(values.size)):
            return _code(f'np.arange({values.size}, dtype="{dtype}").reshape({shape})', values)
        if values.ndim > 1 and np.array_equal(values, np.tril(np.ones_like(values))):
            return _code(f'np.tril(np.ones({shape}, "{dtype}"))', values)
        if values.ndim > 1 and np.array_equal(values, np.triu(np.ones_like(values), 1)):
            return _code(f'np.triu(np.ones({shape}, "{dtype}"), 1)', values)
        if values.size <= _LONGEST_LITERAL and np.isfinite(values).all():
            return _code(f'np.array({values.tolist()}, "{dtype}").reshape({shape})', values)
        return _code(f"wb.open(target)[{literal(recipe.name)}].numpy()", values)


def _code(text: str, value: Any) -> Code:
    code = Code(text)
    code.value = value
    return code


def _full(shape: Sequence[int], amount: float, dtype: str) -> Code:
    return _code(f'np.full({shape}, {amount}, "{dtype}")', np.full(shape, amount, dtype))


def _additions(constants: Mapping[str, Code]) -> list[Call]:
    by_text: dict[Code, list[str]] = {}
    for name, code in constants.items():
        by_text.setdefault(code, []).append(name)
    return [
        Call(
            "replace",
            (_code(f"dict.fromkeys({literal(names)}, {code})", dict.fromkeys(names, code.value)),),
            {"add": True},
        )
        for code, names in by_text.items()
    ]


def _calls(step: Recipe, rules: Sequence[Names]) -> Iterator[Call]:
    options: dict[str, Any] = {"groups": step.groups} if step.groups > 1 else {}
    chosen = rules[0][0] if len(rules) == 1 else [rule[0] for rule in rules]
    if step.verb is Verb.SPLIT:
        sizes = [list(step.sizes)] if len(set(step.sizes)) > 1 else []
        yield from (Call("split", (whole, list(parts), *sizes), options) for whole, *parts in rules)
    elif step.verb is Verb.CONCAT:
        yield from (Call("concat", (list(parts), whole), options) for *parts, whole in rules)
    elif step.verb is Verb.TRANSPOSE:
        yield Call("transpose", (chosen,) if len(step.axes) == 2 else (chosen, step.axes), {})
    elif step.verb is Verb.RESHAPE:
        yield Call("reshape", (chosen, step.shape), {})
    else:
        if step.name != "float64":  # half precision would round the sum
            yield Call("cast", ({rule[0]: "float32" for rule in rules},), {})
        add: Callable[..., Any] = partial(np.add, step.amount)
        sign = "+" if step.amount > 0 else "-"
        yield Call("replace", (chosen, _code(f"lambda w: w {sign} {abs(step.amount):g}", add)), {})


def _folded(items: Sequence[Names], names: Collection[str], taken: int) -> list[Names]:
    """Few rules with wildcards that stand for exactly these items. The first `taken` names of each are in `names`."""
    members: dict[Names, list[Names]] = {}
    for item in items:
        for rule in _rules(item):
            members.setdefault(rule, []).append(item)
    listed, rule_of = list(names), dict[Names, Names]()

    def is_exact(rule: Names) -> bool:
        return all(
            {listed[row] for row in Pattern(rule[at], shell=True).in_whole_names(listed)}
            == {item[at] for item in members[rule]}
            for at in range(taken)
        )

    for rule in sorted(members, key=lambda rule: (-len(members[rule]), rule[0].count("*"))):
        if len(members[rule]) > 1 and rule_of.keys().isdisjoint(members[rule]) and is_exact(rule):
            rule_of |= dict.fromkeys(members[rule], rule)
    return list(dict.fromkeys(rule_of.get(item, item) for item in items))


def _rules(item: Names) -> Iterator[Names]:
    """The item with * for one or two numbers that all its names share, and perhaps for a last part that they share."""
    names = [name.split(".") for name in item]
    first, *others = names
    leaf = first[-1]
    shares_leaf = not leaf.isdecimal() and all(other[-1] == leaf for other in others)
    for count in range(3):
        for places in combinations(_number_places(first), count):
            numbers = [first[place] for place in places]
            # Another name may have those numbers in several places, as layers.0.experts.0 does.
            readings = product(*(_places_of(numbers, other) for other in others))
            for other_places, star_leaf in product(islice(readings, _MOST_READINGS), {False, shares_leaf}):
                if count or star_leaf:
                    starred = zip(names, [places, *other_places], strict=True)
                    yield tuple(_starred(segments, chosen, star_leaf) for segments, chosen in starred)


def _number_places(segments: Sequence[str]) -> list[int]:
    return [place for place, segment in enumerate(segments) if segment.isdecimal()]


def _places_of(numbers: list[str], segments: Sequence[str]) -> list[tuple[int, ...]]:
    """Each way to find these numbers, in this order, among the segments."""
    choices = combinations(_number_places(segments), len(numbers))
    return [places for places in choices if [segments[place] for place in places] == numbers]


def _starred(segments: Sequence[str], places: Sequence[int], star_leaf: bool) -> str:
    starred = list(segments)
    for at in (*places, -1) if star_leaf else places:
        starred[at] = "*"
    return ".".join(starred)
