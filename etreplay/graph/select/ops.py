"""Choosing the ops that a replay runs, each recorded call exactly once."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from operator import attrgetter

from etreplay.core.collectives import POINT_TO_POINT, Collective
from etreplay.core.errors import InputError
from etreplay.core.options import Options
from etreplay.graph.collectives import read
from etreplay.graph.collectives.waits import SizedReceives
from etreplay.graph.model import COLLECTIVE, COMPUTE, KERNEL, WAIT, Context, Op
from etreplay.graph.select.descent import Descent, tensors
from etreplay.graph.triton.source import Kernels
from etreplay.operators import rules, traits
from etreplay.operators.resolve import Operator, Operators
from etreplay.trace.model import (
    BACKWARD_LABELS,
    LOADING_LABEL,
    MARKER_PREFIX,
    OPTIMIZER_LABEL,
    PARAM_COMMS,
    SCOPE_BACKWARD,
    SCOPE_USER,
    STEP_LABEL,
    Node,
    Trace,
    inner_ops,
    is_kernel,
    walk,
)

_NOT_A_SCOPE = (MARKER_PREFIX, STEP_LABEL, "gloo:", "nccl:")
_PHASE_LABELS = {OPTIMIZER_LABEL: "optimizer", LOADING_LABEL: "data"}
_COMPILER_LABELS = ("(dynamo_timed)", "_compile.compile_inner")
# All their work is in the ops that they call. torch registers them only once FSDP or DTensor is imported.
_TORCH_WRAPPERS = ("fsdp::", "_dtensor::")
_SIZES_ONLY = "the trace gives only its duration, not its operator or arguments"
_COPIED_OUT_OF_SCRATCH = ("reduce_scatter_base", "reduce_scatter_coalesced")


@dataclass
class Outline:
    """The top of a trace's tree."""

    work: list[Node] = field(default_factory=list)  # The outermost nodes that do any, in start order.
    contexts: dict[int, Context] = field(default_factory=dict)  # By the id of the label above them.
    labels: list[Node] = field(default_factory=list)
    compilations: list[Node] = field(default_factory=list)


def outline(trace: Trace) -> Outline:
    found = Outline()
    pending = [(root, Context()) for root in trace.roots]
    while pending:
        node, context = pending.pop()
        if _does_work(node):
            found.work.append(node)
        elif node.name.endswith(_COMPILER_LABELS):
            found.compilations.append(node)
        else:
            found.labels.append(node)
            context = found.contexts[node.id] = _within(node, context)
            for child in node.children:
                if child.schema:
                    found.work.append(child)
                else:
                    pending.append((child, context))
    found.work.sort(key=attrgetter("id"))
    found.labels.sort(key=attrgetter("id"))
    return found


def _does_work(node: Node) -> bool:
    is_special = node.name == PARAM_COMMS or node.attr("chakra_type") or is_kernel(node)
    return bool(node.schema or is_special or _lacks_schema(node))


def _lacks_schema(node: Node) -> bool:
    """An operator call that could pass for a label, and so vanish."""
    return node.name.startswith(traits.ATEN) and node.scope != SCOPE_USER and not node.children


def _within(label: Node, context: Context) -> Context:
    name = label.name
    if label.scope == SCOPE_BACKWARD or name.startswith(BACKWARD_LABELS):
        return context if context.phase == "backward" else Context("backward", context.scope)
    if label.scope != SCOPE_USER or name.startswith(_NOT_A_SCOPE):
        return context
    marks = (phase for prefix, phase in _PHASE_LABELS.items() if name.startswith(prefix))
    phase = next(marks, context.phase)
    return Context(phase, (*context.scope[-15:], name))


def _narrow(globs: tuple[str, ...]) -> tuple[str, ...]:
    """Those that pick some ops out of a composite. One that fits all of torch's need open none."""
    return tuple(glob for glob in globs if not fnmatchcase(traits.ATEN, glob))


class Selector:
    """Turns outermost nodes into ops, whose arguments are still as recorded."""

    def __init__(self, trace: Trace, options: Options, opened: Iterable[int]) -> None:
        self._trace, self._failed = trace, frozenset(opened)
        self._operators = Operators(trace.recording.libraries if trace.recording else None)
        self._descent = Descent(self._operators, options.skip + _narrow(options.hold), self._failed)
        self._kernels = Kernels(trace, options.trust_kernels)
        self._declared = rules.declared_collectives()
        self._scratch: set[tuple[int, int]] = set()
        self.receives = SizedReceives()
        self.ops: list[Op] = []
        self.excluded: dict[int, str] = {}  # Nodes that are no work to replay, and why.
        self.not_run: Counter[Operator] = Counter()

    def select(self, work: list[Node], contexts: dict[int, Context]) -> list[Op]:
        self._descent.survey([node for node in work if node.schema])
        around_collectives = self._open_around_collectives()
        for outermost in work:
            context = contexts.get(outermost.parent.id if outermost.parent else 0) or Context()
            pending = [outermost]
            while pending:
                node = pending.pop()
                if node.attr("starts_graph"):
                    self.excluded[node.id] = "torch ran them to launch a CUDA graph, as it does in a replay"
                    continue
                if problem := node.attr("problem"):
                    self._add_unreplayable(node, context, problem)
                    continue
                if not node.schema:
                    below = self._label(node, context)
                elif node.name.startswith(traits.COMMUNICATION):
                    below = self._communication(node, context)
                else:
                    below = self._compute(node, context, node.id in around_collectives)
                if below:
                    pending += below[::-1]
        self.ops.sort(key=attrgetter("node.id"))
        return self.ops

    def _open_around_collectives(self) -> set[int]:
        around: set[int] = set()
        for node in [
            node
            for node in self._trace.nodes
            if node.name.startswith(traits.C10D) or node.name == PARAM_COMMS
        ]:
            parent = node.parent
            while parent is not None and parent.id not in around:
                around.add(parent.id)
                parent = parent.parent
        return around

    def _compute(self, node: Node, context: Context, holds_collective: bool) -> list[Node] | None:
        """Like its siblings below, this returns the nodes to go on with."""
        operator = self._operators[node.schema]
        if operator.handle is None and operator.name in self._declared:
            self._add_declared(node, operator, context, self._declared[operator.name])
        elif operator.equivalent and operator.equivalent.collective and not holds_collective:
            self._add_declared(node, operator, context, operator.equivalent.collective)
        elif node.name.startswith(traits.PROFILER) or self._only_wraps(node, operator):
            return self._passed_over(node)
        elif (holds_collective and not operator.refused) or self._descent.opens(node, operator):
            if operator.handle is None or (node.id in self._failed and not node.name.startswith(traits.ATEN)):
                self.not_run[operator] += 1
            return node.children
        elif self._scratch and self._is_backend_copy(node):
            self.excluded[node.id] = "gloo ran them to finish a collective"
        else:
            self.ops.append(Op(node, operator, context, COMPUTE, node.inputs, node.outputs))
        return None

    def _only_wraps(self, node: Node, operator: Operator) -> bool:
        """What torch has imported must not decide it, unless a profile has lost the inner dataflow."""
        can_open = operator.handle is None or self._trace.knows.true_dataflow
        return can_open and bool(node.children) and node.name.startswith(_TORCH_WRAPPERS)

    def _label(self, node: Node, context: Context) -> list[Node] | None:
        role = node.attr("chakra_type")
        if role:
            slot = self.receives.visit(node)
            found = None if role == "compute" else read.from_sizes(node, self._trace, slot)
            problem = _SIZES_ONLY if role == "compute" else "the trace names no peer or kind for it"
            self._add_collective(node, context, found, problem)
        elif node.name == PARAM_COMMS:
            record = read.read_record(node)
            if record and record.name == "wait":
                self._add_wait(node, context, [(record.group_name, record.sequence)])
            elif not record or record.name not in ("init", "coalesced", "split"):
                found = record and read.from_record(node, record, self._trace)
                self._add_collective(node, context, found, "it is no collective that etreplay knows")
                return None
            else:
                return self._passed_over(node)
        elif is_kernel(node):
            operator, triton = self._kernels.of(node)
            self.ops.append(Op(node, operator, context, KERNEL, node.inputs, triton=triton))
            return None
        elif _lacks_schema(node):
            self._add_unreplayable(node, context, "the trace does not give its schema")
        return node.children

    def _communication(self, node: Node, context: Context) -> list[Node] | None:
        if node.name.startswith(traits.C10D):
            found = read.from_c10d(node, self._operators[node.schema], self._trace)
            if found is None:
                return self._compute(node, context, False)
            self._add_collective(node, context, found, "")
            if found.form in _COPIED_OUT_OF_SCRATCH:
                clones = (child for child in inner_ops(node) if child.name == traits.CLONE)
                self._scratch |= {(ref.id, ref.storage) for clone in clones for ref in tensors(clone.outputs)}
            # gloo files the caller's later ops under a pending send or receive.
            return node.children if found.kind in POINT_TO_POINT and not found.work else None
        if node.name == traits.WAIT_TENSOR and not any(
            child.name == "PythonSubclass" for child in node.children
        ):
            self._add_wait(node, context, node.inputs)
            return None
        if not node.children and not node.name.endswith("_wrap_tensor_autograd"):
            self._add_unreplayable(node, context, "the trace lacks the c10d call that it made")
            return None
        return self._passed_over(node)

    def _passed_over(self, node: Node) -> list[Node]:
        """For a node whose only work is that of the ops inside it."""
        if not any(each.schema or each.name == PARAM_COMMS for each in walk(node.children)):
            self.excluded[node.id] = "they only keep books, and do no work"
        return node.children

    def _is_backend_copy(self, node: Node) -> bool:
        """gloo reduces into a clone, then copies this rank's chunk out on the thread that waits."""
        used = {(ref.id, ref.storage) for ref in tensors(node.inputs)} & self._scratch
        if used and node.name == traits.CHUNK:
            self._scratch = self._scratch - used | {(ref.id, ref.storage) for ref in tensors(node.outputs)}
            return True
        if used and node.name == traits.COPY_IN_PLACE:
            done = {storage for _, storage in used}
            self._scratch = {key for key in self._scratch if key[1] not in done}
            return True
        return False

    def _add_collective(self, node: Node, context: Context, found: Collective | None, problem: str) -> None:
        if found is None:
            self._add_unreplayable(node, context, problem)
            return
        operator = Operator(node.name, "", (), written=(1,))
        self.ops.append(
            Op(node, operator, context, COLLECTIVE, [found.inputs, found.outputs], collective=found)
        )

    def _add_unreplayable(self, node: Node, context: Context, problem: str) -> None:
        operator = Operator(node.name, "", (), problem=problem)
        self.ops.append(Op(node, operator, context, COMPUTE, node.inputs, node.outputs))

    def _add_declared(
        self, node: Node, operator: Operator, context: Context, declared: rules.DeclaredCollective
    ) -> None:
        try:
            found = read.from_declared(node, operator, declared, self._trace)
        except KeyError as error:
            raise InputError(
                f"{self._trace.path}: {operator.name} is declared as a collective with the argument {error}, "
                f"but its arguments are {', '.join(operator.names)}. Correct the declaration."
            ) from error
        self._add_collective(node, context, found, "")
        if not {ref.storage for ref in found.outputs} <= {ref.storage for ref in tensors(node.inputs)}:
            self.ops[-1].args[1], self.ops[-1].results = [], found.outputs

    def _add_wait(self, node: Node, context: Context, what: list) -> None:
        self.ops.append(Op(node, Operator(node.name, "", ()), context, WAIT, what))
