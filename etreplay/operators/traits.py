"""Facts about operators that their schemas leave out."""

from collections.abc import Mapping
from typing import Any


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

# It returns the workspace that its backward needs only in grad mode.
NEEDS_GRAD_MODE = aten("mkldnn_rnn_layer")

# They take CPU tensors, but need a GPU.
PINS_MEMORY = aten("pin_memory _pin_memory is_pinned")

# They can copy between the host and a GPU.
TRANSFERS = aten("copy_ _foreach_copy_ to _to_copy type_as")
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

# They write a tensor without reading it: all of it, or in OVERWRITES perhaps only a part.
OVERWRITES_WHOLE = aten(
    """copy_ fill_ zero_ normal_ uniform_ bernoulli_ random_ exponential_ geometric_ cauchy_ log_normal_
    _foreach_copy_ _foreach_zero_"""
)
OVERWRITES = OVERWRITES_WHOLE | aten(
    "index_put_ _index_put_impl_ index_copy_ index_fill_ scatter_ masked_fill_ masked_scatter_ put_"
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
    **dict.fromkeys(aten("copy_ _foreach_copy_"), ("src",)),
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

_UPDATE_RUNNING_STATISTICS = aten(
    """batch_norm native_batch_norm _batch_norm_impl_index cudnn_batch_norm miopen_batch_norm instance_norm
    batch_norm_update_stats batch_norm_gather_stats batch_norm_gather_stats_with_counts"""
)
HAS_HIDDEN_WRITES = _UPDATE_RUNNING_STATISTICS | aten("fused_moving_avg_obs_fake_quant")


def hidden_writes(name: str, arguments: Mapping[str, Any]) -> tuple[str, ...]:
    """The arguments that an op in HAS_HIDDEN_WRITES changes, although its schema does not say so."""
    if name not in _UPDATE_RUNNING_STATISTICS:
        return ("running_min", "running_max", "scale", "zero_point")
    updates = arguments.get("training", arguments.get("use_input_stats", True))
    return ("running_mean", "running_var") if updates else ()


def base_name(name: str) -> str:
    """What `aten::_foreach_add_`, `aten::add_` and `aten::add` have in common."""
    return name.removeprefix("aten::").removeprefix("_foreach_").removesuffix("_")
