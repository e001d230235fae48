"""Escaping and shortening text from a trace, for Markdown and CSV."""

import re

from etreplay.text import printable

_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$#!]")
# Mentions, emoji codes and bare links work on GitHub even when escaped. A word joiner breaks them.
_MARKDOWN_AUTOLINK = re.compile(r"(?<=@)(?=\w)|(?<=#)(?=\d)|(?<=:)(?=//|[\w+-]+:(?!:))|(?<=www)(?=\.)", re.I)
_COMMAND = re.compile(r"(?<!\S)(`etreplay [a-z]+`)(?!`)")
_FORMULA_STARTS = ("=", "+", "-", "@")


def clipped(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def markdown_text(text: object) -> str:
    """Escape text to show as written, in a table cell too. Only etreplay's own commands become code."""
    parts = _COMMAND.split(printable(text))
    parts[::2] = (
        _MARKDOWN_AUTOLINK.sub("&#8288;", _MARKDOWN_SPECIAL.sub(r"\\\g<0>", part)) for part in parts[::2]
    )
    return "".join(parts)


def csv_text(text: object) -> str:
    """A cell that no spreadsheet takes for a formula. Quoting is left to the CSV writer."""
    string = printable(text)
    return f"'{string}" if string.lstrip().startswith(_FORMULA_STARTS) else string
