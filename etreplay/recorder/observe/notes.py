"""Noting, during the traced step itself, the values that the observer loses."""

import ctypes
import hashlib
import itertools
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from etreplay.core.dtypes import dtype_name
from etreplay.core.histogram import Histogram, histogram_of
from etreplay.operators import traits
from etreplay.recorder.observe import captures
from etreplay.recorder.observe.allocations import LiveTensors
from etreplay.recorder.observe.annotate import NOTE_MARK, OWN_OPS_MARK, Note
from etreplay.recorder.observe.kernels import Launch, noted_launches
from etreplay.recorder.observe.observers import StackPadding
from etreplay.recorder.observe.threads import ThreadPauser
from etreplay.torch_private import recording
from etreplay.torch_private.recording import (
    Operator,
    class_of,
    name_of,
    parameters_of,
    storages_of,
    takes_over_dispatch,
)

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_INTEGER_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_COPY = torch.ops.aten.copy_.default  # Every transfer ends in it.
_GROUP, _REDUCE_OP = "c10d.ProcessGroup", "c10d.ReduceOp"
_UNSIGNED = (torch.uint16, torch.uint32)  # No kernel reduces these.
_TYPES = re.compile(r"classes\.(quantized\.\w+PackedParamsBase|rnn\.CellParamsBase)")
_CONVOLUTION_SETTINGS = ("stride", "padding", "output_padding", "dilation", "groups", "transpose")

_numbers = itertools.count()  # A trace takes in the notes of the graphs that it launches.


class CallNotes:
    """Watches op calls and takes notes. A numbered label under the op ties each note to its node."""

    def __init__(
        self,
        tensors: LiveTensors | None = None,
        input_types: dict[str, set[str]] | None = None,
        data_folder: Path | None = None,
    ) -> None:
        """`input_types` has the ops of earlier steps. Contents are saved only with a `data_folder`.

        Without `tensors` it is for a graph's capture, in which no tensor may be read.
        """
        self.by_number: dict[int, Note] = {}
        self.packed: list[Any] = []  # Quantised weights.
        self._packed_numbers: dict[int, int] = {}  # By the hash of the C++ object.
        self.padding = StackPadding()
        self._tensors = tensors
        self._accessors = set(recording.operators_named(traits.SPARSE_ACCESSORS.__contains__))
        self._failure: Exception | None = None
        self._pauser = ThreadPauser()
        self._data_folder = data_folder
        self._in_own_ops: list[int] = []  # Threads that are running the recorder's own, which get no notes.
        self._integer_readers = set(_integer_readers(input_types)) if data_folder else set()
        self._grouping = set(_grouping_operators(input_types or {})) if tensors else set()

    @contextmanager
    def open(self) -> Iterator[None]:
        operators = {*_lossy_operators(), *_quantised_operators(), *self._integer_readers, *self._accessors}
        operators |= self._grouping
        if torch.cuda.is_initialized():
            operators.add(_COPY)
        with recording.watching(operators, self._watch, self.range_of, self._pauser.others_paused):
            yield
        if self._failure is not None:
            raise self._failure

    def range_of(self, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        self._pauser.wait_if_paused()
        with self._own_ops():
            return _range_of(tensor)

    def _watch(self, operator: Operator, arguments: list[Any]) -> None:
        self._pauser.wait_if_paused()
        if operator in self._accessors:
            self.padding.add()
        self._guarded(self._note_call, operator, arguments)

    def launches(self) -> AbstractContextManager[None]:
        """Enter it once any profiler runs."""
        return noted_launches(partial(self._guarded, self._note_launch))

    def _guarded(self, note: Callable[..., None], *arguments: Any) -> None:
        """Runs inside the program's op, so a failure such as a full disk is raised only after the step."""
        if self._failure is None and threading.get_ident() not in self._in_own_ops:
            try:
                with captures.held_off() as may_use_cuda:
                    if may_use_cuda or self._tensors is None:  # Or else the step will be dropped.
                        note(*arguments)
            except Exception as error:
                self._failure = error

    def _note_call(self, operator: Operator, arguments: list[Any]) -> None:
        note = Note(name_of(operator))
        for position, (parameter, value) in enumerate(zip(parameters_of(operator), arguments, strict=True)):
            kind = str(parameter.type)
            if kind == "Tensor" and isinstance(value, int | float | complex):
                note.numbers[position] = value
            elif kind == "List[number]" and any(isinstance(item, float) for item in value):
                note.lists[position] = list(value)
            elif holds_packed_weights(kind):
                numbers = [self._number_of(each) for each in (value if type(value) is list else [value])]
                note.packed[position] = numbers if type(value) is list else numbers[0]
            elif kind.endswith(_GROUP):
                note.attrs["pg_name"] = recording.group_name(value)
            elif kind.endswith(_REDUCE_OP):
                note.attrs["reduce_op"] = recording.reduce_op_name(value)
            elif operator in self._integer_readers and not _is_written(parameter):
                self._save_contents(note, position, value)
        if note.attrs and self._tensors:
            self._tensors.watch_buffers(arguments)
        if operator in self._grouping and (lengths := self._lengths(operator, arguments)):
            note.attrs["lengths"] = lengths
        if operator is _COPY:
            note.pinned = _pinned_positions(*arguments[:2])
        if note.numbers or note.lists or note.attrs or note.data or note.pinned or note.packed:
            self._keep(note)

    def _note_launch(self, launch: Launch) -> None:
        note = Note(launch.name, attrs=launch.attrs, source=launch.source)
        named = zip(launch.parameters, launch.arguments, strict=False)
        counts = {
            name: value
            for name, value in named
            if name.endswith(traits.BLOCK_COUNTS) and _has_integers(value)
        }
        for position, value in enumerate(launch.arguments):
            if isinstance(value, float):
                note.floats[position] = value
            elif self._data_folder and (counts or launch.source.functions):  # Others check their indices.
                self._save_contents(note, position, value)
        if counts and self._tensors:
            note.attrs["mean_blocks"] = {name: self._mean_of(value) for name, value in counts.items()}
        self._keep(note)

    def _mean_of(self, counts: torch.Tensor) -> float:
        """Two digits are enough for the kernel's time, and tell nothing of single documents."""
        return float(f"{sum(self._listed(counts)) / counts.numel():.2g}")

    def _lengths(self, operator: Operator, arguments: list[Any]) -> dict[str, Histogram]:
        """Of the groups that each tensor of offsets cuts. Other integers under such a name give none."""
        found = {}
        for parameter, value in zip(parameters_of(operator), arguments, strict=True):
            if _cuts_groups(parameter) and _has_integers(value):
                cuts = [0] * (parameter.name == traits.GROUP_ENDS) + self._listed(value)
                lengths = [end - start for start, end in itertools.pairwise(cuts)]
                found[parameter.name] = histogram_of(lengths) if min(lengths, default=0) >= 0 else []
        return found

    def _listed(self, integers: torch.Tensor) -> list[int]:
        """Keep a note afterwards, which ends the recorder's own ops."""
        recording.mark(OWN_OPS_MARK)
        with self._own_ops():
            return integers.flatten().tolist()

    def _keep(self, note: Note) -> None:
        self.by_number[number := next(_numbers)] = note
        recording.mark(f"{NOTE_MARK}{number}")

    def _number_of(self, weights: Any) -> int:
        """A number for these packed weights. They are unpacked only after the step, since that allocates."""
        number = self._packed_numbers.setdefault(hash(weights), len(self.packed))
        if number == len(self.packed):
            self.packed.append(weights)
        return number

    def _save_contents(self, note: Note, position: int, value: Any) -> None:
        assert self._data_folder is not None
        tensors = enumerate(value) if isinstance(value, list) else [(None, value)]
        for item, tensor in tensors:
            if _has_integers(tensor):
                content = self._row_major_bytes(tensor)
                name = f"{hashlib.sha256(content).hexdigest()[:24]}.dat"
                if not (self._data_folder / name).exists():
                    (self._data_folder / name).write_bytes(content)
                note.data[position, item] = name

    def _row_major_bytes(self, tensor: torch.Tensor) -> bytes:
        recording.mark(OWN_OPS_MARK)
        with self._own_ops():
            copy = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
            return ctypes.string_at(copy.data_ptr(), copy.nbytes)

    @contextmanager
    def _own_ops(self) -> Iterator[None]:
        self._in_own_ops.append(threading.get_ident())
        try:
            yield
        finally:
            self._in_own_ops.remove(threading.get_ident())


def _pinned_positions(*sides: Any) -> list[int]:
    """Which of a copy's two tensors are in pinned memory, if it copies between the host and a GPU."""
    is_plain = all(type(side) in _PLAIN_TYPES and side.layout == torch.strided for side in sides)
    if not is_plain or sides[0].is_cuda == sides[1].is_cuda:
        return []
    recording.set_observed(False)  # Asking is an op too.
    try:
        return [position for position, side in enumerate(sides) if side.is_cpu and side.is_pinned()]
    finally:
        recording.set_observed(True)


def _lossy_operators() -> Iterator[Operator]:
    """The ops whose arguments get lost: Python numbers, lists too long for Kineto, and C++ objects."""
    yield from filter(
        recording.takes_numbers_as_tensors, recording.operators_named(traits.ARITHMETIC.__contains__)
    )
    for operator in recording.operators_named(lambda name: name.startswith((traits.FOREACH, traits.C10D))):
        if any(kind.endswith(("List[number]", _GROUP)) for kind in _parameter_types(operator)):
            yield operator


def _quantised_operators() -> Iterator[Operator]:
    for operator in recording.operators_named(
        lambda name: traits.QUANTISED in name and traits.MAKES_CELL not in name
    ):
        if any(map(holds_packed_weights, _parameter_types(operator))):
            yield operator


def _integer_readers(input_types: dict[str, set[str]] | None) -> Iterator[Operator]:
    if input_types is None:
        yield from recording.operators_named(traits.USUAL_INDEX_READERS.__contains__)
        return
    for operator in recording.operators_named(lambda name: name in input_types and "c10d" not in name):
        kinds = _parameter_types(operator)
        # C++ may hand these a wrapped number, which cannot be passed on from Python as it came.
        binary = torch.Tag.pointwise in operator.tags and kinds[:2] == ["Tensor", "Tensor"]
        if binary and not recording.takes_numbers_as_tensors(operator):
            continue
        dtypes = set(map(dtype_name, input_types[name_of(operator)]))
        if dtypes & {"bool", "uint8", "int8", "int16", "int32", "int64"} or "List[Optional[Tensor]]" in kinds:
            yield operator


def _grouping_operators(input_types: dict[str, set[str]]) -> Iterator[Operator]:
    named = recording.operators_named(input_types.__contains__)
    return (operator for operator in named if any(map(_cuts_groups, parameters_of(operator))))


def _cuts_groups(parameter: Any) -> bool:
    name = parameter.name
    is_named_so = name in (traits.GROUP_STARTS, traits.GROUP_ENDS) or traits.SEQUENCE_OFFSETS.fullmatch(name)
    return bool(is_named_so) and "Tensor" in str(parameter.type) and not _is_written(parameter)


def _parameter_types(operator: Operator) -> list[str]:
    return [str(parameter.type) for parameter in parameters_of(operator)]


def _is_written(parameter: Any) -> bool:
    """Whether the op writes this tensor, which until then may hold uninitialised memory."""
    return parameter.alias_info is not None and parameter.alias_info.is_write


def _has_integers(value: Any) -> bool:
    return (
        type(value) in _PLAIN_TYPES
        and value.dtype in _INTEGER_DTYPES
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested)
        and value.numel() > 0
        and value.untyped_storage().nbytes() > 0  # FSDP frees the storage of live tensors.
    )


def _range_of(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A tensor's minimum and maximum, on the CPU. If it has none they are reversed, and ignored."""
    has_range = tensor.dtype != torch.uint64 and not takes_over_dispatch(tensor) and storages_of(tensor)
    with captures.held_off() as may_use_cuda:
        if not (has_range and not tensor.is_nested and (may_use_cuda or tensor.is_cpu)):
            return torch.tensor(1, device="cpu"), torch.tensor(0, device="cpu")
        values = tensor.long() if tensor.dtype in _UNSIGNED else tensor
        return values.amin().cpu(), values.amax().cpu()


def holds_packed_weights(parameter_type: str) -> bool:
    return _TYPES.search(parameter_type) is not None


def describe_packed(packed: Any) -> dict[str, Any] | None:
    """Their layout, and none of their values. None for a kind that is not known."""
    kind = class_of(packed).removesuffix("Base").removesuffix("Params").removesuffix("Packed")
    try:
        return _DESCRIBERS[kind](packed)
    except (LookupError, RuntimeError, ValueError):
        return None


def _linear(packed: Any) -> dict[str, Any]:
    weight, bias = packed.unpack()
    return {"kind": "linear", **_weight(weight), "bias": bias is not None}


def _convolution(packed: Any) -> dict[str, Any]:
    settings = (getattr(packed, name)() for name in _CONVOLUTION_SETTINGS)
    listed = [list(each) if isinstance(each, list | tuple) else [int(each)] for each in settings]
    return _linear(packed) | {"kind": "convolution", "settings": listed}


def _embedding(packed: Any) -> dict[str, Any]:
    return {"kind": "embedding", **_weight(packed.unpack()), "bias": False}


def _cell(packed: Any) -> dict[str, Any]:
    """One layer and direction of an LSTM or a GRU, which is two linear layers."""
    (_, _, _, flags, (on_input, on_hidden)), _ = packed.__getstate__()
    first, second = _linear(on_input), _linear(on_hidden)
    return first | {"kind": "cell", "shape": first["shape"] + second["shape"][1:], "settings": [list(flags)]}


def _weight(weight: torch.Tensor) -> dict[str, Any]:
    """The layout of a packed weight. One in float16 is unpacked to float32."""
    dtype = str(weight.dtype).removeprefix("torch.") if weight.is_quantized else "float16"
    per_channel = weight.is_quantized and "channel" in str(weight.qscheme())
    return {"dtype": dtype, "shape": list(weight.shape), "per_channel": per_channel}


_DESCRIBERS = {
    "Linear": _linear,
    "Conv2d": _convolution,
    "Conv3d": _convolution,
    "Embedding": _embedding,
    "Cell": _cell,
}
