"""What a program keeps of each op, so that its passes need neither the graph nor the trace."""

from etreplay.graph.descent import tensors
from etreplay.graph.model import KERNEL, WAIT, Op, Value
from etreplay.operators import traits
from etreplay.program.instructions import Expected, OpInfo
from etreplay.recorded import leaves, map_leaves

_DROPOUT_ARGUMENTS = ("dropout_p", "dropout", "train", "training")
_READS_BACK = traits.aten("item _local_scalar_dense is_nonzero equal nonzero")
# Their CUDA kernels bring a status or a size back to the host, although no tag says so.
_SYNCHRONISES = traits.aten(
    """_linalg_check_errors linalg_cholesky cholesky linalg_inv inverse linalg_solve linalg_lu_factor
    linalg_eig linalg_eigh _linalg_eigh linalg_svd _linalg_svd svd linalg_lstsq linalg_pinv linalg_matrix_exp
    histc coalesce _coalesce to_sparse _to_sparse ctc_loss _cudnn_ctc_loss masked_select_backward
    _cudnn_init_dropout_state"""
)
_BLOCKING_COPIES = ("Memcpy DtoH", "Pageable")


def op_info(op: Op) -> OpInfo:
    def expected(value: Value) -> Expected:
        return Expected(value.ref, op.allocates(value), value.buffer.is_saved_state)

    name, parent = op.name, op.node.parent
    info = OpInfo(
        op.id, name, op.operator, map_leaves(op.results, Value, expected), op.context.phase, op.collective
    )
    info.is_wait, info.is_triton, info.site = op.kind == WAIT, op.kind == KERNEL, op.node.site
    info.is_async_copy = name in traits.TRANSFERS and bool(op.call().get("non_blocking"))
    info.is_dropout_mask = (
        name == "aten::bernoulli_" and parent is not None and parent.name == "aten::dropout"
    )
    info.synchronises = _why_it_synchronises(op)
    if op.operator.random:
        call = op.call()
        info.draws_random_numbers = not any(call.get(key, 1) in (0, False) for key in _DROPOUT_ARGUMENTS)
    if op.stream is not None:
        info.stream, info.held_by = op.compute_stream, [each.id for each in op.held_by]
    return info


def _why_it_synchronises(op: Op) -> str | None:
    if op.operator.reads_on_host:
        return "it reads a value back to the host"
    if _shape_depends_on_data(op):
        return "the shape of its result, or of a mask's selection, depends on data"
    copied = op.kernels and any(mark in kernel.name for kernel in op.kernels for mark in _BLOCKING_COPIES)
    if op.name in _SYNCHRONISES or copied or (op.node.children and _reads_back_inside(op)):
        return "it makes the host wait for the GPU"
    return None


def _shape_depends_on_data(op: Op) -> bool:
    if op.name in traits.TAKES_MASKS:
        return any(index.dtype in ("bool", "uint8") for index in leaves([op.call().get("indices")], Value))
    if op.name == "aten::one_hot":
        return op.call().get("num_classes", -1) in (-1, None)
    if op.name == "aten::repeat_interleave":
        call = op.call()
        return type(call.get("repeats")) is Value and call.get("output_size") is None
    return op.operator.dynamic_shape or (op.name == "aten::where" and len(op.args) == 1)


def _reads_back_inside(op: Op) -> bool:
    reads = (inner for inner in op.inner_calls if inner.name in _READS_BACK)
    return any(ref.device != "cpu" for inner in reads for ref in tensors(inner.inputs))
