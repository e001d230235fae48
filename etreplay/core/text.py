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


def first_few(items: Sequence[object], most: int, separator: str = ", ") -> str:
    """Such as "a, b and 7 more"."""
    rest = len(items) - most
    return separator.join(map(str, items[:most])) + (f" and {rest:,} more" if rest > 0 else "")


def name_ranks(ranks: Sequence[int]) -> str:
    """Such as "ranks 0, 1, 2"."""
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {first_few(ranks, 8)}"


def steps_text(numbers: Sequence[int]) -> str:
    """For steps in a row: "step 4", or "steps 4 to 7"."""
    if len(numbers) > 1:
        return f"steps {numbers[0]} to {numbers[-1]}"
    return f"step {numbers[0]}" if numbers else ""
