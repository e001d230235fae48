"""Windows and packed sequences, turned into the padded batches and biases that any kernel takes."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from etreplay.operators.substitutes.attention_kernels import Attention


class Sequences(NamedTuple):
    """Where sequences lie in a (tokens, heads, width) tensor.

    Shapes here never depend on the offsets and indices are clamped, so fake or made-up offsets are safe.
    """

    offsets: Tensor
    longest: int
    tokens: int

    @classmethod
    def of(cls, packed: Tensor, offsets: Tensor, longest: int | None) -> Sequences:
        tokens = packed.shape[0]
        return cls(offsets.long(), min(longest, tokens) if longest and longest > 0 else tokens, tokens)

    @property
    def lengths(self) -> Tensor:
        return self.offsets.diff().clamp(0, self.longest)

    def padded(self, packed: Tensor) -> Tensor:
        """To (sequences, heads, longest, width). Padding repeats other tokens, and must be masked."""
        index = self.offsets[:-1, None] + torch.arange(self.longest, device=packed.device)
        return packed[index.clamp(0, self.tokens - 1)].transpose(1, 2)

    def packed(self, padded: Tensor) -> Tensor:
        token = torch.arange(self.tokens, device=padded.device)
        sequence = (torch.searchsorted(self.offsets, token, right=True) - 1).clamp(0, padded.shape[0] - 1)
        position = (token - self.offsets[sequence]).clamp(0, self.longest - 1)
        return padded.transpose(1, 2)[sequence, position]


class Window(NamedTuple):
    """How many keys a query sees before and after its own position. None is no limit."""

    before: int | None = None
    after: int | None = None
    from_end: bool = True  # The last query lines up with the last key, not the first with the first.
    slopes: Tensor | None = None  # ALiBi's penalty per step of distance, for each head.


def masked(
    call: Attention, window: Window, query_lengths: Tensor | None = None, key_lengths: Tensor | None = None
) -> Attention:
    """The call with the window and the sequences' lengths folded into its bias."""
    queries, keys = call.scores_shape[2:]
    if query_lengths is None and key_lengths is None and window.before is None and window.slopes is None:
        if window.after is None:
            return call
        if window.after == 0 and (queries == keys or not window.from_end):
            return call._replace(causal=True)
    row = torch.arange(queries, device=call.query.device).view(1, 1, -1, 1)
    column = torch.arange(keys, device=call.query.device).view(1, 1, 1, -1)
    rows: Any = queries if query_lengths is None else query_lengths.view(-1, 1, 1, 1)
    columns: Any = keys if key_lengths is None else key_lengths.view(-1, 1, 1, 1)
    own = row + (columns - rows) if window.from_end else row
    hidden = (row >= rows) | (column >= columns)
    if window.before is not None:
        hidden = hidden | (column < own - window.before)
    if window.after is not None:
        hidden = hidden | (column > own + window.after)
    bias = call.query.new_zeros(()) if call.bias is None else call.bias
    if window.slopes is not None:
        bias = bias - window.slopes[..., None, None] * (column - own).abs()
    return call._replace(bias=torch.where(hidden, -torch.inf, bias))
