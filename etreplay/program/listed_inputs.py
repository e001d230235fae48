"""Inputs whose values are worked out one by one. An export carries such contents as data."""

import torch

from etreplay.core.errors import InputError
from etreplay.core.histogram import WIDEST_ERROR, lengths_like
from etreplay.core.recorded import rounded_up
from etreplay.operators.domains import Domain, Groups, Lengths, Made, Offsets, Saved


def fill_listed(flat: torch.Tensor, seed: int, domain: Domain, shape: list[int]) -> None:
    """Fill a tensor from a file, a user's function or a rule."""
    generator, row = torch.Generator().manual_seed(seed), shape[-1] if shape else 1
    match domain:
        case Offsets():
            values = _offsets(Groups(**vars(domain)), row, generator).repeat(len(flat) // row)
        case Lengths():
            values = _lengths(domain, row, generator).repeat(len(flat) // row)
        case Saved():
            values = torch.frombuffer(bytearray(domain.read()), dtype=flat.dtype)
        case Made():
            values = torch.as_tensor(domain.make(generator))
    if values.numel() != len(flat):
        raise InputError(
            f"{values.numel()} values were given for an input of shape {list(shape)}. Check the rule."
        )
    flat.copy_(values.reshape(-1))


def _offsets(domain: Groups, count: int, generator: torch.Generator) -> torch.Tensor:
    first = 1 if domain.ends else 0  # How many cuts at the start, and at the end, are not listed.
    cuts = first + count + (0 if domain.closed else 1)
    if cuts > 1 and any(length for length, _ in domain.lengths):
        offsets = _like_recorded(domain, cuts - 1)
    elif domain.even:
        offsets = torch.arange(cuts) * domain.total // max(cuts - 1, 1)
    else:
        offsets = torch.randint(0, domain.total + 1, (cuts,), generator=generator).sort().values
        offsets[-1], offsets[0] = domain.total, 0
    offsets[:-1] -= offsets[:-1] % domain.multiple
    return offsets[first : first + count]


def _like_recorded(domain: Groups, groups: int) -> torch.Tensor:
    wanted = torch.tensor(lengths_like(domain.lengths, groups), dtype=torch.float64)
    total, longest = domain.total, domain.longest or domain.total
    if domain.may_end_early and wanted.sum() * WIDEST_ERROR < total:
        total = rounded_up(int(wanted.sum()), domain.multiple)
    # From the longest down, so that what one cannot hold goes to the shorter ones.
    lengths, left, unplaced = [], min(total, domain.total), float(wanted.sum())
    for shorter, length in reversed(list(enumerate(wanted.tolist()))):
        share = round(left * length / unplaced) if unplaced else 0
        lengths.append(max(min(share, longest), left - shorter * longest))
        left, unplaced = left - lengths[-1], unplaced - length
    # One order for every seed, since an op's forward and backward, and its queries and keys, must agree.
    order = torch.randperm(groups, generator=torch.Generator().manual_seed(0))
    return torch.cat([torch.zeros(1, dtype=torch.int64), torch.tensor(lengths)[order].cumsum(0)])


def _lengths(domain: Lengths, count: int, generator: torch.Generator) -> torch.Tensor:
    if domain.longest is None:
        return _offsets(Groups(domain.total, closed=True), count + 1, generator).diff()
    share, extra = divmod(domain.total - domain.longest, max(count - 1, 1))
    return torch.tensor([domain.longest] + [share + 1] * extra + [share] * (count - 1 - extra))
