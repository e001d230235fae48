"""Whether a replay ran on what the original ran on."""

import re

from etreplay.results.model import Result

_KIND_ONLY = re.compile(r"(cpu|cuda)(:\d+)?")


def hardware_difference(result: Result) -> str | None:
    """How the devices differ, or None if they are not known to."""
    then, now = result.original.device, result.environment.get("device")
    if then and now and _are_different(then, str(now)):
        return f"The original ran on {then} and the replay on {now}"
    # Single ops can change clocks on like hardware, so only a clock that one side lacks is evidence.
    timed = [op for op in result.ops if op.replay_us is not None and op.original_us is not None]
    was_gpu = any(op.original_clock == "device" for op in timed)
    is_gpu = any(op.clock == "device" for op in timed)
    if was_gpu != is_gpu and (not then or _KIND_ONLY.fullmatch(then)):
        then, now = ("a GPU", "the CPU") if was_gpu else ("the CPU", "a GPU")
        return f"The original ran on {then} and the replay on {now}"
    return None


def thread_difference(result: Result) -> str | None:
    then, now = result.original.threads, result.environment.get("threads")
    if not then or not now or then == now or any(op.clock == "device" for op in result.ops):
        return None
    return f"The original used {then} CPU thread{'s' * (then != 1)} and the replay {now}"


def _are_different(first: str, second: str) -> bool:
    first, second = (" ".join(name.lower().split()) for name in (first, second))
    kinds = [_KIND_ONLY.fullmatch(name) for name in (first, second)]
    if kinds[0] and kinds[1]:
        return kinds[0][1] != kinds[1][1]
    # One name may say more than the other, but only in whole words: an A10 is no A100.
    shorter, longer = sorted((first, second), key=len)
    return not any(kinds) and not re.search(rf"(?<!\w){re.escape(shorter)}(?!\w)", longer)
