"""Which ops make the host wait for the GPU."""

from etreplay.graph.descent import tensors
from etreplay.graph.model import Op, Value
from etreplay.operators import traits
from etreplay.recorded import leaves
from etreplay.trace.model import Node

_READS_BACK = traits.aten("item _local_scalar_dense is_nonzero equal nonzero")
# Their CUDA kernels bring a status or a size back to the host, although no tag says so.
_SYNCHRONISES = traits.aten(
    """_linalg_check_errors linalg_cholesky cholesky linalg_inv inverse linalg_solve linalg_lu_factor
    linalg_eig linalg_eigh _linalg_eigh linalg_svd _linalg_svd svd linalg_lstsq linalg_pinv linalg_matrix_exp
    histc coalesce _coalesce to_sparse _to_sparse ctc_loss _cudnn_ctc_loss masked_select_backward
    _cudnn_init_dropout_state"""
)
_BLOCKING_COPIES = ("Memcpy DtoH", "Pageable")


def why_it_may_synchronise(op: Op) -> str | None:
    """If it runs on a GPU, wherever it was recorded. In doubt it may, which only keeps it out of a graph."""
    if op.operator.reads_on_host:
        return "it reads a value back to the host"
    if _shape_depends_on_data(op):
        return "the shape of its result, or of a mask's selection, depends on data"
    copied = op.kernels and any(mark in kernel.name for kernel in op.kernels for mark in _BLOCKING_COPIES)
    if op.name in _SYNCHRONISES or copied or (op.node.children and _reads_back_inside(op)):
        return "it makes the host wait for the GPU"
    return None


def synchronised(op: Op) -> bool:
    """In the original. It asks no profile, so that a trace gives one answer with a profile or without."""
    if op.collective or not op.uses_gpu:
        return False
    if op.operator.reads_on_host or op.name in _SYNCHRONISES or _reads_back_inside(op):
        return True
    if op.name in traits.TRANSFERS:
        crosses = {value.ref.device == "cpu" for value in op.tensors if value.numel} == {True, False}
        return crosses and not op.call().get("non_blocking")
    # One number written under a mask needs no count of the places.
    fills = any(inner.name == "aten::masked_fill_" for inner in op.inner_calls)
    return (_shape_depends_on_data(op) and not fills) or any(map(_is_blocking_copy, op.inner_calls))


def _is_blocking_copy(node: Node) -> bool:
    if node.name != "aten::copy_":
        return False
    crosses = {ref.device == "cpu" for ref in tensors(node.inputs) if ref.numel} == {True, False}
    return crosses and node.inputs[-1] is not True  # The last argument is `non_blocking`.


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
