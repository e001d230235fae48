"""Tables as CSV that a spreadsheet can open without running anything."""

import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import fields

from etreplay.core.text import printable
from etreplay.report.calls import mode_of
from etreplay.results.model import OpRow, Result, is_operator_benchmark

_FORMULA_STARTS = ("=", "+", "-", "@")
_LEFT_OUT = ("after", "repeats_us")
_CALL_COLUMNS = """node name overload phase arguments status reason count call_us replay_us kernel_us
original_us backward_us flops flops_per_s bytes bytes_per_s peak_bytes calls_per_sample nvtx"""


def op_columns() -> list[str]:
    return [field.name for field in fields(OpRow) if field.name not in _LEFT_OUT]


def op_values(op: OpRow, columns: list[str]) -> list[object]:
    return [" / ".join(op.scope) if name == "scope" else getattr(op, name) for name in columns]


def result_csv(result: Result) -> str:
    """A row for each op, or for each distinct call of an operator benchmark."""
    if is_operator_benchmark(result):
        return calls_csv([result])
    columns = op_columns()
    return _table_csv(columns, (op_values(op, columns) for op in result.ops))


def calls_csv(results: Sequence[Result]) -> str:
    """An operator benchmark as CSV, with a row for each mode and call."""
    columns = _CALL_COLUMNS.split()
    rows = (
        [mode_of(result), *(getattr(row, name) for name in columns)]
        for result in results
        for row in result.ops
    )
    return _table_csv(["mode", *columns], rows)


def _table_csv(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    output = io.StringIO()
    # Quoting all text keeps it in one cell where spreadsheets split at semicolons too.
    writer = csv.writer(output, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(headers)
    writer.writerows([_csv_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return output.getvalue()


def _csv_text(text: object) -> str:
    """A cell that no spreadsheet takes for a formula. Quoting is left to the CSV writer."""
    string = printable(text)
    return f"'{string}" if string.lstrip().startswith(_FORMULA_STARTS) else string
