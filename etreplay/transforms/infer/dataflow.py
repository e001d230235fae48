"""Going through a profile's calls in order, to give each the tensors that it took and returned."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from etreplay.core.recorded import leaves, map_leaves
from etreplay.operators import traits
from etreplay.operators.resolve import Operator
from etreplay.trace.kineto.arguments import BLANK, Layout, Shown, shown_arguments, shown_tensors
from etreplay.trace.model import (
    ACCUMULATES_GRADIENT,
    EVALUATE_LABEL,
    OPTIMIZER_LABEL,
    PARAM_COMMS,
    SCOPE_BACKWARD,
    SCOPE_USER,
    STEP_LABEL,
    Node,
    Trace,
    inner_ops,
    walk,
)
from etreplay.transforms.infer.arguments import Arguments, LackingError, with_numbers
from etreplay.transforms.infer.backward import (
    BackwardFunction,
    Buckets,
    fills_bucket,
    never_ran,
    recomputed_ops,
    saved_tensors,
    size_saved_state,
)
from etreplay.transforms.infer.inner_calls import Opening, is_foreign_kernel, redispatches
from etreplay.transforms.infer.matching import Matcher, Scope
from etreplay.transforms.infer.offloading import reloads
from etreplay.transforms.infer.optimizer import Updates
from etreplay.transforms.infer.overloads import Overloads, Recovered
from etreplay.transforms.infer.results import FakeResults, Results
from etreplay.transforms.infer.tensors import (
    GPU,
    ON_CPU,
    UNKNOWN,
    UNREAD,
    Devices,
    Inputs,
    Pool,
    Storage,
    Tensor,
    Wanted,
    devices_in_gpu_profile,
)

_MOST_DEPTH = 40  # Of ops within ops.
_LAYER = re.compile("linear|embedding|conv|mm$|matmul|lstm|gru|(layer|batch|group)_norm")
_SHARDS_GRADIENTS = "FSDP::post_backward_reduce"
_TRITON = "it is a kernel, such as Triton's, whose code a profile does not hold; profile the model uncompiled"


@dataclass(eq=False)
class Call:
    """What was inferred of one node."""

    node: Node
    found: Recovered
    arguments: list[Any]
    results: list[Any] = field(default_factory=list)
    inner: list["Call"] = field(default_factory=list)  # Only those that may run in its place.
    copies: list[Any] = field(default_factory=list)  # Of its arguments, made inside it and read later.
    problem: str | None = None  # Why it cannot be made.

    def kernels(self) -> list["Call"]:
        """The innermost calls, without a checkpoint's own."""
        inner = [each for each in self.inner if each.node.name != traits.DETACH]
        return [kernel for each in inner for kernel in each.kernels()] if inner else [self]


@dataclass
class DistinctCalls:
    """What has been worked out of each. Make a new one after importing a library that may register more."""

    overloads: Overloads = field(default_factory=Overloads)
    results: FakeResults = field(default_factory=FakeResults)


class Dataflow:
    """After `run`, each op is in `calls`, in `opened` or in `dropped`, or else inside a kernel."""

    def __init__(self, trace: Trace, known: DistinctCalls) -> None:
        assert trace.baseline is not None
        self._overloads = known.overloads
        self.device = GPU if trace.baseline.launches or not trace.knows.kernels else "cpu"
        self.arguments = Arguments(trace.rank or 0, trace.world_size, trace.nodes)
        self._inputs, self._buckets, self._opening = Inputs(), Buckets(), Opening(trace.nodes)
        self._has_strides = any(each.strides for node in trace.nodes[:1000] for each in shown_tensors(node))
        # Compiled code allocates and reshapes its tensors without ops.
        self._is_compiled = any(map(is_foreign_kernel, trace.nodes))
        self._matcher = Matcher(self._inputs, self._has_strides)
        self._results = Results(known.results, self.device, trace.baseline.blocks, self.arguments.assumed)
        self.calls: dict[Node, Call] = {}
        self.opened: list[Node] = []  # They run as the calls inside them.
        self.dropped: list[Node] = []  # They did no work: they raised first, or only bound a storage.
        self._start_step()

    def _start_step(self) -> None:
        self._top = Scope((Pool(),))
        self._makers: dict[tuple[bool, int], Call] = {}  # By "in backward" and sequence number.
        self._forward: list[Node] = []
        self._recomputed: dict[Node, Node] = {}
        self._stand_ins: dict[Tensor, Tensor] = {}  # What a checkpoint recomputed in place of each tensor.
        self._gradients: dict[Node, Tensor] = {}  # By the node that accumulated each.
        self._shards: dict[Node, list[Tensor]] = defaultdict(list)  # FSDP's, by the label of their reduction.
        self._accumulated: list[Tensor] = []  # Those of the pass before, which the next adds to.
        self._pass_ended = False
        self._inputs.start_again()
        self._matcher.reinterpreted.clear()

    def run(self, nodes: list[Node]) -> None:
        """`nodes` are all of the trace's, or those of some steps in a row."""
        scopes: dict[Node | None, Scope | None] = {}
        for node in nodes:
            if node.parent is not None and node.parent not in scopes and node.parent.id >= nodes[0].id:
                continue
            scope = scopes.get(node.parent) or self._top
            if node.schema and not self._opens(node):
                self._outermost(node, scope)
            elif node.name == PARAM_COMMS:
                self._record(node, scope)
            elif is_foreign_kernel(node):
                self._compiled_kernel(node, scope)
            else:
                inside = self._label(node, scope)
                scopes[node] = None if inside is self._top else inside

    def _opens(self, node: Node) -> bool:
        opens = self._opening.opens(node, self._overloads.of(node))
        self.opened += [node] if opens else []
        return opens

    def _label(self, node: Node, scope: Scope) -> Scope:
        """The scope of the ops under it."""
        if node.name.startswith(STEP_LABEL):
            self._start_step()
            return self._top
        if node.name.startswith(EVALUATE_LABEL):
            return replace(scope, pools=scope.pools[-1:], function=None, in_backward=True)
        if node.scope == SCOPE_BACKWARD:
            return self._backward_function(node, scope)
        if node.name.startswith(OPTIMIZER_LABEL):
            updates = Updates(node, self._gradient_list(), self._inputs.made, self._inputs)
            return replace(scope, pools=(Pool(), *scope.pools), updates=updates)
        if node.sequence >= 0 and node.scope != SCOPE_USER:  # An autograd.Function, or an op that was opened.
            self._makers[scope.in_backward, node.sequence] = Call(node, Recovered(node.name), [])
        return scope

    def _backward_function(self, node: Node, scope: Scope) -> Scope:
        gradients = self._matcher.match(node, None, list(shown_tensors(node)), UNKNOWN, scope)
        if node.name != ACCUMULATES_GRADIENT:
            self._recomputed = recomputed_ops(node, self._forward)
            self._recompute(node, scope)
        maker = self._makers.pop((True, node.sequence), None) or self._makers.pop(
            (False, node.sequence), None
        )
        if node.name == ACCUMULATES_GRADIENT and gradients:
            self._gradients[node] = gradients[0]
        self._pass_ended = True
        saved, touched = self._saved(node, maker) if maker and not reloads(node) else ([], [])
        if node.name == ACCUMULATES_GRADIENT:
            saved = [
                self._sum_so_far(each)
                for op in inner_ops(node)
                if op.name == traits.ADD_IN_PLACE
                for each in shown_tensors(op)[:1]
            ]
        function = BackwardFunction(gradients, saved, Pool(touched))
        return replace(scope, pools=(Pool([*gradients, *saved]), *scope.pools), function=function)

    def _sum_so_far(self, layout: Layout) -> Tensor:
        """The gradient that a parameter already has. Each pass reaches the parameters in the same order."""
        if self._accumulated and self._accumulated[-1].layout == layout:
            return self._accumulated.pop()
        return self._inputs.new(layout, None, is_sparse=layout.strides is None and self._has_strides)

    def _saved(self, function: Node, maker: Call) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors that autograd kept for a backward function, and all that its forward op touched."""
        for op in inner_ops(function):
            size_saved_state(self._overloads.of(op), maker.results)
        inside = [] if maker.found.operator else filter(None, map(self.calls.get, walk(maker.node.children)))
        touched = leaves([[each.arguments, each.results] for each in (maker, *inside)], Tensor)
        names = maker.found.operator.names if maker.found.operator else ()
        saved = saved_tensors(function.name, dict(zip(names, maker.arguments, strict=False)), maker.results)
        saved += leaves(maker.copies, Tensor)
        return list(map(self._stand_in, saved)), list(map(self._stand_in, touched))

    def _stand_in(self, tensor: Tensor) -> Tensor:
        return self._stand_ins.get(tensor, tensor)

    def _recompute(self, function: Node, scope: Scope) -> None:
        """Repeat a checkpoint's ops. Each takes what its original took, or what was recomputed of that."""
        for again, original in self._recomputed.items():
            if original not in self.calls:
                continue
            first = self.calls[original]
            arguments = map_leaves(first.arguments, Tensor, self._stand_in)
            call = self._make(Call(again, first.found, arguments, problem=first.problem), scope, 0)
            pairs = list(zip(first.kernels(), call.kernels(), strict=False))
            for one, other in pairs:
                made = zip(leaves(one.results, Tensor), leaves(other.results, Tensor), strict=False)
                self._stand_ins |= {old: new for old, new in made if old.layout == new.layout}
            if again is next(reversed(self._recomputed)):
                one, other = pairs[-1]
                names = one.found.operator.names if one.found.operator else []
                if never_ran(function, other.node, one.node, names):
                    self._stop(other.node, again)

    def _stop(self, kernel: Node, outermost: Node) -> None:
        self.dropped.append(kernel)
        node = kernel
        while node is not outermost and node.parent:
            node = node.parent
            self.opened += [node] if node.schema else []

    def _outermost(self, node: Node, scope: Scope) -> None:
        if node in self.calls:  # It was recomputed.
            return
        is_forward = not (scope.in_backward or scope.updates)
        if is_forward and self._pass_ended and _starts_model(node):
            self._inputs.start_again()
            self._accumulated = self._gradient_list()
            for pool in scope.pools if self._accumulated else ():
                pool.clear()  # Or a gradient would pass for the weight of its shape.
            self._gradients, self._pass_ended = {}, False
            self._shards.clear()
        call = self._call(node, scope, 0)
        for tensor in leaves(call.results, Tensor) if scope.in_backward else ():
            given = (each.storage for each in leaves(call.arguments, Tensor))
            tensor.storage.is_gradient |= tensor.storage not in given
        self._pass_ended |= node.name in traits.PICKS_TOKEN
        self._buckets.visit(node, call.arguments)
        if is_forward and node.name != traits.DETACH:
            self._forward.append(node)
        if node.parent in self._gradients and node.parent and (made := leaves(call.results, Tensor)):
            self._gradients[node.parent] = made[0]
        if node.name == traits.AS_STRIDED and node.parent and node.parent.name.startswith(_SHARDS_GRADIENTS):
            self._shards[node.parent] += leaves(call.results, Tensor)

    def _gradient_list(self) -> list[Tensor]:
        """In the order of their parameters. Under FSDP the optimizer has only this rank's shards."""
        shards = [tensor for own in reversed(self._shards.values()) for tensor in own]
        return shards or list(self._gradients.values())[::-1]

    def _call(self, node: Node, scope: Scope, depth: int) -> Call:
        found = self._overloads.of(node)
        if _binds_storage(node):
            self.dropped.append(node)
            return Call(node, Recovered(node.name), [])
        if not found.is_known:
            return self._unknown(node, found, scope)
        try:
            gradients = [each.layout for each in self._gradient_list()] if found.missing else []
            layouts = self.arguments.of(node, found, gradients)
        except LackingError as lack:
            call = self._unknown(node, found, scope)
            call.problem = f"{lack}; an Execution Trace has them all"
            return call
        operator = found.operator
        assert operator is not None
        if operator.takes_numbers:
            layouts = with_numbers(operator, layouts, lambda layout: _was_just_made(layout, scope))
        arguments = self._matcher.match(node, operator, layouts, self._devices(node), scope)
        return self._make(Call(node, found, arguments), scope, depth)

    def _unknown(self, node: Node, found: Recovered, scope: Scope) -> Call:
        """The call of an op that cannot run here, and that still uses up its arguments."""
        shown = [each.value for each in shown_arguments(node)]
        call = Call(node, found, self._matcher.match(node, None, shown, self._devices(node), scope))
        return self.calls.setdefault(node, call)

    def _compiled_kernel(self, node: Node, scope: Scope) -> None:
        """Inductor passes a kernel's results last, and no op has allocated them."""
        given, made = shown_tensors(node), list[Tensor]()
        while len(given) > 1 and not (made and self._matcher.knows(given[-1], scope)):
            made.insert(0, Tensor(given[-1].dtype or "float32", *given.pop()[1:], Storage(self.device)))
        arguments = self._matcher.match(node, None, given, self._devices(node), scope)
        self.calls[node] = Call(node, Recovered(node.name), arguments, made, problem=_TRITON)
        for tensor in made:
            tensor.storage.nbytes = tensor.extent_bytes
            scope.add(tensor)
            self._matcher.reinterpreted.add(tensor)

    def _record(self, node: Node, scope: Scope) -> None:
        """NCCL's record of a wait, or of a collective that bypassed the dispatcher."""
        arguments = self._matcher.match(node, None, node.inputs, Devices(*[self.device] * 3), scope)
        results = map_leaves(node.outputs, Layout, lambda layout: self._inputs.new(layout, self.device))
        self.calls[node] = Call(node, Recovered(""), arguments, results)

    def _make(self, call: Call, scope: Scope, depth: int) -> Call:
        """Find the results of a call whose arguments are known."""
        node, operator = call.node, call.found.operator
        self.calls[node] = call
        if operator is None or call.problem:
            return call
        device = self._devices(node).result
        expected = self._results.expected(node, operator, call.arguments, device)
        if depth < _MOST_DEPTH and inner_ops(node) and (operator.composite or redispatches(node)):
            call.results = self._through_inner_calls(call, operator, expected, scope, depth)
        else:
            call.copies = self._copies(call, operator)
            call.results = self._results.made(node, operator, call.arguments, expected or [], device)
            if node.sequence >= 0:
                self._makers[scope.in_backward, node.sequence] = call
        self._publish(call, operator, scope)
        return call

    def _copies(self, call: Call, operator: Operator) -> list[Any]:
        """Autograd clones what an op overwrites, if backward needs it. gloo scatters from a clone."""
        if call.node.name.startswith(traits.C10D):
            clones, source = (
                inner_ops(call.node) if traits.REDUCE_SCATTER in call.node.name else [],
                call.arguments,
            )
        else:
            clones, source = call.node.children[:1] if operator.written else [], call.arguments[:1]
        scope = Scope((Pool(leaves(source, Tensor)),), is_inside_op=True)
        return [self._call(each, scope, _MOST_DEPTH).results for each in clones if each.name == traits.CLONE]

    def _publish(self, call: Call, operator: Operator, scope: Scope) -> None:
        positions = (0,) if call.node.name.startswith(traits.C10D) else operator.written
        written = leaves([call.arguments[at] for at in positions if at < len(call.arguments)], Tensor)
        results = leaves(call.results, Tensor)
        for scratch in leaves(call.copies, Tensor) if call.node.name.startswith(traits.C10D) else ():
            scratch.storage.is_read_only = True
            scope.add(scratch)
        reshaped = {each.identity for each in results if each not in written} if written else ()
        parameters = scope.updates.finish(call.node, written) if scope.updates else ()
        for tensor in (
            written if operator.has_out and self._is_compiled and not fills_bucket(call.node) else ()
        ):
            call.node.attrs["allocates"] = self._inputs.disown(tensor)
            self._matcher.reinterpreted.add(tensor)
        for tensor in (*written, *results):
            if tensor in parameters or (tensor.identity in reshaped and tensor in written):
                for pool in scope.pools:
                    pool.remove(tensor)
            else:
                scope.add(tensor)

    def _through_inner_calls(
        self, call: Call, operator: Operator, expected: list[Any] | None, outer: Scope, depth: int
    ) -> list[Any]:
        """A composite's results are among those of its inner calls, which see only it and each other."""
        node = call.node
        scope = Scope(
            (Pool(leaves(call.arguments, Tensor)),), in_backward=outer.in_backward, is_inside_op=True
        )
        pending = inner_ops(node)[::-1]
        while pending:
            child = pending.pop()
            if self._opens(child):
                pending += inner_ops(child)[::-1]
            else:
                call.inner.append(self._call(child, scope, depth + 1))
        last = next((each.results for each in reversed(call.inner) if leaves(each.results, Tensor)), [])
        if expected is None or redispatches(node) or any(each.is_sparse for each in leaves(last, Tensor)):
            is_whole = redispatches(node) or (operator.live and operator.live.returns == 1)
            return (
                last[: operator.live.returns]
                if is_whole and operator.live and not operator.dynamic_shape
                else last[:0]
            )
        own = self._results.made(node, operator, call.arguments, expected, self._devices(node).result)
        made = [tensor for each in call.inner for tensor in leaves(each.results, Tensor)]
        given = set(leaves(call.arguments, Tensor))
        chosen = {}
        for tensor in reversed(leaves(own, Tensor)):
            alike = [each for each in reversed(made) if each.shape == tensor.shape]
            # Autocast may give another dtype than fake tensors do.
            best = next((each for each in alike if each.dtype == tensor.dtype), None) or next(
                iter(alike), tensor
            )
            chosen[tensor] = tensor if tensor in given and not alike else best
            made = [each for each in made if each is not best]
        return map_leaves(own, Tensor, chosen.__getitem__)

    def _devices(self, node: Node) -> Devices:
        return ON_CPU if self.device == "cpu" else devices_in_gpu_profile(node, self._overloads)


def _was_just_made(layout: Layout, scope: Scope) -> bool:
    tensor = scope.pools[0].find(Wanted(layout, None, 0.0), UNREAD)
    return tensor is not None and not tensor.storage.is_input


def _starts_model(node: Node) -> bool:
    """Whether the op is a layer, and not the logging or clipping that may follow a backward pass."""
    return node.name == traits.EMBEDDING or (node.sequence >= 0 and bool(_LAYER.search(node.name)))


def _binds_storage(node: Node) -> bool:
    """A profile shows nothing of a storage, so the tensor that gets one is taken for an input."""
    return node.name == traits.SET_IN_PLACE and shown_arguments(node)[1:2] == (Shown(BLANK),)
