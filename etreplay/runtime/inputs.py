"""A step's inputs: allocated once, and restored in place between steps."""

from __future__ import annotations

from math import isfinite, prod

import torch

from etreplay.graph.model import extent
from etreplay.operators.domains import DropoutState, Saved
from etreplay.operators.dtypes import DTYPES
from etreplay.program.model import Program, Storage, Var, strides_of
from etreplay.progress import progress
from etreplay.results.model import InputCounts
from etreplay.runtime.filling import Filler, domain_of
from etreplay.trace.model import TensorRef

_SPARSE_DENSITY = 0.01
_MOST_SPARSE_ELEMENTS = 1 << 22


class Inputs:
    def __init__(self, program: Program, seed: int, filled: bool = True) -> None:
        """Pass `filled=False` for fake tensors."""
        self._program, self._seed, self._filler = program, seed, Filler(seed)
        first_views = {var.storage: var for var in reversed(program.inputs)}
        self._flat: dict[Storage, torch.Tensor] = {}
        self._made: dict[Storage, torch.Tensor] = {}  # By a library, in a size of its choosing.
        self._fills: dict[Storage, tuple] = {}
        for index, storage in enumerate(progress(program.input_storages, "Making inputs", unit="tensor")):
            dtype = torch.uint8 if storage.dtype.startswith("q") else DTYPES[storage.dtype]
            elements, pinned = -(-storage.nbytes // dtype.itemsize), filled and storage.pinned
            flat = torch.empty(elements, dtype=dtype, device=storage.device, pin_memory=pinned)
            self._flat[storage] = flat
            if isinstance(storage.need, DropoutState):
                if filled and flat.is_cuda:
                    self._made[storage] = _dropout_state(seed, storage.device)
            elif filled and flat.numel() and storage.device.type != "meta":
                self._fills[storage] = (
                    flat,
                    first_views[storage].ref.shape,
                    domain_of(storage, flat.numel()),
                    index,
                )
                self._filler.fill(*self._fills[storage])
        self.tensors = [self._view(var) for var in program.inputs]
        self._written = [fill for storage, fill in self._fills.items() if storage.written]
        self._first_states = [
            (state, state.clone()) for state in self._made.values()
        ]  # Each use advances it.
        self._remade = [
            (position, var)
            for position, var in enumerate(program.inputs)
            if var.reshaped or (var.storage.written and not var.ref.storage)
        ]

    def restore(self) -> None:
        """Undo the last step, so that the next does the same work."""
        for fill in self._written:
            self._filler.fill(*fill)
        for state, first in self._first_states:
            state.copy_(first)
        for position, var in self._remade:
            self.tensors[position] = self._view(var)
        torch.default_generator.manual_seed(self._seed)
        for device in self._program.placement.devices:
            if device.type == "cuda":
                torch.cuda.default_generators[device.index].manual_seed(self._seed)

    def not_finite(self) -> list[Var]:
        """The inputs that the last step left with a NaN or an infinity."""
        bad = {
            storage
            for storage, (flat, *_) in self._fills.items()
            if storage.written and flat.is_floating_point() and flat.itemsize > 1
            if not all(isfinite(extreme.item()) for extreme in torch.aminmax(flat))
        }
        return [var for var in self._program.inputs if var.storage in bad]

    def _view(self, var: Var) -> torch.Tensor:
        if var.storage in self._made:
            return self._made[var.storage]
        ref, flat = var.ref, self._flat[var.storage]
        if not ref.numel or not ref.storage or ref.dtype.startswith("q"):
            return placeholder(ref, flat.device)
        if ref.dtype != var.storage.dtype:
            flat = flat.view(torch.uint8)[: extent(ref) * ref.itemsize].view(DTYPES[ref.dtype])
        # Detached, it is a tensor in its own right, as a parameter is, and not a view that autograd tracks.
        return flat.as_strided(ref.shape, strides_of(ref), ref.offset).detach()


def _dropout_state(seed: int, device: torch.device) -> torch.Tensor:
    """The state does not depend on the probability, which each call gives again."""
    with torch.cuda.device(device):
        return torch.ops.aten._cudnn_init_dropout_state(0.5, True, seed, dtype=torch.uint8, device=device)


def placeholder(ref: TensorRef, device: torch.device) -> torch.Tensor:
    """A tensor like the recorded one, with harmless contents."""
    dtype = DTYPES[ref.dtype]
    if ref.dtype.startswith("q"):
        return torch.quantize_per_tensor(torch.rand(ref.shape, device=device), 0.1, 0, dtype)
    if not ref.storage and ref.shape and all(ref.shape):
        count = min(int(prod(ref.shape) * _SPARSE_DENSITY) + 1, _MOST_SPARSE_ELEMENTS)
        indices = torch.stack([torch.randint(size, (count,), device=device) for size in ref.shape])
        values = torch.ones(count, dtype=dtype, device=device)
        return torch.sparse_coo_tensor(indices, values, ref.shape, check_invariants=False)
    if not ref.numel:
        return torch.zeros(ref.shape, dtype=dtype, device=device)
    memory = torch.zeros(extent(ref) * dtype.itemsize, dtype=torch.uint8, device=device)
    return memory.view(dtype).as_strided(ref.shape, strides_of(ref), ref.offset)


def count_inputs(program: Program) -> InputCounts:
    counts = InputCounts(lost_numbers=program.lost_numbers)
    for storage in program.input_storages:
        if isinstance(storage.need, Saved):
            counts.recorded += 1
        elif storage.recorded_range:
            counts.in_recorded_range += 1
        else:
            counts.made_up += 1
    return counts
