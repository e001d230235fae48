"""Keeping torch's observer from crashing the program on tensors that it cannot describe.

The observer asks every tensor for its strides, which CSR, CSC, BSR, BSC and nested tensors do not have. For
an op that takes one, it gives up before pushing the op on its stack, and still pops when the op returns. Soon
it pops an empty stack, and the process dies. So the recorder puts spare entries there: labels that stay open
until the observer is gone, and therefore never reach the trace.
"""

import threading
from typing import Any

from etreplay.torch_private import recording

# Such ops read their tensors through these, which no dense tensor passes through.
ACCESSORS = {
    f"aten::{name}"
    for name in (
        *("crow_indices", "col_indices", "ccol_indices", "row_indices", "values", "_nnz"),
        *("_nested_tensor_size", "to_padded_tensor"),
    )
}
_FIRST_ENTRIES = 1000
_MORE_ENTRIES = 8  # For an accessor and the ops around it.


class SpareEntries:
    def __init__(self) -> None:
        self._labels: list[Any] = []
        self._threads: set[int] = set()

    def add(self) -> None:
        """To this thread's stack. Each thread has its own."""
        count = _MORE_ENTRIES if threading.get_ident() in self._threads else _FIRST_ENTRIES
        self._threads.add(threading.get_ident())
        self._labels += [recording.open_label("etreplay|spare") for _ in range(count)]

    def release(self) -> None:
        while self._labels:
            recording.close_label(self._labels.pop())
