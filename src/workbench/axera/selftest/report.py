"""The assumptions that no test without an NPU can confirm, and the report on them. The manual has the same list."""

import textwrap
from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple


class Assumption(NamedTuple):
    claim: str
    needs: str  # without this it stays unchecked


ASSUMPTIONS = {
    "proc": Assumption("/proc/ax_proc gives the chip, the SDK and the free CMM.", "a board"),
    "smi": Assumption("axcl-smi gives the chip, the SDK and the free CMM.", "a card"),
    "runs": Assumption("What Pulsar2 compiled loads and runs.", "a model"),
    "headers": Assumption("The driver reports the inputs and outputs that a file's header states.", "a model"),
    "memory": Assumption("The driver takes back the memory that the worker frees.", "a model"),
    "shapes": Assumption(
        "Real layers have the shapes that the loop drives, including those that share a cache or carry a state.",
        "a runtime folder",
    ),
    "prefill": Assumption(
        "A layer with a KV cache gives the same for a padded chunk as for one token at a time.",
        "a runtime folder with prefill groups",
    ),
    "state": Assumption(
        "A linear-attention layer passes its state from group to group, and keeps padding out of it.",
        "a Qwen3.5 folder with prefill groups",
    ),
    "accuracy": Assumption("A compiled language model computes what its source does.", "a folder and its source"),
    "shared-cache": Assumption(
        "A layer that shares a cache takes the current tokens in its last rows.",
        "a Gemma 4 E2B or E4B folder and its source",
    ),
    "embedding-scale": Assumption(
        "A Gemma without per-layer inputs scales the embeddings in its first layer, as AXERA's runtime implies.",
        "a Gemma 3 folder and its source",
    ),
    "card": Assumption("A language model computes the same on an AXCL card.", "a card, a folder and its source"),
    "card-gemma4": Assumption(
        "So does Gemma 4, which is reported to give garbage there.", "a card, a Gemma 4 folder and its source"
    ),
}
_WIDTH, _INDENT = 110, " " * 11


class Status(StrEnum):
    """Worst first."""

    FAILED = "failed"
    UNCHECKED = "unchecked"
    PASSED = "passed"


class Result(NamedTuple):
    """What one check found for one model, or for the device."""

    check: str
    status: Status
    detail: str


@dataclass
class Report:
    """All of its text may be published."""

    facts: dict[str, str]
    results: list[Result] = field(default_factory=list)
    measured: list[str] = field(default_factory=list)  # speeds and shapes, which nothing is expected of
    was_cut_short: bool = False

    def results_of(self, check: str) -> list[Result]:
        found = [result for result in dict.fromkeys(self.results) if result.check == check]
        if self.was_cut_short and not found:
            return [Result(check, Status.UNCHECKED, "The worker ended before this could be checked.")]
        return found or [Result(check, Status.UNCHECKED, f"Needs {ASSUMPTIONS[check].needs}.")]

    @property
    def statuses(self) -> dict[str, Status]:
        """An assumption is only as good as its worst result."""
        order = list(Status)
        return {name: min((each.status for each in self.results_of(name)), key=order.index) for name in ASSUMPTIONS}

    def __str__(self) -> str:
        lines = ["AXERA self-test", *(f"  {label}: {value}" for label, value in self.facts.items()), ""]
        for name, status in self.statuses.items():
            word = status.upper() if status is Status.FAILED else status
            lines.append(_wrapped(f"{name}: {ASSUMPTIONS[name].claim}", word.ljust(len(_INDENT)), _INDENT))
            for result in self.results_of(name):
                own = "" if result.status is status else f"({result.status}) "
                lines.append(_wrapped(own + result.detail, f"{_INDENT}- ", f"{_INDENT}  "))
        if self.measured:
            lines += ["", "Measured", *(_wrapped(line, "  ", "      ") for line in self.measured)]
        counts = Counter(self.statuses.values())
        summary = ", ".join(f"{counts[status]} {status}" for status in reversed(Status)) + "."
        if counts[Status.UNCHECKED]:
            summary += " This run confirms nothing that is unchecked."
        return "\n".join([*lines, "", summary])


def _wrapped(text: str, first: str, later: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False)
