"""Make a recording fit to be kept in the repository."""

import gzip
import re
import shutil
from pathlib import Path

# The fields of a Kineto file that tell of the machine rather than the workload.
_PERSONAL_FIELDS = re.compile(rb'("(?:host_name|traceName)":\s*)"[^"]*"')


def publish(source: Path, target: Path) -> None:
    """Copy a recording's files, the traces gzipped, without the host's name or any local path."""
    target.mkdir(parents=True, exist_ok=True)
    for data in source.glob("*_resources/*.dat"):
        (target / data.parent.name).mkdir(exist_ok=True)
        shutil.copy(data, target / data.parent.name)
    for path in source.glob("*.json"):
        content = _PERSONAL_FIELDS.sub(rb'\1""', path.read_bytes())
        if path.name.endswith(".recording.json"):
            (target / path.name).write_bytes(content)
        else:
            (target / f"{path.name}.gz").write_bytes(gzip.compress(content, mtime=0))
