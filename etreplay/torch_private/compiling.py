"""What torch.compile has done in this process. Nothing here imports it, which would take seconds."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


def compilations() -> int:
    utils = sys.modules.get("torch._dynamo.utils")
    return utils.counters["stats"]["unique_graphs"] if utils else 0


def compiled_mode() -> str:
    """The mode of a replay that matches the backends which it has used."""
    code, trees = (sys.modules.get(f"torch._inductor.{name}") for name in ("codecache", "cudagraph_trees"))
    has_inductor = bool(code and code.PyCodeCache.modules)
    containers = trees.get_obj(trees.local, "tree_manager_containers").values() if trees else ()
    if any(each.tree_manager for each in containers):
        return "pt2-cuda-graph" if has_inductor else "cuda-graph"
    return "pt2" if has_inductor else "eager"


@contextmanager
def before_compiling(callback: Callable[[], None]) -> Iterator[None]:
    def on_start(arguments: object) -> None:
        callback()

    if (callbacks := sys.modules.get("torch._dynamo.callback")) is None:
        yield
        return
    callbacks.callback_handler.register_start_callback(on_start)
    try:
        yield
    finally:
        with suppress(ValueError):  # `torch.compiler.reset` has removed it.
            callbacks.callback_handler.remove_start_callback(on_start)
