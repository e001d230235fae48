"""What each release stored still opens, and what it offered is still there. Its folder is never rewritten."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

import etreplay
from tests.releases.write import OUTPUTS, run, surface
from tests.replaying import assert_whole

pytestmark = pytest.mark.parametrize(
    "release",
    [path.parent for path in Path(__file__).parent.glob("*/surface.txt")],
    ids=lambda path: path.name,
)
IN_THE_CHANGELOG = {"etreplay record --profiled takes=None default=3"}


def stored(path):
    return json.loads(gzip.decompress(path.read_bytes()))


def leaves(value, place=()):
    """Each value that is no container, with its keys and positions."""
    items = value.items() if type(value) is dict else enumerate(value) if type(value) is list else None
    return (
        {place: value}
        if items is None
        else {k: v for at, x in items for k, v in leaves(x, (*place, at)).items()}
    )


def key_paths(value):
    """Warnings and their causes come and go."""
    paths = {tuple(key for key in place if type(key) is str) for place in leaves(value)}
    return {path for path in paths if not {"warnings", "outside"} & set(path)}


def test_its_parameters_flags_and_defaults_stay(release):
    changed = set((release / "surface.txt").read_text().splitlines()) - set(surface())
    assert changed <= IN_THE_CHANGELOG


@pytest.mark.parametrize("name, batch", [("recording", 2), ("shared", 2), ("resized", 16)])
def test_its_recordings_replay_whole(release, name, batch):
    result = etreplay.replay(release / name, iters=1, warmup=0, verify=True)
    assert_whole(result)
    assert f"int64[{batch}, 5]" in result.ops[0].shapes and not result.inputs.lost_numbers
    assert result.whole_step and not result.memory.lower_bound
    assert (result.original.steps == 3) == (name != "resized") and bool(result.modules) == (name != "shared")


@pytest.mark.parametrize("name", ["timed", "dry", "ops"])
def test_its_results_load_with_every_value(release, name):
    path = release / f"{name}.json.gz"
    assert leaves(stored(path)).items() <= leaves(etreplay.Result.load(path).to_dict()).items()


def test_its_json_keys_are_still_written(release, tmp_path, monkeypatch):
    shutil.copytree(release / "recording", tmp_path / "recording")
    monkeypatch.chdir(tmp_path)
    for name, command in OUTPUTS.items():
        run(f"{command} --json {name}.json")
        lost = key_paths(stored(release / f"{name}.json.gz")) - key_paths(
            json.loads(Path(f"{name}.json").read_text())
        )
        assert lost == set(), name
    assert (
        etreplay.compare(release / "dry.json.gz", "dry.json", by="work", threshold=0).verdict == "unchanged"
    )
