"""FBGEMM's table-batched embedding bags, and its ops that rearrange their results."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from etreplay.operators.domains import Between, Offsets
from etreplay.operators.equivalents.table import Shape, equivalent
from etreplay.operators.rules import Call
from etreplay.operators.traits import FBGEMM_BACKWARD, FBGEMM_LOOKUP

_OPTIMIZERS = "sgd adagrad rowwise_adagrad adam partial_rowwise_adam lamb partial_rowwise_lamb lars_sgd none"
_LOOKUPS = " ".join(f"{FBGEMM_LOOKUP}{name}_function" for name in _OPTIMIZERS.split())
_SUM, _MEAN = 0, 1
LEARNING_RATE = 1e-4


def _width(total_width: int, tables: int) -> int:
    return -(-total_width // tables)


def _bags(call: Call) -> dict[str, Any]:
    total_width = call["grad"].shape[1] if "grad" in call else call["total_width"]
    rows = call["weights"].numel // _width(total_width, call["table_starts"].numel)
    return {"indices": Between(0, rows - 1), "offsets": Offsets(call["indices"].numel, closed=True)}


def _result_width(
    given: Mapping[str, Shape], shown: Sequence[tuple[str | None, Shape]]
) -> dict[str, int | Shape]:
    """Old profiles have no numbers, but a later op shows the result."""
    batch = (given["offsets"][0] - 1) // given["table_starts"][0]
    results = (
        shape for dtype, shape in shown if len(shape) == 2 and shape[0] == batch and "int" not in str(dtype)
    )
    return next(({"total_width": shape[1], "pooling": _SUM} for shape in results), {})


@equivalent(
    "torch's embedding_bag, on one table of their mean width",
    {
        _LOOKUPS: (
            "(Any _placeholder, Tensor weights, Any _host_weights, Any _cache, Any _places, "
            "Tensor table_starts, Any _widths, int total_width, Any _largest_width, Any _sizes, Any _bits, "
            "Tensor indices, Tensor offsets, int pooling, Tensor? shares, Any _rest) -> Tensor"
        )
    },
    needs=_bags,
    complete=_result_width,
)
def embedding_bags(
    weights: Tensor,
    table_starts: Tensor,
    total_width: int,
    indices: Tensor,
    offsets: Tensor,
    pooling: int,
    shares: Tensor | None = None,
) -> Tensor:
    """The bags come table by table. A row of the result has one of each table's."""
    width = _width(total_width, len(table_starts))
    table = weights[: len(weights) // width * width].view(-1, width)
    mode = {_SUM: "sum", _MEAN: "mean"}[pooling]
    pooled = functional.embedding_bag(
        indices, table, offsets, mode=mode, per_sample_weights=shares, include_last_offset=True
    )
    by_sample = pooled.view(len(table_starts), -1, width).transpose(0, 1).flatten(1)
    return by_sample[:, :total_width].contiguous().float()


def _has_large_tables(call: Call) -> str | None:
    width = _width(call["grad"].shape[1], call["table_starts"].numel)
    is_large = call["weights"].numel > call["indices"].numel * width
    return (
        "FBGEMM is absent, and torch's gradient for its whole tables would be far more work"
        if is_large
        else None
    )


@equivalent(
    "torch's backward of embedding_bag, on one table of their mean width, and a step of SGD",
    {
        FBGEMM_BACKWARD: (
            "(Tensor grad, Tensor! weights, Tensor table_starts, Tensor indices, Tensor offsets, "
            "Tensor? shares) -> ()"
        )
    },
    needs=_bags,
    objection=_has_large_tables,
)
def update_bags(
    grad: Tensor,
    weights: Tensor,
    table_starts: Tensor,
    indices: Tensor,
    offsets: Tensor,
    shares: Tensor | None = None,
) -> None:
    width, count = _width(grad.shape[1], len(table_starts)), len(table_starts)
    table = weights[: len(weights) // width * width].view(-1, width)
    by_sample = functional.pad(grad, (0, width * count - grad.shape[1])).view(len(grad), count, width)
    by_bag, unused = by_sample.transpose(0, 1).flatten(0, 1).to(table.dtype), indices.new_empty(0)
    bags = indices, offsets[:-1], unused, offsets.diff(), unused
    gradient = torch.ops.aten._embedding_bag_backward(by_bag, *bags, len(table), False, _SUM, False, shares)
    table.sub_(gradient, alpha=LEARNING_RATE)


@equivalent("torch's cumsum", {"fbgemm::asynchronous_complete_cumsum": "(Tensor lengths) -> Tensor"})
def offsets_of(lengths: Tensor) -> Tensor:
    return functional.pad(lengths.cumsum(-1, dtype=lengths.dtype), (1, 0))


@equivalent(
    "torch's index_select",
    {
        "fbgemm::permute_pooled_embs fbgemm::permute_pooled_embs_auto_grad": (
            "(Tensor pooled, Any _starts, Tensor order, Any _new_starts, Any _inverse) -> Tensor"
        )
    },
    needs=lambda call: {"order": Between(0, call["order"].numel - 1)},
)
def permute_tables(pooled: Tensor, order: Tensor) -> Tensor:
    """The tables are taken to be of one width."""
    width = _width(pooled.shape[1], len(order))
    columns = (order[:, None] * width + torch.arange(width, device=order.device)).flatten()
    return pooled.index_select(1, columns[: pooled.shape[1]].clamp_max(pooled.shape[1] - 1))
