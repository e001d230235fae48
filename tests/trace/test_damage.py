import gzip
import json
import random
import re

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.profiler import record_function

from etreplay.core.errors import InputError
from etreplay.trace.parsing import source
from tests.observe import observe
from tests.trace.reading import codes, named, outline, read, read_bytes


def resaved(**options):
    return lambda data: json.dumps(json.loads(data), **options).encode()


def flat(data):
    trace = json.loads(data)
    for node in trace["nodes"]:
        node |= {attr["name"]: attr["value"] for attr in node.pop("attrs")}
        node["parent"] = node.pop("ctrl_deps")
        for side in ("input", "output"):
            fields = node[f"{side}s"]
            node[f"{side}s"] = fields.pop("values")
            node |= {f"{side}_{key}": value for key, value in fields.items()}
    return json.dumps(trace).encode()


def with_future_fields(data):
    trace = json.loads(data)
    for node in trace["nodes"]:
        node["frames"] = [{"file": "a.py", "line": 1}, {"file": "b.py", "line": 2}]
    return json.dumps(trace).encode()


SAVED_OTHERWISE = {
    "one line": resaved(separators=(",", ":")),
    "indented": resaved(indent=2),
    "sorted keys": resaved(sort_keys=True, indent="\t"),
    "flat": flat,
    "future fields": with_future_fields,
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "gzip twice": lambda data: gzip.compress(gzip.compress(data)),
    "whole numbers with a point": lambda data: json.dumps(
        json.loads(data, parse_int=float) | {"pid": json.loads(data)["pid"]}
    ).encode(),
    "numbers as doubles": lambda data: data.replace(b"9223372036854775807", b"9223372036854776000"),
}
REPAIRABLE = {
    "utf-16": lambda data: data.decode().encode("utf-16"),
    "utf-32": lambda data: data.decode().encode("utf-32-be"),
    "byte order mark": lambda data: data.decode().encode("utf-8-sig"),
    "no comma between nodes": lambda data: data.replace(b"    },\n", b"    }\n"),
    "one comma missing": lambda data: data.replace(b"    },\n", b"    }\n", 1),
    "two commas": lambda data: data.replace(b"    },\n", b"    },,\n"),
    "trailing comma": lambda data: data.replace(b"    }\n  ]", b"    },\n  ]"),
    "leading comma": lambda data: data.replace(b'"nodes": [', b'"nodes": [,'),
    "comma in a node": lambda data: data.replace(b"}]\n", b"},],\n"),
    "no comma between attrs": lambda data: data.replace(b'},{"name"', b'}{"name"'),
    "bare inf": lambda data: data.replace(b'"-inf"', b"-inf"),
    "bare Infinity": lambda data: resaved()(data).replace(b'"-inf"', b"-Infinity"),
}


@pytest.fixture(params=[1 << 20, 3000], ids=["whole", "in chunks"])
def chunked(request, monkeypatch):
    monkeypatch.setattr(source, "CHUNK_BYTES", request.param)


@pytest.mark.parametrize("form", SAVED_OTHERWISE)
def test_a_trace_saved_another_way_reads_the_same(form, clean, clean_path, tmp_path, chunked):
    trace = read_bytes(SAVED_OTHERWISE[form](clean), tmp_path)
    assert outline(trace) == outline(read(clean_path))
    assert (trace.pid, trace.warnings) == (json.loads(clean)["pid"], [])


@pytest.mark.parametrize("fault", REPAIRABLE)
def test_a_repaired_trace_reads_the_same_and_says_so(fault, clean, clean_path, tmp_path, chunked):
    trace = read_bytes(REPAIRABLE[fault](clean), tmp_path)
    assert outline(trace) == outline(read(clean_path))
    assert codes(trace) == {"repaired"}


@pytest.mark.parametrize(
    "name", ['say "hi"', "back\\slash\\", "two\nlines", '{"a": [1, "b"]}', 'x"},{', "é ü"]
)
def test_a_label_keeps_whatever_characters_it_had(name, tmp_path):
    def step():
        with record_function(name):
            torch.ones(2)

    trace = read(observe(step, tmp_path))
    assert named(trace, "aten::ones").parent.name == name
    assert codes(trace) <= {"repaired"}


def test_an_unescaped_argument_that_holds_json_is_repaired(clean, tmp_path):
    table = '[{"pg_name": "0", "ranks": []}]'
    trace = read_bytes(clean.replace(b'"tanh"', f'"{table}"'.encode()), tmp_path)
    assert named(trace, "aten::gelu").inputs[1] == table
    assert codes(trace) == {"repaired"}


@settings(max_examples=300, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(share=st.floats(0, 1), nudge=st.integers(0, 900), one_line=st.booleans())
def test_a_cut_at_any_byte_keeps_exactly_the_whole_nodes(share, nudge, one_line, clean, tmp_path):
    data = resaved()(clean) if one_line else clean
    closing = data.rindex(b"]")
    cut = min(int(share * len(data)) + nudge, closing)
    ends = [found.end() for found in re.finditer(rb"\}\]\s*\}(?=,\s*\{\s*\"id\"|\s*\])", data)]
    ids = [node["id"] for node in json.loads(data)["nodes"]]
    whole = sorted(id for id, end in zip(ids, ends, strict=True) if end <= cut)
    if len(whole) < 2:  # The first is the thread's marker.
        with pytest.raises(InputError, match=r"trace\.json"):
            read_bytes(data[:cut], tmp_path)
    else:
        trace = read_bytes(data[:cut], tmp_path)
        assert [node.id for node in trace.nodes] == whole
        assert "salvaged" in codes(trace)


def test_a_cut_gzip_file_keeps_its_start(clean, tmp_path):
    packed = gzip.compress(clean)
    trace = read_bytes(packed[: len(packed) * 3 // 4], tmp_path)
    assert 10 < len(trace.nodes) < len(json.loads(clean)["nodes"])
    assert "salvaged" in codes(trace)


def test_a_half_written_node_costs_that_node_alone(clean, clean_path, tmp_path, chunked):
    start = clean.index(b'"aten::gelu"')
    trace = read_bytes(clean[: start + 90] + clean[clean.index(b"\n      {", start) :], tmp_path)
    assert outline(trace) == [row for row in outline(read(clean_path)) if row[1] != "aten::gelu"]
    assert codes(trace) == {"salvaged"}


@pytest.mark.parametrize("lost", [0, 100], ids=["finished", "cut off"])
def test_two_traces_in_one_file_are_both_kept_and_share_no_tensor(lost, clean, clean_path, tmp_path, chunked):
    trace = read_bytes(clean[: len(clean) - lost] + clean, tmp_path)
    ops = [node.name for node in read(clean_path).nodes if node.schema]
    assert [node.name for node in trace.nodes if node.schema] == ops * 2
    assert [node.id for node in trace.nodes] == sorted({node.id for node in trace.nodes})
    first, second = (node.inputs[0] for node in trace.nodes if node.name == "aten::gelu")
    assert first.storage != second.storage
    assert "salvaged" in codes(trace)


def test_an_unknown_schema_is_read_with_a_warning(clean, clean_path, tmp_path):
    trace = read_bytes(re.sub(rb'"1\.1\.1-[^"]*"', b'"2.0.0"', clean, count=1), tmp_path)
    assert outline(trace) == outline(read(clean_path))
    assert codes(trace) == {"unknown_schema"}


def tree_of(parents, folder):
    nodes = [{"id": id, "name": f"op{id}", "ctrl_deps": parent} for id, parent in parents.items()]
    return read_bytes(json.dumps({"schema": "1.0.1", "nodes": nodes}).encode(), folder)


@settings(max_examples=100, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(parents=st.dictionaries(st.integers(1, 12), st.integers(0, 14), min_size=1))
def test_any_parents_give_a_tree_that_holds_every_node_once(parents, tmp_path):
    trace = tree_of(parents, tmp_path)
    reached = list(trace.roots)
    for node in reached:
        reached += node.children
    assert sorted(node.id for node in reached) == sorted(parents)
    assert all(node.parent.id == parents[node.id] for node in reached if node.parent)
    assert "mended_tree" in codes(trace)


def test_a_long_cycle_is_cut_once_at_its_earliest_node(tmp_path):
    trace = tree_of({id: id - 1 for id in range(2, 5001)} | {1: 5000}, tmp_path)
    assert [root.id for root in trace.roots] == [1]
    assert any("cycle" in notice.message and "op1" in notice.message for notice in trace.warnings)


def test_ops_after_an_exception_find_their_thread_again(tmp_path):
    def step():
        with pytest.raises(RuntimeError):
            torch.mm(torch.ones(2, 3), torch.ones(2, 3))
        torch.arange(3)

    trace = read(observe(step, tmp_path))
    assert named(trace, "aten::arange").parent.name.endswith("|thread]")
    assert codes(trace) == {"mended_tree"}


def test_the_observers_own_lines_are_read_without_parsing_their_arguments(clean_path):
    assert b"-0.000000" in named(read(clean_path), "aten::clamp").raw_inputs


@pytest.mark.parametrize("seed", range(20))
def test_writers_that_overwrite_each_other_leave_only_nodes_that_decode(seed, clean, tmp_path):
    rng, mixed = random.Random(seed), bytearray(clean)
    for _ in range(6):
        at, shift = rng.randrange(2000, len(clean) - 6000), rng.randrange(1, 2000)
        mixed[at : at + 2000] = clean[at + shift : at + shift + 2000]
    trace = read_bytes(bytes(mixed), tmp_path)
    untouched = [
        found for found in re.finditer(rb'\{\s+"id": (\d+).*?\n +\}', clean, re.DOTALL) if found[0] in mixed
    ]
    assert {int(found[1]) for found in untouched} <= {row[0] for row in outline(trace)}
    assert "salvaged" in codes(trace)
