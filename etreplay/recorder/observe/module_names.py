"""The paths of the modules that a step called, as their models' `named_modules` gives them."""

import gc
from collections import Counter, defaultdict
from collections.abc import Collection

from torch import nn

from etreplay.core.recorded import Module


def innermost_modules(stacks: list[list[nn.Module | type]]) -> list[Module | None]:
    """The innermost module of each stack of calls. A class stands for a module that is gone again."""
    alive = {id(each): each for stack in stacks for each in stack if not isinstance(each, type)}
    gone = dict.fromkeys(stack[0] for stack in stacks if stack and isinstance(stack[0], type))
    names = _name_modules(alive.values(), gone)
    loose: dict[tuple[Module, str], dict[int, int]] = defaultdict(dict)

    def innermost(stack: list[nn.Module | type]) -> Module | None:
        found = None
        for each in stack:
            if isinstance(each, type):  # Made on the spot, as in `nn.ReLU()(x)`, so it counts as its caller.
                found = found or names.get(each)
            elif name := names.get(id(each)):
                if found and name.parent is None and not list(each.children()):
                    # A layer that no model holds, as one in a plain list, has no path but its caller's.
                    alike = loose[found, name.type]
                    own = _numbered(name.type, alike.setdefault(id(each), len(alike) + 1))
                    name = Module(f"{found.path}.{own}", name.type, found)
                found = name
        return found

    return list(map(innermost, stacks))


def _name_modules(called: Collection[nn.Module], unheld: Collection[type]) -> dict[object, Module]:
    """By `id`, and by class for the outermost modules that are gone again, which `unheld` lists."""
    ids = set(map(id, called))
    trees = sorted(
        (list(root.named_modules()) for root in _roots(called)),
        key=lambda tree: (-sum(id(module) in ids for _, module in tree), len(tree)),
    )
    used = []
    for tree in trees:  # A module that two models share belongs to the one that the step used more.
        if own := ids.intersection(id(module) for _, module in tree):
            used.append(tree)
            ids -= own
    order = {id(module): position for position, module in enumerate(called)}
    used.sort(key=lambda tree: min(order.get(id(module), len(order)) for _, module in tree))

    several = sum(len(tree) > 1 for tree in used) > 1  # Their paths could clash.
    names: dict[object, Module] = {}
    classes: Counter[str] = Counter()

    def outermost(kind: type) -> Module:
        classes[kind.__name__] += 1
        return Module(_numbered(kind.__name__, classes[kind.__name__]), kind.__name__)

    for (_, root), *inner in used:
        by_path = {"": names.setdefault(id(root), outermost(type(root)))}
        prefix = f"{by_path[''].path}." if several else ""
        for path, module in inner:
            parent = by_path.get(path.rpartition(".")[0], by_path[""])
            by_path[path] = Module(prefix + path, type(module).__name__, parent)
            names.setdefault(id(module), by_path[path])
    return names | {kind: outermost(kind) for kind in unheld}


def _numbered(name: str, number: int) -> str:
    return f"{name}_{number}" if number > 1 else name


def _roots(called: Collection[nn.Module]) -> list[nn.Module]:
    """The modules that no other holds. The outermost is often never called, as with `generate`."""
    objects = gc.get_objects()
    # By type, since `isinstance` would run the code of lazy proxies.
    types = {each for each in set(map(type, objects)) if issubclass(each, nn.Module)}
    modules = {id(each): each for each in (*called, *objects) if type(each) in types and _is_whole(each)}
    held = {id(child) for module in modules.values() for child in module.children()}
    return [module for key, module in modules.items() if key not in held]


def _is_whole(module: nn.Module) -> bool:
    """Whether the module's constructor has finished. It may have failed, or be running."""
    return "training" in vars(module)
