"""A step's inputs: allocated once, and restored in place between steps."""

import warnings
from math import isfinite

import torch

from etreplay.program.inputs import InputPlan
from etreplay.program.instructions import Var
from etreplay.program.interpreter import Interpreter
from etreplay.program.model import Program
from etreplay.progress import progress


class Inputs:
    def __init__(self, program: Program, seed: int, filled: bool = True) -> None:
        """Pass `filled=False` for fake tensors."""
        self._program, self._seed = program, seed
        self._plan, self._interpreter = InputPlan(program, seed, filled), Interpreter()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*deprecated")  # As quantised tensors are.
            for instruction in progress(self._plan.set_up, "Making inputs", unit="call"):
                self._interpreter.run(instruction)
        self.tensors = [self._interpreter.values[var] for var in program.inputs]
        remade = {var for instruction in self._plan.restore for var in instruction.defines}
        self._remade = [(position, var) for position, var in enumerate(program.inputs) if var in remade]

    def restore(self) -> None:
        """Undo the last step, so that the next does the same work."""
        for instruction in self._plan.restore:
            self._interpreter.run(instruction)
        for position, var in self._remade:
            self.tensors[position] = self._interpreter.values[var]
        torch.default_generator.manual_seed(self._seed)
        for device in self._program.placement.devices:
            if device.type == "cuda":
                torch.cuda.default_generators[device.index].manual_seed(self._seed)

    def not_finite(self) -> list[Var]:
        """The inputs that the last step left with a NaN or an infinity."""
        bad = set()
        for storage, var in self._plan.flat.items():
            flat = self._interpreter.values[var]
            is_float = flat.is_floating_point() and flat.itemsize > 1 and flat.numel() and not flat.is_meta
            if storage.written and is_float and not all(isfinite(end.item()) for end in torch.aminmax(flat)):
                bad.add(storage)
        return [var for var in self._program.inputs if var.storage in bad]
