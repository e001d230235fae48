"""The instructions that allocate a program's inputs and fill them, the same for the same seed."""

from collections.abc import Callable, Iterable
from functools import partial
from math import ceil, prod
from typing import Any

import torch

from etreplay.core.dtypes import is_inexact
from etreplay.core.errors import InputError
from etreplay.core.recorded import Packed, TensorRef, extent, strides_of
from etreplay.operators import domains, traits
from etreplay.operators.domains import Between, Domain, Normal, intersect
from etreplay.operators.enums import TORCH_DTYPES
from etreplay.operators.resolve import Operator
from etreplay.program import library
from etreplay.program.instructions import Instruction, OpInfo, Storage, Var, helper
from etreplay.program.listed_inputs import fill_listed
from etreplay.program.model import Program

_SET_UP = OpInfo(0, "the inputs", Operator("", "", ()))
_PERIOD = 65521  # Of made-up floats. It is prime, so that no two rows of a matrix are equal.
_OPEN_SPAN = 7  # How far integers spread that have no upper limit.
_SPARSE_DENSITY, _MOST_SPARSE_ELEMENTS = 0.01, 1 << 22
# No kernel fills these, so they are made as bytes.
_OPAQUE = ("bits", "float4", *(f"{sign}int{bits}" for sign in ("", "u") for bits in range(1, 8)))
_FINITE_BYTES = Between(0, 119)


class InputPlan:
    """`set_up` defines the program's inputs, once. `restore` undoes what a step did to them."""

    def __init__(self, program: Program, seed: int, filled: bool = True) -> None:
        """Pass `filled=False` for fake tensors."""
        self._seed, self._filled = seed, filled
        self._patterns: dict[tuple, Var] = {}
        self.set_up: list[Instruction] = []
        self.restore: list[Instruction] = []
        self.refills: dict[Storage, Instruction] = {}  # The part of `restore` that gives contents back.
        self.flat: dict[Storage, Var] = {}  # Each storage as one vector.
        first_views = {var.storage: var for var in reversed(program.inputs)}
        for index, storage in enumerate(program.input_storages):
            self._allocate(storage, first_views[storage].ref.shape, index)
        for var in program.inputs:
            self._define(var)

    def _add(self, function: Callable[..., Any], *args: Any, again: bool = False, **kwargs: Any) -> None:
        self.set_up.append(helper(_SET_UP, function, *args, **kwargs))
        if again:
            self.restore.append(self.set_up[-1])

    def _allocate(self, storage: Storage, shape: tuple[int, ...], index: int) -> None:
        flat = self.flat[storage] = Var.handle(f"s{index}")
        if self._is_dropout_state(storage):
            first = Var.handle(f"first{index}")
            self._add(library.dropout_state, self._seed, storage.device, result=flat)
            self._add(torch.clone, flat, result=first)
            self.restore.append(helper(_SET_UP, torch.Tensor.copy_, flat, first))  # Each use advances it.
            return
        dtype = _flat_dtype(storage)
        elements = -(-storage.nbytes // TORCH_DTYPES[dtype].itemsize)
        options: dict[str, Any] = {"dtype": TORCH_DTYPES[dtype], "device": storage.device}
        if storage.pinned and self._filled:
            options["pin_memory"] = True
        self._add(torch.empty, elements, result=flat, **options)
        has_contents = storage.device.type != "meta" and not isinstance(storage.need, domains.DropoutState)
        if self._filled and elements and has_contents:
            function, *args = self._filler(storage, domain_of(storage, elements), shape, index)
            self._add(function, flat, *args, again=storage.written)
            if storage.written:
                self.refills[storage] = self.restore[-1]

    def _filler(self, storage: Storage, domain: Domain, shape: tuple[int, ...], index: int) -> tuple:
        """A function, and the arguments that it takes after the flat tensor."""
        dtype, seed = _flat_dtype(storage), (self._seed + 1_000_003 * (index + 1)) % 2**63
        if _is_opaque(storage.dtype) and not isinstance(domain, domains.Saved):
            domain = _FINITE_BYTES
        if isinstance(domain, Normal) or (isinstance(domain, Between) and is_inexact(dtype)):
            return library.tile, self._pattern(domain, storage), (index * 7919) % _PERIOD
        match domain:
            case Between():
                return library.fill_integers, seed, *_integer_range(domain, TORCH_DTYPES[dtype])
            case domains.Mask():
                return library.fill_mask, seed, domain.count
            case domains.PositiveDefinite():
                return library.fill_positive_definite, seed, list(shape)
            case domains.Offsets() | domains.Lengths() | domains.Saved() | domains.Made():
                return fill_listed, seed, domain, list(shape)
        raise InputError(f"a rule for inputs gave {domain!r}. Return the classes in etreplay.rules.")

    def _pattern(self, domain: Between | Normal, storage: Storage) -> Var:
        key = domain, storage.dtype, storage.device
        if key not in self._patterns:
            common = self.flat[storage], (self._seed + len(self._patterns)) % 2**63, _PERIOD
            values = self._patterns[key] = Var.handle(f"p{len(self._patterns)}")
            if isinstance(domain, Normal):
                self._add(library.normal, *common, domain.std, result=values)
            else:
                high = domain.low + 1 if domain.high is None else domain.high
                self._add(library.uniform, *common, float(domain.low), float(high), result=values)
        return self._patterns[key]

    def _define(self, var: Var) -> None:
        ref, storage, flat = var.ref, var.storage, self.flat[var.storage]
        again = var.reshaped or (storage.written and not ref.storage)
        if storage.packed and self._filled:
            self._add(library.packed_weights, self._seed, *_packed_layout(storage.packed), result=var)
        elif self._is_dropout_state(storage):
            self._add(torch.detach, flat, result=var)
        elif not (ref.numel and var.is_plain):
            make = _unusual_tensor(ref, storage.device)
            self._add(make.func, *make.args, result=var, again=again, **make.keywords)
        else:
            if ref.dtype != _flat_dtype(storage):
                typed = Var.handle(f"typed{var.name[1:]}")
                self._add(library.reinterpret, flat, TORCH_DTYPES[ref.dtype], result=typed)
                flat = typed
            layout = list(ref.shape), list(strides_of(ref)), ref.offset
            self._add(library.view, flat, *layout, result=var, again=again)

    def _is_dropout_state(self, storage: Storage) -> bool:
        on_gpu = storage.device.type == "cuda"
        return isinstance(storage.need, domains.DropoutState) and self._filled and on_gpu


def overwritten_first(instructions: Iterable[Instruction]) -> set[Storage]:
    """The storages whose contents from before the step no op sees, as a CUDA graph's own inputs."""
    is_overwritten: dict[Storage, bool] = {}
    for each in (each for each in instructions if not each.returns_only_aliases):
        whole = (
            {var for var in each.writes if var.covers_storage}
            if each.op.name in traits.OVERWRITES_WHOLE
            else set()
        )
        for var in sorted(each.reads, key=whole.__contains__):
            is_overwritten.setdefault(var.storage, var in whole)
    return {storage for storage, found in is_overwritten.items() if found}


def domain_of(storage: Storage, elements: int) -> Domain:
    """What to fill an input with: within its need, and as near as can be to what it held or should hold."""
    need = storage.need
    if need is not None and not isinstance(need, Between):
        return need
    for preferred in (storage.recorded_range, storage.preferred):
        if isinstance(preferred, Between) and (narrowed := intersect(need, preferred) if need else preferred):
            return narrowed
    if need is not None:
        return need
    if is_inexact(storage.dtype):
        # A lone float is a scale, a rate or a step count.
        return storage.preferred or (Between(0.5, 1.5) if elements == 1 else Normal(1.0))
    # Ints that nothing is known of are most often masks; 0 and 1 also suit an unknown op's indices.
    return Between(1, 1) if elements == 1 else Between(0, 1)


def placeholder(ref: TensorRef, device: torch.device) -> torch.Tensor:
    """A tensor like the recorded one, with harmless contents."""
    if not (ref.numel and ref.storage) or ref.dtype.startswith("q"):
        return _unusual_tensor(ref, device)()
    dtype = TORCH_DTYPES[ref.dtype]
    memory = torch.zeros(extent(ref) * dtype.itemsize, dtype=torch.uint8, device=device)
    return memory.view(dtype).as_strided(ref.shape, strides_of(ref), ref.offset)


def _unusual_tensor(ref: TensorRef, device: torch.device) -> partial[torch.Tensor]:
    """The call that makes a quantised, sparse or empty tensor."""
    shape, dtype = list(ref.shape), TORCH_DTYPES[ref.dtype]
    if ref.dtype.startswith("q"):
        return partial(library.quantised, shape, dtype, device)
    if not ref.storage and shape and all(shape):
        count = min(int(prod(shape) * _SPARSE_DENSITY) + 1, _MOST_SPARSE_ELEMENTS)
        return partial(library.sparse, shape, count, dtype, device)
    return partial(torch.zeros, shape, dtype=dtype, device=device)


def _packed_layout(packed: Packed) -> tuple[Any, ...]:
    settings = [list(each) for each in packed.settings]
    return (
        packed.kind,
        TORCH_DTYPES[packed.dtype],
        list(packed.shape),
        packed.per_channel,
        packed.bias,
        settings,
    )


def _is_opaque(dtype: str) -> bool:
    return dtype in _OPAQUE or dtype.startswith(_OPAQUE[:2])


def _flat_dtype(storage: Storage) -> str:
    return "uint8" if storage.dtype.startswith("q") or _is_opaque(storage.dtype) else storage.dtype


def _integer_range(domain: Between, dtype: torch.dtype) -> tuple[int, int]:
    least, most = 0, 1
    if dtype != torch.bool:
        least, most = torch.iinfo(dtype).min, min(torch.iinfo(dtype).max, 2**62)
    low = min(max(ceil(domain.low), least, -(2**62) + 1), most)
    return low, max(low, min(low + _OPEN_SPAN if domain.high is None else int(domain.high), most))
