"""Capture a trace that replays well.

with etreplay.record("traces/model") as recorder:
    while not recorder.done:
        model(batch)
        recorder.step()
"""

import sys
from types import ModuleType
from typing import Any


class _CallablePackage(ModuleType):
    """`etreplay.record` is both this package and the function that users call."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from etreplay.record.recorder import record

        return record(*args, **kwargs)

    @property
    def __signature__(self) -> Any:
        from inspect import signature

        from etreplay.record.recorder import record

        return signature(record)


sys.modules[__name__].__class__ = _CallablePackage
