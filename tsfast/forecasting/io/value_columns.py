"""Select the columns that hold series: not text, row counters, identifiers or parts of the date."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tsfast.forecasting.diagnostics import InputError, format_list, logger
from tsfast.forecasting.io.numerals import BLANK, parse_numbers
from tsfast.forecasting.io.time_columns import is_derived_from_time

_UNNAMED = re.compile(r"|Unnamed: \d+(\.\d+)?")
_INDEX_NAME = re.compile(r"index|idx|id|row|level_0|n[or]\.?|#", re.IGNORECASE)
_IDENTIFIER_NAME = re.compile(r"(?i:.+[\W_]id|lat(itude)?|lon(gitude)?|elevation)|[Ii]d")  # "ID" is also a state
_NUMBER_WITH_SUFFIX = re.compile(r"\W{0,2}\d[\d.,]*\s*([^\d\s]{1,8})")
_MIN_COUNTER_ROWS = 10  # fewer measurements can be evenly spaced by chance


def label_columns(cells: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Give every column a name, and list the columns that are a saved row index."""
    names: list[str] = []
    index_columns: list[str] = []
    for position, (name, column) in enumerate(cells.items()):
        is_unnamed = _UNNAMED.fullmatch(name)
        names.append(f"column {position + 1}" if is_unnamed else name)
        is_candidate = (is_unnamed and position == len(index_columns)) or _INDEX_NAME.fullmatch(name)
        if is_candidate and column.str.fullmatch(r"\d{1,9}").all() and column.is_unique:
            # A filtered DataFrame saves an index with gaps, under a header that names only the other columns.
            may_have_gaps = is_unnamed and any(cells.columns)
            if may_have_gaps or np.ptp(column.astype(int)) == len(column) - 1:
                index_columns.append(names[-1])
    if duplicate_names := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"several columns are named {format_list(duplicate_names)}; give each its own name")
    return cells.set_axis(names, axis=1), index_columns


def _is_identifier(column: pd.Series) -> bool:
    """True for evenly spaced integers (counters, constant ids, Unix times) and for columns that are named as ids."""
    values = column.to_numpy()
    is_integer = bool((values == values.round()).all())
    if _IDENTIFIER_NAME.fullmatch(str(column.name)) and (column.nunique() == 1 or (is_integer and column.is_unique)):
        return True
    if not is_integer or len(values) < _MIN_COUNTER_ROWS or not values.any():
        return False
    return bool(np.ptp(np.diff(np.sort(values))) == 0)


def _describe_text_column(column: pd.Series) -> str:
    example = next((cell.strip() for cell in column if not BLANK.fullmatch(cell.strip())), "")
    if match := _NUMBER_WITH_SUFFIX.fullmatch(example):
        return f"{column.name!r} (remove the suffix {match[1]!r} from values such as {example!r})"
    return repr(column.name)


def parse_value_columns(cells: pd.DataFrame, index: pd.Index, decimal: str, requested: Sequence[str]) -> pd.DataFrame:
    """The series as floats on `index`. A column that `requested` names, alone or after an id, is never skipped."""
    requested_names = {name.casefold() for name in requested}
    series, non_numeric, identifiers, time_parts = {}, [], [], []
    for name, column in cells.items():
        values = parse_numbers(column, decimal)
        is_requested = name.casefold() in requested_names
        if values is None and is_requested:
            raise InputError(f"found no numbers in column {_describe_text_column(column)}")
        is_requested = is_requested or any(other.endswith(f" {name.casefold()}") for other in requested_names)
        if values is None or (values.isna().all() and not is_requested):
            non_numeric.append(_describe_text_column(column))
        elif not is_requested and is_derived_from_time(values, index):
            time_parts.append(name)
        else:
            series[name] = values.to_numpy()
            if not is_requested and _is_identifier(values):
                identifiers.append(name)

    if len(identifiers) == len(cells.columns):  # the file has no other column that could be the series
        identifiers = []
    if len(series) == len(identifiers):
        skipped = [*non_numeric[:3], *(f"{name!r} (an identifier; --columns selects it)" for name in identifiers[:3])]
        raise InputError("; skipped ".join(["found no column of numbers beside the time column", *skipped]))
    if non_numeric:
        logger.warning("skipped columns without numbers: %s", ", ".join(non_numeric))
    if time_parts:
        logger.warning("skipped columns that repeat the time: %s", format_list(time_parts))
    table = pd.DataFrame(series, index)
    if identifiers:
        logger.warning("skipped row counters and identifiers: %s; --columns selects them", format_list(identifiers))
        table = table.drop(columns=identifiers)
    return table
