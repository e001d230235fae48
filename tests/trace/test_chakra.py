import json

import pytest
from google.protobuf.json_format import MessageToJson

from etreplay.core.errors import InputError
from etreplay.core.recorded import Kernel
from etreplay.trace.chakra.proto import NodeType, frame, messages
from tests.trace.reading import codes, named, outline, read, read_bytes


def message(id, name, type=NodeType.COMP_NODE, attrs=(), **fields):
    node = messages().Node(id=id, name=name, type=type, **fields)
    for key, value in dict(attrs).items():
        kind = {bool: "bool_val", int: "int64_val", str: "string_val"}[value.__class__]
        node.attr.add(name=key, **{kind: value})
    return node


def as_protobuf(nodes):
    return b"".join(map(frame, [messages().GlobalMetadata(version="1.0.0"), *nodes]))


def as_jsonizer(nodes):
    return "".join(map(MessageToJson, [messages().GlobalMetadata(version="1.0.0"), *nodes])).encode()


def converted(clean):
    for node in json.loads(clean)["nodes"]:
        attrs = {attr["name"]: attr["value"] for attr in node["attrs"]} | {"is_cpu_op": True}
        attrs["strides"] = str(node["inputs"].pop("strides"))
        attrs["output_strides"] = str(node["outputs"].pop("strides"))
        sides = {
            side: {key: str(value) for key, value in node[side].items()} for side in ("inputs", "outputs")
        }
        yield message(node["id"], node["name"], attrs=attrs, ctrl_deps=[node["ctrl_deps"]], **sides)


@pytest.mark.parametrize("save", [as_protobuf, as_jsonizer])
def test_with_arguments_it_reads_like_its_execution_trace(save, clean, clean_path, tmp_path):
    trace = read_bytes(save(converted(clean)), tmp_path)
    assert outline(trace) == outline(read(clean_path))
    assert (trace.warnings, trace.baseline) == ([], None)


@pytest.mark.parametrize("save", [as_protobuf, as_jsonizer])
def test_a_cut_file_keeps_its_whole_nodes(save, clean, tmp_path):
    nodes = list(converted(clean))
    trace = read_bytes(save(nodes[:20])[:-9], tmp_path)
    assert [node.id for node in trace.nodes] == sorted(node.id for node in nodes[:19])
    assert "salvaged" in codes(trace)


def test_parts_merge_and_kernels_become_timings(tmp_path):
    cpu = {"is_cpu_op": True, "op_schema": "aten::mm() -> ()", "rf_id": 4}
    empty = {"inputs": {"values": "[]", "shapes": "[]", "types": "[]"}}
    nodes = [
        message(2, "aten::mm(0)", attrs=cpu, duration_micros=3, **empty),
        message(3, "aten::mm(1)", attrs=cpu, duration_micros=4, **empty),
        message(
            4,
            "gemm",
            attrs=cpu | {"is_cpu_op": False, "stream": 7},
            ctrl_deps=[3],
            duration_micros=9,
            **empty,
        ),
    ]
    (node,) = read_bytes(as_protobuf(nodes), tmp_path).nodes
    assert (node.name, node.timing.host_us, node.timing.device_us) == ("aten::mm", 7, 9)
    assert node.timing.kernels == (Kernel("gemm", 0, 9, 7),)


def as_feeder(nodes):
    rows = [
        {"Id": n.id, "Name": n.name, "NodeType": n.type, "data_deps": list(n.data_deps)}
        | {attr.name: attr.int64_val for attr in n.attr}
        for n in nodes
    ]
    return json.dumps({"workload_graph": rows}).encode()


@pytest.mark.parametrize("save", [as_protobuf, as_jsonizer, as_feeder])
def test_sizes_only_nodes_come_in_an_order_that_can_be_issued(save, tmp_path):
    nodes = [
        message(0, "first", NodeType.COMM_COLL_NODE, {"comm_type": 0, "comm_size": 64}, data_deps=[2]),
        message(1, "second", NodeType.COMM_SEND_NODE, {"comm_dst": 0, "comm_size": 8}, data_deps=[0]),
        message(2, "third"),
    ]
    trace = read_bytes(save(nodes), tmp_path)
    assert [(node.name, node.attrs) for node in trace.nodes] == [
        ("third", {"chakra_type": "compute", "data_deps": []}),
        (
            "first",
            {"chakra_type": "collective", "data_deps": [0], "comm_type": "all_reduce", "comm_size": 64},
        ),
        ("second", {"chakra_type": "send", "data_deps": [1], "comm_dst": 0, "comm_size": 8}),
    ]
    assert (named(trace, "first").inputs, trace.warnings) == ([], [])


def test_a_cycle_of_dependencies_is_cut_and_a_negative_size_refused(tmp_path):
    trace = read_bytes(
        as_protobuf([message(1, "a", data_deps=[2]), message(2, "b", data_deps=[1])]), tmp_path
    )
    assert ([node.attrs["data_deps"] for node in trace.nodes], codes(trace)) == ([[], [1]], {"mended_tree"})
    with pytest.raises(InputError, match="comm_size of node 1"):
        read_bytes(as_protobuf([message(1, "a", NodeType.COMM_COLL_NODE, {"comm_size": -4})]), tmp_path)
