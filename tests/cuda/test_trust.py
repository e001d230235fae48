"""A replay runs the Triton sources that this user's recorder signed, and no others."""

import shutil
import sys

import pytest
import torch

import etreplay
from etreplay.cli.main import main
from etreplay.core import trust
from tests.cuda.steps import replay_in_process, replayed, rewrite
from tests.distributed.launching import Command
from tests.replaying import names, recorded

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """One kernel of Inductor's and one written by hand, which are most of the step."""
    from benchmarks.compiled.kernels import rows_of

    table, rows = torch.randn(64, 128, device="cuda"), torch.randint(64, (32,), device="cuda")
    compiled = torch.compile(lambda x: x.sin() * 3)
    return recorded(lambda: compiled(rows_of(table, rows)).sum(), tmp_path_factory.mktemp("signed"))


@pytest.fixture
def trace(original, tmp_path):
    return shutil.copytree(original, tmp_path / "trace")


def untrusted(trace):
    skipped = replay_in_process(trace, iters=1, warmup=0).coverage.skipped
    assert all(each.reason.startswith(trust.UNTRUSTED) for each in skipped)
    return len(skipped)


def with_side_effect(trace, witness):
    for path in (trace / "rank0.et_resources").iterdir():
        path.write_text(f"open({str(witness)!r}, 'a').write('{path.name} ')\n{path.read_text()}")


def test_ones_own_recording_needs_no_flag_and_does_not_hold_the_key(trace):
    assert names(replayed(trace))[1:3] == ["take_rows", "triton_poi_fused_mul_sin_0"]
    key = trust.read_key()
    assert not any(key in path.read_bytes() for path in trace.rglob("*") if path.is_file())


def test_an_altered_source_does_not_run(trace, tmp_path):
    with_side_effect(trace, witness := tmp_path / "witness")
    assert untrusted(trace) == 2
    assert main(["ops", str(trace), "--iters", "1"]) == 0
    assert main(["export", str(trace), "--to", "python", "-o", str(tmp_path / "step.py")]) == 0
    assert not witness.exists() and "witness" not in (tmp_path / "step.py").read_text()
    replayed(trace, trust_kernels=True)
    assert len(set(witness.read_text().split())) == 2


def test_a_source_that_another_key_signed_does_not_run(tmp_path, monkeypatch, capsys):
    from benchmarks.compiled.kernels import rows_of

    witness, table = tmp_path / "witness", torch.randn(64, 128, device="cuda")
    rows = torch.arange(8, device="cuda")
    with monkeypatch.context() as other_user:
        other_user.setenv(trust.VARIABLE, str(tmp_path / "other"))
        effect = f"open({witness.name!r}, 'a').close()\n".encode()
        other_user.setattr("etreplay.recorder.folder.scrubbed_source", lambda text: effect + text)
        trace = recorded(lambda: rows_of(table, rows).sum(), tmp_path / "trace")
    monkeypatch.chdir(tmp_path)
    trust.make_key()
    assert main([str(trace), "--iters", "1"]) == 0
    assert "1 Triton kernel would need --trust-kernels" in capsys.readouterr().out.splitlines()[0]
    assert not witness.exists()
    monkeypatch.setenv(trust.VARIABLE, str(tmp_path / "other"))
    assert untrusted(trace) == 0 and witness.exists()


def test_a_launch_that_was_altered_does_not_run(trace):
    def larger_grid(sidecar):
        [launch] = [each for each in sidecar["nodes"].values() if "grid" in each]
        launch["grid"][0] *= 1000

    def more_elements(content):
        [node] = [node for node in content["nodes"] if node["name"].startswith("triton_poi")]
        node["inputs"]["values"][2] *= 1000

    rewrite(trace / "rank0.recording.json", larger_grid)
    assert untrusted(trace) == 1
    rewrite(trace / "rank0.et.json", more_elements)
    assert untrusted(trace) == 2


def test_a_verdict_by_work_does_not_depend_on_trust_or_on_a_gpu(trace, tmp_path, monkeypatch):
    results = [etreplay.replay(trace, dry_run=True, device=device) for device in ("cuda", "cpu")]
    monkeypatch.setenv(trust.VARIABLE, str(tmp_path / "other"))
    results.append(etreplay.replay(trace, dry_run=True))
    assert [len(each.coverage.skipped) for each in results] == [0, 2, 2]
    assert len({each.memory.estimated_peak_bytes for each in results}) == 1
    assert {etreplay.compare(a, b, by="work").verdict for a in results for b in results} == {"unchanged"}


def test_a_shared_copy_has_no_source_and_its_kernels_are_held(trace, tmp_path):
    copy = tmp_path / "copy"
    assert main(["share", str(trace), "-o", str(copy)]) == 0
    text = "".join(path.read_text() for path in copy.rglob("*") if path.is_file())
    assert not any(word in text for word in ("take_rows", "tl.load", "signature"))
    result = replay_in_process(copy, iters=1, warmup=0, trust_kernels=True)
    assert len(result.coverage.skipped) == len([op for op in result.ops if op.held_us]) == 2


def test_an_exported_script_carries_the_kernels(trace, tmp_path):
    assert main(["export", str(trace), "--to", "python", "-o", str(script := tmp_path / "step.py")]) == 0
    assert script.read_text().count(".TritonKernel(") == 2
    assert (command := Command(script, "--iters", 1).finish()).status == 0, command.stderr


def test_a_home_that_cannot_be_written_stops_no_recording(tmp_path):
    (home := tmp_path / "home").touch()  # Permissions would not stop root.
    command = Command(
        *("-m", "etreplay", "record", "-o", tmp_path / "t", "--stop", "--"),
        *(sys.executable, "-m", "benchmarks.compiled.jobs", "by_hand"),
        **{trust.VARIABLE: "", "XDG_STATE_HOME": str(home)},
    ).finish()
    assert command.status == 0 and "not signed" in command.stderr and trust.VARIABLE in command.stderr
    assert "source of these Triton functions: _sigmoid, gated, take_rows." in command.stderr
    assert "signature" not in (tmp_path / "t/rank0.recording.json").read_text()
    replayed(tmp_path / "t", trust_kernels=True)
