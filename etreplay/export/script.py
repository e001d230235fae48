"""A job as a Python script that needs only torch. Its step is the very code that an eager replay runs."""

import base64
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from etreplay.core import switches
from etreplay.core.collectives import Agreement, Collective
from etreplay.core.notice import Notice
from etreplay.core.options import FIXED_ITERS, Options
from etreplay.core.recorded import TensorRef
from etreplay.core.text import steps_text
from etreplay.core.version import VERSION
from etreplay.export import harness
from etreplay.export.copies import Copies, name_of_copy
from etreplay.graph.build import build_graph
from etreplay.graph.model import Graph
from etreplay.measure.describe import coverage
from etreplay.measure.peers import Peers
from etreplay.measure.settings import setting_notices, switches_for, with_recorded_settings
from etreplay.measure.trial import find_working_program
from etreplay.operators import rules, traits
from etreplay.program import library
from etreplay.program.codegen import Writer, comment
from etreplay.program.inputs import InputPlan
from etreplay.program.instructions import Instruction
from etreplay.program.listed_inputs import fill_listed
from etreplay.program.lowering.lower import lower
from etreplay.program.model import Program
from etreplay.program.passes import MODES, run_passes
from etreplay.runtime.machine import configured
from etreplay.runtime.network import backend_for
from etreplay.torch_private import dispatcher
from etreplay.torch_private.triton import TritonKernel
from etreplay.trace.model import Trace

_HEAD = '''"""One recorded PyTorch step as a benchmark. It needs only torch, and makes up its own inputs.

    {command} [--iters N] [--warmup N] [--threads N] [--json FILE] [--import MODULE]

Written by etreplay {version} with torch {torch}.
"""
'''
_SETTINGS = ("seed", "iters", "warmup", "threads", "timeout")
_NETWORK_CLASSES = {
    "etreplay.core.collectives": ("Agreement", "Collective", "Terms"),
    "etreplay.core.recorded": ("Group", "TensorRef"),
    "etreplay.program.placement": ("Placement",),
    "etreplay.runtime.network": ("Network",),
}


class Script:
    def __init__(self, agreement: Agreement | None, defaults: dict[str, Any]) -> None:
        """Without an agreement, collectives have stand-ins. `defaults`: the switches before any --import."""
        self._agreement, self._defaults, self._copies = agreement, defaults, Copies()
        self._ranks: dict[str, str] = {}  # The source of each one's function, by its name.
        self._settings: dict[str, Any] = {}

    def add(self, trace: Trace, options: Options, peers: Peers) -> tuple[Graph, list[Notice]]:
        """The next rank. It gets a trial run first, so that the script runs what a replay would."""
        asked, options = options, with_recorded_settings(options, trace)
        graph = build_graph(trace, options)
        placement = peers.place(graph, options)
        wanted = switches_for(trace, options, placement)
        with configured(options, placement, wanted):
            graph, fixes, *_ = find_working_program(
                graph, placement, options, partial(build_graph, trace, options)
            )
        issuer: Any = (lambda *call: (_Issue(*call), None)) if self._agreement else None
        program = run_passes(lower(graph, placement, fixes, issuer), MODES["eager"])
        # A switch that is at torch's default, and that no flag or module touches, need not be in the script.
        usual = self._defaults.items() & switches.current().items()
        changed = {
            k: v for k, v in wanted.items() if (k, v) not in usual or getattr(asked, k, None) is not None
        }
        name, rank = f"rank_{graph.rank}", _Rank(program, self._copies, self._agreement)
        self._ranks[name] = rank.source(name, graph, options.seed, dict(sorted(changed.items())))
        settings = {name: getattr(options, name) for name in _SETTINGS} | {
            "iters": options.iters or FIXED_ITERS
        }
        settings |= {"steps": graph.step_count} if graph.step_count > 1 else {}
        self._settings = self._settings or {"device": str(placement.target), **settings}
        left_out = Counter((skip.name, skip.reason) for skip in coverage(graph, program).skipped)
        notices = [
            Notice("skipped", f"The script leaves out {name} ({count:,}x): {reason}.")
            for (name, reason), count in left_out.most_common()
        ]
        notices += peers.notices(graph) + setting_notices(trace, options, placement)
        return graph, [*program.warnings, *notices, *self._copies.warnings]

    def source(self) -> str:
        copies, count = self._copies, len(self._ranks)
        arguments = [f"[{', '.join(self._ranks)}]"]
        arguments += [f"{name}={value!a}" for name, value in self._settings.items()]
        if own := [Path(path).stem for path in copies.files if "/" not in path]:
            arguments.append(f"carried={own!a}")
        if self._agreement:
            arguments.append(f"slowest={copies.function(harness.leading_rank)}")
        ending = []
        if copies.files:
            ending.append(
                f"FILES = {copies.files_literal()}\nFOLDER = {copies.function(harness.unpack)}(FILES)\n"
            )
        main = copies.function(harness.main)
        ending.append(f'if __name__ == "__main__":\n    {main}({", ".join(arguments)})\n')
        command = f"torchrun --nproc-per-node {count} SCRIPT" if count > 1 else "python SCRIPT"
        head = _HEAD.format(command=command, version=VERSION, torch=torch.__version__)
        imports = "".join(
            f"{line}\n" for line in sorted(copies.imports, key=lambda line: (line[0] == "f", line))
        )
        return "\n\n".join([f"{head}\n{imports}", *self._ranks.values(), *copies.functions.values(), *ending])


@dataclass(eq=False)
class _Issue:
    """Stands for the function that starts a collective, which the script makes once it has its network."""

    collective: Collective
    ends_batch: bool


class _Rank:
    """Writes one rank's function, which returns its inputs, its step and its devices."""

    def __init__(self, program: Program, copies: Copies, agreement: Agreement | None) -> None:
        self._program, self._copies, self._agreement = program, copies, agreement
        self._writer = Writer()
        self._modules: dict[str, None] = {}  # The expressions that import the substitutes' files.

    def source(self, name: str, graph: Graph, seed: int, changed_switches: dict[str, Any]) -> str:
        program, copies = self._program, self._copies
        inputs, step = self._inputs(seed), [text for text, _ in self._writer.function(program)]
        step_text = f", {steps_text(list(graph.chosen))}" if graph.chosen else ""
        lines = [comment(f"{graph.name}{step_text}: {len(graph.ops)} ops")]
        for op in graph.ops:
            if op.id in program.skipped:
                lines.append(comment(f"skipped: node {op.id} {op.name}: {program.skipped[op.id]}"))
        substituted = ((op.name, program.substituted.get(op.id)) for op in graph.ops)
        lines += [comment(f"{op} is substituted by {by}") for op, by in dict.fromkeys(substituted) if by]
        names = {each.overload.name().partition(".")[0] for each in program.instructions if each.overload}
        # A substitute's file may define custom operators too, so those files are loaded first.
        definitions = list(self._definitions())
        lines += self._modules
        if custom := sorted(name for name in names if not name.startswith(traits.IN_EVERY_TORCH)):
            lines.append(f"{copies.function(harness.require)}({', '.join(map(ascii, custom))})")
        if changed_switches:
            lines.append(f"{copies.module(switches.__name__)}.write({changed_switches!a})")
        lines += self._connection(graph) if self._agreement else []
        gpus = [each for each in program.placement.devices if each.type == "cuda"]
        devices = ", ".join(map(self._expression, gpus))
        lines += [*definitions, "", *inputs, "", *step, "", f"return make_inputs(), step, [{devices}]"]
        return "".join(f"{line}\n" for line in (f"def {name}(device, timeout):", *_indented(lines)))

    def _inputs(self, seed: int) -> list[str]:
        """A generator, which gives the inputs afresh for each step."""
        plan = InputPlan(self._program, seed)
        elements = {each.results[0]: each for each in plan.set_up if each.function is torch.empty}
        carried = {
            each: _carried(each, elements[each.args[0]])
            for each in plan.set_up
            if each.function is fill_listed
        }
        set_up, restore = (
            [line for each in part for line in self._writer.statements(carried.get(each, each))]
            for part in (plan.set_up, plan.restore)
        )
        tensors = f"yield {self._writer.value(list(self._program.inputs))}"
        return ["def make_inputs():", *_indented([*set_up, "while True:", *_indented([tensors, *restore])])]

    def _connection(self, graph: Graph) -> list[str]:
        assert self._agreement is not None
        copies, placement = self._copies, self._program.placement
        lines = [f"{copies.function(harness.connect)}({backend_for(placement.target)!a}, timeout)"]
        if self._agreement.groups:
            for module, names in _NETWORK_CLASSES.items():
                lines += [f"{name} = {copies.module(module)}.{name}" for name in names]
            own = replace(self._agreement.for_rank(graph.rank), warnings=[])
            lines.append(f"network = Network({own!a}, Placement({graph.devices!a}, device), timeout)")
        return lines

    def _definitions(self) -> Iterator[str]:
        """A line for each name that the generated code uses, unless a copied function has that name."""
        for name, value in self._writer.constants.items():
            if (expression := self._expression(value)) != name:
                yield f"{name} = {expression}"

    def _expression(self, value: Any) -> str:
        copies = self._copies
        if isinstance(value, torch.device):
            return "device" if value == self._program.placement.target else f"torch.device({str(value)!a})"
        if isinstance(value, _Issue):
            return f"network.issuer({_bare(value.collective)!a}, {value.ends_batch})[0]"
        if isinstance(value, library.Streams):
            return f"{copies.function(library.Streams)}(device, {value.count})"
        if isinstance(value, TritonKernel):
            arguments = value.__name__, value.source, value.tuned
            return f"{copies.module(TritonKernel.__module__)}.TritonKernel{arguments!a}"
        if getattr(value, "__module__", None) == library.__name__:
            return copies.function(value)
        switched = value if isinstance(value, switches.Switched) else None
        for each in self._program.instructions:
            if each.function is value and each.overload:
                path = dispatcher.binding_path(switched.function if switched else value)
                path = path or dispatcher.overload_path(each.overload, builtin=True)
                if switched:
                    return f"{copies.module(switches.__name__)}.Switched({switched.values!a}, {path})"
                return path
        return dispatcher.binding_path(value) or self._substitute(value)

    def _substitute(self, function: Any) -> str:
        """An expression that finds a substitute among its file's rules, so that a lambda works too."""
        if isinstance(function, dispatcher.Overload):
            return dispatcher.overload_path(function)
        home, what, number = rules.origin_of(function)
        self._modules[self._copies.module(home)] = None
        return (
            f"{self._copies.module(rules.__name__)}.with_origin({name_of_copy(home)!a}, {what!a}, {number})"
        )


def _carried(fill: Instruction, allocation: Instruction) -> Instruction:
    """Contents that come from a file or from a rule go into the script as data."""
    flat = torch.empty(*allocation.args, dtype=allocation.kwargs["dtype"], device="cpu")
    fill.function(flat, *fill.args[1:])
    content = base64.b64encode(zlib.compress(flat.view(torch.uint8).numpy().tobytes()))
    return replace(fill, function=library.fill_encoded, args=[fill.args[0], content])


def _bare(collective: Collective) -> Collective:
    """Without what has no literal or is of no use there. The agreement names its group."""

    def layouts(tensors: list[TensorRef]) -> list[TensorRef]:
        return [ref._replace(range=None, data=None, number=None) for ref in tensors]

    inputs, outputs = layouts(collective.inputs), layouts(collective.outputs)
    return replace(collective, inputs=inputs, outputs=outputs, groups=(), work=None)


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]
