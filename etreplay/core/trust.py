"""Signing the Triton launches of one's own recordings. Their source is Python, which a replay runs."""

import hashlib
import hmac
import json
import os
import secrets
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from etreplay.core.recorded import TensorRef

VARIABLE = "ETREPLAY_STATE_DIR"
UNTRUSTED = "its Triton source is not signed with your key"  # How the reason for such a skip begins.
_KEY_BYTES = 32


def key_file() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(os.environ.get(VARIABLE) or Path(state, "etreplay"), "key")


def read_key() -> bytes:
    """Raises OSError if there is none that only this user can read."""
    with key_file().open("rb") as file:
        status, key = os.fstat(file.fileno()), file.read()
    if status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise PermissionError(0, "it must belong to this user, with mode 600")
    if len(key) < _KEY_BYTES:
        raise OSError(0, "it is too short; delete it")
    return key


def make_key() -> bytes:
    """The one that is there, or a new one. Of ranks that start together, the first to link its file wins."""
    if not (path := key_file()).exists():
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft, suppress(FileExistsError):
            draft.write(secrets.token_hex(_KEY_BYTES).encode())
            os.link(draft.name, path)
    return read_key()


def signature(key: bytes, source: bytes, name: str, inputs: list[Any], notes: Mapping[str, Any]) -> str:
    """Of all that decides which code runs and which memory it touches. `notes` are the launch's."""
    launch = name, list(map(_signed, inputs)), notes.get("grid"), notes.get("triton_config")
    text = json.dumps(launch, sort_keys=True).encode()
    return hmac.digest(key, hashlib.sha256(source).digest() + text, "sha256")[:16].hex()


def _signed(argument: Any) -> Any:
    """The part that is the same in the observer's text and in a trace that has been read."""
    if type(argument) is TensorRef:
        return argument.offset, argument.itemsize, argument.shape, argument.strides or ()
    with suppress(TypeError, ValueError):
        return argument if isinstance(argument, int) else f"{float(argument):.6f}"
    return None
