import pytest
import torch

from benchmarks.prepared import prepared
from etreplay.program.interpreter import Interpreter
from tests.observe import observe


@pytest.mark.parametrize("computed", [False, True])
def test_a_matrix_made_sparse_has_the_recorded_number_of_non_zeros(tmp_path, computed):
    matrix = torch.zeros(50, 50)
    matrix[3, :17] = 1
    path = observe(lambda: (matrix.sin() if computed else matrix).to_sparse(), tmp_path)
    with prepared(path) as runner:
        interpreter = Interpreter(runner.program.inputs, runner.inputs.tensors)
        for instruction in runner.program.instructions:
            interpreter.finish(instruction, returned := interpreter.call(instruction))
    assert returned[0]._nnz() == 17
