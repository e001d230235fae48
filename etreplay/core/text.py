"""Text that comes from a trace or from an exception, made safe and short enough for a message."""

from collections.abc import Sequence

_SHOWN_LENGTH = 200


def printable(text: object) -> str:
    """`text` with control, direction and other invisible characters spelled out, so that it drives nothing.

    Print it as `rich.text.Text` or with `print`, so that brackets are not read as markup.
    """
    string = str(text)
    if string.isprintable():
        return string
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in string)


def excerpt(text: object) -> str:
    """Like `printable`, and short enough for a message."""
    whole = str(text)
    return printable(whole if len(whole) <= _SHOWN_LENGTH else whole[:_SHOWN_LENGTH] + "...")


def first_line(error: BaseException) -> str:
    return excerpt(next(iter(str(error).strip().splitlines()), type(error).__name__))


def name_ranks(ranks: Sequence[int]) -> str:
    """Such as "ranks 0, 1, 2"."""
    shown = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
    return f"ranks {shown}" if len(ranks) > 1 else f"rank {shown}"
