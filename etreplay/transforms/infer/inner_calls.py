"""What the calls inside an op give away of its arguments, and the ops that run as those calls."""

import re
from collections.abc import Iterable
from itertools import islice
from math import prod

from etreplay.core.dtypes import DTYPES, dtype_name
from etreplay.operators import traits
from etreplay.trace.kineto.arguments import NUMBERS, Layout, shown_arguments, shown_tensors
from etreplay.trace.model import PYTHON_LAYERS, Node, inner_ops, walk
from etreplay.transforms.infer.overloads import Recovered

_SEARCHED_CALLS = 200
# A kernel for `char` moves bytes of any dtype.
_TEMPLATE = re.compile(r"(\w*Functor|chunk_cat_cuda_kernel)<(?!char)([\w: ]+)(?:, ([\w: ]+))?")
_TORCH_WRAPPERS = ("fsdp::", "_dtensor::")  # Only a process that has imported FSDP or DTensor knows them.


def dtypes_by_shape(node: Node) -> dict[tuple[int, ...], str | None]:
    """The dtypes of the tensors in an op's lists, from the first argument of each inner call."""
    firsts = [
        each for inner in islice(walk(node.children), _SEARCHED_CALLS) for each in shown_tensors(inner)[:1]
    ]
    return {layout.shape: layout.dtype for layout in reversed(firsts)}


def dtype_by_kernel(node: Node, is_first: bool) -> str | None:
    """That of an op's first list, or of its others, if its kernel on a GPU is a template for them."""
    found = (_TEMPLATE.search(kernel.name) for kernel in (node.timing.kernels if node.timing else ()))
    if not (match := next(filter(None, found), None)):
        return None
    kernel, target, source = match[1], *(dtype_name(each or "") for each in match.groups()[1:])
    takes_source = is_first if kernel.startswith("chunk_cat") else kernel == "CopyFunctor" and not is_first
    dtype = source if takes_source else target
    return dtype if dtype in DTYPES else None


def listed_tensors(node: Node) -> list[Layout]:
    """The first list of tensors of an op that makes an inner call for each of them, or else nothing."""
    if node.name == traits.CAT and node.parent and node.parent.name == traits.FLATTEN_DENSE_TENSORS:
        return _parts_for_cat(node.parent)
    for name in (node.name.replace("_foreach_", ""), *traits.CALLED_ON_EACH):
        found = [each for child in node.children if child.name == name for each in shown_tensors(child)[:1]]
        if found and (name != traits.RESULT_TYPE or traits.ON_LISTS in node.name):
            return found
    return []


def _parts_for_cat(caller: Node) -> list[Layout]:
    """`flatten_dense_tensors` makes a flat view of each tensor, and joins those."""
    views = [each for child in caller.children if child.name == traits.VIEW for each in shown_tensors(child)]
    return [Layout(each.dtype, (prod(each.shape),), (1,)) for each in views]


def true_elements(node: Node) -> int | None:
    """How many elements a mask selected, or an op made whose result's size depends on data."""
    if node.name != traits.NONZERO and (inner := [n for n in node.children if n.name == traits.NONZERO]):
        node = inner[0]
    for call in reversed(list(walk(node.children))):
        is_result = call.name == traits.RESULT_MADE_BY.get(node.name)
        sizes = (
            numbers_at(call, 0)
            if is_result
            else numbers_at(call, 1)
            if call.name == traits.RESIZE_IN_PLACE
            else []
        )
        if len(sizes) == 1:
            return sizes[0]
        if len(sizes) == 2 and node.name == traits.NONZERO:  # On a GPU the result is made transposed.
            return sizes[0] if [len(each.shape) for each in shown_tensors(node)] == sizes[1:] else sizes[1]
    if not (node.parent and node.parent.schema):
        return None
    # The calling op goes on to split the result into columns, which shows its shape.
    siblings = node.parent.children
    later = (layout for each in siblings[siblings.index(node) + 1 :] for layout in shown_tensors(each))
    return next((each.shape[0] for each in later if each.dtype == "int64" and len(each.shape) == 2), None)


def numbers_at(node: Node, position: int) -> list[int]:
    """The argument there if it is a list of sizes, else nothing."""
    shown = shown_arguments(node)[position : position + 1]
    numbers = shown[0].value or [] if shown and shown[0].kind == NUMBERS else []
    return numbers if all(type(number) is int and number >= 0 for number in numbers) else []


class Opening:
    def __init__(self, nodes: list[Node]) -> None:
        self._around_subclass = _ancestors(node for node in nodes if node.name in PYTHON_LAYERS)
        self._around_collective = _ancestors(node for node in nodes if node.name.startswith(traits.C10D))

    def opens(self, node: Node, found: Recovered) -> bool:
        inner = inner_ops(node)
        if not inner or node.name.startswith(traits.C10D):
            return False
        # A tensor subclass, such as DTensor, shows shapes of its own and calls ops on what it wraps.
        if node in self._around_subclass and (found.is_composite or node.children[-1].name in PYTHON_LAYERS):
            return True
        if node in self._around_collective or node.name.startswith(_TORCH_WRAPPERS):
            return True
        if node.name.startswith(traits.FUNCTIONAL):
            return False
        if node.name == traits.PAD and inner[0].name == traits.CONSTANT_PAD_ND:
            return False  # Its mode is the default.
        if found.is_known:
            return found.is_composite and (found.operator is None or bool(found.missing or found.assumed))
        kernels = set(node.timing.kernels) if node.timing else set()
        launching = [*inner, *filter(is_foreign_kernel, walk(node.children))]
        return bool(kernels) and kernels == {
            each for op in launching if op.timing for each in op.timing.kernels
        }


def is_foreign_kernel(node: Node) -> bool:
    """Inductor marks each launch of a Triton kernel with a call of the kernel's name."""
    has_kernels = node.timing is not None and bool(node.timing.kernels)
    is_marked = node.scope == 0 and node.sequence < 0 and not node.children and bool(shown_tensors(node))
    return has_kernels and is_marked and not node.schema


def redispatches(node: Node) -> bool:
    """Autocast casts an op's inputs and calls it again."""
    if not node.children:
        return False
    *casts, last = node.children
    if last.name != node.name or any(each.name != traits.TO for each in casts):
        return False
    return bool(casts) or len(shown_arguments(last)) == len(shown_arguments(node))


def _ancestors(nodes: Iterable[Node]) -> set[Node]:
    found: set[Node] = set()
    for node in nodes:
        while node.parent and node.parent not in found:
            found.add(node := node.parent)
    return found
