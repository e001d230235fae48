"""Whether to replay an op whole or through its children.

An op runs whole unless that could run other kernels than the recording did, lose a tensor that a later op
reads, or hide an index from the rules for valid inputs.
"""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from operator import attrgetter

from etreplay.core.recorded import TensorRef, leaves
from etreplay.graph.model import COMPUTE, Op
from etreplay.operators import rules, traits
from etreplay.operators.resolve import Operator, Operators
from etreplay.torch_private.dispatcher import is_pointwise
from etreplay.trace.model import PYTHON_LAYERS, Node, inner_ops, walk


def tensors(tree: list) -> Iterable[TensorRef]:
    return leaves(tree, TensorRef)


class Descent:
    def __init__(self, operators: Operators, skip: tuple[str, ...], forced: Iterable[int]) -> None:
        self._operators = operators
        self._skip = skip
        self._needs_own_call: dict[Operator, bool] = {}
        self.forced = set(forced)  # Node ids.

    def force(self, node: Node | None) -> None:
        while node is not None and node.id not in self.forced:
            self.forced.add(node.id)
            node = node.parent

    def survey(self, outermost: list[Node]) -> None:
        """Find every op that must be opened. `outermost` is in start order."""
        # What composites made but did not return, by storage id and by tensor id.
        hidden_storages: dict[int, tuple[TensorRef, Node]] = {}
        hidden_views: dict[int, tuple[TensorRef, Node]] = {}
        for node in outermost:
            if hidden_storages or hidden_views:
                if node.name != traits.LIFT_FRESH:  # Its argument is new, whatever had that address before.
                    self._find_reads(node.inputs, hidden_storages, hidden_views)
                for ref in tensors(node.outputs):
                    hidden_storages.pop(ref.storage, None)
                    hidden_views.pop(ref.id, None)
            if node.children:
                kernels = self._kernels_of(node)
                if len(kernels) > 1 or (kernels and kernels[0] is not node and len(kernels[0].outputs) > 1):
                    self._hide(node, kernels, hidden_storages, hidden_views)
                elif hidden_storages and kernels:
                    _forget_copies(kernels[0], hidden_storages)

    def _find_reads(self, inputs: list, storages: dict, views: dict) -> None:
        for ref in tensors(inputs):
            hidden = views.get(ref.id)
            if hidden is None or hidden[0].storage != ref.storage:
                hidden = storages.get(ref.storage)
            if hidden and hidden[0].dtype == ref.dtype and (ref.shape or not hidden[0].shape):
                self.force(hidden[1].parent)

    @staticmethod
    def _hide(node: Node, kernels: list[Node], storages: dict, views: dict) -> None:
        known = [*tensors(node.inputs), *tensors(node.outputs)]
        known_ids, known_storages = {ref.id for ref in known}, {ref.storage for ref in known}
        for kernel in kernels:
            _forget_copies(kernel, storages)
            for ref in tensors(kernel.outputs):
                if ref.numel and ref.storage not in known_storages:
                    storages[ref.storage] = ref, kernel
                elif ref.id not in known_ids:
                    views[ref.id] = ref, kernel

    def _kernels_of(self, outer: Node) -> list[Node]:
        """The ops that `outer` comes to once all composites are opened. Forces those that must be."""
        kernels, pending = [], [outer]
        transformed = _is_transformed(outer)
        while pending:
            node = pending.pop()
            if not node.schema:
                pending += node.children[::-1]
                continue
            operator = self._operators[node.schema]
            if node is not outer and self._must_stand_alone(operator):
                self.force(node.parent)
            path_varies = operator.composite and node.name in traits.PATH_VARIES
            if not node.children:
                kernels.append(node)
            elif _only_redispatches(node) or path_varies or (transformed and _takes_wrappers(node)):
                self.force(node)
                pending += node.children[::-1]
            elif operator.composite and not self._has_rule(operator):
                pending += node.children[::-1]
            else:
                kernels.append(node)
        return kernels

    def _has_rule(self, operator: Operator) -> bool:
        return rules.input_rule(operator.name, operator.overload_name) is not None

    def _must_stand_alone(self, operator: Operator) -> bool:
        answer = self._needs_own_call.get(operator)
        if answer is None:
            answer = self._needs_own_call[operator] = (
                operator.dynamic_shape
                or self._has_rule(operator)
                or any(fnmatchcase(operator.name, pattern) for pattern in self._skip)
            )
        return answer

    def opens(self, node: Node, operator: Operator) -> bool:
        if not node.children or operator.refused:
            return False
        if operator.handle is None:
            has_substitute = rules.substitutes_for(operator.name, operator.overload_name, operator.has_out)
            return not (has_substitute or operator.equivalent) and children_compute(
                node, operator, self._operators
            )
        return node.id in self.forced and any(child.schema or child.children for child in node.children)


def _forget_copies(kernel: Node, storages: dict) -> None:
    """Backward reads the copy that autograd took inside an in-place op, not what had its address before."""
    for child in kernel.children:
        if child.name == traits.CLONE:
            for ref in tensors(child.outputs):
                storages.pop(ref.storage, None)


def children_compute(node: Node, operator: Operator, operators: Operators) -> bool:
    """Whether recorded ops account for all that `node` produced, with no unrecorded kernel between."""
    inputs = node.inputs
    blank: set[int] = set()
    computed: set[int] = set()
    for child in inner_ops(node):
        inner = operators[child.schema]
        made = {ref.storage for ref in tensors(child.outputs) if ref.numel}
        if child.name in traits.ALLOCATES:
            blank |= made
            computed -= made
        if child.name in traits.COMPUTES_NOTHING or inner.view:
            continue
        written = _storages_at(child.inputs, inner.written)
        read = {ref.storage for ref in tensors(child.inputs) if ref.numel}
        if (read - written) & blank:
            return False
        computed |= written | (made - read)
        blank -= written | made
    wanted = {ref.storage for ref in tensors(node.outputs) if ref.numel}
    wanted |= _storages_at(inputs, operator.written)
    return bool(wanted) and wanted <= computed


def _storages_at(inputs: list, positions: tuple[int, ...]) -> set[int]:
    return {ref.storage for ref in tensors([inputs[at] for at in positions if at < len(inputs)]) if ref.numel}


def _only_redispatches(node: Node) -> bool:
    """Autocast casts the inputs and calls the op again; a tensor subclass calls it on what it wraps."""
    last = node.children[-1]
    if not last.schema:
        return last.name in PYTHON_LAYERS
    if last.name != node.name or any(child.name != traits.TO for child in node.children[:-1]):
        return False
    if last.schema == node.schema:
        return True
    # Autocast may also pick the overload that takes a dtype.
    return "dtype" in last.schema and "dtype" not in node.schema and _widens(node)


def _is_transformed(node: Node) -> bool:
    """Under vmap and the other torch.func transforms, ops call themselves on tensors that have no storage."""
    calls = (each for each in walk([node]) if each.schema and each.children)
    again = (each.children[0] for each in calls if each.children[0].schema == each.schema)
    return _takes_wrappers(node) and any(each.outputs for each in again)


def _takes_wrappers(node: Node) -> bool:
    return any(not ref.storage for ref in tensors([*node.inputs, *node.outputs]))


def _widens(node: Node) -> bool:
    dtypes = [ref.dtype for ref in tensors([*node.inputs[:1], *node.outputs[:1]])]
    return dtypes in (["float16", "float32"], ["bfloat16", "float32"])


def with_saved_copies(ops: list[Op]) -> list[Op]:
    """Add the copies that autograd took before an in-place op overwrote what backward needs.

    They are recorded inside the op, but without autograd the op would not make them.
    """
    copies = []
    for op in ops:
        if op.operator.written and op.kind == COMPUTE:
            for child in op.node.children:
                if child.name == traits.CLONE:
                    copies.append((op, child))
                elif child.name != traits.DETACH:  # A checkpoint's hook saves the other operands so.
                    break
    if not copies:
        return ops
    operators = Operators()
    # Under a checkpoint autograd drops the copy unread. A pointwise kernel never makes one for itself.
    saved = {node: op for op, node in copies if op.node.sequence >= 0 and _is_pointwise(op)}
    by_result = {
        (ref.id, ref.storage, ref.shape): (op, node) for op, node in copies for ref in tensors(node.outputs)
    }
    for reader in (op for op in ops if op.context.phase == "backward"):
        for ref in tensors(reader.args):
            op, node = by_result.get((ref.id, ref.storage, ref.shape), (reader, reader.node))
            if node.id < reader.id:
                saved[node] = op
    before: dict[Op, list[Op]] = {}
    for node, op in saved.items():
        copy = Op(node, operators[node.schema], op.context, COMPUTE, node.inputs, node.outputs)
        before.setdefault(op, []).append(copy)
    return [each for op in ops for each in (*sorted(before.get(op, ()), key=attrgetter("id")), op)]


def _is_pointwise(op: Op) -> bool:
    return op.operator.handle is not None and is_pointwise(op.operator.handle)
