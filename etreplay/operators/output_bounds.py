"""The range of an op's outputs, whatever its inputs hold: argmax gives valid indices, sigmoid 0 to 1."""

from etreplay.operators.domains import Between
from etreplay.operators.rules import Call
from etreplay.operators.traits import aten
from etreplay.operators.valid_inputs import PROBABILITY, below, pooled_plane, size_at

_INDICES_IN_FIRST_OUTPUT = aten("argmax argmin argsort")
_INDICES_IN_SECOND_OUTPUT = aten("topk sort max min kthvalue median nanmedian mode cummax cummin")
_POOLS = aten(
    """max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d
    fractional_max_pool2d fractional_max_pool3d"""
)
_PROBABILITIES = aten("sigmoid sigmoid_ softmax _softmax _safe_softmax rand rand_like bernoulli bernoulli_")
_BAGS = aten("_embedding_bag _embedding_bag_forward_only")
_CONSTANTS = {
    **dict.fromkeys(aten("zeros zeros_like new_zeros zero_"), 0),
    **dict.fromkeys(aten("ones ones_like new_ones"), 1),
}

HAS_BOUNDS = (
    _INDICES_IN_FIRST_OUTPUT
    | _INDICES_IN_SECOND_OUTPUT
    | _POOLS
    | _PROBABILITIES
    | _BAGS
    | _CONSTANTS.keys()
    | aten("multinomial randint randperm arange clamp clamp_ nonzero linalg_lu_factor_ex _linalg_solve_ex")
)


def output_bounds(call: Call) -> dict[int, Between]:
    """The range of each output of an op in HAS_BOUNDS, by position."""
    name = call.name
    if name in _INDICES_IN_FIRST_OUTPUT:
        return {0: below(size_at(call["self"], call.get("dim")))}
    if name in _INDICES_IN_SECOND_OUTPUT:
        return {1: below(size_at(call["self"], call["dim"]))} if "dim" in call else {}
    if name in _POOLS:
        return {1: pooled_plane(name, call["self"])}
    if name in _PROBABILITIES:
        return {0: PROBABILITY}
    if name in _CONSTANTS:
        return {0: Between(_CONSTANTS[name], _CONSTANTS[name])}
    if name in _BAGS:
        bags, items = call.outputs[0].shape[0], call["indices"].numel
        return {1: below(bags), 2: Between(0, items), 3: below(call["weight"].shape[0])}
    return _particular_bounds(call)


def _particular_bounds(call: Call) -> dict[int, Between]:
    match call.name.removeprefix("aten::"):
        case "multinomial":
            return {0: below(call["self"].shape[-1])}
        case "randint":
            return {0: Between(call.get("low", 0), call["high"] - 1)}
        case "randperm":
            return {0: below(call["n"])}
        case "arange" if call.get("start", 0) <= call["end"]:
            last = call["end"] - 1 if isinstance(call["end"], int) else call["end"]
            return {0: Between(call.get("start", 0), last)}
        case "nonzero":
            return {0: below(max(call["self"].shape, default=1))}
        case "clamp" | "clamp_" if isinstance(call.get("min"), int) and isinstance(call.get("max"), int):
            return {0: Between(min(call["min"], call["max"]), call["max"])}
        case "linalg_lu_factor_ex":
            return {1: Between(1, max(call["A"].shape[-2], 1))}
        case "_linalg_solve_ex":
            return {2: Between(1, max(call["A"].shape[-2], 1))}
    return {}
