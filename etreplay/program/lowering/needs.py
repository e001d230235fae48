"""What one op needs its tensor arguments to hold."""

from collections.abc import Iterator, Mapping
from typing import Any

from etreplay.core.dtypes import is_inexact
from etreplay.core.recorded import TensorRef, leaves, may_be_offsets
from etreplay.graph.model import Op, Value
from etreplay.graph.select.descent import tensors
from etreplay.operators import rules, traits
from etreplay.operators.domains import Between, Domain, Groups, Mask, Offsets
from etreplay.operators.plausible_values import preferences
from etreplay.operators.resolve import Operators
from etreplay.operators.rules import Call
from etreplay.operators.valid_inputs import packed_sequences
from etreplay.program.lowering.arguments import UnusableError
from etreplay.trace.model import Node


def needs_of(op: Op, operators: Operators) -> list[tuple[Value, Domain]]:
    if not op.reads or op.operator.view:
        return []
    call = op.call()
    equivalent = op.operator.equivalent
    rule = equivalent.needs if equivalent else rules.input_rule(op.operator.name, op.operator.overload_name)
    try:
        needs = rule(call) if rule else {}
        if rule and needs and not rules.is_built_in(rule) and (unknown := needs.keys() - set(call)):
            raise UnusableError(f"its rule names {min(unknown)!r}, but its arguments are {', '.join(call)}")
        found = list(_paired(call, _with_lengths(needs, op.node), Value))
        if _unsettled(op, found):
            packed = _paired(call, _with_lengths(packed_sequences(call), op.node), Value)
            found += [each for each in packed if each[0] not in dict(found)]
        if (discrete := _unsettled(op, found)) and not op.operator.reads_on_host:
            found += _inherited(op, discrete, operators)
        if traits.TO_SPARSE in op.name:
            found += _recorded_non_zeros(op)
        return found + list(_paired(call, preferences(call), Value))
    except UnusableError:
        raise
    except Exception as error:  # A rule may come from a user, and the arguments from a damaged trace.
        if not op.results and isinstance(error, IndexError | ValueError):
            raise UnusableError("its inputs follow from its results, which were not recorded") from error
        raise UnusableError(f"the rule for its inputs failed on its recorded arguments: {error!r}") from error


def _with_lengths(needs: Mapping[str, Any], node: Node) -> Mapping[str, Any]:
    """Offsets are to cut groups as skewed as the original's."""
    if not (recorded := node.attr("lengths")):
        return needs
    known = (name for name in recorded if isinstance(needs.get(name), Offsets))
    return {**needs, **{name: Groups(**vars(needs[name]) | {"lengths": recorded[name]}) for name in known}}


def _unsettled(op: Op, needs: list[tuple[Value, Domain]]) -> list[Value]:
    """The integers and masks of which nothing is known yet."""
    settled = {value for value, _ in needs}
    return [value for value in op.reads if not is_inexact(value.dtype) and value not in settled]


def _paired(call: Call, needs: Mapping[str, Any], kind: type) -> Iterator[tuple[Any, Domain]]:
    for name, need in needs.items():
        argument = call.get(name)
        if isinstance(need, list | tuple):
            pairs = list(zip(argument or (), need, strict=True))
        else:
            pairs = [(tensor, need) for tensor in leaves([argument], kind)]
        yield from (
            (tensor, domain) for tensor, domain in pairs if type(tensor) is kind and domain is not None
        )


def _recorded_non_zeros(op: Op) -> list[tuple[Value, Domain]]:
    """The result shows no count, but the search for the elements, inside the op, does."""
    source = op.reads[0]
    found = (ref for node in op.inner_calls if node.name == traits.NONZERO for ref in tensors(node.outputs))
    count = next((ref.shape[0] for ref in found if ref.shape), None)
    return [(source, Mask(count))] if count is not None and source.ref.storage else []


def _inherited(op: Op, arguments: list[Value], operators: Operators) -> list[tuple[Value, Domain]]:
    """The needs of the ops that it was seen to call on its own arguments."""
    found: dict[Value, Domain] = {}
    for node in (node for node in op.inner_calls if node.schema):
        if len(found) >= len(arguments):
            break
        operator = operators[node.schema]
        rule = rules.input_rule(operator.name, operator.overload_name)
        pairs: list[tuple[TensorRef, Domain]] = []
        if rule and len(node.inputs) == len(operator.recorded):
            call = Call(operator.name, dict(zip(operator.names, node.inputs, strict=True)), node.outputs)
            pairs = list(_paired(call, _with_lengths(rule(call), node), TensorRef))
        elif operator.name == traits.ITEM and node.outputs and type(node.outputs[0]) is int:
            # It read a size or a position from the tensor, and the rest of the trace builds on that one.
            whole = {value.ref.storage for value in arguments if value.numel == 1}
            recorded = Between(node.outputs[0], node.outputs[0])
            pairs = [(ref, recorded) for ref in tensors(node.inputs) if ref.storage in whole]
        for ref, domain in pairs:
            for value in arguments:
                applies = ref.shape == value.shape or isinstance(domain, Between)
                if applies and ref.storage == value.ref.storage:
                    found.setdefault(value, domain)
    if op.saved and not op.name.startswith(traits.ATEN):
        # Nothing is known of a custom op, except that it accepted what was recorded.
        for value in arguments:
            if value in op.saved and (bounds := op.saved[value].range):
                found.setdefault(value, _like_recorded(op, value, *bounds))
    return list(found.items())


def _like_recorded(op: Op, value: Value, low: int, high: int) -> Domain:
    rows = (other.shape[0] for other in op.reads if other is not value and other.shape)
    if may_be_offsets(value.shape, low, high, rows):
        return Offsets(high, closed=True, even=True)
    return Between(low, high)
