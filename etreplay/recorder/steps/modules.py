"""The calls of outermost modules: the steps of a script without an optimizer, or the parts of a step."""

import weakref
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch import nn

from etreplay.core.recorded import call_label
from etreplay.recorder.observe.observers import is_tracing
from etreplay.recorder.steps.script import ScriptRecorder
from etreplay.torch_private.profiler import is_profiling
from etreplay.torch_private.recording import close_label, open_label
from etreplay.torch_private.step_hooks import class_name

# Modules of these libraries that have no weights are losses, metrics, observers and transforms, not models.
_HELPERS = (
    "torch.nn.",
    "torch.ao.quantization.",
    "torchvision.transforms.",
    "torchaudio.transforms.",
    "torchmetrics.",
)
_IDLE_CALLS = 20  # A module that sits out this many calls of others belongs to an earlier phase.
_LONGEST_ROUND = 10_000  # In calls.


class ModuleSteps:
    """A step is one round of the loop: from a module's call to the last call before that module's next.

    With one model that is its call. If autograd is on, the step lasts until the next begins, since a backward
    pass and an update by hand may follow.
    """

    def __init__(self, recorder: ScriptRecorder) -> None:
        self._recorder = recorder
        self._recent: deque[int] = deque(maxlen=_LONGEST_ROUND)  # The modules of the latest calls, by `id`.
        self._models: dict[int, tuple[str, int]] = {}  # The class and the size of each.
        self._round: list[int] = []
        self._calls_in_step: int | None = None  # None between steps.
        self._idle_calls = 0
        self._is_settled = self._has_given_up = self._is_in_call = False

    def give_up(self) -> None:
        """The script trains, so its optimizer marks its steps."""
        if not self._has_given_up:
            self._has_given_up = True
            self._recorder.forget()

    @contextmanager
    def around_call(self, module: nn.Module) -> Iterator[None]:
        is_model = id(module) in self._models or not _is_helper(module)
        is_captured = is_model and self._recorder.at_launches(
            partial(self._around_launch, weakref.ref(module))
        )
        if self._has_given_up or is_captured or not is_model or not self._recorder.listens():
            yield
            return
        is_first, differentiates = not self._recent, torch.is_grad_enabled()
        try:
            self._before_call(module)
        except Exception as error:  # A module's class may override anything that is asked of it here.
            self._has_given_up = True
            self._recorder.give_up(error)
        self._is_in_call = True
        try:
            yield
        except BaseException:
            self._recorder.fail()
            self._calls_in_step = None
            raise
        finally:
            self._is_in_call = False
        if self._calls_in_step == len(self._round) and (is_first or not differentiates):
            self._end_step()

    def _around_launch(self, captured: weakref.ref[nn.Module]) -> AbstractContextManager[None]:
        """A launch stands for the call that was captured, unless it is a part of one."""
        return (
            nullcontext() if self._is_in_call or (module := captured()) is None else self.around_call(module)
        )

    def _before_call(self, module: nn.Module) -> None:
        key = id(module)
        if key not in self._models:
            size = sum(each.numel() for each in module.parameters() if not nn.parameter.is_lazy(each))
            self._models[key] = class_name(module), size
        if self._calls_in_step is not None and key == self._round[0] and self._is_round_over():
            self._end_step()
        self._follow_loop(key)
        self._recent.append(key)
        if self._calls_in_step is not None:
            self._calls_in_step += 1
        elif self._recorder.session.has_happened("optimizer-made"):  # In another process.
            self.give_up()
        elif key == self._round[0]:
            self._recorder.begin()
            self._calls_in_step = 1
        elif (name := self._models[key][0]) not in (others := self._recorder.status.other_modules):
            others.append(name)

    def _is_round_over(self) -> bool:
        """Whether this call of the round's first module starts a new round. One round may call it twice."""
        position = self._calls_in_step or 0
        return self._round[position : position + 1] != self._round[:1]

    def _follow_loop(self, key: int) -> None:
        """The first module to be called again sets the round. A larger one, or a later phase, replaces it."""
        self._idle_calls = 0 if key in self._round else self._idle_calls + 1
        if not self._recent:
            self._set_round([key])
        if (self._is_settled and not self._takes_over(key)) or key not in self._recent:
            return
        self._is_settled = True
        calls = list(self._recent)
        new = calls[len(calls) - 1 - calls[::-1].index(key) :]
        if new != self._round:
            self._set_round(new)
            self._recorder.start_over(steps_made=1)

    def _takes_over(self, key: int) -> bool:
        if key in self._round:
            return False
        size = sum(self._models[each][1] for each in set(self._round))
        return self._models[key][1] > size or self._idle_calls >= _IDLE_CALLS

    def _set_round(self, calls: list[int]) -> None:
        self._round, self._calls_in_step, status = calls, None, self._recorder.status
        status.modules = list(dict.fromkeys(self._models[key][0] for key in calls))
        outside = (name for key, (name, _) in self._models.items() if key not in calls)
        status.other_modules = list(dict.fromkeys(outside))

    def _end_step(self) -> None:
        self._calls_in_step = None
        self._recorder.end()


class CallLabels:
    """Numbers the outermost modules' calls within a step, so that prefill and each decode stand apart."""

    def __init__(self) -> None:
        self.counts: Counter[str] | None = None  # None outside a step.

    @contextmanager
    def around_call(self, module: nn.Module) -> Iterator[None]:
        if self.counts is None or not (is_profiling() or is_tracing()) or _is_helper(module):
            yield
            return
        name = class_name(module)
        self.counts[name] += 1
        label = open_label(call_label(name, self.counts[name]))
        try:
            yield
        finally:
            close_label(label)


def _is_helper(module: nn.Module) -> bool:
    is_librarys = all(type(each).__module__.startswith(_HELPERS) for each in module.modules())
    return is_librarys and next(module.parameters(), None) is None
