"""Turning a recorded kernel launch into an instruction."""

from etreplay.graph.model import Op
from etreplay.program.arguments import UnusableError
from etreplay.program.contents import Contents
from etreplay.program.model import Fixes, Program
from etreplay.program.variables import Variables


class Kernels:
    def __init__(self, program: Program, variables: Variables, contents: Contents, fixes: Fixes) -> None:
        self._program, self._variables, self._contents, self._fixes = program, variables, contents, fixes

    def can_run(self, op: Op) -> bool:
        return False

    def add(self, op: Op) -> None:
        raise UnusableError(op.operator.problem)
