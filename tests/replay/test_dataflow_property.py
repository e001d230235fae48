"""Random programs that depend on no outside input must compute what they did when recorded."""

import tempfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.replaying import assert_whole, replay


def alike(tensors, first):
    return [t for t in tensors if t.shape == first.shape and t.dtype == first.dtype]


def unshared(tensors, target):
    """torch refuses some writes that overlap what they read."""
    own = target.untyped_storage().data_ptr()
    return [t for t in alike(tensors, target) if t.untyped_storage().data_ptr() != own] or [target.clone()]


def out_of_empty(live, x, n):
    return torch.add(x, x, out=torch.empty(0, dtype=x.dtype))


def overwrite_half(live, x, n):
    x[: len(x) // 2].fill_(n)


ACTIONS = [
    lambda live, x, n: torch.arange(n, n + 16, dtype=x.dtype).view(4, 4),
    lambda live, x, n: torch.full((4, 4), n, dtype=(torch.float32, torch.float64, torch.int64)[n % 3]),
    lambda live, x, n: x.t(),
    lambda live, x, n: x[n % len(x) :],
    lambda live, x, n: x[:, n % x.shape[1] :: 2],
    lambda live, x, n: x.detach(),
    lambda live, x, n: x.data,
    lambda live, x, n: x.reshape(-1, 1),
    lambda live, x, n: x.contiguous(),
    lambda live, x, n: x.clone(),
    lambda live, x, n: x.split(2)[-1],
    lambda live, x, n: x.cumsum(n % 2).clamp(-50, 50),
    lambda live, x, n: x + alike(live, x)[n % len(alike(live, x))],
    lambda live, x, n: x - x.amax(),
    lambda live, x, n: x.neg_(),
    lambda live, x, n: x.t_(),
    lambda live, x, n: x.add_(unshared(live, x)[-1], alpha=n),
    lambda live, x, n: x.copy_(unshared(live, x)[0]),
    lambda live, x, n: torch.sub(unshared(live, x)[0], unshared(live, x)[-1], out=x),
    lambda live, x, n: torch._foreach_add_([x], [unshared(live, x)[0]]),
    out_of_empty,
    overwrite_half,
    lambda live, x, n: live.pop(n % len(live)) is None if len(live) > 1 else None,
    lambda live, x, n: x.sum().item(),
]


def checksum(tensor):
    """Weighted by position, so that a transposed or shifted view gives another one."""
    weights = torch.arange(1, tensor.numel() + 1, dtype=tensor.dtype).view(tensor.shape)
    return (tensor * weights).sum().item()


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.sampled_from(ACTIONS), st.integers(0, 9), st.integers(0, 5)), min_size=8, max_size=40
    )
)
def test_every_item_is_as_recorded(program):
    seen = []

    def step():
        live = [torch.arange(16.0).view(4, 4)]
        for action, which, number in program:
            result = action(live, live[which % len(live)], number)
            if isinstance(result, torch.Tensor):
                live.append(result)
            elif type(result) in (int, float):
                seen.append(result)
            del result
        seen.extend(map(checksum, live))

    with tempfile.TemporaryDirectory() as folder:
        result = replay(step, folder)
    assert_whole(result)
    assert [row.replayed for row in result.verification.scalars] == pytest.approx(seen, abs=1e-6)
