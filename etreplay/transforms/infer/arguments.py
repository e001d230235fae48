"""Each call's arguments as layouts, completed from what the calls inside and around it show."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from math import prod
from typing import Any

from etreplay.core.dtypes import NUMBER_DTYPES
from etreplay.core.recorded import Exact, Parameter
from etreplay.core.text import excerpt
from etreplay.operators import traits
from etreplay.operators.plausible_values import lost_number
from etreplay.operators.resolve import Operator
from etreplay.trace.kineto.arguments import Layout, shown_arguments, shown_tensors, shows_numbers
from etreplay.trace.model import OPTIMIZER_LABEL, Node, inner_ops
from etreplay.transforms.infer.inner_calls import listed_tensors, numbers_at
from etreplay.transforms.infer.overloads import Recovered
from etreplay.transforms.infer.results import PythonNumber

_SCALAR = Layout("float32", (), ())
_NEARBY = 200  # Calls.
_Calls = Mapping[str, list[Node]]  # By name, without the namespace.


class LackingError(Exception):
    """The call cannot be made. The text is the reason for skipping it."""


class Arguments:
    def __init__(self, rank: int, world_size: int, nodes: list[Node]) -> None:
        self._nodes = nodes  # A node's id is its position, counted from 1.
        self._rank, self._world_size = rank, world_size
        self._latest_list: list[Layout] = []
        self.assumed: Counter[str] = Counter()

    def of(self, node: Node, found: Recovered, gradients: list[Layout]) -> list[Any]:
        """`gradients` are those of the latest backward pass, in the order of their parameters."""
        if found.operator is None:
            raise LackingError("the Kineto profile shows arguments that fit no overload")
        arguments, names = list(found.arguments), found.operator.names
        if node.name.startswith(traits.C10D):
            return self._of_collective(node, arguments, names)
        missing = [found.operator.recorded[names.index(name)] for name in found.missing]
        if found.operator.equivalent:
            return self._of_equivalent(node, found, arguments)
        if missing and (known := _implied(dict(zip(names, arguments, strict=False)))).keys() >= set(
            found.missing
        ):
            arguments = [
                known[name] if name in found.missing else value
                for name, value in zip(names, arguments, strict=False)
            ]
        elif found.missing == ["indices"] and (indices := index_list(node)):
            arguments[names.index("indices")] = indices
        elif missing:
            is_list = all(each.type.startswith("List[") for each in missing)
            layouts = self._long_list(node, gradients) if is_list and "Tensor" in missing[0].type else []
            if not layouts:
                cause = ", a list of more than 30 items" if is_list and found.missing[0] != "indices" else ""
                cause = (
                    cause if shows_numbers(node) else ", since its release of torch wrote no numbers or lists"
                )
                raise LackingError(f"the Kineto profile lacks its argument '{found.missing[0]}'{cause}")
            named = dict(zip(names, arguments, strict=False))
            for parameter in missing:
                arguments[names.index(parameter.name)] = _list_for(parameter, layouts, node.name, named)
        elif traits.ON_LISTS in node.name and arguments and type(arguments[0]) is list:
            self._latest_list = arguments[0]
        assumed = () if found.is_composite and inner_ops(node) else found.assumed
        self.assumed.update(f"{what} of {excerpt(node.name)}" for what in assumed)
        return arguments

    def _of_equivalent(self, node: Node, found: Recovered, arguments: list[Any]) -> list[Any]:
        assert found.operator and found.operator.equivalent
        names, complete, known = found.operator.names, found.operator.equivalent.complete, dict[str, Any]()
        if found.missing and complete:
            tensors = {
                name: each for name, each in zip(names, arguments, strict=False) if type(each) is Layout
            }
            nearby = (
                layout[:2]
                for each in self._nodes[node.id : node.id + _NEARBY]
                for layout in shown_tensors(each)
            )
            with suppress(LookupError, ValueError, ZeroDivisionError):  # It has other shapes than are known.
                known |= complete({name: each.shape for name, each in tensors.items()}, list(nearby))
        for name in found.missing:
            if name not in known:
                raise LackingError(f"the Kineto profile lacks its '{name}'")
            value = known[name]
            arguments[names.index(name)] = (
                _dense(shown_tensors(node)[0].dtype, value) if type(value) is tuple else value
            )
        return arguments

    def _long_list(self, node: Node, gradients: list[Layout]) -> list[Layout]:
        layouts = listed_tensors(node)
        if not traits.TAKES_EVERY_GRADIENT.search(node.name):
            return layouts
        if not layouts:
            self.assumed[f"that {excerpt(node.name)} takes the step's gradients, or a group of them"] += 1
            in_optimizer = node.parent is not None and node.parent.name.startswith(OPTIMIZER_LABEL)
            layouts = _group(self._latest_list, gradients) if in_optimizer else gradients
        self._latest_list = layouts
        return layouts

    def _of_collective(self, node: Node, arguments: list[Any], names: list[str]) -> list[Any]:
        if not shows_numbers(node):  # Nor lists. NCCL's label shows the input, and any splits are lost.
            given = (
                []
                if node.attr("elements") is None
                else [Layout(node.attr("dtype"), (node.attr("elements"),), (1,))]
            )
            lists = {"tensors": given or None, "input_split_sizes": [], "output_split_sizes": []}
            arguments = [
                lists.get(name) if value is None else value
                for name, value in zip(names, arguments, strict=False)
            ]
        named = dict(zip(names, arguments, strict=False))
        if (nested := traits.NESTED_LIST_AT.get(node.name)) is not None and len(arguments) > 1:
            size = min(node.attr("group_size") or self._world_size, self._world_size)
            has_all = named.get("root_rank", self._rank) == self._rank
            arguments[nested] = [[each] * size for each in arguments[1 - nested] or ()] if has_all else []
        needed = [name for name in names[: len(arguments)] if name.endswith(("tensors", "split_sizes"))]
        if lost := [name for name in needed if arguments[names.index(name)] is None]:
            raise LackingError(f"the Kineto profile lacks its argument '{lost[0]}'")
        return arguments


def _dense(dtype: str | None, shape: tuple[int, ...]) -> Layout:
    return Layout(dtype, shape, tuple(prod(shape[at + 1 :]) for at in range(len(shape))))


def _implied(named: dict[str, Any]) -> dict[str, Any]:
    """What a norm's other arguments say of those that old profiles lack."""
    weight = named.get("weight")
    if "normalized_shape" not in named or type(weight) is not Layout:
        return {}
    return {"normalized_shape": list(weight.shape), "eps": Exact(1e-5), "output_mask": [True, True, True]}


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


def index_list(node: Node) -> list[Layout | None] | None:
    """The layouts of an op's indices, with None for a whole dimension. None if no inner call tells."""
    while node.children and node.children[-1].name in traits.TAKES_MASKS:
        node = node.children[-1]
    calls: dict[str, list[Node]] = defaultdict(list)
    for child in filter(shown_tensors, node.children):
        calls[child.name.removeprefix(traits.ATEN)].append(child)
    if calls["masked_fill_"]:  # One mask, and one value for all that it selects.
        return [*shown_tensors(calls["masked_fill_"][0])[1:2]] or None
    # A GPU that accumulates wraps each index around. Every other path reshapes each.
    indices = _first_tensors(calls["remainder"] or calls["reshape"])
    if not (indices and shown_tensors(node)) or any(each.dtype not in ("int32", "int64") for each in indices):
        return None
    target = shown_tensors(node)[0]
    first = _first_wrapped(calls, target) if calls["remainder"] else _first_restrided(calls, indices[0])
    if first is None:
        return None
    masks = _first_tensors(calls["nonzero"])
    if len(masks) == 1 and len(masks[0].shape) == len(indices):
        return [*[None] * first, masks[0]]
    expanded = [each for each in _first_tensors(calls["expand"]) if each.dtype == indices[0].dtype]
    if len(expanded) == len(indices):  # They were broadcast to one shape.
        indices = expanded
    # Indices that are not neighbours are first moved to the front.
    moved = [numbers_at(call, 1) for call in calls["permute"]]
    places = moved[0][: len(indices)] if moved else range(first, first + len(indices))
    by_place = dict(zip(places, indices, strict=False))
    fits = len(by_place) == len(indices) and max(by_place) < len(target.shape)
    return [by_place.get(place) for place in range(max(by_place) + 1)] if fits else None


def _first_tensors(calls: list[Node]) -> list[Layout]:
    return [shown_tensors(call)[0] for call in calls]


def _first_restrided(calls: _Calls, index: Layout) -> int | None:
    """The first indexed dimension. The target is viewed with the index's sizes there, and strides of 0."""
    view = next((call for call in calls["as_strided"] if numbers_at(call, 2)), None)
    sizes, strides = (numbers_at(view, 1), numbers_at(view, 2)) if view else ([], [])
    ends = ((start, start + len(index.shape)) for start in range(len(sizes)))
    return next((a for a, b in ends if sizes[a:b] == list(index.shape) and not any(strides[a:b])), None)


def _first_wrapped(calls: _Calls, target: Layout) -> int | None:
    """The first indexed dimension. Its index is wrapped by its size, and multiplied by its stride."""
    size, stride = (
        next((each.value for call in calls[name][:1] for each in shown_arguments(call)[1:2]), None)
        for name in ("remainder", "mul")
    )
    fitting = [at for at, each in enumerate(target.shape) if each == size]
    return next(
        (at for at in fitting if target.strides and target.strides[at] == stride), min(fitting, default=None)
    )
