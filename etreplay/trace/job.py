"""A job: the trace of each rank, and the files that go with it."""

import gc
from dataclasses import dataclass, field
from pathlib import Path

from etreplay.errors import InputError
from etreplay.files import StrPath
from etreplay.results.notice import Notice
from etreplay.trace.damage import Damage
from etreplay.trace.et_json import read_et
from etreplay.trace.groups import groups_in
from etreplay.trace.listing import Listing, file_source, files_under
from etreplay.trace.model import Trace
from etreplay.trace.sniff import Kind
from etreplay.trace.source import Source
from etreplay.trace.tree import build_tree


@dataclass
class Job:
    name: str
    path: Path
    sources: dict[int, Source]
    warnings: list[Notice] = field(default_factory=list)

    @property
    def ranks(self) -> list[int]:
        return sorted(self.sources)

    def read(self, rank: int, timings: bool = True) -> Trace:
        source = self.sources[rank]
        damage = Damage(source.label)
        gc.disable()
        try:
            parsed = read_et(source, damage)
            nodes, roots = build_tree(parsed.documents, damage)
        finally:
            gc.enable()
        groups = groups_in(nodes, damage)
        size = max([len(self.sources), *(max(group.ranks) + 1 for group in groups)])
        return Trace(self.name, source.path, parsed.schema, parsed.pid, nodes, roots, rank, size, groups, warnings=damage.notices)


def open_job(path: StrPath, kineto: StrPath | None = None) -> Job:
    path = Path(path)
    listing = Listing()
    if path.is_dir():
        listing.add_all(files_under(path))
    elif source := file_source(path):
        listing.add(source)
    traces = [entry.source for entry in listing.entries if entry.kind is Kind.ET]
    if not traces:
        raise InputError(f"{path}: there is no Execution Trace here.")
    return Job(path.name.partition(".")[0], path, dict(enumerate(traces)))
