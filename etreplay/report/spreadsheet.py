"""Tables as CSV that a spreadsheet can open without running anything."""

import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import fields

from etreplay.report.text import csv_text
from etreplay.results.model import OpRow, Result

_LEFT_OUT = ("after", "repeats_us")


def op_columns() -> list[str]:
    return [field.name for field in fields(OpRow) if field.name not in _LEFT_OUT]


def op_values(op: OpRow, columns: list[str]) -> list[object]:
    return [" / ".join(op.scope) if name == "scope" else getattr(op, name) for name in columns]


def result_csv(result: Result) -> str:
    """A row for each op."""
    columns = op_columns()
    return table_csv(columns, (op_values(op, columns) for op in result.ops))


def table_csv(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    output = io.StringIO()
    # Quoting all text keeps it in one cell where spreadsheets split at semicolons too.
    writer = csv.writer(output, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(headers)
    writer.writerows([csv_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return output.getvalue()
