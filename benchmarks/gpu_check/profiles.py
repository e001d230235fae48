"""What a step put on the GPU, read from a Kineto file with none of etreplay's code."""

import gzip
import json
from collections import Counter
from pathlib import Path
from typing import Any

Event = dict[str, Any]
# A launch: its name, grid and block or else its bytes, and the number of its stream.
Launch = tuple[str, str, int]


def events_in(profile: Path) -> list[Event]:
    with (gzip.open if profile.suffix == ".gz" else open)(profile, "rb") as file:
        return json.load(file)["traceEvents"]


def last_step(profile: Path) -> list[Event]:
    """The kernels, copies and memsets of the last step, in the order of their launch."""
    events = events_in(profile)
    steps = [e for e in events if e.get("cat") == "user_annotation" and e["name"].startswith("ProfilerStep#")]
    step = max(steps, key=lambda event: event["ts"])
    launched = {
        event["args"]["correlation"]
        for event in events
        if event.get("cat") in ("cuda_runtime", "cuda_driver")
        and 0 <= event["ts"] - step["ts"] <= step["dur"]
    }
    work = (event for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"))
    return sorted(
        (event for event in work if event["args"]["correlation"] in launched),
        key=lambda event: event["args"]["correlation"],
    )


def launches(profile: Path) -> Counter[Launch]:
    """Each process has its own ids for streams, so they are numbered here in the order of first use.

    cuDNN has further streams for each thread that calls it. They all count as one, with the number -1.
    """
    events, work = events_in(profile), last_step(profile)
    ops = (event for event in events if event.get("cat") == "cpu_op")
    cudnn = {op["args"]["External id"] for op in ops if "cudnn" in op["name"] or "convolution" in op["name"]}
    own = dict.fromkeys(
        each["args"]["stream"] for each in work if each["args"].get("External id") not in cudnn
    )
    numbers = {stream: number for number, stream in enumerate(own)}
    sizes = (str([each["args"].get(key) for key in ("grid", "block", "bytes")]) for each in work)
    return Counter(
        (each["name"], size, numbers.get(each["args"]["stream"], -1))
        for each, size in zip(work, sizes, strict=True)
    )


def differences(recorded: Path, replayed: Path) -> list[str]:
    before, after = launches(recorded), launches(replayed)
    return [
        f"{word} {count}x on stream {stream}: {name[:160]} {sizes}"
        for word, surplus in (("missing", before - after), ("extra", after - before))
        for (name, sizes, stream), count in surplus.items()
    ]
