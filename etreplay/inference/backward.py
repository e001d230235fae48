"""What a backward function has to work with: its gradients, and the tensors that autograd saved for it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from etreplay.inference.overloads import Recovered
from etreplay.inference.tensors import Pool, Tensor, Wanted
from etreplay.operators import traits
from etreplay.recorded import leaves
from etreplay.torch_private.dispatcher import saved_by_autograd
from etreplay.trace.kineto_arguments import Layout

# A derivative is linear in its gradient, so these take a saved tensor.
NONLINEAR = traits.aten(
    "pow sqrt rsqrt reciprocal exp log sin cos tanh sigmoid abs sgn sign eq ne lt le gt ge"
)
_RESULT = re.compile(r"result(\d?)")


@dataclass(frozen=True)
class BackwardFunction:
    gradients: list[Tensor]
    saved: list[Tensor]
    touched: Pool  # All that its forward op took and made, in case `saved` lacks some.

    def candidates(
        self, wanted: Wanted, pool: Pool, takes_gradient: bool, taken: set[Tensor]
    ) -> Iterator[Tensor]:
        """Derivatives take a gradient first and saved tensors after it, each time that they start anew."""
        if takes_gradient:
            starts_anew = not taken.isdisjoint(self.saved)
            unread = (each for each in self.gradients if starts_anew or pool.is_unread(each))
            yield from (each for each in unread if each not in taken and wanted.is_for(each))
        yield from (each for each in reversed(self.saved) if pool.is_unread(each) and wanted.is_for(each))


def saved_tensors(function: str, named: dict[str, Any], results: list[Any]) -> list[Tensor]:
    """Of the arguments and results of the forward op."""
    names = saved_by_autograd(function)
    saved = [value for name, value in named.items() if name in names]
    numbered = [_RESULT.fullmatch(name) for name in names - named.keys()]
    positions = {int(match[1] or 0) for match in numbered if match}
    has_other_names = None in numbered
    return leaves(
        saved + [each for at, each in enumerate(results) if has_other_names or at in positions], Tensor
    )


def size_saved_state(backward: Recovered, forward_results: list[Any]) -> None:
    """Only a kernel knows the size of the state that it leaves for its backward, which then shows it."""
    if backward.operator is None or backward.operator.name not in traits.READS_SAVED_STATE:
        return
    named = dict(zip(backward.operator.names, backward.arguments, strict=False))
    for name, position in traits.READS_SAVED_STATE[backward.operator.name][1].items():
        layout, made = named.get(name), forward_results[position : position + 1]
        if type(layout) is Layout and layout.dtype and made and type(state := made[0]) is Tensor:
            state.dtype, state.shape, state.strides = layout.dtype, layout.shape, layout.strides
            state.storage.nbytes = state.extent_bytes
