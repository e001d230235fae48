"""The public traces, against counts and sums that share no code with the readers."""

import gzip
import json
import re
import tarfile
from collections import defaultdict

import pytest

from etreplay.trace.job import open_job
from tests.trace.reading import codes, read


def contents(path):
    if re.search(r"\.(tar\.gz|tgz)$", path.name):
        with tarfile.open(path) as tar:
            members = [m for m in tar if m.isfile() and "._" not in m.name]
            return [tar.extractfile(m).read() for m in sorted(members, key=lambda m: m.name)]
    return [gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()]


def counts(trace):
    for node in trace.nodes:
        _ = node.inputs, node.outputs
    ops = [node for node in trace.nodes if node.schema]
    return len(trace.nodes), len(ops), sum(node.name.startswith("c10d::") for node in ops)


@pytest.mark.parametrize(
    "pattern",
    [
        *(
            "simple-add/*_et*",
            "linear/*_et*",
            "resnet-1.0.1/*_et*",
            "resnet-1.0.3/*",
            "resnet-1.1.0-rank1of2/*",
        ),
        *(
            "resnet-1.1.1/*",
            "gpt2-large/*",
            "triton/*",
            "dlrm-8-ranks/*_et*",
            "dlrm-linked/*",
            "all-gather-1.0.2/*",
        ),
    ],
)
def test_execution_traces_hold_what_plain_json_holds(pattern, corpus):
    (path,) = corpus.glob(pattern)
    job = open_job(path)
    for rank, content in zip(job.ranks, contents(path), strict=True):
        nodes = [node for node in json.loads(content)["nodes"] if "cat" not in node]
        fields = [node | {attr["name"]: attr["value"] for attr in node.get("attrs", ())} for node in nodes]
        ops = [node["name"] for node in fields if node["op_schema"]]
        trace = job.read(rank)
        assert counts(trace) == (len(nodes), len(ops), sum(name.startswith("c10d::") for name in ops))
        assert trace.warnings == job.warnings == []


def wire_fields(data):
    """Protobuf's wire format, as far as Chakra files use it."""
    position, fields = 0, defaultdict(list)
    while position < len(data):
        tag, position = varint(data, position)
        value, position = varint(data, position)
        if tag & 7 == 2:
            value, position = data[position : position + value], position + value
        fields[tag >> 3].append(value)
    return fields


def varint(data, position):
    value = shift = 0
    while True:
        value |= (data[position] & 0x7F) << shift
        position, shift = position + 1, shift + 7
        if data[position - 1] < 0x80:
            return value, position


def wire_nodes(data):
    position, bodies = 0, []
    while position < len(data):
        size, position = varint(data, position)
        bodies.append(wire_fields(data[position : position + size]))
        position += size
    return bodies[1:]


@pytest.mark.parametrize("pattern", ["1.0.1/feeder*", "1.1.0/feeder*", "1.1.1/*.0.et", "1.1.1/*.1.et"])
def test_converted_chakra_traces_hold_their_host_nodes(pattern, corpus):
    (path,) = corpus.glob(f"chakra-from-{pattern}")
    host = []
    for node in wire_nodes(contents(path)[0]):
        attrs = {attr[1][0]: attr for attr in map(wire_fields, node[10])}
        if attrs[b"is_cpu_op"][27] == [1] and not re.search(rb"\([1-9]\d*\)$", node[2][0]):
            host.append((node[2][0], attrs[b"op_schema"][29][0]))
    ops = [name for name, schema in host if schema]
    assert counts(read(path)) == (len(host), len(ops), sum(name.startswith(b"c10d::") for name in ops))


@pytest.mark.parametrize("name", ["all_gather", "all_reduce", "all_to_all", "reduce_scatter", "ring"])
def test_synthetic_chakra_traces_hold_their_communication(name, corpus):
    folder = corpus / "chakra-synthetic" / name
    job = open_job(folder)
    kinds = {4: "compute", 5: "send", 6: "recv", 7: "collective"}
    for rank, path in zip(job.ranks, sorted(folder.iterdir()), strict=True):
        nodes = job.read(rank).nodes
        assert [node.attrs["chakra_type"] for node in nodes] == [
            kinds[n[3][0]] for n in wire_nodes(path.read_bytes())
        ]
        assert nodes[0].attrs.get("comm_type", "ring") == name


def test_feeder_json_counts_each_collective_once(corpus):
    path = corpus / "chakra-from-1.0.1/json_trace.tar.gz"
    for name, content in zip(["chakra.0.json", "small_chakra.0.json"], contents(path), strict=True):
        rows = [
            row
            for row in json.loads(content)["workload_graph"]
            if not re.search(r"\([1-9]\d*\)$", row["Name"])
        ]
        kinds = [node.attrs["chakra_type"] for node in read(path / "jsonData" / name).nodes]
        assert (len(kinds), kinds.count("collective")) == (
            len(rows),
            sum("ncclKernel" in r["Name"] for r in rows),
        )


def gpu_time(content):
    events = json.loads(content)["traceEvents"]
    return sum(event["dur"] for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"))


def linked_gpu_time(trace):
    outermost = [node for node in trace.nodes if node.timing and not node.parent.timing]
    return sum(node.timing.device_us for node in outermost)


def mean_gpu_time_of_steps(content, first_op, count):
    """Steps that start at every `count`-th call of `first_op`, told from launch times alone."""
    events = json.loads(content)["traceEvents"]
    starts = sorted(event["ts"] for event in events if event["name"] == first_op)[::count]
    launched = {e["args"]["correlation"]: e["ts"] for e in events if e.get("cat") == "cuda_runtime"}
    work = [e for e in events if e.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    inside = [e["dur"] for e in work if starts[1] <= launched[e["args"]["correlation"]] < starts[-1]]
    return sum(inside) / (len(starts) - 2)


@pytest.mark.parametrize(
    ("folder", "profile"),
    [
        ("simple-add", "*_trace*"),
        ("dlrm-8-ranks", "*kineto*"),
        ("linear", "*kineto*"),
        ("resnet-1.0.1", "*kineto*"),
    ],
)
def test_pairs_link_and_their_kernel_time_adds_up(folder, profile, corpus):
    job = open_job(corpus / folder)
    (path,) = (corpus / folder).glob(profile)
    for rank, content in zip(job.ranks, contents(path), strict=True):
        trace = job.read(rank)
        ops = [node for node in trace.nodes if node.schema]
        assert sum(node.timing is not None for node in ops) >= 0.99 * len(ops)
        assert trace.warnings == []
        if trace.baseline.steps == 1:
            # Two ranks' profiles lack the launches of their first kernels.
            launched = sum(kernel.duration_us for each in trace.baseline.launches for kernel in each.kernels)
            assert 0.98 * gpu_time(content) <= linked_gpu_time(trace) == launched <= gpu_time(content)
        else:  # Medians of each kernel against a mean over the steps.
            calls = sum(node.name == ops[0].name for node in ops)
            assert linked_gpu_time(trace) == pytest.approx(
                mean_gpu_time_of_steps(content, ops[0].name, calls), rel=0.05
            )


def test_a_linked_trace_has_the_times_of_its_pair(corpus):
    linked, paired = read(corpus / "dlrm-linked"), read(corpus / "dlrm-8-ranks")
    assert linked_gpu_time(linked) == linked_gpu_time(paired)
    assert [n.name for n in linked.nodes if n.schema] == [n.name for n in paired.nodes if n.schema]


def test_a_similar_profile_is_recognised_as_another_run(corpus, tmp_path):
    (path,) = (corpus / "resnet-1.1.0-rank1of2").iterdir()
    other = corpus / "kineto-only/nccl_data.json.gz"
    for target in path, other:
        (tmp_path / target.name).symlink_to(target)
    unasked, asked = read(tmp_path), read(path, kineto=other)
    assert (unasked.rank, unasked.baseline) == (1, None)
    assert codes(unasked) == codes(asked) == {"kineto_other_run"}
    assert all(node.timing for node in asked.nodes if node.schema)
