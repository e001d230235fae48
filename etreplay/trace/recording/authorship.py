"""Whether etreplay wrote a file, as its start or its sidecar proves. No other file is replaced unasked."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from etreplay.core.errors import InputError
from etreplay.core.files import DECOMPRESSION_ERRORS, decompressor_for, uncompressed_name
from etreplay.trace.recording.notes import Author, Head, read_head

_PART = re.compile(r"(?P<stem>rank\d+|trace)\.(?:(?:et|kineto|recording)\.json|et_resources)")
_PAGE = rb"<!doctype html>.*?<style>\s*\.etreplay "
_VERDICT = re.compile(
    rb'\s*\{\s*"verdict":|<\?xml[^>]*>\s*<testsuites name="etreplay"|%b'
    rb"|## (Unchanged:|Improvement:|REGRESSION:|INCONCLUSIVE:|The gate could not run)" % _PAGE,
    re.DOTALL,
)
RESULT = re.compile(rb'\s*\{\s*"format":\s*\d+,\s*"trace":')
_PROFILE = rb'\s*\{.*?"written_by":\s*"etreplay"'
_OUTPUT = re.compile(b"|".join((RESULT.pattern, _PROFILE, _PAGE)), re.DOTALL)
_RESOURCE_SUFFIXES = (".py", ".dat")
_BLOCK_BYTES, _MOST_BLOCKS = 1 << 14, 512  # A large job's profile lists every group before its first pid.


def author_of(path: Path) -> Author | None:
    """The command that wrote a file, if it is a sidecar or is of the process that its sidecar names."""
    part = _PART.fullmatch(uncompressed_name(path.name))
    if not part:
        return None
    name = f"{part['stem']}.recording.json"
    sidecars = [path] if part[0] == name else sorted(path.parent.glob(f"{name}*"))
    heads = filter(None, map(head_of, sidecars))
    return next((head.author for head in heads if _is_of_process(path, head.pid)), None)


def head_of(sidecar: Path) -> Head | None:
    return read_head(next(_blocks(sidecar), b""))


def is_verdict(path: Path) -> bool:
    """A gate's, in any of its formats."""
    return _VERDICT.match(next(_blocks(path), b"")) is not None


def tagged(path: Path, tag: str) -> Path:
    """NAME.TAG.json for NAME.json, where one name must serve for several files."""
    stem = Path(uncompressed_name(path.name)).stem
    own = path.with_name(f"{stem}.{tag}{path.name.removeprefix(stem)}")
    if (head := next(_blocks(own), b"")) and not _OUTPUT.match(head):
        raise InputError(
            f"cannot write {own}: that would overwrite a file that etreplay did not write. "
            f"Move it away, or give another name than {path}."
        )
    return own


def _is_of_process(path: Path, pid: int) -> bool:
    if path.name.endswith("_resources"):
        return path.is_dir() and all(each.suffix in _RESOURCE_SUFFIXES for each in path.iterdir())
    return any(re.search(rb'"pid":\s*%d\b' % pid, block) for block in _blocks(path))


def _blocks(path: Path) -> Iterator[bytes]:
    """The start of a regular file, as far as it can be read."""
    if path.is_file():
        with suppress(*DECOMPRESSION_ERRORS), path.open("rb") as file:
            stream = opener(file) if (opener := decompressor_for(file.peek(8))) else file
            yield from islice(iter(lambda: stream.read(_BLOCK_BYTES), b""), _MOST_BLOCKS)
