"""The copies that autograd takes of a tensor before an in-place op overwrites what backward needs."""

from operator import attrgetter

from etreplay.graph.descent import tensors
from etreplay.graph.model import COMPUTE, Op
from etreplay.operators.resolve import Operators


def with_saved_copies(ops: list[Op]) -> list[Op]:
    """They are recorded inside the op, but without autograd the op would not make them."""
    copies = {}
    for op in ops:
        if op.operator.written and op.kind == COMPUTE:
            for child in op.node.children:
                if child.name != "aten::clone":
                    break
                copies.update(
                    {(ref.id, ref.storage, ref.shape): (op, child) for ref in tensors(child.outputs)}
                )
    if not copies:
        return ops
    operators = Operators()
    before: dict[Op, list[Op]] = {}
    for reader in (op for op in ops if op.context.phase == "backward"):
        for ref in tensors(reader.args):
            key = ref.id, ref.storage, ref.shape
            if key in copies and copies[key][1].id < reader.id:
                op, node = copies.pop(key)
                copy = Op(node, operators[node.schema], op.context)
                copy.args, copy.results = node.inputs, node.outputs
                before.setdefault(op, []).append(copy)
    return [each for op in ops for each in (*sorted(before.get(op, ()), key=attrgetter("id")), op)]
