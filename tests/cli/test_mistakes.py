"""What a newcomer types by mistake, and what a CI log shows."""

import numpy
import pytest
import torch

import etreplay
from etreplay.cli.main import main
from etreplay.core import progress
from etreplay.report.markdown import markdown_text
from etreplay.results.file import save_result
from tests.observe import observe
from tests.results.build import result_of


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["comapre", "a", "b"], "Did you mean `etreplay compare`?"),
        (["result.json"], "etreplay report"),
        (["report", "trace.json"], "but an Execution Trace"),
    ],
)
def test_the_error_names_the_command_that_was_meant(arguments, advice, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_result(result_of(), "result.json")
    (tmp_path / "trace.json").write_text('{"schema": "1.1.1", "nodes": []}')
    assert main(arguments) == 2
    assert advice in capsys.readouterr().err


def test_progress_in_a_log_is_whole_lines(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LOG_INTERVAL_SECONDS", 0)
    monkeypatch.delitem(progress.sys.modules, "ipykernel", raising=False)
    assert list(progress.progress(range(2), "Timing")) == [0, 1]
    log = capsys.readouterr().err
    assert "\r" not in log and log.endswith("\n") and "2/2" in log.splitlines()[-1]


def test_markdown_shows_only_etreplays_own_commands_as_code():
    assert markdown_text("Use `etreplay ab`, not `this`") == r"Use `etreplay ab`, not \`this\`"


@pytest.fixture(scope="module")
def ninth_step(tmp_path_factory):
    def step():
        with torch.profiler.record_function("ProfilerStep#9"):
            torch.ones(2).neg()

    return observe(step, tmp_path_factory.mktemp("ninth"))


@pytest.mark.parametrize("step", ["9", numpy.int64(9)])
def test_a_step_may_be_any_spelling_of_its_number(step, ninth_step):
    result = etreplay.replay(ninth_step, step=step, dry_run=True)
    assert result.trace.step == result.to_dict()["settings"]["step"] == 9
    assert len(etreplay.load(ninth_step).graph(step=step)) == 2


def test_imports_may_be_paths(ninth_step, tmp_path):
    (module := tmp_path / "no_rules.py").touch()
    for imports in (module, [module]):
        assert etreplay.replay(ninth_step, imports=imports, dry_run=True).settings["imports"] == [str(module)]


@pytest.mark.parametrize(
    "option", [{"imports": 3}, {"skip": [None]}, {"step": "last"}, {"timeout": "5"}, {"subgraph": 1}]
)
def test_an_option_of_the_wrong_type_is_named(option, ninth_step):
    with pytest.raises(etreplay.InputError, match=f"--{next(iter(option)).removesuffix('s')} cannot be"):
        etreplay.replay(ninth_step, **option)
