"""A job as a Python script that needs only torch."""

from __future__ import annotations

import base64
import textwrap
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from etreplay.errors import InputError
from etreplay.export import harness
from etreplay.export.bundle import Bundle, NotCopyableError
from etreplay.export.statements import Expression, Statements, comment
from etreplay.graph.agreement import Agreement
from etreplay.graph.model import Op
from etreplay.graph.schedule import sides
from etreplay.operators.domains import Made, Saved
from etreplay.operators.dtypes import DTYPES
from etreplay.options import Options
from etreplay.program.build import build_program
from etreplay.program.model import Program, Storage, Var, strides_of
from etreplay.program.placement import recorded_devices
from etreplay.program.streams import replayed_streams
from etreplay.results.notice import Notice
from etreplay.runtime import streams
from etreplay.runtime.describe import coverage
from etreplay.runtime.filling import Filler, domain_of
from etreplay.runtime.machine import recorded_switches
from etreplay.runtime.network import Network
from etreplay.runtime.session import Session
from etreplay.version import VERSION

_HEAD = '''"""One recorded PyTorch step as a benchmark. It needs only torch, and makes up its own inputs.

    {command} [--iters N] [--warmup N] [--threads N] [--json FILE] [--import MODULE]

A function for each rank comes first: its inputs, then its step. After those come the parts of
etreplay {version} that fill the inputs, time the step and stand in for ops. Written with torch {torch}.
"""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace

import torch'''
_SETTINGS = ("iters", "warmup", "threads", "seed", "tf32", "cudnn_benchmark", "timeout")
_TORCHS_OWN = ("aten::", "prims::")
_WIDTH = 110


class Script:
    def __init__(self, agreement: Agreement | None) -> None:
        """Without an agreement, collectives have stand-ins."""
        self._agreement, self._bundle = agreement, Bundle()
        self._functions: list[str] = []
        self._ranks: list[str] = []
        self._settings: dict[str, Any] = {}

    def add(self, session: Session) -> list[Notice]:
        """The next rank. It is rehearsed first, so that the script runs what a replay would."""
        with session.prepared():
            fixes = session.fixes
        issuers = _Issuers() if self._agreement else None
        program = build_program(session.graph, session.placement, fixes, issuers)
        rank = program.graph.trace.rank or 0
        writer = _Rank(program, self._bundle, session.options)
        agreement = self._agreement.for_rank(rank) if self._agreement and self._agreement.groups else None
        self._functions.append(
            writer.source(f"rank_{rank}", agreement, issuers.ends_batch if issuers else {})
        )
        self._ranks.append(f"(rank_{rank}, {recorded_devices(program.graph)!a})")
        self._settings = self._settings or {
            "switches": recorded_switches(program.graph.trace),
            "device": str(session.placement.target),
            **{name: getattr(session.options, name) for name in _SETTINGS},
        }
        return [*program.warnings, *_left_out(program)]

    def source(self) -> str:
        count = len(self._ranks)
        command = f"torchrun --nproc-per-node {count} SCRIPT" if count > 1 else "python SCRIPT"
        settings = {"communicates": self._agreement is not None, **self._settings}
        arguments = [
            f"[{', '.join(self._ranks)}]",
            *(f"{name}={value!a}" for name, value in settings.items()),
        ]
        main = [
            f"    {self._bundle.path(harness.main)}(",
            *(f"        {each}," for each in arguments),
            "    )",
        ]
        try:
            library = self._bundle.source()
        except NotCopyableError as reason:
            raise InputError(
                f"a substitute cannot be written into a script: {reason}. Simplify it."
            ) from None
        head = _HEAD.format(command=command, version=VERSION, torch=torch.__version__)
        ending = "\n".join(['if __name__ == "__main__":', *main])
        return "\n\n\n".join([head, *self._functions, library, ending]) + "\n"


class _Issuers:
    """A Communicator whose functions are the names that a script gives them."""

    def __init__(self) -> None:
        self.ends_batch: dict[Op, bool] = {}

    def issuer(self, op: Op, ends_batch: bool) -> tuple[Callable[..., Any], None]:
        self.ends_batch[op] = ends_batch
        return Expression(_issuer_name(op)), None  # type: ignore[return-value]


def _issuer_name(op: Op) -> str:
    assert op.collective is not None
    return f"{op.collective.kind}_{op.id:d}".replace("-", "_")


class _Rank:
    def __init__(self, program: Program, bundle: Bundle, options: Options) -> None:
        self._program, self._bundle, self._seed = program, bundle, options.seed
        self._statements = Statements(program, bundle)

    def source(self, name: str, agreement: Agreement | None, ends_batch: dict[Op, bool]) -> str:
        program, graph = self._program, self._program.graph
        inputs, (streams_setup, step) = self._inputs(), self._step()
        step_text = f", step {graph.step}" * (graph.step is not None)
        lines = [comment(f"{graph.trace.name}{step_text}: {len(graph.ops)} ops")]
        lines += [comment(f"skipped: node {op.id} {op.name}: {why}") for op, why in program.skipped.items()]
        lines += ["device = placement.target"]
        custom = {each.overload.name().partition(".")[0] for each in program.instructions if each.overload}
        if custom := {name for name in custom if not name.startswith(_TORCHS_OWN)}:
            lines.append(self._call(harness.require, *sorted(custom)))
        lines += [f"{alias} = {expression}" for expression, alias in self._statements.bindings.items()]
        lines += ["", *inputs, *streams_setup]
        if agreement:
            network = self._call(Network, agreement, Expression("placement"), Expression("timeout"))
            lines += ["", f"network = {network}", *(self._collective(*pair) for pair in ends_batch.items())]
        lines += ["", "def step(inputs):", *_indented(step), "", "return inputs, step"]
        return "\n".join([f"def {name}(placement, timeout):", *_indented(lines)])

    def _call(self, function: Any, *args: Any, **flags: bool) -> str:
        arguments = [*map(self._statements.value, args), *(f"{name}=True" for name in flags if flags[name])]
        return f"{self._bundle.path(function)}({', '.join(arguments)})"

    def _inputs(self) -> list[str]:
        program = self._program
        numbers = {storage: number for number, storage in enumerate(program.input_storages)}
        lines, made = [], set()
        for var in program.inputs:
            storage, ref = var.storage, var.ref
            name = Expression(f"s{numbers[storage]}")
            if storage not in made:
                made.add(storage)
                layout = storage.device, storage.dtype, storage.nbytes, self._fill(var, numbers[storage])
                memory = self._call(harness.memory, *layout, written=storage.written, pinned=storage.pinned)
                lines.append(f"{name} = {memory}")
            place = ref.dtype, ref.shape, strides_of(ref), *[ref.offset] * bool(ref.offset)
            view = self._call(harness.view, name, *place, sparse=not ref.storage, reshaped=var.reshaped)
            lines.append(f"{var.name} = {view}")
        return [*lines, "inputs = [", *_names(program.inputs), "]"]

    def _fill(self, first_view: Var, index: int) -> Any:
        """Contents that come from a file or from a user's function go into the script as they are."""
        storage: Storage = first_view.storage
        dtype = torch.uint8 if storage.dtype.startswith("q") else DTYPES[storage.dtype]
        elements = -(-storage.nbytes // dtype.itemsize)
        domain = domain_of(storage, elements)
        if not isinstance(domain, Made | Saved):
            return domain
        flat = torch.empty(elements, dtype=dtype, device="cpu")
        if elements:
            Filler(self._seed).fill(flat, first_view.ref.shape, domain, index)
        content = flat.view(torch.uint8).numpy().tobytes()
        return Expression(self._call(harness.saved, base64.b64encode(zlib.compress(content))))

    def _collective(self, op: Op, ends_batch: bool) -> str:
        assert op.collective is not None
        layouts = [[(v.dtype, v.shape, v.strides, v.ref.device) for v in side] for side in sides(op)]
        call = replace(op.collective, groups=(), work=None)  # The agreement names its group.
        arguments = Expression("network"), op.id, op.name, call, layouts, ends_batch
        return f"{_issuer_name(op)} = {self._call(harness.collective, *arguments)}"

    def _step(self) -> tuple[list[str], list[str]]:
        """What sets up the CUDA streams, if there are several, and the body."""
        program = self._program
        body = ["[", *_names(program.inputs), "] = inputs"]
        recorded = replayed_streams(program)
        if len(recorded) < 2:
            return [], body + [line for each in program.instructions for line in self._statements.lines(each)]
        events = set()
        for each in streams.woven(program.instructions, recorded):
            if isinstance(each, streams.LaneCall):
                event = None if each.event is None else f"event_{each.event}"
                given = each.lane, event, each.tensor and each.tensor.name
                body.append(
                    f"lanes.{each.method}({', '.join(str(item) for item in given if item is not None)})"
                )
                events.add(event)
            else:
                body += self._statements.lines(each)
        setup = [f"lanes = {self._call(streams.Lanes, Expression('device'), len(recorded))}"]
        return setup + [f"{event} = torch.cuda.Event()" for event in sorted(filter(None, events))], body


def _names(variables: list[Var]) -> list[str]:
    return _indented(textwrap.wrap(" ".join(f"{var.name}," for var in variables), _WIDTH - 12))


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


def _left_out(program: Program) -> list[Notice]:
    counts = Counter((skip.name, skip.reason) for skip in coverage(program).skipped)
    return [
        Notice("skipped", f"The script leaves out {name} ({count:,}x): {reason}.")
        for (name, reason), count in counts.most_common()
    ]
