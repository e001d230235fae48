"""What a Kineto profile says of collectives, put as an Execution Trace would have it."""

import re
from collections import defaultdict, deque
from typing import Any

from etreplay.dtypes import DTYPES, dtype_name
from etreplay.trace import limits
from etreplay.trace.kineto import integer
from etreplay.trace.kineto_arguments import Layout
from etreplay.trace.model import EVALUATE_LABEL, PARAM_COMMS, Node
from etreplay.trace.timeline import Call, Timeline

_NEVER_AWAITED = ("init", "coalesced", "split", "send", "recv")
_SPLITS = re.compile(r"\[(\d{1,18}(, ?\d{1,18})*)?\]", re.ASCII)


def describe_collectives(nodes: dict[Call, Node], timeline: Timeline) -> None:
    """Give NCCL's records their inputs, and each c10d call the attributes `dtype` and `group_size`.

    Only recent profiles say which work a wait is for. In others it is taken to be the group's oldest.
    """
    gloo_calls = {c.start_us: c for calls in timeline.threads for c in calls if c.name.startswith("gloo:")}
    in_flight: dict[str, deque[int]] = defaultdict(deque)
    is_transfer: dict[tuple[str, int], bool] = {}
    for call, node in nodes.items():
        if call.gloo_spans:
            types = (gloo_calls[call.gloo_spans[0].start_us].args or {}).get("Input type")
            node.attrs["dtype"] = _dtype(types[0]) if type(types) is list and types else None
        if node.name != PARAM_COMMS:
            continue
        args, issuer = call.args or {}, node.parent if node.parent and node.parent.schema else None
        name, group = str(args.get("Collective name", "")), str(args.get("Process Group Name", ""))
        sequence, number = node.id, integer(args.get("Seq"))
        if number is not None:
            # Sends and receives are counted apart from the rest, and those of a batch share a number.
            key = group, number
            if name != "wait":
                is_transfer[key] = name in ("send", "recv")
            sequence = 2 * number + is_transfer.get(key, False)
        elif name == "wait":
            waiting = in_flight[group] or next(filter(None, in_flight.values()), deque())
            take = waiting.pop if issuer and issuer.name.startswith("c10d::") else waiting.popleft
            sequence, group = take() if waiting else 0, ""
        elif name not in _NEVER_AWAITED and _has_wait(call):
            in_flight[group].append(sequence)
        _describe(node, args, name, sequence, group)
        if issuer and name not in ("wait", "init"):
            issuer.attrs.update(dtype=_dtype(args.get("dtype")), group_size=_count(args, "Group size"))


def _has_wait(record: Call) -> bool:
    """A synchronous call has none. DDP waits for its buckets through futures, which leave no record."""
    call = record.outer
    if call and call.name.startswith("c10d::") and b'"False"' in call.arguments:
        return False
    return not (call and call.outer and call.outer.name.startswith(f"{EVALUATE_LABEL}: torch::autograd::"))


def _describe(node: Node, args: dict[str, Any], name: str, sequence: int, group: str) -> None:
    dtype = _dtype(args.get("dtype")) or "float32"
    inputs, outputs = (
        [Layout(dtype, (count,), (1,))] if (count := _count(args, f"{side} msg nelems")) else []
        for side in ("In", "Out")
    )
    splits = [_splits(args.get(f"{side} split size")) for side in ("In", "Out")]
    members = [integer(args.get(key)) for key in ("Global rank start", "Global rank stride", "Group size")]
    node.inputs = [inputs, sequence, [group, ""], integer(args.get("Rank")), name, *splits, *members]
    node.outputs = [outputs]


def _count(args: dict[str, Any], key: str) -> int | None:
    count = integer(args.get(key))
    return count if count and 0 < count <= limits.TENSOR_ELEMENTS else None


def _splits(text: Any) -> list[int]:
    return list(map(int, re.findall(r"\d+", text))) if type(text) is str and _SPLITS.fullmatch(text) else []


def _dtype(spelling: Any) -> str | None:
    """NCCL's record has a ScalarType's name, such as BFloat16; gloo's label has a C++ type."""
    lower = str(spelling).lower()
    names = lower, *map(dtype_name, (lower, str(spelling), f"c10::{spelling}"))
    return next((name for name in names if name in DTYPES), None)
