"""The reports of `etreplay share` and `etreplay resize`."""

import shlex

from etreplay.report.document import Document, Listing, first_lines
from etreplay.report.units import counted, size
from etreplay.results.transformed import Disclosure, Resized

_LISTED = 12
_REMOVED = (
    "tensor contents, narrow ranges, results of item(), labels, module names, source lines, kernel sources, "
    "the host, paths and dates. Scalars, indices and unknown strings have stand-ins"
)


def disclosure_document(found: Disclosure, folder: str) -> Document:
    tells = [
        f"The order of {counted(found.calls, 'operator call')} and the shapes, strides and dtypes of their "
        "tensors: the model's architecture, the batch size and the sequence length.",
        "Integer arguments, such as dimensions, the lengths of slices and a padding index, and the magnitude "
        "of each float.",
    ]
    if found.read_back:
        values = ", ".join(first_lines(list(map(str, sorted(found.read_back))), _LISTED))
        tells.append(f"These results of item(), since they are also sizes or integer arguments: {values}.")
    if found.has_times:
        tells.append("How long the step and its operators took.")
    if found.machines or found.releases:
        tells.append(f"What it ran on: {', '.join([*sorted(found.machines), *sorted(found.releases)])}.")
    if found.ranks > 1:
        tells.append(f"The {found.ranks:,} ranks' process groups.")
    if found.kernels:
        tells.append(f"The names of {counted(len(found.kernels), 'GPU kernel')} that operators launched.")
    return Document(
        f"Wrote a copy to share: {folder}",
        f"{counted(found.ranks, 'rank')}; replay it before you send it",
        facts=[("Left out", _REMOVED)],
        sections=[
            Listing("It still discloses", tells),
            Listing("It also discloses these custom operators", sorted(found.custom_operators), "warning"),
            Listing("Its replay will differ", _losses(found), "warning"),
        ],
    )


def _losses(found: Disclosure) -> list[str]:
    losses = []
    if found.lost_kernels:
        losses.append(
            f"Triton kernels cannot run without their sources, so {found.lost_kernels:,} launch(es) will be "
            "held or skipped. A recording made with --uncompiled needs none."
        )
    if found.lost_strings:
        names = ", ".join(first_lines(sorted(found.lost_strings), _LISTED))
        losses.append(f"These get stand-ins for their string arguments, which they may refuse: {names}.")
    return losses


def resized_document(resized: Resized, sizes: list[int], limit: str | None) -> Document:
    """`limit` is the memory that was to be filled, as the user gave it."""
    headline = f"Resized to {resized.size:,}"
    if limit:
        headline = f"The largest size that fits in {limit} is {resized.size:,}"
    if resized.limit:
        headline = f"Size {resized.size:,} fits in {limit}, and these recordings give no larger one"
    path = resized.path and shlex.quote(str(resized.path))
    return Document(
        headline,
        f"from recordings at sizes {', '.join(map(str, sorted(sizes)))}; nothing was run",
        facts=[
            ("Peak memory", f"about {size(resized.estimated_peak_bytes)} of tensors on one device"),
            ("Assumes", "that the program takes the same branches as at the recorded sizes"),
            ("Why no larger", resized.limit or ""),
            ("Next", f"etreplay {path}" if path else "add -o FOLDER to write the recording, and replay that"),
        ],
        sections=[Listing("The estimate leaves out", resized.left_out)],
    )
