"""Write docs/reference.md from the parsers, the result types and the warning codes: `make docs`.

A comment at the end of a field's line describes that field. One on a line of its own describes the fields
below it, as far as the next comment. A field without either is described by the docstring of its type.
"""

import argparse
import ast
import dataclasses
import inspect
import re
import textwrap
import typing
from collections import Counter
from importlib import import_module
from pathlib import Path

from etreplay.analysis.gate.by_time import Comparison
from etreplay.analysis.gate.by_work import WorkComparison
from etreplay.analysis.gate.suite import Suite
from etreplay.cli.main import _COMMANDS
from etreplay.core import notice
from etreplay.results.explanation import JobFindings
from etreplay.results.inspection import Inspection
from etreplay.results.model import CallRow, Result

PAGE = Path(__file__).with_name("reference.md")

INTRODUCTION = """\
# Reference

`make docs` generates this page from the code. It lists the [commands](#commands), the keys of the
[JSON files](#json-files) and the [warnings](#warnings).

## Commands

The exit status is 0 for success, 1 for a regression, 2 for bad usage or input, and 3 if the replay failed.
`ETREPLAY_DEBUG=1` adds tracebacks to errors.
"""
JSON_RULES = """\
## JSON files

What was not measured is `null`, never 0. A key's ending gives its unit, and shares and changes are fractions.
Later releases may add keys, but none is removed or changes its meaning without a new format number. An object
that recurs, such as `warnings`, is described once.
"""
WARNING_RULES = """\
## Warnings

A warning is a reason to doubt a figure. It goes to stderr and into the JSON's `warnings`. CI can test for its
`code`, which keeps its meaning in later releases. Warnings that differ only in their numbers, as those of a
job's ranks do, are given once with a count.
"""
# Each is a title, a type, and what that type's fields do not show.
FILES = (
    (
        "A result",
        Result,
        "It also has `format`, which is 1, and a [schema](../etreplay/results/result.schema.json).",
    ),
    ("A result of `ops`", CallRow, "It has these further keys."),
    ("An inspection", Inspection, ""),
    (
        "A verdict by time",
        Comparison,
        "`compare` and `ab` write these keys and `passed`, which is true if the exit status is 0. A gate "
        "that cannot run writes only a null `verdict`, a false `passed` and the `error`.",
    ),
    ("A verdict by work", WorkComparison, "It has `passed` too."),
    ("A verdict on two folders", Suite, "It has `verdict` and `passed` too."),
)


def page() -> str:
    parts = [INTRODUCTION, *commands(), JSON_RULES]
    described: dict[type, str] = {}
    for title, cls, remark in FILES:
        parts += [f"### {title}\n", wrapped(f"{docstring(cls)} {remark}"), "".join(keys(cls, described))]
    return "\n".join(part for part in [*parts, WARNING_RULES, *warnings()] if part.strip())


def commands():
    flags = {name: flags_of(name) for name in _COMMANDS}
    uses = Counter(flag for own in flags.values() for flag in own)
    yield "### Shared arguments\n"
    yield "".join(bullet(f"`{usage}`: {text}") for (usage, text), count in uses.items() if count > 1)
    for name, own in flags.items():
        shared = [re.split("[ ,]", flag[0])[0] for flag in own if uses[flag] > 1]
        takes = f" It takes the shared {listed(shared)}." if shared else ""
        by_text: dict[str, list[str]] = {}
        for usage, text in own:
            if uses[usage, text] == 1:
                by_text.setdefault(text, []).append(usage)
        yield f"### `{name}`\n"
        yield wrapped(sentence(_COMMANDS[name]) + takes)
        yield "".join(bullet(f"{listed(usages)}: {text}") for text, usages in by_text.items())


def flags_of(command: str) -> list[tuple[str, str]]:
    parser = argparse.ArgumentParser(add_help=False)
    import_module(f"etreplay.cli.{command}").add_arguments(parser)
    flags = []
    for action in parser._actions:
        value = action.metavar or "|".join(action.choices or ())
        value = value or (action.dest.upper() if action.nargs != 0 else "")
        flags.append((f"{', '.join(action.option_strings)} {value}".strip(), action.help % vars(action)))
    return flags


def keys(cls: type, described: dict[type, str], path: tuple[str, ...] = ()):
    """The lines of a nested list. `described` says where each type has been listed, so that it is once."""
    hints, rows, plain = typing.get_type_hints(cls), [], []
    for names, comment in commented_fields(cls):
        hint = hints[names[0]]
        inner, words, below = held_type(hint), [comment], []
        if typing.get_origin(hint) is typing.Literal and hint is not notice.Code:
            words.append(f"One of {listed(typing.get_args(hint))}.")
        elif inner in described:
            is_namesake = described[inner] == names[0]
            words.append("" if is_namesake else f"Like `{described[inner]}`.")
        elif inner:
            described[inner] = ".".join((*path, names[0]))
            words = [comment or docstring(inner)]
            below = list(keys(inner, described, (*path, names[0])))
        text = re.sub(r"\bNone\b", "`null`", " ".join(filter(None, words)))
        if text or below:
            rows += [bullet(f"{listed(names)}: {text}", len(path)), *below]
        else:
            plain += names
    return [bullet(listed(plain), len(path)), *rows] if plain else rows


def commented_fields(cls: type) -> list[tuple[list[str], str]]:
    source = inspect.getsource(cls)
    lines, is_open = source.splitlines(), False
    rows = commented_fields(JobFindings) if JobFindings in cls.__bases__ else []
    for node in ast.parse(source).body[0].body:
        if not isinstance(node, ast.AnnAssign):
            continue
        above, beside = lines[node.lineno - 2].strip(), lines[node.end_lineno - 1].partition("  # ")[2]
        if above.startswith("# "):
            rows.append(([node.target.id], f"{above[2:]} {beside}".strip()))
        elif is_open and not beside:
            rows[-1][0].append(node.target.id)
        else:
            rows.append(([node.target.id], beside))
        is_open = not beside and (is_open or above.startswith("# "))
    return rows


def held_type(hint) -> type | None:
    """The one dataclass or typed dictionary within a type hint, if there is just one."""
    if isinstance(hint, type) and (dataclasses.is_dataclass(hint) or typing.is_typeddict(hint)):
        return hint
    found = set(filter(None, map(held_type, typing.get_args(hint))))
    return found.pop() if len(found) == 1 else None


def docstring(cls: type) -> str:
    """Not `__doc__`, which a dataclass makes up if it has none."""
    return " ".join((ast.get_docstring(ast.parse(inspect.getsource(cls)).body[0]) or "").split())


def warnings():
    literal = re.search(r"^Code = Literal\[\n(.*?)^\]", inspect.getsource(notice), re.DOTALL | re.MULTILINE)
    for group in re.split(r"^    # ", literal[1], flags=re.MULTILINE)[1:]:
        yield f"### {group.splitlines()[0]}\n"
        yield "".join(bullet(f"`{code}`: {text}") for code, text in re.findall(r'"(\w+)",  # (.*)', group))


def listed(names) -> str:
    return ", ".join(f"`{name}`" for name in names)


def sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def bullet(text: str, depth: int = 0) -> str:
    return f"{'  ' * depth}- {text.rstrip()}\n"


def wrapped(text: str) -> str:
    return textwrap.fill(text.strip(), 110, break_long_words=False, break_on_hyphens=False) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
