"""Taking the data out of a trace, and leaving the work. The recorder and `share` both do so through here.

It runs inside the recorded program, so it needs nothing but the standard library.
"""

from etreplay.operators import traits
from etreplay.trace.model import Node
from etreplay.transforms.scrub.magnitudes import coarsen
from etreplay.transforms.scrub.views import move_views


def places_views(name: str) -> bool:
    return name in traits.CUTS or name in traits.OFFSET_AT


def scrub(nodes: list[Node], has_results: bool = True) -> None:
    """Changes the nodes, which are in start order. Those with a stand-in get the attribute `stand_ins`."""
    for node in {*move_views(nodes), *coarsen(nodes, has_results)}:
        node.attrs["stand_ins"] = True
