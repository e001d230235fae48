"""Recordings of compiled models."""

import json
import os

import pytest
import torch
from torch.nn import functional

from benchmarks.zoo import record_plain
from etreplay.operators.domains import Between, Normal
from etreplay.program.inputs import domain_of
from tests.cuda.steps import launches_of, replayed, rewrite
from tests.modes.preparing import cuda_program
from tests.replaying import recorded

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def step():
    """Its second compilation comes from Inductor's cache, which loads no kernel's own module."""
    table, indices = torch.randn(500, 64, device="cuda"), torch.randint(500, (256,), device="cuda")

    def function():
        return (table[indices].sin() @ table.T).softmax(-1)

    torch.compile(function)()
    torch.compiler.reset()
    torch._inductor.codecache.PyCodeCache.cache_clear()
    return torch.compile(function)


def triton_ops(result):
    assert "kernels" in result.verification.checks
    return [op for op in result.ops if op.name.startswith("triton_")]


def test_the_recorder_saves_each_kernels_source(step, tmp_path):
    launches = triton_ops(replayed(recorded(step, tmp_path)))
    assert len(launches) == 2 and all(op.replay_us > 0 for op in launches)
    own = [path.read_text() for path in (tmp_path / "rank0.et_resources").iterdir()]
    assert all(any(f"def {op.name}(" in source for source in own) for op in launches)


def test_a_bare_traces_kernels_are_found_in_the_module_that_calls_them(step, tmp_path):
    trace = record_plain(step, tmp_path)
    for path in (tmp_path / "trace.et_resources").iterdir():
        if "async_compile" not in path.read_text():
            path.unlink()
    assert len(triton_ops(replayed(trace, trust_kernels=True))) == 2


def test_a_kernel_keeps_the_configuration_that_the_original_was_tuned_to(step, tmp_path):
    def launch_with(block_size):
        def retune(sidecar):
            first = next(each for each in sidecar["nodes"].values() if "triton_config" in each)
            first["triton_config"] |= {"XBLOCK": block_size, "num_warps": 1}

        rewrite(trace / "rank0.recording.json", retune)
        return next(
            each["args"]
            for each in launches_of(trace, tmp_path, trust_kernels=True)
            if "triton_poi" in each["name"]
        )

    trace = recorded(step, tmp_path / "trace")
    small, large = launch_with(16), launch_with(32)
    assert small["grid"][0] == 2 * large["grid"][0] and small["block"] == large["block"] == [32, 1, 1]


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    """A compiled loss under autocast, with labels to ignore, and a compiled update."""
    table, weight = torch.randn(500, 64, device="cuda"), torch.randn(50, 64, device="cuda")
    ids, labels = torch.randint(500, (4, 33), device="cuda"), torch.randint(50, (4, 33), device="cuda")
    variance = torch.ones(7, device="cuda")

    @torch.compile
    def loss():
        with torch.autocast("cuda", torch.bfloat16):
            logits = functional.linear(table[ids], weight)[:, :-1]
            return functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten()), variance.mul(
                0.9
            ).sqrt()

    trace = recorded(loss, tmp_path_factory.mktemp("loss"))

    def with_ignored_labels(content):
        for attribute in (each for node in content["nodes"] for each in node["attrs"]):
            if attribute["name"] == "tensor_range":
                attribute["value"] = json.dumps(
                    dict.fromkeys(json.loads(attribute["value"] or "{}"), (-100, 499))
                )

    rewrite(trace / "rank0.et.json", with_ignored_labels)
    return trace


def input_domains(trace, shape):
    inputs = cuda_program(trace, trust_kernels=True).inputs
    return {domain_of(var.storage, var.ref.numel) for var in inputs if var.ref.shape == shape}


def test_each_index_keeps_to_its_own_bound_and_labels_never_fall_below_zero(language_model):
    assert input_domains(language_model, (4, 33)) == {Between(0, 499), Between(0, 49)}


def test_a_weights_scale_passes_through_a_cast(language_model):
    inputs = cuda_program(language_model, trust_kernels=True).inputs
    [weight] = [var for var in inputs if (var.ref.shape, var.ref.dtype) == ((50, 64), "float32")]
    assert weight.storage.preferred == Normal(64**-0.5)


def test_what_a_kernel_takes_the_root_of_is_positive(language_model):
    assert Between(0.1, 1.0) in input_domains(language_model, (7,))


def test_the_float64_run_gives_a_kernel_the_strides_that_it_has_built_in(tmp_path):
    padded = torch.randn(64, 3000, device="cuda")[:, :2000]
    trace = recorded(torch.compile(lambda: padded.sin() + 1), tmp_path)
    assert "values" in replayed(trace, mode="cuda-graph").verification.checks


def test_flex_attention_visits_as_many_blocks_as_it_did(tmp_path):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    query, attend = torch.randn(1, 2, 1024, 16, device="cuda"), torch.compile(flex_attention)
    causal = create_block_mask(lambda batch, head, row, column: row >= column, None, None, 1024, 1024)
    trace = recorded(lambda: attend(query, query, query, block_mask=causal), tmp_path)

    def with_real_means(sidecar):
        [means] = [each["mean_blocks"] for each in sidecar["nodes"].values() if "mean_blocks" in each]
        real = {"arg_KV_NUM_BLKS": 1.0, "arg_FULL_KV_NUM_BLKS": 3.5}
        assert means == (dict.fromkeys(real, 0.0) if "NULL_GPU" in os.environ else real)
        means |= real

    rewrite(trace / "rank0.recording.json", with_real_means)
    counts = [var.storage.need for var in cuda_program(trace).inputs if var.ref.shape == (1, 1, 8)]
    assert [each.make(None) for each in counts] == [[1] * 8, [3, 4] * 4]
    replayed(trace)
