"""Telling a parameter from its gradient and its optimizer state, which all have one layout.

torch's optimizers work alike. `lerp_` and `addcmul_` update a moving average, and so does a `mul_` that an
`add_` or `addcmul_` follows. Then one `add_` or `addcdiv_` changes the parameter.
"""

from collections import defaultdict, deque
from dataclasses import dataclass
from itertools import pairwise

from etreplay.operators import traits
from etreplay.operators.traits import base_name
from etreplay.trace.kineto.arguments import TENSOR, TENSORS, shown_arguments
from etreplay.trace.model import Node, inner_ops
from etreplay.transforms.infer.tensors import Inputs, Tensor, Wanted

_AVERAGES = ("lerp", "addcmul")
_APPLIES = ("add", "sub", "addcdiv")
_Shape = tuple[int, ...]


@dataclass
class _Update:
    """That of one parameter."""

    parameter: Tensor
    gradient: Tensor
    decayed: Tensor | None = None  # The moving average that the previous op multiplied.
    is_done: bool = False


class Updates:
    """One call of an optimizer's `step`."""

    def __init__(self, label: Node, gradients: list[Tensor], weights: list[Tensor], inputs: Inputs) -> None:
        self._inputs = inputs
        self._gradients, self._weights = _by_shape(gradients), _by_shape(weights)
        self._open: dict[_Shape, list[_Update]] = defaultdict(list)
        self._decays = {
            node
            for node, following in pairwise(inner_ops(label))
            if _in_place(node) == "mul"
            and _in_place(following) in ("add", "addcmul")
            and _has_operand(following)
        }

    def known(self, node: Node, name: str, wanted: Wanted, nth: int) -> Tensor | None:
        """The argument, if the op decides it. `nth` counts the earlier tensors of its shape in its list."""
        if (update := self._update(wanted, nth)) is None:
            return None
        if traits.FUSED in node.name:
            return {"self": update.parameter, "grads": update.gradient}.get(name) or self._new(
                update.gradient
            )
        function = _in_place(node)
        if not wanted.is_written:
            return update.gradient if function in _AVERAGES or update.decayed else None
        if node in self._decays:
            update.decayed = self._new(update.gradient)
        if update.decayed or function in _AVERAGES:
            return update.decayed or self._new(update.gradient)
        update.is_done = function in _APPLIES and _has_operand(node)
        return update.parameter if update.is_done or function == "mul" else None

    def fallback(self, wanted: Wanted, nth: int, taken: set[Tensor]) -> Tensor | None:
        """The tensor for an optimizer's argument that is no recent result."""
        update = self._update(wanted, nth)
        tensors = (update.gradient, update.parameter) if update else ()
        return next((each for each in tensors if each not in taken and wanted.fits(each)), None)

    def finish(self, node: Node, written: list[Tensor]) -> set[Tensor]:
        """Returns the parameters among those that the op wrote."""
        parameters = set()
        for shape in {tensor.shape for tensor in written}:
            for update in self._open[shape]:
                parameters.add(update.parameter)
                update.decayed = update.decayed if node in self._decays else None
            self._open[shape] = [
                each for each in self._open[shape] if not (each.is_done or traits.FUSED in node.name)
            ]
        return parameters

    def _update(self, wanted: Wanted, nth: int) -> _Update | None:
        shape = wanted.layout.shape
        updates, gradients, weights = self._open[shape], self._gradients[shape], self._weights[shape]
        while shape and len(updates) <= nth and gradients:
            gradient = gradients.popleft()
            while weights and weights[0].dtype != gradient.dtype:
                weights.popleft()
            updates.append(_Update(weights.popleft() if weights else self._new(gradient), gradient))
        update, wanted = updates[nth] if nth < len(updates) else None, wanted._replace(avoided=())
        return update if update and wanted.fits(update.parameter) and wanted.fits(update.gradient) else None

    def _new(self, like: Tensor) -> Tensor:
        return self._inputs.new(like.layout, like.storage.device)


def _by_shape(tensors: list[Tensor]) -> dict[_Shape, deque[Tensor]]:
    found: dict[_Shape, deque[Tensor]] = defaultdict(deque)
    for tensor in tensors:
        found[tensor.shape].append(tensor)
    return found


def _in_place(node: Node) -> str | None:
    return base_name(node.name) if node.name.endswith("_") else None


def _has_operand(node: Node) -> bool:
    """Whether its second argument is a tensor with dimensions, or a list of tensors."""
    second = shown_arguments(node)[1:2]
    return any(kind == TENSORS or (kind == TENSOR and value and value.shape) for kind, value in second)
