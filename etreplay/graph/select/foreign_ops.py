"""Recorded ops that are no work of the step: those of worker threads, of a DataLoader, and of compiling."""

from bisect import bisect_left
from collections import defaultdict
from operator import attrgetter

from etreplay.graph.select.descent import tensors
from etreplay.operators import traits
from etreplay.trace.model import Node, Trace, is_marker, walk
from etreplay.trace.nesting import has_end_order

COMPILED_CODE = ("Torch-Compiled Region", "## Call CompiledFxGraph")


def worker_ops(trace: Trace, outermost: list[Node]) -> set[int]:
    """The ids of those outermost ops that gloo's threads ran, or those of an op's parallel loop."""
    if len(set(map(attrgetter("thread"), outermost))) < 2:
        return set()
    own_threads = {outermost[0].thread}
    gloo = False
    for node in trace.nodes:
        if node.schema:
            if node.name.startswith(traits.C10D):
                own_threads.add(node.thread)
        elif node.name.startswith("gloo:"):
            gloo = True
        elif not is_marker(node) and not (node.parent and node.parent.schema):
            own_threads.add(node.thread)  # Labels come from Python and autograd, never from a kernel.

    own = [node for node in outermost if node.thread in own_threads]
    others: dict[int, list[Node]] = defaultdict(list)
    for node in outermost:
        if node.thread not in own_threads:
            others[node.thread].append(node)
    is_ordered = has_end_order(trace)
    return {
        node.id
        for nodes in others.values()
        if (gloo and all(node.name in traits.RUN_BY_GLOO or not _does_work(node) for node in nodes))
        or (is_ordered and _runs_parallel_loops(nodes, own))
        for node in nodes
    }


def _runs_parallel_loops(nodes: list[Node], own: list[Node]) -> bool:
    """Whether a thread is a parallel loop's worker: each of its ops ran during another's, on its data."""
    starts = [node.id for node in own]
    shares: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        around = own[bisect_left(starts, node.id) - 1]
        if not (around.id < node.id and node.end_order < around.end_order):
            return False
        shares[around].append(node)
    return all(_is_share_of(around, share) for around, share in shares.items())


def _is_share_of(around: Node, share: list[Node]) -> bool:
    """A worker cuts its part out of the op's arguments, or fills the op's results. Reading is not enough."""
    if not any(map(_does_work, share)):
        return True
    made = _storages([node.outputs for node in walk([around])])
    given = _storages(around.inputs)
    return any(_storages(node.inputs) & (made if _does_work(node) else made | given) for node in share)


def _does_work(node: Node) -> bool:
    returns = node.schema.rpartition("->")[2]
    return not (node.name in traits.ALLOCATES or ("Tensor(a" in returns and "!" not in returns))


def _storages(arguments: list) -> set[int]:
    return {ref.storage for ref in tensors(arguments) if ref.numel}


def loader_work(outermost: list[Node]) -> set[int]:
    """The ids of the outermost ops of the thread in which a DataLoader pins its next batches."""
    if len(set(map(attrgetter("thread"), outermost))) < 2:
        return set()
    threads: dict[int, list[Node]] = defaultdict(list)
    for node in outermost:
        threads[node.thread].append(node)
    on_host = [nodes for nodes in threads.values() if not any(map(_uses_gpu, nodes))]
    if len(on_host) == len(threads):
        return set()
    return {node.id for nodes in on_host if _only_pins(nodes) for node in nodes}


def _uses_gpu(node: Node) -> bool:
    return any(ref.device not in ("cpu", "meta", "") for ref in tensors([*node.inputs, *node.outputs]))


def _only_pins(nodes: list[Node]) -> bool:
    """A trace may end between a batch's arrival and its pinning. Labels mark a thread as the step's own."""
    if any(node.parent and not is_marker(node.parent) for node in nodes):
        return False
    names = {node.name for node in nodes}
    return not names.isdisjoint(traits.PINS_MEMORY) or names <= traits.RECEIVES_BATCH


def compile_time_ops(work: list[Node], labels: list[Node]) -> set[int]:
    """The ids of the ops that torch.compile ran while it compiled. Only a profiler makes it label them.

    Compiling lasts from the first op on fake tensors to the start of the compiled code.
    """
    runs = [label for label in labels if label.name.startswith(COMPILED_CODE)]
    starts = [label.id for label in runs]
    stretches: dict[tuple[int, Node | None], list[Node]] = {}
    for node in filter(_lacks_data, work) if runs else ():
        stretches.setdefault((bisect_left(starts, node.id), node.parent), []).append(node)
    found: set[int] = set()
    for (following, parent), nodes in stretches.items():
        if any(map(_is_under_a_mode, nodes)):
            # Backward is compiled when it is first called, and may have no label of its own to start with.
            is_labelled = following < len(runs) and runs[following].parent is parent
            end = starts[following] if is_labelled else nodes[-1].id
            found.update(node.id for node in work if node.parent is parent and nodes[0].id <= node.id <= end)
    return found


def _lacks_data(node: Node) -> bool:
    """Fake tensors pass for real ones, but are computed as meta tensors, or have symbolic sizes."""
    inner = walk([node]) if _is_under_a_mode(node) else [node]
    refs = (ref for each in inner for ref in tensors([*each.inputs, *each.outputs]))
    return any(ref.device == "meta" or not (ref.device or ref.shape) for ref in refs)


def _is_under_a_mode(node: Node) -> bool:
    """Whether a dispatch mode is active, other than one that a subclass such as DTensor entered."""
    layers = (each.name for each in walk([node]) if each.name in ("PythonDispatchMode", "PythonSubclass"))
    return next(layers, None) == "PythonDispatchMode"
