import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from etreplay.cli.main import main
from tests.observe import observe
from tests.replaying import edited, rename, schema_of

QUICK = ["--iters", "2", "--warmup", "0"]


@pytest.fixture
def trace(tmp_path):
    x = torch.randn(8, 8)
    return observe(lambda: x.mm(x).relu().sum().item(), tmp_path, kineto=True)


@pytest.fixture
def cli(capfd):
    def call(*arguments):
        capfd.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        out, err = capfd.readouterr()
        assert "Traceback" not in err
        return status, out, err

    return call


def test_summary_and_result_file(cli, trace, tmp_path):
    status, out, _ = cli(trace, *QUICK, "--json", tmp_path / "result.json", "--html", tmp_path / "page.html")
    assert status == 0
    assert all(word in out for word in ("Bound by", "Original", "4 of 4 ops", "Peak memory", "aten::mm"))
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["format"] == 1
    assert [len(samples) for samples in result["step"]["samples_ms"]] == [2]
    assert (result["original"]["source"], result["original"]["linked"]) == ("kineto+observer", 1.0)
    assert result["memory"]["peak_bytes"] >= 3 * 8 * 8 * 4
    assert "aten::mm" in (tmp_path / "page.html").read_text()


def test_a_dry_run_measures_nothing(cli, trace, tmp_path):
    assert cli("run", trace, "--dry-run", "--device", "cuda", "--json", tmp_path / "result.json")[0] == 0
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["step"]["median_ms"], result["memory"]["peak_bytes"]) == (None, None)
    assert result["coverage"]["replayed"] == 4
    assert {op["replay_us"] for op in result["ops"]} == {None}


def test_profile_holds_exactly_one_step(cli, trace, tmp_path):
    assert cli(trace, *QUICK, "--profile", tmp_path / "profile.json")[0] == 0
    events = json.loads((tmp_path / "profile.json").read_text())["traceEvents"]
    names = [event["name"] for event in events if event.get("cat") == "cpu_op"]
    assert names.count("aten::mm") == 1
    assert "aten::copy_" not in names


def test_a_missing_file_and_one_that_is_no_trace(cli, tmp_path):
    (tmp_path / "notes.json").write_text('{"title": "notes"}')
    for name in ("absent.json", "notes.json"):
        status, out, err = cli(tmp_path / name)
        assert (status, out, err.count("error:")) == (2, "", 1)
        assert name in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--iters", "0"], "--iters"),
        (["--device", "tpu"], "--device"),
        (["--mode", "fast"], "--mode"),
        (["--step", "7"], "no step 7"),
        (["--rank", "3"], "rank 3"),
        (["--ops", "comms"], "nothing to replay"),
        (["--import", "no_such_module"], "no_such_module"),
        (["--json", "absent/result.json"], "no folder"),
    ],
)
def test_bad_usage(cli, trace, arguments, cause):
    status, _, err = cli(trace, *arguments)
    assert status == 2
    assert cause in err


def test_an_output_never_replaces_the_trace(cli, trace):
    before = trace.read_bytes()
    assert cli(trace, "--json", trace)[0] == 2
    assert trace.read_bytes() == before


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_cuda_without_a_gpu(cli, trace):
    status, _, err = cli(trace, "--device", "cuda")
    assert (status, err.count("error:")) == (2, 1)
    assert "--device cpu" in err


def test_an_unknown_op_is_named_with_its_flag_and_fails_strict(cli, trace, tmp_path):
    path = edited(trace, rename("aten::mm", "cli_tests::mm"))
    for command in ([path, *QUICK], ["inspect", path]):
        status, out, _ = cli(*command)
        assert status == 0
        assert "cli_tests::mm" in out
        assert "--import" in out
    assert cli(path, *QUICK, "--strict", "--json", tmp_path / "result.json")[0] == 3
    assert (tmp_path / "result.json").exists()

    library = tmp_path / "cli_library.py"
    library.write_text(
        "import torch\n"
        "@torch.library.custom_op('cli_tests::mm', mutates_args=())\n"
        "def mm(self: torch.Tensor, mat2: torch.Tensor) -> torch.Tensor:\n"
        "    return self @ mat2\n"
    )
    assert cli(path, *QUICK, "--strict", "--import", library)[0] == 0


def test_a_verify_mismatch_exits_3(cli, trace):
    def other_op(node):
        schema_of(node)["value"] = schema_of(node)["value"].replace("aten::relu(", "aten::tanh(")

    status, _, err = cli(edited(trace, other_op), *QUICK, "--verify")
    assert status == 3
    assert "aten::relu" in err


def test_an_op_that_touches_files_is_refused_whatever_the_flags(cli, tmp_path):
    target = tmp_path / "mapped.bin"
    path = observe(lambda: torch.from_file(str(target), shared=True, size=4).sum(), tmp_path)
    target.unlink()
    for flags in ([], ["--trust-kernels"], ["--dry-run"]):
        status, _, err = cli(path, *flags)
        assert status == 2
        assert "aten::from_file" in err
    assert "aten::from_file" in cli("inspect", path)[1]
    assert cli(path, *QUICK, "--skip", "aten::from_file")[0] == 0
    assert not target.exists()


def test_text_in_a_trace_stays_text(cli, tmp_path):
    marker = tmp_path / "ran"
    hostile = f"');open({str(marker)!r},'w')#\n\x1b[2J[bold]"
    x = torch.randn(4)

    def change(node):
        if node["name"] == "aten::gelu":
            node["inputs"]["values"][1] = hostile
        if node["name"] in ("aten::sin", "aten::cos"):
            schema_of(node)["value"] = hostile if node["name"] == "aten::sin" else schema_of(node)["value"]
            node["name"] = hostile

    path = edited(observe(lambda: torch.nn.functional.gelu(x).sin().cos(), tmp_path), change)
    for command in ([path, *QUICK], ["inspect", path], [path, *QUICK, "--strict"]):
        status, out, err = cli(*command)
        assert status == (3 if "--strict" in command else 0)
        assert "\x1b" not in out + err
        assert "[bold]" in out
    assert not marker.exists()


def test_inspect_lists_what_a_replay_would_do(cli, trace, tmp_path):
    assert cli("inspect", trace, "--json", tmp_path / "found.json")[0] == 0
    [rank] = json.loads((tmp_path / "found.json").read_text())["ranks"]
    assert rank["op_mix"] == {"aten::mm": 1, "aten::relu": 1, "aten::sum": 1, "aten::item": 1}
    assert (rank["devices"], rank["obstacles"], rank["estimated_peak_bytes"]) == (["cpu"], [], 3 * 8 * 8 * 4)


def test_help_does_not_import_torch():
    code = (
        "import sys; from etreplay.cli.main import main\n"
        "for command in ([], ['run'], ['inspect'], ['record'], ['compare'], ['report']):\n"
        "    try: main([*command, '--help'])\n"
        "    except SystemExit: pass\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_a_jobs_folder_with_one_file_left_lacks_a_rank(cli, tmp_path):
    lone = shutil.copy(Path(__file__).parents[2] / "traces/ddp/rank0.et.json.gz", tmp_path)
    status, _, err = cli(tmp_path)
    assert status == 2
    assert "no trace of rank 1" in err
    status, _, err = cli(lone, *QUICK)
    assert status == 0
    assert "Communication was not timed" in err
