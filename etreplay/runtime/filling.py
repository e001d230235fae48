"""Made-up contents for a step's inputs, the same for the same seed."""

from __future__ import annotations

import torch

from etreplay.errors import InputError
from etreplay.operators.domains import (
    Between,
    Domain,
    Lengths,
    Made,
    Mask,
    Normal,
    Offsets,
    PositiveDefinite,
    Saved,
    intersect,
)
from etreplay.program.model import Storage

# Floats repeat with this period, so that restoring runs at the speed of a copy. It is prime so that
# no two rows of a matrix are equal.
_PERIOD = 65521
_OPEN_SPAN = 7
_OPAQUE = ("bits", "float4", *(f"{sign}int{bits}" for sign in ("", "u") for bits in range(1, 8)))


def domain_of(storage: Storage, elements: int) -> Domain:
    """What to fill an input with: within its need, and as near to the recording or its wish as it can be."""
    need = storage.need
    if need is not None and not isinstance(need, Between):
        return need
    for preferred in (storage.recorded_range, storage.wish):
        if isinstance(preferred, Between) and (narrowed := intersect(need, preferred) if need else preferred):
            return narrowed
    if need is not None:
        return need
    if storage.dtype.startswith(("float", "bfloat", "complex")):
        # A lone float is a scale, a rate or a step count.
        return storage.wish or (Between(0.5, 1.5) if elements == 1 else Normal(1.0))
    # Ints that nothing is known of are most often masks; 0 and 1 also suit an unknown op's indices.
    return Between(1, 1) if elements == 1 else Between(0, 1)


class Filler:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._generator = torch.Generator()
        self._patterns: dict[tuple, torch.Tensor] = {}

    def fill(self, flat: torch.Tensor, shape: tuple[int, ...], domain: Domain, index: int) -> None:
        """`flat` is a whole storage, `shape` that of its first view, and `index` tells storages apart."""
        name = str(flat.dtype).removeprefix("torch.")
        if name in _OPAQUE or name.startswith(_OPAQUE[:2]):
            flat, domain = flat.view(torch.uint8), domain if isinstance(domain, Saved) else Between(0, 119)
        if isinstance(domain, Normal) or (isinstance(domain, Between) and _is_inexact(flat.dtype)):
            _tile(flat, self._pattern(domain, flat), start=(index * 7919) % _PERIOD)
            return
        generator = self._generator.manual_seed((self._seed + 1_000_003 * (index + 1)) % 2**63)
        flat.copy_(_values(domain, flat, shape, generator).reshape(-1))

    def _pattern(self, domain: Between | Normal, like: torch.Tensor) -> torch.Tensor:
        """Two periods, so that one can start anywhere."""
        key = domain, like.dtype, like.device
        if key not in self._patterns:
            generator = self._generator.manual_seed((self._seed + len(self._patterns)) % 2**63)
            if isinstance(domain, Normal):
                values = torch.randn(_PERIOD, 2, generator=generator) * domain.std
                smallest = torch.finfo(like.dtype).tiny
                values = values.abs().clamp_(min=smallest).copysign_(values)
            else:
                span = 1.0 if domain.high is None else domain.high - domain.low
                inside = torch.rand(_PERIOD, 2, generator=generator) * 0.98 + 0.01
                values = domain.low + span * inside
            values = torch.view_as_complex(values.float()) if like.dtype.is_complex else values[:, 0]
            self._patterns[key] = values.repeat(2).to(like.dtype).to(like.device)
        return self._patterns[key]


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _tile(flat: torch.Tensor, pattern: torch.Tensor, start: int) -> None:
    whole, rest = divmod(flat.numel(), _PERIOD)
    if whole:
        flat[: whole * _PERIOD].view(whole, _PERIOD).copy_(pattern[start : start + _PERIOD])
    (flat[whole * _PERIOD :] if whole else flat).copy_(pattern[start : start + rest])


def _values(
    domain: Domain, flat: torch.Tensor, shape: tuple[int, ...], generator: torch.Generator
) -> torch.Tensor:
    count = flat.numel()
    match domain:
        case Between():
            return _integers(domain, flat.dtype, count, generator)
        case Offsets() | Lengths():
            row = shape[-1] if shape else 1
            make = _offsets if isinstance(domain, Offsets) else _lengths
            return make(domain, row, generator).repeat(count // row)  # type: ignore[arg-type]
        case Mask():
            return torch.randperm(count, generator=generator) < domain.count
        case PositiveDefinite():
            noise = torch.randn(shape, generator=generator)
            return noise @ noise.mT / shape[-1] + torch.eye(shape[-1])
        case Saved():
            values = torch.frombuffer(bytearray(domain.read()), dtype=flat.dtype)
        case Made():
            values = torch.as_tensor(domain.make(generator))
        case _:
            raise InputError(f"a rule for inputs gave {domain!r}. Return the classes in etreplay.rules.")
    if values.numel() != count:
        raise InputError(
            f"{values.numel()} values were given for an input of shape {list(shape)}. Check the rule."
        )
    return values


def _integers(domain: Between, dtype: torch.dtype, count: int, generator: torch.Generator) -> torch.Tensor:
    least, most = (
        (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, min(torch.iinfo(dtype).max, 2**62))
    )
    low = min(max(-int(-domain.low // 1), least, -(2**62) + 1), most)
    high = max(low, min(low + _OPEN_SPAN if domain.high is None else int(domain.high), most))
    return torch.randint(low, high + 1, (count,), generator=generator)


def _offsets(domain: Offsets, count: int, generator: torch.Generator) -> torch.Tensor:
    cuts = count + domain.ends + (not domain.closed)
    if domain.even:
        offsets = torch.arange(cuts) * domain.total // max(cuts - 1, 1)
    else:
        offsets = torch.randint(0, domain.total + 1, (cuts,), generator=generator).sort().values
        offsets[-1], offsets[0] = domain.total, 0
    return offsets[int(domain.ends) :][:count]


def _lengths(domain: Lengths, count: int, generator: torch.Generator) -> torch.Tensor:
    if domain.longest is None:
        return _offsets(Offsets(domain.total, closed=True), count + 1, generator).diff()
    share, extra = divmod(domain.total - domain.longest, max(count - 1, 1))
    return torch.tensor([domain.longest] + [share + (position < extra) for position in range(count - 1)])
