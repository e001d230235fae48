"""What a worker and its parent say to each other: JSON objects, over a socket of their own.

The parent sends `start`, then any of `prepare`, `time` and `result`, and at last `stop`. Each of the middle
three is answered with `{"value": ...}`, or with an error, after which the worker is of no more use.
"""

import json
import os
import traceback
from multiprocessing.connection import Connection
from typing import Any

from etreplay.errors import EtreplayError, InputError, ReplayError

VERSION = 1


def send(channel: Connection, message: dict[str, Any]) -> None:
    channel.send_bytes(json.dumps({"protocol": VERSION, **message}, default=str).encode())


def receive(channel: Connection) -> dict[str, Any]:
    """Raises EOFError or OSError if the other end is gone."""
    message = json.loads(channel.recv_bytes())
    if message.get("protocol") != VERSION:
        raise ReplayError(
            f"a worker and its parent speak protocols {message.get('protocol')} and {VERSION}: etreplay "
            "changed on disk while it ran. Run it again."
        )
    return message


def error_reply(error: BaseException) -> dict[str, Any]:
    if isinstance(error, EtreplayError):
        return {"error": str(error), "bad_input": isinstance(error, InputError)}
    if os.environ.get("ETREPLAY_DEBUG"):
        traceback.print_exception(error)
    text = f"unexpected {type(error).__name__} in a worker: {error}\nSet ETREPLAY_DEBUG=1 to see where."
    return {"error": text, "bad_input": False}


def value_of(reply: dict[str, Any]) -> Any:
    if "error" in reply:
        raise (InputError if reply["bad_input"] else ReplayError)(reply["error"])
    return reply["value"]
