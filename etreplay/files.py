"""Writing output files so that a reader never sees half of one."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from etreplay.errors import InputError

StrPath = str | os.PathLike[str]


def check_writable(path: StrPath) -> None:
    """Fail now, rather than after a long measurement, if `path` cannot be written."""
    target = Path(path)
    if target.is_dir():
        raise InputError(f"cannot write {target}: it is a folder. Name a file in it.")
    if not target.parent.is_dir():
        raise InputError(f"cannot write {target}: there is no folder {target.parent}. Create it first.")
    if not os.access(target if _is_special(target) else target.parent, os.W_OK):
        raise InputError(f"cannot write {target}: permission denied. Choose another folder.")


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` if the block succeeds."""
    target = Path(path)
    check_writable(target)
    if _is_special(target):
        yield target
        return
    target = target.resolve()
    scratch = target.with_name(f".{uuid.uuid4().hex[:8]}.{target.name}")
    try:
        yield scratch
        scratch.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Choose another place.") from error
    finally:
        scratch.unlink(missing_ok=True)


def write_atomically(path: StrPath, content: bytes | str) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)


def _is_special(path: Path) -> bool:
    """Pipes and devices, such as /dev/stdout, must be written to and never replaced."""
    return path.exists() and not path.is_file()


def tagged(path: Path, tag: str) -> Path:
    """NAME.TAG.json for NAME.json, where one name must serve for several files."""
    suffix = ".json.gz" if path.name.endswith(".json.gz") else path.suffix
    return path.with_name(f"{path.name.removesuffix(suffix)}.{tag}{suffix}")
