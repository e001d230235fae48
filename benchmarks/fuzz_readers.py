"""Feed damaged traces to the readers. Anything but a trace or an InputError is a failure, and so is a hang.

python -m benchmarks.fuzz_readers --seconds 600 [MORE_SAMPLE_FOLDERS...]
"""

import argparse
import gzip
import io
import random
import re
import shutil
import signal
import sys
import tarfile
import tempfile
import time
import traceback
import zipfile
from collections import Counter
from pathlib import Path

from etreplay.core.errors import InputError
from etreplay.trace.job import open_job

SAMPLES = Path(__file__).parent.parent / "traces"
HANG_CPU_SECONDS = 10
TOKEN = re.compile(rb'"(?:[^"\\]|\\.)*"|-?\d+(?:\.\d+)?|true|false|\[[^][]*\]')
ODD_VALUES = [
    *(b"null", b"true", b"-1", b"0", b"1", b"1.5", b"1e308", b"nan", b"-inf", b"9" * 19, b"9" * 400),
    *(b'""', b'"x"', b'"\\u001b[2J"', b'"\\ud800"', b'"../../x"', b'"Tensor("', b'"GenericList[Int"'),
    *(b"[]", b"{}", b"[[]]", b"[null]", b'{"id": 1}', b"[" * 2000 + b"]" * 2000, b"[" * 300 + b"]" * 300),
]
ODD_BYTES = [b'"', b"\\", b",", b"{", b"}", b"[", b"]", b"\n", b"\0" * 50, b"\xff", b"\x1b", b'"nodes": [']

Files = dict[str, bytes]


class Hang(BaseException):
    pass


def mutate(data: bytes, rng: random.Random) -> bytes:
    for _ in range(rng.choice([1, 1, 2, 5, 30])):
        # Headers are short and decide much, so they get more than their share.
        at = rng.randrange(min(len(data), rng.choice([400, len(data), len(data), len(data)])) + 1)
        other = rng.randrange(len(data) + 1)
        kind = rng.random()
        if kind < 0.5 and (token := TOKEN.search(data, at)):
            donor = TOKEN.search(data, other)
            value = donor[0] if donor and rng.random() < 0.4 else rng.choice(ODD_VALUES)
            data = data[: token.start()] + value + data[token.end() :]
        elif kind < 0.65:
            data = data[:at] + rng.randbytes(1) + data[at + 1 :]
        elif kind < 0.78:
            data = data[:at] + rng.choice(ODD_BYTES) + data[at:]
        elif kind < 0.88:
            data = data[:at] + data[at + rng.choice([1, 2, 20, 2000]) :]
        elif kind < 0.97:
            data = data[:at] + data[other : other + rng.choice([10, 3000, 100_000])] + data[at:]
        else:
            data = data[:at]
    return data


def packed(files: Files, kind: str) -> bytes:
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, data in files.items():
                archive.writestr(name, data)
        return buffer.getvalue()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return gzip.compress(buffer.getvalue(), 1) if kind == "tgz" else buffer.getvalue()


def damaged(sample: Files, rng: random.Random) -> Files:
    name = rng.choice(sorted(sample))
    packing = rng.choice(["none"] * 8 + ["gz", "tar", "tgz", "zip"])
    if packing == "none":
        return sample | {name: mutate(sample[name], rng)}
    if packing == "gz":
        return sample | {name: mutate(gzip.compress(sample[name], 1), rng)}
    return {"archive": mutate(packed(sample, packing), rng)}


def read_everything(folder: Path) -> str:
    """Returns how it ended."""
    messages, outcome = [], "read"
    try:
        job = open_job(folder)
        messages += [notice.message for notice in job.warnings]
        for rank in job.ranks:
            trace = job.read(rank)
            for node in trace.nodes:
                try:
                    _ = node.inputs, node.outputs
                except InputError as error:
                    messages.append(str(error))
            reached = list(trace.roots)
            for node in reached:
                reached += node.children
            assert len(reached) == len(trace.nodes), "the tree does not hold every node once"
            assert trace.digest
            messages += [notice.message for notice in trace.warnings]
    except InputError as error:
        messages.append(str(error))
        outcome = "refused"
    assert all(message.isprintable() for message in messages), "a message holds control characters"
    return outcome


def load_sample(folder: Path) -> Files:
    files = {}
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        data = path.read_bytes()
        name = str(path.relative_to(folder)).removesuffix(".gz")
        files[name] = gzip.decompress(data) if path.suffix == ".gz" else data
    return files


def write(files: Files, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def raise_hang(*_: object) -> None:
    raise Hang


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, help="each holds the files of one job")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    bundled = sorted({path.parent for path in SAMPLES.glob("*/*.et.json*")})
    samples = [load_sample(folder) for folder in [*bundled, *options.folders]]
    weights = [sum(map(len, sample.values())) ** -0.5 for sample in samples]  # Small ones run more cases.
    rng, scratch = random.Random(options.seed), Path(tempfile.mkdtemp(prefix="fuzz-"))
    outcomes: Counter[str] = Counter()
    places = set()
    signal.signal(signal.SIGVTALRM, raise_hang)
    end = time.monotonic() + options.seconds
    while time.monotonic() < end:
        write(damaged(rng.choices(samples, weights)[0], rng), scratch / "case")
        signal.setitimer(signal.ITIMER_VIRTUAL, HANG_CPU_SECONDS)
        try:
            outcomes[read_everything(scratch / "case")] += 1
        except (Exception, Hang) as error:
            outcomes["FAILED"] += 1
            place = type(error), str(traceback.extract_tb(error.__traceback__)[-1])
            if place not in places:
                places.add(place)
                print(
                    "kept in", (scratch / "case").rename(scratch / f"failure-{len(places)}"), file=sys.stderr
                )
                traceback.print_exc(limit=-4)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    print(dict(outcomes))
    if not places:
        shutil.rmtree(scratch)
    return 1 if places else 0


if __name__ == "__main__":
    sys.exit(main())
