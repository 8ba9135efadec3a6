"""Text cells to floats, with either decimal mark and any grouping of thousands."""

import re
from contextlib import suppress

import numpy as np
import pandas as pd

from tsfast.forecasting.diagnostics import InputError

# Spellings of "no value", spreadsheet errors such as #DIV/0! among them.
BLANK = re.compile(r"|[-\u2013\u2014?.*]+|n/?a|nan|null|none|missing|<na>|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
MAX_VALUE_LENGTH = 400  # a longer cell is prose, on which the patterns would be slow
_UNIT = re.compile(r"(?<![\d.,])[$€£¥]\s*|\s*[$€£¥%]$")
_NEGATIVE = re.compile(r"^\((.*)\)$|^(.*\d)-$")
_GROUPING = {".": r"[,'\u2019\s]", ",": r"[.'\u2019\s]"}
_NUMBER = {
    mark: re.compile(rf"[-+]?(?=\{mark}?\d)(\d*|[1-9]\d{{0,2}}({group}\d{{3}})+)(\{mark}\d*)?([eE][-+]?\d+)?")
    for mark, group in _GROUPING.items()
}


def _strip_symbols(cell: str) -> str:
    """Drop a currency or percent sign, and move the minus to the front."""
    if len(cell) > MAX_VALUE_LENGTH:
        return "text"
    return _NEGATIVE.sub(r"-\1\2", _UNIT.sub("", cell.strip().replace("\u2212", "-")))


def _find_valid_decimal_marks(cell: str) -> list[str]:
    """The decimal marks under which `cell` is a number."""
    numeral = _strip_symbols(cell)
    return [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(numeral)]


def is_number(cell: str) -> bool:
    return bool(_find_valid_decimal_marks(cell))


def find_decimal_mark(cells: pd.DataFrame, separator: str, default: str | None = None) -> str | None:
    """The decimal mark of the first unambiguous number, or else `default`."""
    ambiguous_cell = None
    for name, column in cells.items():
        text = "".join(column.to_numpy())
        if "." not in text and "," not in text:
            continue
        for row, cell in column.drop_duplicates().items():
            marks = _find_valid_decimal_marks(cell) if "." in cell or "," in cell else []
            if len(marks) == 1:
                return marks[0]
            # In a comma-separated file, 1.234 is taken to be a fraction.
            if marks and not ambiguous_cell and (separator != "," or "," in cell):
                ambiguous_cell = f"row {row}, column {name!r}: {cell!r}"
    if ambiguous_cell and not default:
        raise InputError(
            f"{ambiguous_cell} could hold a decimal mark or a thousands separator, and no other number is unambiguous; "
            "give the decimal mark with --decimal . or --decimal ,"
        )
    return default


def _parse_float(cell: str, decimal: str) -> float | None:
    numeral = _strip_symbols(cell)
    if _NUMBER[decimal].fullmatch(numeral):
        return float(re.sub(_GROUPING[decimal], "", numeral).replace(",", "."))
    return np.nan if BLANK.fullmatch(cell.strip()) else None


def _parse_plain_floats(column: pd.Series, decimal: str) -> np.ndarray | None:
    """The vectorised path, for columns in which every cell is an ungrouped finite number or empty."""
    text = "\0".join(column.to_numpy())
    if "_" not in text and (decimal == "." or "." not in text):
        with suppress(ValueError):
            cells = column.to_numpy() if decimal == "." else np.array(text.replace(",", ".").split("\0"), dtype=object)
            values = np.where(cells == "", "nan", cells).astype(np.float64)
            return None if np.isinf(values).any() else values
    return None


def parse_numbers(column: pd.Series, decimal: str) -> pd.Series | None:
    """Floats with NaN for blanks, or None for a column of text. Text among numbers is an error."""
    if (values := _parse_plain_floats(column, decimal)) is not None:
        return pd.Series(values, index=column.index, name=column.name)
    parsed = {cell: _parse_float(cell, decimal) for cell in column.unique()}
    unreadable = [cell for cell, value in parsed.items() if value is None]
    if not unreadable:
        return column.map(parsed).astype(np.float64)
    if not any(map(is_number, parsed)):
        return None
    cell = unreadable[0]
    location = f"row {column.eq(cell).idxmax()}, column {column.name!r}: {cell[:60]!r}"
    if is_number(cell):
        raise InputError(f"{location} does not fit the decimal mark {decimal!r}; correct it, or set --decimal")
    raise InputError(f"{location} is not a finite number; correct or clear the cell, or pick other --columns")
