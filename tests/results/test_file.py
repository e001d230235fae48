import gzip
import json
import lzma
import math
from contextlib import suppress
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etreplay import compare
from etreplay.core.errors import InputError
from etreplay.core.notice import Notice
from etreplay.report.gate.outputs import GATE_FORMATS
from etreplay.report.html import page_html
from etreplay.report.replay.page import result_page
from etreplay.results.file import from_dict, load_result, save_result, to_dict
from etreplay.results.model import Mismatch, Result, ScalarRow, TraceInfo, Verification
from tests.results.build import result_of, training_result
from tests.results.schema import SCHEMA_PATH, derived_schema

FIXTURES = sorted(Path(__file__).with_name("format1").glob("*.json"))


def full_result():
    result = training_result(count=21, ranks=2)
    result.step.samples_ms *= 3
    result.verification = Verification([Mismatch(0, 1, "aten::mm", "shape", "[1]", "[2]")], [], ["shapes"])
    result.warnings = [Notice("noisy", "it was noisy")]
    result.plan = {"summary": ["one region"], "breaks": [{"node": 1, "name": "a", "reason": "b"}]}
    return result


def test_a_result_survives_its_file_and_obeys_the_schema(tmp_path):
    class Subclass(Result):
        pass

    result, path = full_result(), tmp_path / "result.json"
    save_result(result, path)
    assert load_result(path) == result
    assert type(load_result(path, Subclass)) is Subclass
    jsonschema.validate(json.loads(path.read_text()), json.loads(SCHEMA_PATH.read_text()))


def test_a_file_lists_a_large_groups_members_once(tmp_path):
    sizes = []
    for ranks in (65, 650):
        save_result(result := training_result(count=21, ranks=ranks), path := tmp_path / f"{ranks}.json")
        assert load_result(path) == result
        assert to_dict(result)["collectives"][-1]["group"] == [*range(ranks)]
        sizes.append(len(json.dumps(json.loads(path.read_text()))))
    assert sizes[1] < 11 * sizes[0]
    data = json.loads((tmp_path / "65.json").read_text())
    jsonschema.validate(data, json.loads(SCHEMA_PATH.read_text()))
    assert data["groups"][data["collectives"][0]["group_at"]] == [*range(65)]
    data["collectives"][0]["group_at"] = 1
    with pytest.raises(InputError, match=r"collectives\[0\]\.group_at"):
        from_dict(data)


def test_the_published_schema_is_that_of_the_dataclasses():
    assert json.loads(SCHEMA_PATH.read_text()) == derived_schema(), "run: python -m tests.results.schema"


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
def test_files_kept_from_format_1_still_load_and_gate(path):
    jsonschema.validate(json.loads(path.read_text()), json.loads(SCHEMA_PATH.read_text()))
    result = load_result(path)
    assert result.step.median_ms > 0 and result.ops
    assert compare(result, path).change == 0


def test_scalars_that_json_lacks_survive_as_strict_json(tmp_path):
    rows = [
        ScalarRow(0, 1, math.inf, -math.inf),
        ScalarRow(0, 2, math.nan, True),
        ScalarRow(0, 3, 2**63, 0.5),
    ]
    save_result(result_of(verification=Verification(scalars=rows)), tmp_path / "r.json")
    json.loads((tmp_path / "r.json").read_text(), parse_constant=pytest.fail)
    assert repr(load_result(tmp_path / "r.json").verification.scalars) == repr(rows)


def test_odd_file_names_and_paths_in_settings_can_be_saved(tmp_path):
    result = result_of(trace=TraceInfo("caf\udce9", "d"), settings={"kineto": Path("k.json"), "skip": ("a",)})
    save_result(result, tmp_path / "r.json")
    loaded = load_result(tmp_path / "r.json")
    assert (loaded.trace.name, loaded.settings) == ("caf?", {"kineto": "k.json", "skip": ["a"]})


def test_unknown_keys_are_kept_at_every_level():
    data = to_dict(full_result())
    data["later"] = {"a": [1]}
    data["step"]["later"] = data["ops"][3]["later"] = data["warnings"][0]["later"] = 7
    assert to_dict(from_dict(data)) == data


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data.update(format=2), "newer than format 1.*Upgrade"),
        (lambda data: data.update(format="1"), "format must be"),
        (lambda data: data.pop("format"), "not an etreplay result"),
        (lambda data: data.pop("trace"), "trace is missing"),
        (lambda data: data["ops"][2].pop("name"), r"ops\[2\].name is missing"),
        (lambda data: data["ops"][2].update(node=True), r"ops\[2\].node must be a whole number"),
        (lambda data: data["step"].update(samples_ms=[[1, "2"]]), r"samples_ms\[0\]\[1\] must be a number"),
        (lambda data: data["step"].update(samples_ms=[1.0]), r"samples_ms\[0\] must be a list"),
        (lambda data: data["step"].update(samples_ms=[[-1]]), "must not be negative"),
        (lambda data: data["coverage"].update(ops=1), "coverage.ops must equal"),
    ],
)
def test_damage_is_named(tmp_path, damage, message):
    data = to_dict(full_result())
    damage(data)
    (tmp_path / "r.json").write_text(json.dumps(data))
    with pytest.raises(InputError, match=f"r.json.*{message}"):
        load_result(tmp_path / "r.json")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"", "not JSON"),
        (b'{"format": 1, "trace": {"na', "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b"[]", "not an etreplay result"),
        (b'{"schema": "1.1.1", "nodes": []}', "but an Execution Trace"),
        (b'{"verdict": "unchanged"}', "but a comparison"),
    ],
    ids=range(7),
)
def test_other_files_are_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "r.json").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_result(tmp_path / "r.json")


@settings(derandomize=True, max_examples=250, deadline=None, database=None)
@given(st.data())
def test_any_changed_value_is_refused_or_can_be_shown_and_gated(draws):
    data = container = to_dict(full_result())
    while True:
        key = draws.draw(
            st.sampled_from(list(container if isinstance(container, dict) else range(len(container))))
        )
        if not container[key] or not isinstance(container[key], dict | list):
            break
        container = container[key]
    container[key] = draws.draw(st.sampled_from([None, 0, -1, 1e-300, 1e300, 2**63, "", [], [[]], {}, True]))
    with suppress(InputError):
        result = from_dict(data)
        assert "</html>" in page_html(result_page(result))
        assert all(render(compare(result, full_result())) for render in GATE_FORMATS.values())


@pytest.mark.parametrize(
    "save",
    [
        gzip.compress,
        lzma.compress,
        lambda content: content.decode().encode("utf-16"),
        lambda content: json.dumps(json.loads(content, parse_int=float)).encode(),
    ],
)
def test_a_result_opens_as_users_save_it(save, tmp_path):
    save_result(full_result(), tmp_path / "r.json")
    (tmp_path / "copy").write_bytes(save((tmp_path / "r.json").read_bytes()))
    assert load_result(tmp_path / "copy") == load_result(tmp_path / "r.json")


def test_a_suite_pairs_compressed_results_too(tmp_path):
    for name in ("base/a.json", "new/a.json.gz"):
        (tmp_path / name).parent.mkdir()
        save_result(full_result(), tmp_path / name)
    assert [each.name for each in compare(tmp_path / "base", tmp_path / "new").results] == ["a"]


@pytest.mark.parametrize("key", ["clock", "original_clock", "status"])
def test_an_unknown_clock_or_status_is_refused(key):
    data = to_dict(full_result())
    data["ops"][2][key] = "Other"
    with pytest.raises(InputError, match=rf"ops\[2\]\.{key} must be .*, not 'Other'"):
        from_dict(data)


def test_what_an_earlier_release_stored_as_a_warning_is_a_fact_once_loaded():
    data = json.loads((Path(__file__).parent / "format1" / "mlp.json").read_text())
    sound = from_dict(data)
    data["warnings"] = [
        {"code": code, "message": ""} for code in ("salvaged", "partial_selection", "hidden_work")
    ]
    for result, expected in ((sound, False), (from_dict(data), True)):
        assert {result.trace.salvaged, result.coverage.partial, result.coverage.hidden_work} == {expected}
