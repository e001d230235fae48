"""Each call's arguments as layouts, completed from what the calls inside and around it show."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from etreplay.dtypes import NUMBER_DTYPES
from etreplay.inference.fake_results import PythonNumber
from etreplay.inference.indices import index_list
from etreplay.inference.inner_calls import listed_tensors
from etreplay.inference.overloads import Recovered
from etreplay.operators.plausible_values import lost_number
from etreplay.operators.resolve import Operator
from etreplay.recorded import Exact, Parameter
from etreplay.text import excerpt
from etreplay.trace.kineto_arguments import Layout
from etreplay.trace.model import OPTIMIZER_LABEL, Node, inner_ops

_SCALAR = Layout("float32", (), ())
_FOR_EACH_GRADIENT = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")
# Collectives with a nested list, which a profile does not show. It has a tensor for each rank.
_NESTED_AT = {"c10d::allgather_": 0, "c10d::gather_": 0, "c10d::reduce_scatter_": 1, "c10d::scatter_": 1}


class LackingError(Exception):
    """The call cannot be made. The text is the reason for skipping it."""


class Arguments:
    def __init__(self, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        self._latest_list: list[Layout] = []
        self.assumed: Counter[str] = Counter()

    def of(self, node: Node, found: Recovered, gradients: list[Layout]) -> list[Any]:
        """`gradients` are those of the latest backward pass, in the order of their parameters."""
        if found.operator is None:
            raise LackingError("the Kineto profile shows arguments that fit no overload")
        arguments, names = list(found.arguments), found.operator.names
        if node.name.startswith("c10d::"):
            return self._of_collective(node, arguments, names)
        missing = [found.operator.recorded[names.index(name)] for name in found.missing]
        if found.missing == ["indices"] and (indices := index_list(node)):
            arguments[names.index("indices")] = indices
        elif missing:
            is_list = all(each.type.startswith("List[") for each in missing)
            layouts = self._long_list(node, gradients) if is_list and "Tensor" in missing[0].type else []
            if not layouts:
                cause = ", a list of more than 30 items" if is_list and found.missing[0] != "indices" else ""
                raise LackingError(f"the Kineto profile lacks its argument '{found.missing[0]}'{cause}")
            named = dict(zip(names, arguments, strict=False))
            for parameter in missing:
                arguments[names.index(parameter.name)] = _list_for(parameter, layouts, node.name, named)
        elif "_foreach_" in node.name and arguments and type(arguments[0]) is list:
            self._latest_list = arguments[0]
        assumed = () if found.is_composite and inner_ops(node) else found.assumed
        self.assumed.update(f"{what} of {excerpt(node.name)}" for what in assumed)
        return arguments

    def _long_list(self, node: Node, gradients: list[Layout]) -> list[Layout]:
        layouts = listed_tensors(node)
        if not any(part in node.name for part in _FOR_EACH_GRADIENT):
            return layouts
        if not layouts:
            self.assumed[f"that {excerpt(node.name)} takes the step's gradients, or a group of them"] += 1
            in_optimizer = node.parent is not None and node.parent.name.startswith(OPTIMIZER_LABEL)
            layouts = _group(self._latest_list, gradients) if in_optimizer else gradients
        self._latest_list = layouts
        return layouts

    def _of_collective(self, node: Node, arguments: list[Any], names: list[str]) -> list[Any]:
        named = dict(zip(names, arguments, strict=False))
        if (nested := _NESTED_AT.get(node.name)) is not None and len(arguments) > 1:
            size = min(node.attr("group_size") or self._world_size, self._world_size)
            has_all = named.get("root_rank", self._rank) == self._rank
            arguments[nested] = [[each] * size for each in arguments[1 - nested] or ()] if has_all else []
        needed = [name for name in names[: len(arguments)] if name.endswith(("tensors", "split_sizes"))]
        if lost := [name for name in needed if arguments[names.index(name)] is None]:
            raise LackingError(f"the Kineto profile lacks its argument '{lost[0]}'")
        return arguments


def with_numbers(operator: Operator, arguments: list[Any], is_tensor: Callable[[Layout], bool]) -> list[Any]:
    """A Python number is shown as a tensor without dimensions. `is_tensor` says if one was just made."""
    for position in (1, 0):
        layout = arguments[position] if position < len(arguments) else None
        is_scalar = type(layout) is Layout and not layout.shape and layout.dtype in NUMBER_DTYPES
        if is_scalar and layout and position not in operator.written and not is_tensor(layout):
            return [*arguments[:position], PythonNumber(layout.dtype), *arguments[position + 1 :]]
    return arguments


def _group(latest: list[Layout], gradients: list[Layout]) -> list[Layout]:
    """An optimizer's calls for one group of parameters all take alike lists, after one of step counters."""
    if any(each.shape for each in latest):
        return latest
    # The usual two groups are those with weight decay and those without.
    matrices = [each for each in gradients if len(each.shape) > 1]
    groups = gradients, matrices, [each for each in gradients if len(each.shape) < 2]
    return next((group for group in groups if len(group) == (len(latest) or len(gradients))), [])


def _list_for(parameter: Parameter, layouts: list[Layout], name: str, named: dict[str, Any]) -> list[Any]:
    if "Tensor" not in parameter.type:
        return [Exact(lost_number(name, "float64").real)] * len(layouts)
    is_unused = (parameter.name == "max_exp_avg_sqs" and not named.get("amsgrad")) or (
        parameter.name == "momentum_buffer_list" and not named.get("momentum")
    )
    return [] if is_unused else [_SCALAR] * len(layouts) if parameter.name == "state_steps" else list(layouts)
