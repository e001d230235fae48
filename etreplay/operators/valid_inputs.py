"""Built-in rules for valid inputs.

Only ops that run a kernel need one. A composite is replayed through its children when one of them has a
rule, and any other op inherits the rules of the ops that it calls on its own arguments.
"""

from math import prod
from typing import Any

from etreplay.core.dtypes import is_inexact, is_integral
from etreplay.operators.domains import Between, DropoutState, Groups, Lengths, Mask, Offsets, PositiveDefinite
from etreplay.operators.enums import TORCH_DTYPES
from etreplay.operators.rules import Call, inputs
from etreplay.operators.traits import SEQUENCE_OFFSETS, aten, with_in_place

Needs = dict[str, Any]
PROBABILITY = Between(0.0, 1.0)

# The names of the arguments that go with those, for the queries and for the keys.
_PACKED = {"q": ("q", "query"), "k": ("k", "key", "kv")}
_LONGEST = {"q": ("max_seqlen_q", "max_q", "max_seqlen"), "k": ("max_seqlen_k", "max_seqlen_kv", "max_k")}
_PAGE_TABLES = ("block_table", "page_table")


def below(size: int) -> Between:
    """The valid indices of a dimension of this size."""
    return Between(0, max(size - 1, 0))


def size_at(tensor: Any, dim: int | None) -> int:
    if dim is None:
        return prod(tensor.shape)
    return tensor.shape[dim] if tensor.shape else 1


def _is_mask(tensor: Any) -> bool:
    return tensor.dtype in ("bool", "uint8")


@inputs(*aten("embedding"))
def _embedding(call: Call) -> Needs:
    return {"indices": below(call["weight"].shape[0])}


@inputs(*aten("embedding_renorm_"))
def _embedding_renorm(call: Call) -> Needs:
    return {"indices": below(call["self"].shape[0])}


@inputs(*aten("embedding_dense_backward embedding_sparse_backward"))
def _embedding_backward(call: Call) -> Needs:
    return {"indices": below(call["num_weights"])}


@inputs(*aten("_embedding_bag _embedding_bag_forward_only"))
def _embedding_bag(call: Call) -> Needs:
    offsets = Offsets(call["indices"].numel, closed=call["include_last_offset"])
    return {"indices": below(call["weight"].shape[0]), "offsets": offsets}


@inputs(*(f"quantized::embedding_{form}" for form in ("byte", "4bit", "bag_byte", "bag_4bit")))
def _quantised_embedding(call: Call) -> Needs:
    needs = {"indices": below(call["weight"].shape[0])}
    if call.get("offsets") is None:
        return needs
    return {**needs, "offsets": Offsets(call["indices"].numel, closed=call["include_last_offset"])}


@inputs(
    *aten(
        """_embedding_bag_backward _embedding_bag_dense_backward _embedding_bag_sparse_backward
        _embedding_bag_per_sample_weights_backward"""
    )
)
def _embedding_bag_backward(call: Call) -> Needs:
    rows = call["num_weights"] if "num_weights" in call else call["weight"].shape[0]
    bags, items = call["grad"].shape[0], call["indices"].numel
    closed = "offsets" in call and call["offsets"].numel > bags
    return {
        "indices": below(rows),
        "offsets": Offsets(items, closed),
        "offset2bag": below(bags),
        "bag_size": Between(0, items),
        "maximum_indices": below(rows),
    }


@inputs(
    *with_in_place("scatter scatter_add scatter_reduce index_add index_copy index_fill index_reduce"),
    *aten("gather index_select"),
)
def _along_a_dimension(call: Call) -> Needs:
    return {"index": below(size_at(call["self"], call["dim"]))}


@inputs(*aten("take put put_"))
def _into_the_flattened(call: Call) -> Needs:
    return {"index": below(call["self"].numel)}


@inputs(*aten("index _unsafe_index index_put index_put_ _index_put_impl_ _unsafe_index_put"))
def _advanced_indexing(call: Call) -> Needs:
    """The counts of masks come from the `nonzero` that the op calls on them."""
    needs: list[Between | None] = []
    dim = 0
    for index in call["indices"]:
        is_mask = index is not None and _is_mask(index)
        needs.append(None if index is None or is_mask else below(call["self"].shape[dim]))
        dim += len(index.shape) if is_mask else 1
    return {"indices": needs}


@inputs(*aten("nonzero"))
def _nonzero(call: Call) -> Needs:
    return {"self": Mask(call.outputs[0].shape[0])}


@inputs(*aten("masked_select"))
def _masked_select(call: Call) -> Needs:
    rank = max(len(call["self"].shape), len(call["mask"].shape))
    padded = [(1,) * (rank - len(call[name].shape)) + call[name].shape for name in ("self", "mask")]
    repeats = prod(map(max, zip(*padded, strict=True))) // max(call["mask"].numel, 1)
    return {"mask": Mask(call.outputs[0].numel // max(repeats, 1))}


@inputs(*with_in_place("masked_scatter"))
def _masked_scatter(call: Call) -> Needs:
    if call["source"].numel >= call["self"].numel:
        return {}
    repeats = max(call["self"].numel // max(call["mask"].numel, 1), 1)
    return {"mask": Mask(min(call["source"].numel // repeats, call["mask"].numel))}


@inputs("aten::repeat_interleave.Tensor")
def _repeat_interleave(call: Call) -> Needs:
    return {"repeats": Lengths(call.outputs[0].numel)}


@inputs(*aten("bincount"))
def _bincount(call: Call) -> Needs:
    return {"self": below(call.outputs[0].numel)}


@inputs(*aten("nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward"))
def _class_labels(call: Call) -> Needs:
    shape = call["self"].shape
    return {"target": below(shape[1] if len(shape) > 1 else shape[0])}


@inputs(
    *aten(
        """multi_margin_loss multi_margin_loss_backward multilabel_margin_loss_forward
        multilabel_margin_loss_backward"""
    )
)
def _margin_labels(call: Call) -> Needs:
    return {"target": below(size_at(call["self"], -1)), "is_target": PROBABILITY}


@inputs(*aten("binary_cross_entropy binary_cross_entropy_backward"))
def _binary_cross_entropy(call: Call) -> Needs:
    return {"self": PROBABILITY, "target": PROBABILITY}


@inputs(*aten("_ctc_loss _ctc_loss_backward _cudnn_ctc_loss"))
def _ctc(call: Call) -> Needs:
    steps, batch, classes = call["log_probs"].shape
    targets = call["targets"]
    longest = targets.shape[1] if len(targets.shape) > 1 else targets.numel // batch
    return {
        "targets": Between(min(1, classes - 1), classes - 1),
        "input_lengths": Between(steps, steps),
        "target_lengths": Between(min(1, longest), longest),
    }


def pooled_plane(name: str, tensor: Any) -> Between:
    """The valid indices of max pooling, which count the elements of one 2-D or 3-D plane of the input."""
    return below(prod(tensor.shape[-3 if "3d" in name else -2 :]))


@inputs(
    *aten(
        """max_pool2d_with_indices_backward max_pool3d_with_indices_backward adaptive_max_pool2d_backward
        adaptive_max_pool3d_backward fractional_max_pool2d_backward fractional_max_pool3d_backward"""
    )
)
def _max_pool_backward(call: Call) -> Needs:
    return {"indices": pooled_plane(call.name, call["self"])}


@inputs(*aten("max_unpool2d max_unpool3d"))
def _max_unpool(call: Call) -> Needs:
    return {"indices": below(prod(call["output_size"]))}


@inputs(*aten("fractional_max_pool2d fractional_max_pool3d"))
def _fractional_max_pool(call: Call) -> Needs:
    return {"random_samples": PROBABILITY}


@inputs(*aten("_pack_padded_sequence"))
def _pack_padded_sequence(call: Call) -> Needs:
    data, batch_sizes = call.outputs
    return {"lengths": Lengths(data.shape[0], longest=batch_sizes.numel)}


@inputs(*aten("_pad_packed_sequence"))
def _pad_packed_sequence(call: Call) -> Needs:
    return {"batch_sizes": Lengths(call["data"].shape[0], longest=call.outputs[1].numel)}


@inputs(*aten("_pack_padded_sequence_backward"))
def _pack_padded_sequence_backward(call: Call) -> Needs:
    batch = call["input_size"][0 if call["batch_first"] else 1]
    return {"batch_sizes": Lengths(call["grad"].shape[0], longest=batch)}


@inputs(*aten("segment_reduce _segment_reduce_backward"))
def _segment_reduce(call: Call) -> Needs:
    total = call["data"].shape[call["axis"]]
    return {"lengths": Lengths(total), "offsets": Offsets(total, closed=True)}


@inputs(*aten("_grouped_mm _scaled_grouped_mm"))
def _grouped_mm(call: Call) -> Needs:
    left, right = call["self"].shape, call["mat2"].shape
    total = left[0] if len(right) == 3 else right[1] if len(left) == 3 else left[1]
    # On a GPU, a group must start at a multiple of 16 bytes.
    multiple = 16 // TORCH_DTYPES[call["self"].dtype].itemsize
    return {"offs": Groups(total, closed=True, ends=True, even=True, multiple=multiple, may_end_early=True)}


def packed_sequences(call: Call) -> Needs:
    """For any op that takes the offsets of packed sequences. Libraries agree on their names."""
    needs = {}
    for name, offsets in call.items():
        if (found := SEQUENCE_OFFSETS.fullmatch(name)) and is_integral(getattr(offsets, "dtype", "")):
            side = "k" if "k" in found["side"] else "q"
            longest = next((call[each] for each in _LONGEST[side] if type(call.get(each)) is int), None)
            rows = _packed_rows(call, side, offsets.numel - 1, longest)
            needs[name] = Groups(rows, closed=True, even=True, longest=longest) if rows else None
    return needs


def _packed_rows(call: Call, side: str, sequences: int, longest: int | None) -> int | None:
    if side == "k" and any(call.get(name) is not None for name in _PAGE_TABLES):
        return sequences * (longest or 1)  # The keys lie in a cache, and the offsets give only their counts.
    tensors = [call.get(name) for name in _PACKED[side]] + list(call.values())
    shape = next(
        (each.shape for each in tensors if is_inexact(getattr(each, "dtype", "")) and each.shape), None
    )
    if shape is None:
        return None
    # Some libraries keep a batch dimension of one in front. A single sequence of one row looks the same.
    has_batch = shape[0] == 1 and len(shape) > 2 and (sequences, longest) != (1, 1)
    rows = shape[1] if has_batch else shape[0]
    return min(rows, sequences * longest) if longest else rows  # Rows beyond that are padding.


@inputs(*aten("searchsorted"))
def _searchsorted(call: Call) -> Needs:
    return {"sorter": below(size_at(call["sorted_sequence"], -1))}


@inputs(*aten("_sparse_coo_tensor_with_dims_and_tensors"))
def _sparse_coo(call: Call) -> Needs:
    return {"indices": below(min(call["size"][: call["sparse_dim"]], default=1))}


@inputs(*with_in_place("bernoulli"))
def _bernoulli(call: Call) -> Needs:
    return {"p": PROBABILITY} if "p" in call else {"self": PROBABILITY}


@inputs(*aten("multinomial poisson _standard_gamma _sample_dirichlet"))
def _weights_and_rates(call: Call) -> Needs:
    return {"self": Between(0.0)}


@inputs(*aten("normal"))
def _normal(call: Call) -> Needs:
    return {"std": Between(0.0)}


@inputs(*aten("quantile nanquantile"))
def _quantile(call: Call) -> Needs:
    return {"q": PROBABILITY}


@inputs(*with_in_place("div floor_divide remainder fmod"))
def _integer_division(call: Call) -> Needs:
    divisor = call.get("other")
    return {"other": Between(1)} if is_integral(getattr(divisor, "dtype", "")) else {}


@inputs(*aten("linalg_cholesky_ex cholesky cholesky_inverse"))
def _cholesky(call: Call) -> Needs:
    return {"self": PositiveDefinite()}


@inputs(*aten("linalg_lu_solve lu_unpack linalg_ldl_solve"))
def _pivots(call: Call) -> Needs:
    matrix = next(call[name] for name in ("LU", "LU_data", "LD") if name in call)
    return dict.fromkeys(("pivots", "LU_pivots"), Between(1, max(matrix.shape[-2], 1)))


@inputs(*aten("_assert_async"))
def _assertion(call: Call) -> Needs:
    return {"self": Between(1, 1)}


@inputs(*aten("_linalg_check_errors"))
def _error_codes(call: Call) -> Needs:
    return {"info": Between(0, 0)}


@inputs(*aten("_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_ _amp_update_scale_"))
def _fused_optimizer(call: Call) -> Needs:
    """A non-zero `found_inf` would turn the whole update off."""
    return {"found_inf": Between(0, 0), "state_steps": Between(10, 10)}


@inputs(
    *aten(
        """fake_quantize_per_channel_affine_cachemask _fused_moving_avg_obs_fq_helper quantize_per_channel
        _fake_quantize_per_tensor_affine_cachemask_tensor_qparams"""
    )
)
def _quantization(call: Call) -> Needs:
    scales = dict.fromkeys(("scale", "scales"), Between(0.01, 0.1))
    switches = dict.fromkeys(("observer_on", "fake_quant_on", "fake_quant_enabled"), Between(1, 1))
    return scales | switches | dict.fromkeys(("zero_point", "zero_points"), Between(0, 0))


@inputs(*aten("_cudnn_rnn _cudnn_rnn_backward"))
def _dropout_state(call: Call) -> Needs:
    return {"dropout_state": DropoutState()}
