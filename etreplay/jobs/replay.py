"""A replay in this process, with the same calls as a Worker."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from etreplay.analysis.bandwidth import fill_bandwidth
from etreplay.jobs.source import JobSource
from etreplay.options import Options
from etreplay.program.lifetimes import plan_memory
from etreplay.results.file import to_dict
from etreplay.results.model import Result
from etreplay.runtime import machine, modes, plugins
from etreplay.runtime.session import Session


def check_job(options: Options) -> None:
    machine.check_device(options)
    modes.check_mode(options)


class Replay(ExitStack):
    def __init__(self, source: JobSource, options: Options) -> None:
        super().__init__()
        self._source, self._options = source, options
        self._samples_ms: list[float] = []
        self._session: Session

    def prepare(self) -> int:
        source, options = self._source, self._options
        check_job(options)
        plugins.load_modules(options.imports)
        session = Session(source.read(source.ranks[0] if options.rank is None else options.rank), options)
        self._session = self.enter_context(session.prepared())
        return plan_memory(session.program).peak[session.placement.target]

    def warm_up(self, count: int) -> None:
        self._session.time_steps(count, "Warming up")

    def time(self, count: int) -> list[float]:
        samples_ms = self._session.time_steps(count)
        self._samples_ms += samples_ms
        return samples_ms

    def result(self) -> Result:
        result = self._session.result(self._samples_ms)
        fill_bandwidth(result)
        result.warnings = list(dict.fromkeys([*self._source.warnings, *result.warnings]))
        return result

    def obey(self, request: dict[str, Any]) -> Any:
        if request["command"] == "time":
            return (self.time if request["keep"] else self.warm_up)(request["count"])
        return self.prepare() if request["command"] == "prepare" else to_dict(self.result())
