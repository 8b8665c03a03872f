"""The runtime's options in a repository's `run*.sh`. A script is only read, never run."""

import re
from collections.abc import Iterator

from workbench.core.folders import read_side_file
from workbench.core.sources import ByteSource

_LARGEST_SCRIPT = 64 << 10
_LONGEST_VALUE = 1000  # or variables made of variables could grow without end
_UNKNOWN = "?"
_QUOTED_OR_COMMENT = re.compile(r""""([^"]*)"|'([^']*)'|(?<!\S)#[^\r\n]*""")
_ASSIGNMENT = re.compile(r"(?:(?:export|local|readonly)\s+)?(\w+)=(\S+)")
_ASSIGNED = re.compile(r"(?<![\w-])(\w+)=")
_BRANCHES = {"if": 1, "case": 1, "fi": -1, "esac": -1}
_VARIABLE = re.compile(r"\$\{?(\w+)(?::?[-=]([^{}]*)(?=\}))?\}?")  # with any default, as in ${DIR:-build}
_OPTION = re.compile(r"--(template_filename_axmodel|axmodel_num|tokens_embed_size|tokens_embed_num)[=\s]+([^\s)]+)")


def options_in(script: ByteSource) -> Iterator[dict[str, str]]:
    """Each command's options, which have the names of the config's keys."""
    if script.size > _LARGEST_SCRIPT:
        return
    variables: dict[str, str] = {}
    depth = 0

    def expanded(text: str) -> str:
        values = _VARIABLE.sub(lambda use: variables.get(use[1], use[2] or _UNKNOWN), text[:_LONGEST_VALUE])
        return values[:_LONGEST_VALUE]

    # Comments and prompts may be in any encoding, and the options are ASCII.
    for command in _commands(read_side_file(script).decode("utf-8-sig", errors="replace")):
        depth += _BRANCHES.get(command.split()[0], 0)
        if not depth and (assignment := _ASSIGNMENT.fullmatch(command)):
            variables[assignment[1]] = expanded(assignment[2])
        elif options := _OPTION.findall(command):
            yield {key: expanded(value) for key, value in options}
        else:  # whether a branch is taken depends on how the script is run
            variables |= dict.fromkeys(_ASSIGNED.findall(command), _UNKNOWN)


def _commands(text: str) -> list[str]:
    """Each on one line, with no quotes or comments."""
    plain = _QUOTED_OR_COMMENT.sub(lambda found: re.sub("[\r\n;]", " ", found[1] or found[2] or ""), text)
    commands, is_continued = [""], False
    for line in filter(None, map(str.strip, re.split("[\r\n;]", plain))):
        if not (is_continued or line.startswith("--")):  # an array of options has no backslashes
            commands.append("")
        commands[-1] += " " + line.removesuffix("\\")
        is_continued = line.endswith("\\")
    return [command.strip() for command in commands if command.strip()]
