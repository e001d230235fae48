"""The table of facts about operators that their schemas and tags leave out. No other package names an op.

It needs no torch. What torch does know of an op is in `resolve.Operator`.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

# The starts of names.
ATEN, C10D, FUNCTIONAL, PROFILER = "aten::", "c10d::", "_c10d_functional", "profiler::"
FOREACH = "aten::_foreach_"
COMMUNICATION = (C10D, FUNCTIONAL)
FBGEMM_LOOKUP = "fbgemm::split_embedding_codegen_lookup_"
# No library has these names. They stand for work that a profile shows without an op.
FBGEMM_BACKWARD, FUSED_ADAM = "fbgemm::split_embedding_backward", "apex::multi_tensor_adam"
POINT_TO_POINT = ("c10d::send", "c10d::recv")
IN_EVERY_TORCH = (ATEN, "prims::", C10D, f"{FUNCTIONAL}::", PROFILER, "quantized::")  # With no import.
CALLED_BY_INDUCTOR = ("aten::convolution", "aten::_scaled_dot_product", "mkl", "inductor::")
_TORCHS_NAMESPACES = (
    *("aten", "c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "fsdp", "inductor"),
    *("mkl", "mkldnn", "prims", "profiler", "quantized", "_quantized"),
)

# Parts of names, each of which marks a family in any library.
QUANTISED = "quantized"
ON_LISTS = "_foreach_"
FUSED = "_fused_"
BACKWARD = "backward"
LOOKS_UP_ROWS = "embedding"
NLL_LOSS = "nll_loss"
EFFICIENT_ATTENTION = "efficient_attention"
REDUCE_SCATTER = "reduce_scatter"
SLICES = "::slice"
TO_SPARSE = "to_sparse"
CONVOLVES = "conv"
MAKES_CELL = "make_"
# All but their first result is state for their backward, in a form that is each kernel's own.
SAVES_STATE = re.compile("embedding_bag|attention|rnn|lstm|gru|batch_norm|ctc_loss|log_sigmoid|nll_loss")
# They take pointers to float32 on trust, or choose their precision themselves.
FIXED_PRECISION = re.compile("_fused_|_amp_|mkldnn_|cudnn_|miopen_")
# Their lists may hold one tensor for each of the step's gradients.
TAKES_EVERY_GRADIENT = re.compile("_foreach_|_fused_(adam|sgd|adagrad)")
# Their kernels choose the strides of their results.
CHOOSES_STRIDES = re.compile("conv|attention|rnn|(layer_norm|softmax)_backward")

# Ops that some code treats apart from all others.
ALL_REDUCE = "c10d::allreduce_"
WAIT_TENSOR = "_c10d_functional::wait_tensor"
ADD = "aten::add"
ADD_IN_PLACE = "aten::add_"
BERNOULLI_IN_PLACE = "aten::bernoulli_"
BINCOUNT = "aten::bincount"
CAT = "aten::cat"
CHUNK = "aten::chunk"
AS_STRIDED = "aten::as_strided"
CLONE = "aten::clone"
CONSTANT_PAD_ND = "aten::constant_pad_nd"
CONVOLUTION_BACKWARD = "aten::convolution_backward"
COPY_IN_PLACE = "aten::copy_"
DETACH = "aten::detach"
DROPOUT = "aten::dropout"
EINSUM = "aten::einsum"
EMBEDDING = "aten::embedding"
FLATTEN_DENSE_TENSORS = "aten::flatten_dense_tensors"
INDEX = "aten::index"
IS_PINNED = "aten::is_pinned"
ITEM = "aten::item"
LIFT_FRESH = "aten::lift_fresh"
LOCAL_SCALAR = "aten::_local_scalar_dense"
MAKES_SPARSE = "aten::_sparse_coo_tensor_with_dims_and_tensors"
MASKED_FILL_IN_PLACE = "aten::masked_fill_"
MASKED_SELECT = "aten::masked_select"
NONZERO = "aten::nonzero"
ONE_HOT = "aten::one_hot"
PAD = "aten::pad"
POW = "aten::pow"
RANGE = "aten::range"
RECORD_STREAM = "aten::record_stream"
REPEAT_INTERLEAVE = "aten::repeat_interleave"
RESIZE_IN_PLACE = "aten::resize_"
RESULT_TYPE = "aten::result_type"
SET_IN_PLACE = "aten::set_"
SLICE = "aten::slice"
TO = "aten::to"
TOPK = "aten::topk"
VIEW = "aten::view"
WHERE = "aten::where"


def aten(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


def with_in_place(names: str) -> frozenset[str]:
    return aten(names) | {f"{name}_" for name in aten(names)}


# Composites that choose their kernels by requires_grad, grad mode or a global switch, which a trace lacks.
PATH_VARIES = aten(
    """scaled_dot_product_attention _scaled_dot_product_attention_math matmul linalg_matmul max_pool1d
    embedding_bag lstm gru rnn_tanh rnn_relu lstm_cell gru_cell linalg_svdvals linalg_eigvals linalg_eigvalsh
    ctc_loss rms_norm"""
)

# On a GPU, where alone it is called, it is one kernel.
COMPOSITE_ONLY_AS_FALLBACK = aten("_fused_rms_norm")

# It returns the workspace that its backward needs only in grad mode.
NEEDS_GRAD_MODE = aten("mkldnn_rnn_layer")

# They take CPU tensors, but need a GPU.
PINS_MEMORY = aten("pin_memory _pin_memory is_pinned")

# They can copy between the host and a GPU.
COPIES_INTO_FIRST = aten("copy_ _foreach_copy_")
CASTS = aten("to type_as")  # A second tensor gives only its dtype and device.
COPIES_FIRST = CASTS | aten("_to_copy clone contiguous")
TRANSFERS = COPIES_INTO_FIRST | CASTS | aten("_to_copy")
# `torch.tensor` makes its result with one of these, and then fills it with no op.
HOLDS_NEW_DATA = aten("empty to _to_copy _pin_memory pin_memory")
# Their indices may be masks, whose selection has a size that depends on data.
TAKES_MASKS = aten("index index_put index_put_ _index_put_impl_ _unsafe_index_put")


def _reads_state(ops: str, beside: str, **positions: int) -> dict[str, tuple[str, dict[str, int]]]:
    return dict.fromkeys(aten(ops), (beside, positions))


# Backward ops that take opaque state from their forward op. Its size and type differ between GPUs and library
# releases. Each maps to an ordinary argument that the same forward op returned, which identifies that op, and
# to the position of each state argument among the forward op's results.
READS_SAVED_STATE = {
    **_reads_state("cudnn_batch_norm_backward", "save_mean", reserveSpace=3),
    **_reads_state("batch_norm_backward", "save_mean", reserve=3),
    **_reads_state("_cudnn_rnn_backward miopen_rnn_backward", "output", reserve=3),
    **_reads_state("mkldnn_rnn_layer_backward", "output", workspace=3),
    **_reads_state("_flash_attention_backward", "out", rng_state=2, unused=3, philox_seed=2, philox_offset=3),
    **_reads_state(
        "_efficient_attention_backward _scaled_dot_product_efficient_attention_backward",
        "logsumexp",
        philox_seed=2,
        philox_offset=3,
    ),
    **_reads_state(
        """_scaled_dot_product_flash_attention_backward _scaled_dot_product_cudnn_attention_backward
        _cudnn_attention_backward""",
        "logsumexp",
        philox_seed=6,
        philox_offset=7,
    ),
}

# Their random state must lie on the CPU, except while a CUDA graph is captured: then it must be on the GPU.
TAKES_SEED_FROM_HOST = aten("_efficient_attention_backward _scaled_dot_product_efficient_attention_backward")
SEED_ARGUMENTS = ("philox_seed", "philox_offset")

# They return uninitialised memory.
ALLOCATES = aten("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")

# They launch no kernel, although no tag or schema says so.
ONLY_METADATA = ALLOCATES | aten(
    """_unsafe_view unsafe_split unsafe_split_with_sizes record_stream is_pinned is_same_size is_set_to _nnz
    sparse_dim dense_dim is_coalesced _coalesced_ _efficientzerotensor _assert_tensor_metadata
    _sparse_coo_tensor_with_dims_and_tensors _use_cudnn_ctc_loss _fused_sdp_choice"""
)

FILLS_WITH_CONSTANT = aten(
    "zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full zero_ fill_ scalar_tensor"
)

LEAVES_BLANK = ALLOCATES | aten("resize_ resize_as_")
COMPUTES_NOTHING = LEAVES_BLANK | FILLS_WITH_CONSTANT

# They write a tensor without reading it: all of it, or in OVERWRITES perhaps only a part.
OVERWRITES_WHOLE = aten(
    """copy_ fill_ zero_ normal_ uniform_ bernoulli_ random_ exponential_ geometric_ cauchy_ log_normal_
    _foreach_copy_ _foreach_zero_"""
)
OVERWRITES = OVERWRITES_WHOLE | aten(
    "index_put_ _index_put_impl_ index_copy_ index_fill_ scatter_ masked_fill_ masked_scatter_ put_"
)

# A sound program may give them memory that no op wrote. They only move it, or replace it in their result.
MAY_TAKE_A_BLANK = (
    PINS_MEMORY
    | aten("lift_fresh to _to_copy copy_ record_stream")
    | {name.removesuffix("_") for name in OVERWRITES}
    | aten("cat stack where clone contiguous slice_scatter select_scatter as_strided_scatter")
)
# They use only the shape, dtype and device of their first argument.
IGNORES_FIRST_CONTENTS = aten(
    """empty_like zeros_like ones_like full_like rand_like randn_like randint_like new_empty new_empty_strided
    new_zeros new_ones new_full result_type is_same_size _has_compatible_shallow_copy_type record_stream"""
)

# Each output element is an element of the named arguments, except as COPIES_AND_FILLS says.
COPIES_FROM: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(
        aten(
            """clone contiguous to _to_copy type_as reshape flatten _unsafe_view repeat tile flip roll
            index_select gather index take masked_select pin_memory _pin_memory lift_fresh_copy
            constant_pad_nd pad tril triu"""
        ),
        ("self",),
    ),
    **dict.fromkeys(aten("cat concat concatenate stack hstack vstack"), ("tensors",)),
    **dict.fromkeys(COPIES_INTO_FIRST, ("src",)),
    **dict.fromkeys(with_in_place("masked_fill"), ("self", "value")),
    "aten::where": ("self", "other"),
}

# Their output may also hold these scalar arguments, or zero if the op has no such argument.
COPIES_AND_FILLS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(aten("constant_pad_nd pad tril triu masked_fill masked_fill_"), ("value",)),
    "aten::where": ("self", "other"),
}

# The output is positive if the named arguments are. In-place and _foreach forms are looked up by this name.
KEEPS_SIGN: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("add", "mul", "div", "maximum", "minimum"), ("self", "other")),
    **dict.fromkeys(("addcmul", "lerp", "sum", "mean", "sqrt", "reciprocal", "cumsum", "clamp"), ("self",)),
}

# Their output shape depends on data, but their input rules generate data that gives the recorded shape.
SHAPE_FOLLOWS_FROM_RULE = aten("index masked_select nonzero repeat_interleave _ctc_loss")

# Views.

RESHAPES = aten("view _unsafe_view reshape _reshape_alias unflatten")  # Their integers describe all of it.
REARRANGES = RESHAPES | aten("transpose permute t unsqueeze squeeze flatten contiguous")
TAKES_A_PART = aten("as_strided slice narrow select")
SPLITS_BY_SIZES = aten("split_with_sizes unsafe_split_with_sizes split_with_sizes_copy")
_TRANSPOSES_IN_PLACE = aten("t_ transpose_ swapaxes_ swapdims_")
RESTRIDES_IN_PLACE = _TRANSPOSES_IN_PLACE | aten("as_strided_")
VIEWS_IN_PLACE = _TRANSPOSES_IN_PLACE | aten("squeeze_ unsqueeze_")  # An out-of-place view can stand in.
# They cut a stretch out of one dimension. Each maps to the position of its `dim`, which the start follows.
CUTS = {
    f"aten::{kind}{suffix}": position
    for kind in ("select", "slice", "narrow")
    for suffix, position in (("", 1), ("_copy", 1), ("_backward", 2), ("_scatter", 2))
}
# The position of an argument that is an offset in a storage.
OFFSET_AT = {
    **dict.fromkeys(aten("as_strided as_strided_ as_strided_copy"), 3),
    "aten::as_strided_scatter": 4,
    "aten::set_": 2,
}

# Reading values back to the host.

RETURNS_ITEM = aten("item _local_scalar_dense")
READS_BACK = RETURNS_ITEM | aten("is_nonzero equal nonzero")
# Their CUDA kernels bring a status or a size back, although no tag says so.
SYNCHRONISES = aten(
    """_linalg_check_errors linalg_cholesky cholesky linalg_inv inverse linalg_solve linalg_lu_factor
    linalg_eig linalg_eigh _linalg_eigh linalg_svd _linalg_svd svd linalg_lstsq linalg_pinv linalg_matrix_exp
    histc coalesce _coalesce to_sparse _to_sparse ctc_loss _cudnn_ctc_loss masked_select_backward
    _cudnn_init_dropout_state"""
)

# How much work an op does.

# Whatever work they cause is done by the calls inside them.
NO_KERNEL_OF_ITS_OWN = (ONLY_METADATA | LEAVES_BLANK | RESTRIDES_IN_PLACE | VIEWS_IN_PLACE) | aten(
    """detach_ set_ result_type can_cast _has_compatible_shallow_copy_type _nnpack_available broadcast_tensors
    unsafe_chunk view_as type_as item is_nonzero"""
)
# They read only the chosen parts of this argument, which are as large as their result.
PICKS_FROM = {
    **dict.fromkeys(aten("index _unsafe_index index_select gather take take_along_dim"), "self"),
    **dict.fromkeys(aten("nll_loss nll_loss_nd nll_loss_forward nll_loss2d_forward"), "self"),
    EMBEDDING: "weight",
}
SUMS_ROWS = aten("embedding_bag _embedding_bag _embedding_bag_forward_only")
# They change only as much of `self` as this argument has, as in a write to a key-value cache.
WRITES_A_PART = {
    **dict.fromkeys(aten("index_copy_ index_add_ put_"), "source"),
    **dict.fromkeys(aten("scatter_ scatter_add_ scatter_reduce_"), "index"),
    **dict.fromkeys(aten("index_put_ _index_put_impl_"), "values"),
}

# Families.

ARITHMETIC = with_in_place("add sub mul div floor_divide")
ADDS_IN_PLACE = aten("add_ sub_")
MATRIX_PRODUCTS = aten("mm addmm addmm_ bmm baddbmm baddbmm_ _addmm_activation")
CONVOLUTIONS = aten("conv2d convolution _convolution mkldnn_convolution")
FUSED_OPTIMIZERS = aten("_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_")
PADS = aten("pad constant_pad_nd")
TRIANGLES = with_in_place("triu tril")
SHAPED_BY_SCALARS = aten("arange range")
COUNTS_A_MASK = aten("nonzero masked_select")  # The size of their result is its count.
USUAL_INDEX_READERS = aten(
    "embedding _embedding_bag _embedding_bag_forward_only index index_select gather nll_loss_forward"
)

# Sparse and nested tensors.

SPARSE_PARTS = aten("_indices _values indices values")  # Views, though of no storage in a trace.
KEEPS_SPARSE = aten("clone coalesce _coalesce detach to _to_copy mul div neg sparse_mask")
# Ops on sparse and nested tensors call these, and ops on dense ones never do.
SPARSE_ACCESSORS = aten(
    "crow_indices col_indices ccol_indices row_indices values _nnz _nested_tensor_size to_padded_tensor"
)

# What other threads do beside a step.

# All that gloo's threads do to pack, reduce and unpack their buffers, views and allocations aside.
RUN_BY_GLOO = aten(
    """copy_ cat stack clone zero_ zeros fill_ add add_ div_ split_with_sizes_copy flatten_dense_tensors
    coalesce sparse_coo_tensor _nnz sparse_dim dense_dim is_coalesced resize_"""
)
RECEIVES_BATCH = aten("empty set_")  # From a DataLoader's worker, through shared memory.

# Clues to what a profile leaves out.

# A derivative is linear in its gradient, so in a backward function these take a saved tensor.
NONLINEAR = aten("pow sqrt rsqrt reciprocal exp log sin cos tanh sigmoid abs sgn sign eq ne lt le gt ge")
# What these take is most often added to again at the end of a residual block. RMSNorm begins with `pow`.
NORMALISES = aten("layer_norm group_norm rms_norm pow")
PICKS_TOKEN = aten("argmax multinomial")  # A model's pass is over then.
RESULT_MADE_BY = {REPEAT_INTERLEAVE: "aten::empty", BINCOUNT: "aten::zeros"}  # That call shows its size.
# For ops that take a list of tensors, an inner op that they call on each, other than their own scalar form.
CALLED_ON_EACH = ("aten::linalg_vector_norm", "aten::unsqueeze", RESULT_TYPE)
# The position of a nested list, with a tensor for each rank.
NESTED_LIST_AT = {"c10d::allgather_": 0, "c10d::gather_": 0, "c10d::reduce_scatter_": 1, "c10d::scatter_": 1}
# For strings that have no default. The last is only part of an error message.
LIKELY_STRINGS = {
    **dict.fromkeys(aten("scatter_reduce segment_reduce _segment_reduce_backward"), "sum"),
    "aten::index_reduce": "mean",
    "aten::_linalg_check_errors": "linalg",
}

# Writes that no schema shows.

_UPDATE_RUNNING_STATISTICS = aten(
    """batch_norm native_batch_norm _batch_norm_impl_index cudnn_batch_norm miopen_batch_norm instance_norm
    batch_norm_update_stats batch_norm_gather_stats batch_norm_gather_stats_with_counts"""
)
HAS_HIDDEN_WRITES = _UPDATE_RUNNING_STATISTICS | aten("fused_moving_avg_obs_fake_quant")


_BACKENDS = re.compile(r"^_*((cudnn|miopen|mkldnn|native|fused|foreach|unsafe)_)*|_+$")
_FAMILIES = {
    "attention": re.compile("attention|attn|fmha|(^|_)mha"),
    "convolution": re.compile(r"convolution|conv(_transpose)?\dd"),
    "matrix product": re.compile(r"(^|_)((add|b|badd)?mm|matmul|linear)(_|$)|gemm"),
    "recurrent": re.compile("rnn|lstm|gru"),
    **{f"{kind} norm": re.compile(f"{kind}_?norm") for kind in ("batch", "layer", "group", "rms")},
}


def hidden_writes(name: str, arguments: Mapping[str, Any]) -> tuple[str, ...]:
    """The arguments that an op in HAS_HIDDEN_WRITES changes, although its schema does not say so."""
    if name not in _UPDATE_RUNNING_STATISTICS:
        return ("running_min", "running_max", "scale", "zero_point")
    updates = arguments.get("training", arguments.get("use_input_stats", True))
    return ("running_mean", "running_var") if updates else ()


def base_name(name: str) -> str:
    """What `aten::_foreach_add_`, `aten::add_` and `aten::add` have in common."""
    return name.removeprefix("aten::").removeprefix("_foreach_").removesuffix("_")


@lru_cache(maxsize=4096)
def family(name: str) -> str:
    """One word for the ops that do the same job for other vendors, backends or releases of torch."""
    own = name.rpartition("::")[2].lower()
    return next((word for word, names in _FAMILIES.items() if names.search(own)), _BACKENDS.sub("", own))


def is_custom(operator: str) -> bool:
    return operator.partition("::")[0] not in _TORCHS_NAMESPACES


# The names of parameters that cut a tensor into groups: packed sequences, experts' tokens, or bags.
SEQUENCE_OFFSETS = re.compile(r"cum?_(seq_?lens|seq|query_lens)(?P<side>(_q|_k|_kv)?)(_padded)?_?")
GROUP_STARTS, GROUP_ENDS = "offsets", "offs"
# The endings of the parameters in which flex attention's kernels get each row's blocks to visit.
BLOCK_COUNTS, BLOCK_LISTS = "_NUM_BLKS", "_IDX"
