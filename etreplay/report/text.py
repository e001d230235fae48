"""Making text from a trace harmless in each place where it is shown."""

import re

from etreplay.text import printable

_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$#!]")
# Mentions, emoji codes and bare links come alive on GitHub even when escaped. A word joiner parts them.
_MARKDOWN_LIVE = re.compile(r"(?<=@)(?=\w)|(?<=#)(?=\d)|(?<=:)(?=//|[\w+-]+:(?!:))|(?<=www)(?=\.)", re.I)
_COMMAND = re.compile(r"(?<!\S)(`etreplay [a-z]+`)(?!`)")
_FORMULA_STARTS = ("=", "+", "-", "@")


def clipped(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def markdown_text(text: object) -> str:
    """Shown as written, inside a table cell too. Only etreplay's own commands become code."""
    parts = _COMMAND.split(printable(text))
    parts[::2] = (
        _MARKDOWN_LIVE.sub("&#8288;", _MARKDOWN_SPECIAL.sub(r"\\\g<0>", part)) for part in parts[::2]
    )
    return "".join(parts)


def csv_text(text: object) -> str:
    """A cell that no spreadsheet takes for a formula. Quoting is left to the CSV writer."""
    string = printable(text)
    return f"'{string}" if string.lstrip().startswith(_FORMULA_STARTS) else string
