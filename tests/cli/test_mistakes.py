"""What a newcomer types by mistake, and what a CI log shows."""

import pytest

from etreplay import progress
from etreplay.cli.main import main
from etreplay.report.text import markdown_text
from etreplay.results.file import save_result
from tests.results.build import result_of


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["comapre", "a", "b"], "Did you mean `etreplay compare`?"),
        (["result.json"], "etreplay report"),
        (["compare", "trace.json", "trace.json"], "`etreplay ab` compares two traces"),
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
