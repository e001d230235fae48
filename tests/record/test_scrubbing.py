"""A recording holds the work and not the data: one program on other data gives the same files."""

import getpass
import itertools
import json
import math
import re
import socket
from collections import Counter
from itertools import cycle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import etreplay
from etreplay.cli.main import main
from etreplay.core.recorded import TensorRef, leaves, map_leaves, strides_of
from etreplay.recorder import scrubbed_files
from etreplay.recorder.scrubbed_files import scrubbed_source
from etreplay.trace.job import open_job
from etreplay.trace.model import Node
from etreplay.transforms.scrub import scrub
from tests.replaying import assert_whole, recorded, replayed_calls

VOCABULARY, WIDTH = 70_001, 3
# Of one magnitude, which is all that may show. The second has repeats, which must not show either.
SECRETS = [[45_131, 51_977, 49_293, 61_051, 46_467, 57_349], [50_787, 50_787, 59_581, 44_303, 50_787, 63_907]]


def training(ids, sparse=False, compiled=False):
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH, sparse=sparse), nn.Linear(WIDTH, VOCABULARY))
    optimizer, forward = torch.optim.SGD(model.parameters(), 0.1), torch.compile(model) if compiled else model

    def step():
        optimizer.zero_grad()
        functional.cross_entropy(forward(ids), ids.roll(1)).backward()
        optimizer.step()

    return step


def indexing(ids):
    table, counts = torch.ones(VOCABULARY, WIDTH, requires_grad=True), torch.zeros(VOCABULARY)
    frozen = torch.ones(VOCABULARY, 4)
    rows = [frozen[token, :WIDTH] for token in ids.tolist()]

    def step():
        first = ids[0].item()
        picked = [table[token] + table[token : token + 2].sum(0) for token in ids.tolist()]
        written = table * 2
        written[first] += table.narrow(0, first, 1)[0] + table[ids[2]]
        (sum(picked) + sum(rows) + written.t()[:, first]).sum().backward()
        counts[first].add_(1)
        functional.one_hot(ids[:1], VOCABULARY)
        return torch.full((2,), first), ids == first, ids < first, ids + first, torch.arange(first, first + 5)

    return step


def cache(ids):
    keys, position = torch.zeros(2, VOCABULARY, WIDTH), ids[3].item()

    def step():
        keys[:, position : position + 1] = torch.ones(2, 1, WIDTH)
        keys.index_copy_(1, ids[3:4], torch.ones(2, 1, WIDTH))
        return keys[:, position - 4 : position + 1].sum()

    return step


def picking(ids):
    logits, data = torch.ones(len(ids), VOCABULARY, requires_grad=True), torch.ones(VOCABULARY, WIDTH)
    tokens = ids.tolist()
    batch = data[tokens[1] : tokens[1] + 16]
    features, labels = batch[:, :-1], batch[:, -1]

    def step():
        sum(logits[row, token] + logits[row, 2] for row, token in enumerate(tokens)).backward()
        return features.sum(1) - labels

    return step


def values(ids):
    tokens, rows = ids.tolist(), torch.ones(2, VOCABULARY)

    def step():
        (
            functional.pad(ids, (0, 1), value=ids[0].item()),
            rows.triu(ids[1].item()),
            torch.randint(tokens[2], (3,)),
        )
        (
            torch.isin(tokens[3], ids),
            torch.searchsorted(ids, tokens[4]),
            torch.where(ids > tokens[5], tokens[0], 0),
        )
        return ids + tokens[1], ids.clamp(max=tokens[2]), ids % tokens[3]

    return step


def generating(ids):
    import transformers

    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=8, n_layer=1, n_head=2, eos_token_id=None)
    model, text = transformers.GPT2LMHeadModel(config).eval(), ids.tolist()
    options = {"max_new_tokens": 3, "prefix_allowed_tokens_fn": lambda _, so_far: [text[len(so_far)]]}
    return lambda: model.generate(ids[None, :3], attention_mask=torch.ones(1, 3), pad_token_id=0, **options)


PROGRAMS = {
    "training": training,
    "sparse": lambda ids: training(ids, sparse=True),
    "indexing": indexing,
    "picking": picking,
    "values": values,
    "cache": cache,
    "generating": generating,
    "compiled": lambda ids: training(ids, compiled=True),
}


def text_of(folder):
    return "\n".join(path.read_text() for path in folder.rglob("*") if path.is_file())


def calls_of(folder):
    """With their arguments and results, but no addresses, and no range of memory that is yet to be filled."""

    def bare(node, side):
        ranges = {"range": None} if node.name.endswith("_") or node.parent.schema else {}
        return repr(map_leaves(side, TensorRef, lambda ref: ref._replace(id=0, storage=0, **ranges)))

    nodes = open_job(folder).read().nodes
    return [(node.name, bare(node, node.inputs), bare(node, node.outputs)) for node in nodes if node.schema]


def profiled_calls_of(folder):
    events = json.loads((folder / "rank0.kineto.json").read_text())["traceEvents"]
    return Counter((each["name"], *each.get("args", {}).get("Concrete Inputs", ())) for each in events)


def secrets_in(folder, ids):
    """Their multiples are offsets. Clocks, process ids and torch's counters may be any number."""
    counters = r'"(\w*ts|pid|tid|sort_index|\w+ [iI]dx?|id|Sequence number|(rf|seq)_id", [^}]*"value)": ?\d+'
    text = re.sub(rf"{counters}|thread \d+", "", text_of(folder))
    numbers = set(map(int, re.findall(r"(?<![\w.])\d+(?![\w.])", text)))
    return {each for each in ids for factor in range(1, 33) if each * factor in numbers}


@pytest.fixture(scope="module", params=PROGRAMS)
def pair(request, tmp_path_factory):
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    steps = [PROGRAMS[request.param](torch.tensor(ids)) for ids in SECRETS]
    folders = [recorded(step, tmp_path_factory.mktemp(request.param)) for step in steps]
    torch.set_num_threads(before)
    return folders


def test_no_file_has_a_secret_or_a_multiple_of_one(pair, tmp_path):
    for folder, ids in zip(pair, SECRETS, strict=True):
        assert main(["share", str(folder), "-o", str(tmp_path)]) == 0
        assert secrets_in(folder, ids) == secrets_in(tmp_path, ids) == set()


def test_other_data_gives_the_same_calls(pair):
    assert calls_of(pair[0]) == calls_of(pair[1])
    assert profiled_calls_of(pair[0]) == profiled_calls_of(pair[1])


def test_no_file_names_the_machine(pair):
    text = text_of(pair[0])
    assert json.loads((pair[0] / "rank0.recording.json").read_text())["scrubbed"] is True
    assert f'"{socket.gethostname()}"' not in text and f"_{getpass.getuser()}" not in text
    assert [path for path in re.findall(r"(?<![\w.:/])(/\w+)/", text) if Path(path).is_dir()] == []


@pytest.mark.parametrize("name", ["indexing", "picking", "values", "cache", "sparse"])
def test_it_replays_the_kernels_of_a_recording_that_keeps_its_data(name, tmp_path, one_thread):
    step = PROGRAMS[name](torch.tensor(SECRETS[0]))
    with etreplay.record(tmp_path / "kept", warmup=1, iters=1, profiled=1, save_data=True) as recorder:
        while not recorder.done:
            step()
            recorder.step()
    for data in tmp_path.glob("kept/*/*.dat"):
        data.unlink()
    scrubbed = recorded(step, tmp_path / "scrubbed")
    assert secrets_in(tmp_path / "kept", SECRETS[0])
    assert set(map(str, replayed_calls(scrubbed))) == set(map(str, replayed_calls(tmp_path / "kept")))
    assert_whole(etreplay.replay(scrubbed, iters=1, verify=True))


@pytest.mark.parametrize("name", ["indexing", "picking", "values", "cache", "sparse"])
def test_the_calls_that_scrubbing_passes_over_would_not_change(name, tmp_path, monkeypatch, one_thread):
    step = PROGRAMS[name](torch.tensor(SECRETS[0]))
    usual = recorded(step, tmp_path / "usual")
    monkeypatch.setattr(scrubbed_files, "_may_hold_data", lambda name, scalars: True)
    thorough = recorded(step, tmp_path / "thorough")
    assert calls_of(usual) == calls_of(thorough)
    assert profiled_calls_of(usual) == profiled_calls_of(thorough)


def test_offsets_that_follow_from_the_model_stay_exact(tmp_path):
    flat, x = torch.ones(5000), torch.ones(40, 96)
    weights = flat[:1000], flat[1000:1300], flat[1300:4999]

    def step():
        for part in (*weights, *x.split([30, 31, 35], 1), *x.unbind(), x[5:-5], x[-3], x[:, 48:72]):
            part.sum()

    expected = [0, 1000, 1300, 0, 30, 61, *range(0, 40 * 96, 96), 5 * 96, 37 * 96, 48]
    sums = (node for node in open_job(recorded(step, tmp_path)).read().nodes if node.name == "aten::sum")
    outermost = (node for node in sums if not node.parent.schema)
    assert [leaves(node.inputs, TensorRef)[0].offset for node in outermost] == expected


def test_cuts_in_nested_loops_stay_exact(tmp_path):
    x = torch.ones(5, 192)
    starts = [part * 64 + head * 16 for head in range(4) for part in range(3)]

    def step():
        heads = [x[:, start : start + 16] for start in starts]
        return heads, [x[:, start : start + 24] for start in range(0, 120, 12)]

    nodes = open_job(recorded(step, tmp_path)).read().nodes
    cuts = [node.inputs[2] for node in nodes if node.name == "aten::slice" and node.inputs[1] == 1]
    assert cuts == [*starts, *range(0, 120, 12)]


def test_many_picks_from_a_small_alphabet_spell_nothing(tmp_path):
    table, folders = torch.ones(4, 16), []
    for text in ("GATTACACCGTAGGCTTAACGTGCATTGACCAGT", "TCAGGATCTTAGCAGCCATAGTTCGAACTGCAAG"):
        folders.append(recorded(lambda t=text: [table["ACGT".index(each)] for each in t], tmp_path / text))
    assert calls_of(folders[0]) == calls_of(folders[1])
    assert profiled_calls_of(folders[0]) == profiled_calls_of(folders[1])


def test_a_moved_slice_can_still_be_viewed_as_a_wider_dtype(tmp_path):
    data = torch.zeros(1000, dtype=torch.uint8)
    folder = recorded(lambda: (data[33:36].sum(), data[400:440].view(torch.int64).sum()), tmp_path)
    assert_whole(etreplay.replay(folder, iters=1, verify=True))


def test_compiled_code_keeps_no_token_of_this_step_or_an_earlier_one(tmp_path):
    table, tokens = torch.ones(VOCABULARY, WIDTH), cycle(SECRETS[0])
    decode = torch.compile(lambda token: table[token] * 2)
    with etreplay.record(tmp_path, warmup=3, iters=1, profiled=1) as recorder:
        while not recorder.done:
            decode(torch.tensor(next(tokens)).item())
            recorder.step()
    assert secrets_in(tmp_path, SECRETS[0]) == set()


@pytest.mark.parametrize("folder", ["m\u00fcller", "lr=0.1", "o'brien (old)"])
def test_any_folder_is_left_out_of_a_path(tmp_path, folder):
    path = tmp_path / folder / "cache" / "kernel.py"
    source = f"# {path}:12 has a / b\nname = {json.dumps(str(path))}\n"
    assert scrubbed_source(source.encode()) == b'# kernel.py:12 has a / b\nname = "kernel.py"\n'


def test_an_integer_that_is_a_size_stays_exact(tmp_path):
    mask = torch.ones(19, 16, dtype=torch.int64)
    nodes = open_job(recorded(lambda: (mask.sum() == mask.numel(), mask == 405), tmp_path)).read().nodes
    assert [node.inputs[1] for node in nodes if node.name == "aten::eq"] == [304, 256]


def test_rows_that_are_written_stay_apart_and_are_found_again(tmp_path):
    table = torch.zeros(9000, 2)

    def step():
        table[7000:7010].copy_(table[:10])
        for row in (4321, 8765, 4321):
            table[row].add_(1)

    nodes = open_job(folder := recorded(step, tmp_path)).read().nodes
    first, second, third = (node.inputs[0].offset for node in nodes if node.name == "aten::add_")
    assert first == third != second and first != 2 * 4321
    assert_whole(etreplay.replay(folder, iters=1, verify=True))


@pytest.mark.parametrize("recorded_as, mismatches", [("64", 0), ("32", 1), ("128", 1)])
def test_a_rounded_result_is_verified_by_its_magnitude(tmp_path, recorded_as, mismatches):
    trace = recorded(lambda: torch.arange(14).sum().item(), tmp_path) / "rank0.et.json"
    assert '"values": [91]' not in trace.read_text()
    trace.write_text(trace.read_text().replace('"values": [64]', f'"values": [{recorded_as}]'))
    assert len(etreplay.replay(tmp_path, iters=1, verify=True).verification.mismatches) == mismatches


def test_a_flat_buffer_keeps_its_offsets_whatever_had_its_address_before():
    """FSDP gathers weights into a buffer, frees it, and may get the same memory for the gradients."""
    ids = itertools.count(1)

    def view(offset, *shape):
        ref = TensorRef(next(ids), 7, offset, math.prod(shape), 4, "cpu", "float32", shape, None)
        return ref._replace(strides=strides_of(ref))

    def call(name, inputs, outputs):
        node = Node(next(ids), name, schema=f"{name}(Tensor(a) self) -> Tensor(a)")
        node.inputs, node.outputs = inputs, outputs
        return node

    first, second = view(0, 1064), view(0, 1064)
    weights = [view(0, 512), view(512, 32), view(544, 512), view(1056, 8)]
    gradients = [view(0, 32, 16), view(512, 32), view(544, 8, 64), view(1056, 8)]
    placing = [
        call("aten::as_strided", [second, list(each.shape), list(each.strides), each.offset], [each])
        for each in gradients
    ]
    gathering = [call("aten::empty", [], [first]), call("aten::split_with_sizes", [first], [weights])]
    scrub([*gathering, call("aten::empty", [], [second]), *placing])
    assert [node.inputs[3] for node in placing] == [0, 512, 544, 1056]
