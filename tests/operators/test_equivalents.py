"""torch's equivalents of other libraries' ops."""

import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

import etreplay
from etreplay.cli.main import main
from etreplay.operators.equivalents.table import EQUIVALENTS
from etreplay.torch_private.dispatcher import parse_signature
from tests.inference.profiling import profiled
from tests.observe import observe
from tests.operators.equivalent_calls import CASES
from tests.replaying import assert_whole


@pytest.mark.parametrize("name", CASES)
def test_values_and_shapes_agree_with_a_plain_reference(name):
    torch.manual_seed(0)
    op, arguments, pairs = CASES[name]()
    checked = list(pairs(EQUIVALENTS[op].substitute.function(*arguments)))
    assert checked
    for actual, expected in checked:
        torch.testing.assert_close(actual.float(), expected.detach().float(), rtol=0.04, atol=0.04)


def test_every_family_has_a_reference_and_every_row_a_schema():
    def family(row):
        return row.substitute.function.__name__, row.substitute.by

    tested = {family(EQUIVALENTS[make()[0]]) for make in CASES.values()}
    assert tested == {family(row) for row in EQUIVALENTS.values() if not row.collective}
    for row in EQUIVALENTS.values():
        assert [each.name for each in parse_signature(row.schema).parameters] == row.names


@contextmanager
def installed(schema, function):
    """The library, for as long as the original runs."""
    namespace, _, rest = schema.partition("::")
    with torch.library._scoped_library(namespace, "FRAGMENT") as library:
        library.define(rest)
        library.impl(name := rest.partition("(")[0], function, "CompositeExplicitAutograd")
        yield getattr(getattr(torch.ops, namespace), name)


def recording_of(record, folder, schema, function, *arguments):
    with installed(schema, function) as op:
        return record(lambda: op(*arguments), folder)


NORM = "sgl_kernel::rmsnorm(Tensor! output, Tensor x, Tensor gamma, float epsilon, bool enable_pdl) -> ()"
ATTENTION = (
    "flash_attn::_flash_attn_varlen_forward(Tensor q, Tensor k, Tensor v, Tensor a, Tensor b, int most_q, "
    "int most_k, float p, float scale, bool causal, int left, int right, float cap, Tensor? alibi, "
    "bool probs, Tensor? pages) -> (Tensor, Tensor, Tensor, Tensor)"
)


def norm_trace(record, folder):
    return recording_of(
        record, folder, NORM, lambda *_: None, *torch.ones(2, 8, 16), torch.ones(16), 1e-6, True
    )


def attention_trace(record, folder, cap=0.0, pages=None):
    def kernel(query, *_):
        return torch.empty_like(query), torch.empty(2, 12), torch.empty(0), torch.empty(2).long()

    offsets, keys = torch.tensor([0, 6, 12]).int(), torch.ones((12, 2, 8) if pages is None else (40, 4, 2, 8))
    arguments = [torch.ones(12, 2, 8), keys, keys, offsets, offsets, 6, 6 if pages is None else 64]
    arguments += [0.0, 0.3, True, -1, -1, cap, None, False, pages]
    return recording_of(record, folder, ATTENTION, kernel, *arguments)


@pytest.mark.parametrize("record", [observe, profiled])
@pytest.mark.parametrize("trace", [norm_trace, attention_trace])
def test_an_absent_librarys_op_runs_as_its_equivalent(tmp_path, record, trace):
    result = etreplay.replay(trace(record, tmp_path), iters=1, warmup=0, verify=True)
    assert_whole(result)
    assert [each.by.startswith("torch's") for each in result.coverage.substitutions] == [True]


@pytest.mark.parametrize("record", [observe, profiled])
@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ({"cap": 30.0}, "lacks its argument 'softcap'"),
        ({"pages": torch.zeros(2, 16).int()}, "lengths of its contexts"),
    ],
)
def test_a_call_that_it_cannot_stand_for_is_skipped(tmp_path, record, call, cause):
    [skip] = etreplay.replay(attention_trace(record, tmp_path, **call), iters=1).coverage.skipped
    assert cause in skip.reason


@pytest.mark.parametrize("record", [observe, profiled])
def test_a_release_with_other_arguments_has_no_equivalent(tmp_path, record):
    schema = "sgl_kernel::rmsnorm(Tensor! output, int width, Tensor x, Tensor gamma) -> ()"
    trace = recording_of(record, tmp_path, schema, lambda *_: None, torch.ones(4), 4, *torch.ones(2, 4))
    assert [skip.name for skip in etreplay.replay(trace, iters=1).coverage.skipped] == ["sgl_kernel::rmsnorm"]


def test_the_library_itself_comes_first(tmp_path):
    trace, calls = norm_trace(observe, tmp_path), []
    with installed(NORM, lambda *_: calls.append(1)):
        assert etreplay.replay(trace, iters=1).coverage.substitutions == [] and calls


def test_one_whose_tensors_do_not_fit_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr("etreplay.memory.peak.free_memory", lambda device: 100)
    [skip] = etreplay.replay(norm_trace(observe, tmp_path), iters=1).coverage.skipped
    assert "do not fit in memory" in skip.reason


def test_an_exported_script_carries_it(tmp_path):
    script = tmp_path / "step.py"
    assert main(["export", str(attention_trace(observe, tmp_path)), "--to", "python", "-o", str(script)]) == 0
    done = subprocess.run(
        [sys.executable, script, "--iters", "1"], capture_output=True, text=True, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
