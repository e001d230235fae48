"""Calls for well-known work that bypasses the dispatcher, where the profile shows enough of its arguments."""

import re
from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter

import orjson

from etreplay.operators import traits
from etreplay.trace.kineto.threads import Call, KinetoProfile, ProfiledLaunch

# The fused Adam of Apex, Transformer Engine and DeepSpeed, in float32. Each block takes one chunk.
_ADAM = re.compile(
    r"multi_tensor_apply_kernel<.*TensorListMetadata<4[,>].*AdamFunctor<float(, float)*(, \w*int\w*)?>"
)
_ADAM_CHUNK = 65_536
_LOOKUP_BACKWARD = "torch::autograd::CppNode<SplitLookupFunction"
_WEIGHTS, _TABLES, _INDICES, _OFFSETS, _SHARES = 1, 5, 11, 12, 14  # Among a lookup's arguments.


def with_implied_calls(profile: KinetoProfile, threads: list[list[Call]]) -> list[list[Call]]:
    """The launches are changed to lie within the new calls."""
    added: dict[int | None, list[Call]] = defaultdict(list)
    if any(call.arguments for calls in threads for call in calls):
        for call in (*filter(None, map(_adam, profile.launches)), *_lookups_backward(profile, threads)):
            added[call.thread].append(call)
    order = attrgetter("start_us", "external_id")
    return [sorted([*calls, *added[calls[0].thread]], key=order) if added else calls for calls in threads]


def _adam(launch: ProfiledLaunch) -> Call | None:
    kernel, outer = launch.kernels[0], next(iter(launch.calls), None)
    if not (outer and outer.is_label and launch.launcher and kernel.grid and _ADAM.search(kernel.name)):
        return None
    shapes = [[kernel.grid[0] * _ADAM_CHUNK]] * 4
    call = Call(traits.FUSED_ADAM, *launch.launcher[4:6], outer.external_id, 0, False, outer.thread)
    call.arguments = orjson.dumps((["float"] * 4, shapes, [[1]] * 4, [""] * 4))
    call.outer, call.kernels, launch.calls = outer, launch.kernels, [call, *launch.calls]
    return call


def _lookups_backward(profile: KinetoProfile, threads: list[list[Call]]) -> Iterator[Call]:
    """Each belongs to the latest of FBGEMM's lookups that has had none."""
    prefixes, forward, around = (traits.FBGEMM_LOOKUP, _LOOKUP_BACKWARD), [], dict[Call | None, Call]()
    found = (call for calls in threads for call in calls if call.name.startswith(prefixes) and call.arguments)
    for each in sorted(found, key=attrgetter("start_us")):
        if each.name.startswith(traits.FBGEMM_LOOKUP):
            forward.append(each)
        elif forward and each.kernels and (arguments := _backward_arguments(each, forward.pop())):
            times = each.start_us, each.duration_us
            call = around[each] = Call(
                traits.FBGEMM_BACKWARD, *times, each.external_id, 0, False, each.thread
            )
            call.arguments, call.outer, call.kernels = arguments, each, each.kernels
    for call in (call for calls in threads for call in calls if call.outer in around):
        call.outer = around[call.outer]
    for launch in profile.launches if around else ():
        launch.calls = [one for each in launch.calls for one in (around.get(each), each) if one]
    yield from around.values()


def _backward_arguments(backward: Call, forward: Call) -> bytes:
    """The gradient, and then what it needs of the lookup's. Nothing if they do not go together."""
    ours, theirs = orjson.loads(backward.arguments), orjson.loads(forward.arguments)
    try:
        if ours[1][0][0] * theirs[1][_TABLES][0] + 1 != theirs[1][_OFFSETS][0]:
            return b""
        kept = _WEIGHTS, _TABLES, _INDICES, _OFFSETS, _SHARES
        columns = zip(ours, theirs, strict=True)
        return orjson.dumps(
            [own and other and [own[0], *(other[at] for at in kept)] for own, other in columns]
        )
    except (LookupError, TypeError):
        return b""
