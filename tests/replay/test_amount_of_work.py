import pytest
import torch

from etreplay.jobs.source import JobSource
from etreplay.options import Options
from etreplay.runtime.interpreter import Interpreter
from etreplay.runtime.session import Session
from tests.observe import observe


@pytest.mark.parametrize("computed", [False, True])
def test_a_matrix_made_sparse_has_the_recorded_number_of_non_zeros(tmp_path, computed):
    matrix = torch.zeros(50, 50)
    matrix[3, :17] = 1
    path = observe(lambda: (matrix.sin() if computed else matrix).to_sparse(), tmp_path)
    with Session(JobSource(path).read(0), Options()).prepared() as session:
        interpreter = Interpreter(session.program.inputs, session.inputs.tensors)
        for instruction in session.program.instructions:
            interpreter.finish(instruction, returned := interpreter.call(instruction))
    assert returned[0]._nnz() == 17
