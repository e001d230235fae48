"""Learning of optimizer steps in a script that knows nothing of etreplay."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch


class _Nesting(threading.local):
    depth = 0


def after_optimizer_steps(callback: Callable[[torch.optim.Optimizer], None]) -> None:
    """Call back after each outermost `step()` of any optimizer made from now on, unless backward runs it.

    torch's public hooks run inside the Optimizer.step label, which a step that ended there would cut in two.
    """
    add_label = torch.optim.Optimizer.profile_hook_step
    nesting = _Nesting()

    def add_label_and_callback(method: Callable[..., Any]) -> Callable[..., Any]:
        labelled, notify = add_label(method), torch.compiler.disable(callback)

        @functools.wraps(labelled)
        def step(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
            nesting.depth += 1
            try:
                result = labelled(optimizer, *args, **kwargs)
            finally:
                nesting.depth -= 1
            if nesting.depth == 0 and torch._C._current_graph_task_id() == -1:
                notify(optimizer)
            return result

        # Keeps torch.compile off this frame, though not off those that it calls.
        torch._dynamo.eval_frame.skip_code(step.__code__)  # type: ignore[attr-defined]
        return step

    torch.optim.Optimizer.profile_hook_step = staticmethod(add_label_and_callback)  # type: ignore
