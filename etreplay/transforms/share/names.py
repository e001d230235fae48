"""The text that a shared copy may hold. All other text gets a numbered stand-in."""

import re
from string import ascii_letters

import torch

from etreplay.core.dtypes import DTYPES
from etreplay.core.recorded import CALL_LABEL, COMMUNICATION, Group, call_label
from etreplay.graph.collectives.read import RECORD_NAMES
from etreplay.operators import traits
from etreplay.operators.traits import is_custom
from etreplay.torch_private import dispatcher
from etreplay.trace.model import (
    ACCUMULATES_GRADIENT,
    EVALUATE_LABEL,
    GROUP_TABLE,
    PARAM_COMMS,
    PYTHON_LAYERS,
    Node,
    is_kernel,
)


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_DEVICE = re.compile(r"((cpu|cuda|meta|xpu|hpu|mps|mtia|npu|xla)(:\d{1,3})?)?")
_BACKEND = re.compile(r"gloo|nccl|mpi|ucc|xccl")
# The strings by which torch's own operators choose what to do.
_CHOICES = _words(
    "none tanh trunc floor sum mean prod amax amin add multiply max min constant reflect replicate circular "
    "same valid forward backward ortho L U l u fro nuc reduced complete r gels gelsy gelsd gelss gesvd "
    "gesvdj gesvda left right ij xy linear lower higher midpoint nearest avg product band bor bxor "
    "premul_sum relu gelu swish sigmoid hardtanh hardswish hardsigmoid leaky_relu mul sub div default_pg "
    "undefined"
)
_EQUATION = re.compile(r"[A-Za-z.,\s]*(->[A-Za-z.\s]*)?")
_COLLECTIVES = {name.replace("_", "") for name in (*RECORD_NAMES, "wait", "init", "coalesced", "split")}
_TORCHS_LABELS = {
    *PYTHON_LAYERS,
    PARAM_COMMS,
    GROUP_TABLE,
    ACCUMULATES_GRADIENT,
    *(f"torch::autograd::{name}" for name in ("CopySlices", "CopyBackwards", "GraphRoot")),
    *(f"{name}Function{suffix}" for name in ("Compiled", "Checkpoint") for suffix in ("", "Backward")),
    "DistributedDataParallel.forward",
    "torch::distributed::reducer::mul_out",
    "torch.distributed.ddp.reducer::copy_bucket_to_grad",
    "_compile.compile_inner",
    "detach",
}
_NUMBERED = re.compile(
    r"ProfilerStep#\d{1,18}|\[pytorch\|profiler\|execution_(trace|graph)\|(process|thread)\]"
)
_OPTIMIZER = re.compile(r"Optimizer\.(step|zero_grad)#(.*?)(\.\1)?", re.DOTALL)
# The replay goes by how these labels start. The rest of one can be a class's name or a hash of the model.
_PREFIXES = (
    "enumerate(DataLoader)",
    "Torch-Compiled Region",
    "## Call CompiledFxGraph",
    "torch.distributed.ddp.reducer::",
    "gloo:",
    "nccl:",
)
_TIMED_BY_DYNAMO = "(dynamo_timed)"
_FUSED_KERNEL = re.compile(r"triton_(poi|red|per|tem|for|spl)_(fused_)?")
_LIBRARYS_KERNEL = re.compile(r"nccl(Dev)?Kernel|Mem(cpy|set) ")


class Names:
    """One serves all ranks of a job, so that a name has the same stand-in in each."""

    def __init__(self) -> None:
        self._numbers: dict[str, dict[str, int]] = {}

    def stand_in(self, kind: str, text: str) -> str:
        numbers = self._numbers.setdefault(kind, {})
        return f"{kind}_{numbers.setdefault(text, len(numbers) + 1)}"

    def of_node(self, node: Node) -> str:
        if is_operator(node):
            return node.name
        return self.fused_kernel(node.name) if is_kernel(node) else self.label(node.name)

    def label(self, name: str) -> str:
        if name in _TORCHS_LABELS or _NUMBERED.fullmatch(name) or _is_torchs(name):
            return name
        head, separator, function = name.partition(": ")
        if head == EVALUATE_LABEL:
            return head + separator + (function and self.label(function))
        if found := _OPTIMIZER.fullmatch(name):
            kind = found[2] if found[2] in torch.optim.__all__ else self.stand_in("optimizer", found[2])
            return f"Optimizer.{found[1]}#{kind}.{found[1]}"
        if CALL_LABEL.fullmatch(name):
            model, _, number = name.partition(".forward#")
            return call_label(self.stand_in("model", model), int(number[:9]))
        if prefix := next((each for each in _PREFIXES if name.startswith(each)), None):
            return name if _is_collective(name.removeprefix(prefix)) else prefix
        return (
            f"compile {_TIMED_BY_DYNAMO}" if name.endswith(_TIMED_BY_DYNAMO) else self.stand_in("label", name)
        )

    def fused_kernel(self, name: str) -> str:
        """Inductor's names list the ops that were fused. One written by hand has its author's name for it."""
        found = _FUSED_KERNEL.match(name)
        return (found[0] if found else "triton_") + self.stand_in("kernel", name)

    def loose_kernel(self, name: str) -> str:
        """A stand-in for the name of a kernel that no operator launched, which no replay compares."""
        if _LIBRARYS_KERNEL.match(name):
            return name
        if found := COMMUNICATION.search(name):
            return f"{found[0]}_{self.stand_in('kernel', name)}"
        return self.fused_kernel(name) if name.startswith("triton_") else self.stand_in("kernel", name)

    def argument(self, text: str, op: str) -> str:
        if op == PARAM_COMMS or "c10d" in op.partition("::")[0] or op.startswith("_dtensor::"):
            return text if _is_collective(text) else self.group_name(text)
        if op == traits.EINSUM and _EQUATION.fullmatch(text):
            return _with_neutral_letters(text)
        return text if text in _CHOICES or _DEVICE.fullmatch(text) else self.stand_in("text", text)

    def group_name(self, name: str) -> str:
        """torch numbers its groups, or hashes their ranks."""
        is_plain = name in _CHOICES or re.fullmatch("[0-9]{0,4}", name)
        return name if is_plain else self.stand_in("text", name)

    def group(self, group: Group) -> Group:
        description = group.description if group.description in _CHOICES else ""
        backends = ",".join(dict.fromkeys(_BACKEND.findall(group.backend)))
        return Group(self.group_name(group.name), description, group.ranks, backends)


def is_operator(node: Node) -> bool:
    """A profile gives a Triton kernel its own name for a schema."""
    return bool(node.schema) and not is_kernel(node)


def device_name(text: str) -> str:
    return text if _DEVICE.fullmatch(text) else "privateuseone"


def dtype_name(text: str) -> str:
    return text if text in DTYPES else "unknown"


def _is_collective(name: str) -> bool:
    return name.replace("_", "").lower() in _COLLECTIVES


def _is_torchs(name: str) -> bool:
    """A built-in backward function, or a built-in op that the trace gives no schema."""
    if "::" in name and not is_custom(name):
        return bool(dispatcher.overloads_of(name))
    return dispatcher.is_backward_function(name)


def _with_neutral_letters(equation: str) -> str:
    """The equation in other letters. Their order is kept, since it may be that of the result."""
    letters = sorted(set(filter(str.isalpha, equation)))
    neutral = sorted(ascii_letters)[-max(len(letters), 26) :]
    return equation.translate(str.maketrans(dict(zip(letters, neutral, strict=False))))
