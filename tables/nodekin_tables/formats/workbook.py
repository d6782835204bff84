"""Reads Excel and OpenDocument workbooks."""

import csv
import io

import pyarrow as pa

from nodekin_graph.errors import InputError, format_list, quote_value
from nodekin_graph.read_options import format_option

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")


def convert_sheet_to_csv(path: str, sheet_name: str | None) -> pa.Buffer:
    """Returns a sheet as UTF-8 CSV, so that its title, header and total are detected as in a text file.

    Without `sheet_name`, the workbook may have at most one sheet that is not empty.
    """
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        workbook = CalamineWorkbook.from_path(path)
        if sheet_name is not None and sheet_name not in workbook.sheet_names:
            raise InputError(
                f"{path} has no sheet {quote_value(sheet_name)}; "
                f"its sheets: {format_list(workbook.sheet_names)}"
            )
        names = [sheet_name] if sheet_name else workbook.sheet_names
        sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names]
    except CalamineError as error:
        raise InputError(f"{path} cannot be read as a workbook: {error}") from None
    sheets = [sheet for sheet in sheets if sheet.height]
    if len(sheets) > 1:
        raise InputError(
            f"{path} has {len(sheets)} sheets: {format_list(sheet.name for sheet in sheets)}. "
            f"Choose one with {format_option(path, 'sheet', 'NAME')}"
        )
    rows = sheets[0].to_python(skip_empty_area=False) if sheets else []
    text = io.StringIO()
    csv.writer(text).writerows(map(_format_cell, row) for row in rows)
    return pa.py_buffer(text.getvalue().encode())


def _format_cell(cell: object) -> object:
    if not isinstance(cell, float):
        return cell
    # A workbook stores 15 digits. A longer number is written as a float, so that it is rejected as an id.
    if abs(cell) >= 1e15:
        return f"{cell:.14E}"
    return int(cell) if cell.is_integer() else cell
