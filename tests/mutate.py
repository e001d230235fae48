"""A pytest plugin that finds the constants and conditions which can be changed with no test failing.

    python -m pytest -p tests.mutate tests/analysis --mutate etreplay/analysis/gate/host.py

After the tests have passed, each change is made in a forked process, which runs the tests that came by that
line, the quickest first. A function's code is swapped in place, so nothing is imported or collected again.
"""

import ast
import copy
import gc
import importlib
import os
import signal
import sys
import time
import types
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest
from _pytest.runner import runtestprotocol

_SECONDS_PER_CHANGE = 1.5  # Tests beyond that are not tried.
_seen = defaultdict(set)  # The tests by file and line.
_seconds = defaultdict(float)
_functions = []


class Change(NamedTuple):
    path: Path
    line: int
    what: str
    statement: ast.stmt  # The outermost one, as changed.
    lines: set  # A test that runs none of these cannot notice it.


def pytest_addoption(parser):
    parser.addoption("--mutate", action="append", type=lambda name: Path(name).resolve(), default=[])


def pytest_configure():
    os.environ["OMP_NUM_THREADS"] = "1"  # A thread pool does not survive a fork.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    files, started = set(map(str, item.config.option.mutate)), time.perf_counter()

    def on_line(frame, event, argument):
        _seen[frame.f_code.co_filename, frame.f_lineno].add(item)
        return on_line

    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename in files else None)
    try:
        return (yield)
    finally:
        sys.settrace(None)
        _seconds[item] = time.perf_counter() - started


def pytest_terminal_summary(exitstatus, config):
    if exitstatus:
        return
    changes = [change for path in config.option.mutate for change in _changes(path)]
    survivors = 0
    _functions.extend(each for each in gc.get_objects() if type(each) is types.FunctionType)
    gc.freeze()  # Or each fork would copy the whole heap as it collects.
    for path in config.option.mutate:  # Or else every change would seem to have been noticed.
        nothing = Change(path, 0, "", ast.Pass(lineno=1, col_offset=0), {line for _, line in _seen})
        assert _survives(nothing), f"the tests of {path} fail in a forked process, with nothing changed"
    for change in filter(_survives, changes):
        survivors += 1
        print(f"{os.path.relpath(change.path)}:{change.line}: {change.what}", flush=True)
    print(f"{survivors} of {len(changes)} changes went unnoticed")


def _changes(path):
    tree = ast.parse(path.read_text())
    for statement in tree.body:
        # A class's defaults are set once, as it is defined, and cannot be swapped.
        fixed = {
            node for each in ast.walk(statement) if isinstance(each, ast.AnnAssign) for node in ast.walk(each)
        }
        is_constant = isinstance(statement, ast.Assign)
        names = {
            node.id
            for node in ast.walk(statement)
            if isinstance(getattr(node, "ctx", None), ast.Store) and isinstance(node, ast.Name)
        }
        uses = {node.lineno for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id in names}
        for index, node in enumerate(ast.walk(statement)):
            for new in () if node in fixed else _variants(node, is_constant):
                changed = copy.deepcopy(statement)
                old = list(ast.walk(changed))[index]
                old.__class__, old.__dict__ = type(new), vars(old) | vars(new)
                lines = uses if is_constant else set(range(node.lineno, node.end_lineno + 1))
                what = " -> ".join(ast.unparse(each).partition("\n")[0] for each in (node, new))
                yield Change(path, node.lineno, what, ast.fix_missing_locations(changed), lines)


def _variants(node, is_constant):
    """A tuning number is doubled and halved. A condition loses each of its terms, or its comparison."""
    if isinstance(node, ast.Constant) and type(node.value) in (int, float) and node.value:
        if is_constant or (type(node.value) is float and 1e-4 < node.value < 1e3 and node.value != 1):
            yield from (ast.Constant(type(node.value)(node.value * factor)) for factor in (2, 0.5))
    elif isinstance(node, ast.BoolOp) and not is_constant:
        # What only supplies a default, as in `x or 0`, decides nothing.
        if not isinstance(node.values[-1], ast.Constant | ast.Tuple | ast.List | ast.Dict):
            for at in range(len(node.values)):
                rest = node.values[:at] + node.values[at + 1 :]
                yield ast.BoolOp(node.op, rest) if rest[1:] else rest[0]
    elif isinstance(node, ast.If):
        yield ast.If(ast.Constant(False), node.body, node.orelse)


def _survives(change):
    tests = {item for line in change.lines for item in _seen[str(change.path), line]}
    if not tests:
        return True
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    try:
        os.closerange(1, 3)
        for _ in range(2):
            os.open(os.devnull, os.O_WRONLY)
        signal.alarm(20)  # A change may make a loop endless.
        _apply(change)
        deadline = time.perf_counter() + _SECONDS_PER_CHANGE
        for item in sorted(tests, key=_seconds.get):
            if time.perf_counter() + _seconds[item] > deadline:
                break
            item._initrequest()
            if any(report.failed for report in runtestprotocol(item, log=False)):
                os._exit(1)
        os._exit(0)
    finally:
        os._exit(1)


def _apply(change):
    name = ".".join(change.path.relative_to(Path.cwd()).with_suffix("").parts).removesuffix(".__init__")
    statement, file = change.statement, str(change.path)
    code = compile(ast.Module([statement], []), file, "exec")
    own = vars(importlib.import_module(name))
    for value in own.values():
        getattr(value, "cache_clear", list)()
    if isinstance(statement, ast.Assign):
        before = own.copy()
        exec(code, own)
        for module in list(sys.modules.values()):  # Others have imported the old value.
            theirs = getattr(module, "__dict__", {})
            theirs |= {key: own[key] for key in before if key.isupper() and theirs.get(key) is before[key]}
        return
    new = {(each.co_name, each.co_firstlineno): each for each in _nested(code)}
    for function in _functions:
        if function.__code__.co_filename == file:
            swapped = new.get((function.__code__.co_name, function.__code__.co_firstlineno))
            if swapped and swapped.co_freevars == function.__code__.co_freevars:
                function.__code__ = swapped


def _nested(code):
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield each
            yield from _nested(each)
