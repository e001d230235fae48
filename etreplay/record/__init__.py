"""Capture a trace that replays well."""

import sys
from types import ModuleType
from typing import Any


class _CallablePackage(ModuleType):
    """`etreplay.record` is both this package and the function that users call."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from etreplay.record.recorder import record

        return record(*args, **kwargs)


sys.modules[__name__].__class__ = _CallablePackage
