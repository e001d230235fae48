"""The copies that autograd takes of a tensor before an in-place op overwrites what backward needs."""

from operator import attrgetter

from etreplay.graph.descent import tensors
from etreplay.graph.model import COMPUTE, Op
from etreplay.operators.resolve import Operators
from etreplay.torch_private.dispatcher import is_pointwise


def with_saved_copies(ops: list[Op]) -> list[Op]:
    """They are recorded inside the op, but without autograd the op would not make them."""
    copies = []
    for op in ops:
        if op.operator.written and op.kind == COMPUTE:
            for child in op.node.children:
                if child.name == "aten::clone":
                    copies.append((op, child))
                elif child.name != "aten::detach":  # A checkpoint's hook saves the other operands so.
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
        copy = Op(node, operators[node.schema], op.context)
        copy.args, copy.results = node.inputs, node.outputs
        before.setdefault(op, []).append(copy)
    return [each for op in ops for each in (*sorted(before.get(op, ()), key=attrgetter("id")), op)]


def _is_pointwise(op: Op) -> bool:
    return op.operator.handle is not None and is_pointwise(op.operator.handle)
