"""Text from a trace, made fit for use and for messages."""

import re

_WIDE_ESCAPES = re.compile("(?:\uffffff[89a-f][0-9a-f])+")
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


def to_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def mend_string(text: str) -> str:
    """Undo the observer's eight-digit escapes, one for each byte of a non-ASCII character."""
    if "\uffff" not in text:
        return text
    return _WIDE_ESCAPES.sub(lambda run: to_text(bytes.fromhex(run[0].replace("\uffffff", ""))), text)
