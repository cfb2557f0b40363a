"""Excel and OpenDocument workbooks."""

import csv
import io
import warnings
from collections.abc import Collection
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any

import pandas as pd

from patchloom.errors import check_memory
from patchloom.reading.formats.text.delimited import parse_text
from patchloom.reading.table import Table


def read_spreadsheet(path: Path, text_columns: Collection[str]) -> Table:
    """Read the fullest sheet. It is converted to text, so that the rules for text files find its table."""
    from python_calamine import CalamineWorkbook

    check_memory(f"reading {path}", 100.0 * path.stat().st_size, "save it as CSV")
    with warnings.catch_warnings(action="ignore"), CalamineWorkbook.from_path(path) as book:
        sheets = list(map(book.get_sheet_by_name, book.sheet_names))
        sheet = max(sheets, key=lambda sheet: sheet.height * sheet.width)
        rows, others = sheet.to_python(), {other.name: other.height for other in sheets if other is not sheet}
    kinds = {(column, type(cell)) for row in rows for column, cell in enumerate(row)}

    def spelled(column: int, cell: Any) -> Any:
        # A time of day that runs past midnight comes as a date of 1900.
        if isinstance(cell, date) and (column, time) in kinds and cell.year <= 1900:
            cell = (pd.Timestamp(cell) - pd.Timestamp("1899-12-31")).to_pytimedelta()
        if isinstance(cell, timedelta):
            minutes, seconds = divmod(round(cell.total_seconds(), 3), 60)
            return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}"
        if isinstance(cell, date) and (column, datetime) in kinds:  # a date at midnight comes as a plain date
            return pd.Timestamp(cell).isoformat(" ", "milliseconds")
        return int(cell) if isinstance(cell, float) and cell.is_integer() else cell

    text = io.StringIO()
    csv.writer(text, delimiter="\t").writerows([spelled(*entry) for entry in enumerate(row)] for row in rows)
    table = parse_text(text.getvalue(), path, text_columns)
    for name, height in others.items():
        reason = f"they are on the sheet {name}, and only the fullest is read"
        table = replace(table, account=table.account.skipping(height, reason, f"that is {sheet.name}", height < 2))
    return table
