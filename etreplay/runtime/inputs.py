"""A step's inputs: allocated once, and restored in place."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from math import inf, isfinite

import torch

from etreplay.core.collector import collector_paused
from etreplay.core.progress import progress
from etreplay.program import library
from etreplay.program.inputs import InputPlan, overwritten_first
from etreplay.program.instructions import Instruction, Storage, Var
from etreplay.program.interpreter import Interpreter
from etreplay.program.model import Program

aten = torch.ops.aten

_SMALL_BYTES = 4096
_MOST_GROWTH = 100.0  # Beyond the first step's values. A sum over the steps of a run stays below that.


class Inputs:
    @collector_paused()
    def __init__(self, program: Program, seed: int, filled: bool = True) -> None:
        """Pass `filled=False` for fake tensors."""
        self._program, self._seed = program, seed
        self._plan, self._interpreter = InputPlan(program, seed, filled), Interpreter()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*deprecated")  # As quantised tensors are.
            for instruction in progress(self._plan.set_up, "Making inputs", unit="call"):
                self._interpreter.run(instruction)
        self.tensors = [self._interpreter.values[var] for var in program.inputs]
        self._remaking = [instruction for instruction in self._plan.restore if instruction.defines]
        remade = {var for instruction in self._remaking for var in instruction.defines}
        self._remade = [(position, var) for position, var in enumerate(program.inputs) if var in remade]
        # Those that a step changes, and that each step of a run must find as the first did.
        needed = [storage for storage in self._plan.refills if storage.need is not None]
        unseen = overwritten_first(program.instructions) if needed else set()
        self._kept_valid = [storage for storage in needed if storage not in unseen]
        self._copies: dict[Storage, torch.Tensor] = {}
        # Thousands of small tensors are copied back far sooner than they are filled one by one.
        small = {each: own for own, each in self._plan.refills.items() if own.nbytes <= _SMALL_BYTES}
        small = {each: own for each, own in small.items() if each.function is library.tile}
        self._small = list(map(self._flat, small.values()))
        self._small_contents = [flat.clone() for flat in self._small]
        self._restoring = [each for each in self._plan.restore if each not in small]

    def restore(self) -> None:
        """Undo the last step, so that the next does the same work. It may wait for the GPU."""
        if self._small:
            aten._foreach_copy_(self._small, self._small_contents)
        self._run(self._restoring)
        for storage in self._kept_valid if self._program.on_gpu else ():
            if storage not in self._copies and self._plan.refills[storage].function is not library.tile:
                self._copies[storage] = self._flat(storage).clone()
        torch.default_generator.manual_seed(self._seed)
        for device in self._program.placement.devices:
            if device.type == "cuda":
                torch.cuda.default_generators[device.index].manual_seed(self._seed)

    @property
    def change_in_a_run(self) -> bool:
        return bool(self._kept_valid or self._remaking)

    def keep_valid(self) -> None:
        """Undo as much of the last step as the next one's ops need. It never waits for the GPU."""
        if self._copies:
            aten._foreach_copy_(list(map(self._flat, self._copies)), list(self._copies.values()))
        tiled = [self._plan.refills[storage] for storage in self._kept_valid if storage not in self._copies]
        self._run(tiled + self._remaking)

    @property
    def may_drift(self) -> bool:
        return bool(self._written_floats())

    def rehearse(self, steps: Sequence[Callable[[], object]]) -> None:
        """Find the floats that run away when steps follow each other, and keep those valid from now on."""
        self.restore()
        limits: dict[Storage, float] = {}
        for number, step in enumerate(steps):
            if number:
                self.keep_valid()
            step()
            sizes = self._largest_values()
            limits = limits or {storage: _MOST_GROWTH * max(size, 1.0) for storage, size in sizes.items()}
            away = [
                storage for storage, size in sizes.items() if not (isfinite(size) and size <= limits[storage])
            ]
            if new := set(away).difference(self._kept_valid):
                self._kept_valid += [storage for storage in away if storage in new]
                self.restore()

    def not_finite(self) -> list[Var]:
        """The inputs that the last step left with a NaN or an infinity."""
        bad = {storage for storage, size in self._largest_values().items() if not isfinite(size)}
        return [var for var in self._program.inputs if var.storage in bad]

    def _written_floats(self) -> dict[Storage, torch.Tensor]:
        flats = {storage: self._flat(storage) for storage in self._plan.refills}
        return {
            storage: flat
            for storage, flat in flats.items()
            if flat.is_floating_point() and flat.itemsize > 1 and flat.numel()
        }

    def _largest_values(self) -> dict[Storage, float]:
        """The largest magnitude in each input. Like ones share their kernels and their copy to the host."""
        alike: dict[tuple, dict[Storage, torch.Tensor]] = defaultdict(dict)
        for storage, flat in self._written_floats().items():
            alike[flat.device, flat.dtype][storage] = flat
        for device in {
            device for device, _ in alike if device.type == "cuda"
        }:  # A side stream may still be writing.
            torch.cuda.synchronize(device)
        return {
            storage: size
            for own in alike.values()
            for storage, size in zip(
                own, torch.stack(aten._foreach_norm([*own.values()], inf)).tolist(), strict=True
            )
        }

    def _flat(self, storage: Storage) -> torch.Tensor:
        return self._interpreter.values[self._plan.flat[storage]]

    def _run(self, instructions: Sequence[Instruction]) -> None:
        for instruction in instructions:
            self._interpreter.run(instruction)
        for position, var in self._remade:
            self.tensors[position] = self._interpreter.values[var]
