"""Running a job: its ranks and its repeats."""

from etreplay.analysis.bandwidth import fill_bandwidth
from etreplay.analysis.doubts import timing_doubts
from etreplay.jobs.source import JobSource
from etreplay.options import Options
from etreplay.results.model import Result
from etreplay.runtime import machine, modes, plugins
from etreplay.runtime.session import Session


def check_job(options: Options) -> None:
    machine.check_device(options)
    modes.check_mode(options)


def reports_here() -> bool:
    """Whether this process is the one that prints and saves the result."""
    return True


def run_job(source: JobSource, options: Options) -> Result:
    check_job(options)
    plugins.load_modules(options.imports)
    session = Session(source.read(source.ranks[0] if options.rank is None else options.rank), options)
    with session.prepared():
        result = session.measure()
    fill_bandwidth(result)
    result.warnings = list(dict.fromkeys([*source.warnings, *result.warnings, *timing_doubts(result)]))
    return result
