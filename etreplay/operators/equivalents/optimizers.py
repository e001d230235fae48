"""The fused optimizers of Apex and its like."""

import torch
from torch import Tensor

from etreplay.operators.equivalents.table import equivalent
from etreplay.operators.plausible_values import POSITIVE
from etreplay.operators.traits import FUSED_ADAM

_SETTINGS = {"lr": 1e-4, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "eps": 1e-8}


@equivalent(
    "torch's fused AdamW, on as many elements as the kernel had room for",
    {FUSED_ADAM: "(Tensor grad, Tensor! weight, Tensor! mean, Tensor! squares) -> ()"},
    needs=lambda call: {"squares": POSITIVE},
)
def adam(grad: Tensor, weight: Tensor, mean: Tensor, squares: Tensor) -> None:
    state = [mean], [squares], list[Tensor](), [weight.new_ones(())]
    torch.ops.aten._fused_adamw_([weight], [grad], *state, **_SETTINGS, amsgrad=False, maximize=False)
