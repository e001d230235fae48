"""One call into torch.distributed, and what the ranks of a job have agreed about their calls."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from etreplay.core.notice import Notice
from etreplay.core.recorded import Group, TensorRef

IN_PLACE = ("all_reduce", "broadcast", "reduce")
POINT_TO_POINT = ("send", "recv")
REDUCING = ("all_reduce", "reduce", "reduce_scatter")
_CHUNKED = ("all_gather", "reduce_scatter", "gather", "scatter", "all_to_all")


@dataclass
class Collective:
    """A collective, or a send or receive, as one rank recorded it."""

    node: int
    name: str  # Of its node.
    form: str  # Its kind, or a variant of it such as all_gather_base or all_reduce_coalesced.
    inputs: list[TensorRef]
    outputs: list[TensorRef]  # A call that works in place has the same tensors on both sides.
    groups: tuple[Group, ...] = ()  # Those it may have run on, the likeliest first; one where the trace says.
    reduce_op: str | None = None
    peer: int | None = None  # Root, source or destination, as a rank within the group.
    tag: int = 0
    input_splits: tuple[int, ...] = ()
    output_splits: tuple[int, ...] = ()
    is_async: bool = True
    on_callers_stream: bool = False  # As synchronous calls are since torch 2.8; else on the backend's own.
    barrier_device: str = ""  # A barrier has no tensors to tell its backend by.
    work: tuple[Any, ...] | None = None  # The group and sequence number by which a recorded wait names it.
    replaces_custom_op: bool = False

    @property
    def kind(self) -> str:
        return kind_of(self.form)


def kind_of(form: str) -> str:
    return form.removesuffix("_base").removesuffix("_coalesced").removesuffix("_lists")


def bus_bytes(kind: str, nbytes: int, ranks: int, sent_bytes: int | None = None) -> float:
    """What crosses each link, as nccl-tests counts it. An uneven all-to-all gives its `sent_bytes`."""
    if sent_bytes is not None:
        return sent_bytes
    # Each rank already holds one of the chunks, so only the others travel.
    others = nbytes * (ranks - 1) / max(ranks, 1)
    return 2 * others if kind == "all_reduce" else others if kind in _CHUNKED else nbytes


class Terms(NamedTuple):
    """What the members of one call have settled, since no single trace shows it."""

    group: int  # A position in the agreement's groups.
    reduce_op: str | None = None
    avoids_overflow: bool = False  # The reduction was not recorded, and a sum would grow too large.
    source: int | None = None  # For a transfer: the sender's global rank.
    uneven: bool = False  # For an all-to-all: some member gives the sizes of its shares.


@dataclass
class Agreement:
    """How the ranks' calls match up. `graph/collectives/agreement.py` works it out before anything runs."""

    groups: list[Group]  # Every group in use, in the order in which all ranks create them.
    transfer_groups: set[int]  # The positions of those that carry sends.
    # By rank, then node. The nodes follow one order of the whole job, so the calls can be run one at a time.
    terms: dict[int, dict[int, Terms]]
    warnings: list[Notice] = field(default_factory=list)

    def for_rank(self, rank: int) -> "Agreement":
        return replace(self, terms={rank: self.terms[rank]})

    def groups_of(self, rank: int) -> dict[int, Group]:
        return {node: self.groups[terms.group] for node, terms in self.terms[rank].items()}
