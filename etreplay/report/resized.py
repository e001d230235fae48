"""What `etreplay resize` says of the size that it came to."""

import shlex

from etreplay.report.document import Document, Listing
from etreplay.report.units import size
from etreplay.results.resized import Resized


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
