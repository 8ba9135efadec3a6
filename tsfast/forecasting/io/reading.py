"""`read_series`: a delimited text file to floats on a sorted time index."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd

from tsfast.forecasting.diagnostics import InputError, format_flag, format_list, logger
from tsfast.forecasting.io.dates import detect_dayfirst
from tsfast.forecasting.io.file_format import FileFormat, ReadOptions
from tsfast.forecasting.io.long_format import find_id_columns, get_series_names, pivot_to_wide
from tsfast.forecasting.io.normalization import match_columns, normalize_table
from tsfast.forecasting.io.numerals import find_decimal_mark
from tsfast.forecasting.io.table_layout import find_table, infer_column_types, read_text, split_cells
from tsfast.forecasting.io.time_columns import ParsedTime, find_time, parse_numeric_time
from tsfast.forecasting.io.time_zones import is_time_zone
from tsfast.forecasting.io.value_columns import label_columns, parse_value_columns


def read_series(
    path: str | os.PathLike[str],
    *,
    columns: Sequence[str] | None = None,
    defaults: FileFormat | None = None,
    **options: Unpack[ReadOptions],
) -> pd.DataFrame:
    """Read a table of series, oldest row first. Blank cells stay NaN, so that training can tell them from data.

    Where the file is ambiguous, an `InputError` names the option that resolves it. The result records the options in
    its `attrs`, from which `train` stores them in the run.

    Args:
        columns: The series to read. By default, every numeric column but identifiers and parts of the date.
        defaults: The format of an earlier file, as `Run.read_series` passes it.
        options: `time_column`, `id_column`, `missing`, `dayfirst`, `date_format`, `time_zone`, `decimal`, `separator`,
            `encoding` and `duplicates`, as in `ReadOptions`. Each is detected from the file unless given.
    """
    defaults = defaults or FileFormat()
    explicit = _to_json_values(options)
    file_format = FileFormat(defaults.given | explicit)
    try:
        table = _read_table(Path(path), columns, file_format, defaults.detected)
    except InputError as error:
        inherited = [f"{format_flag(name)} {value!r}" for name, value in defaults.given.items() if name not in explicit]
        hint = f" (read with the run's {', '.join(inherited)}, which flags override)" if inherited else ""
        raise InputError(f"{path}: {error}{hint}") from None
    file_format.attach_to(table)
    return table


def _to_json_values(options: ReadOptions) -> Any:
    return {name: np.asarray(value).tolist() for name, value in options.items() if value is not None}


def _read_table(path: Path, columns: Sequence[str] | None, file_format: FileFormat, hints: ReadOptions) -> pd.DataFrame:
    """Fills `file_format.detected`. `hints` holds what was detected in an earlier file, and resolves ambiguities."""
    options, detected = file_format.given, file_format.detected
    if options.get("decimal") not in (None, ".", ","):
        raise InputError(f"--decimal must be . or , and not {options['decimal']!r}")
    if (time_zone := options.get("time_zone")) and not is_time_zone(time_zone):
        raise InputError(f"--time-zone must be an IANA name such as America/New_York, not {time_zone!r}")

    cells, separator = split_cells(read_text(path, options.get("encoding")), options.get("separator"))
    detected["separator"] = separator
    if separator != hints.get("separator"):  # another program wrote this file, with its own conventions
        hints = {"time_column": hints.get("time_column")}
    cells, index_columns = label_columns(find_table(cells, separator))
    column_types = infer_column_types(cells)

    def get_decimal_mark(numeric_cells: pd.DataFrame) -> str:
        if not (mark := options.get("decimal") or detected.get("decimal")):
            mark = detected["decimal"] = find_decimal_mark(numeric_cells, separator, hints.get("decimal"))
        return mark or "."

    time_options: ReadOptions = {"dayfirst": hints.get("dayfirst"), **options}
    time = find_time(cells, column_types, index_columns, time_options, preferred_column=hints.get("time_column"))
    if isinstance(time, str):
        time = ParsedTime(parse_numeric_time(cells[time], get_decimal_mark(cells)), [time])
    else:
        detected["dayfirst"] = detect_dayfirst(cells[time.columns[0]], time.index)
    detected["time_column"], index = time.columns[0], time.index
    if getattr(index, "tz", None):
        detected["time_zone"], index = str(index.tz), index.tz_convert("UTC")

    other_cells = cells.drop(columns=time.columns)
    if (id_column := options.get("id_column")) is None:
        id_columns = find_id_columns(other_cells, column_types, index, columns or [])
    else:
        id_columns = match_columns(other_cells.columns, [id_column] if isinstance(id_column, str) else id_column)
    if columns is None or id_columns:
        value_cells = other_cells.drop(columns=[*id_columns, *index_columns], errors="ignore")
    else:
        value_cells = cells[match_columns(cells.columns, columns)]

    table = parse_value_columns(value_cells, time.index, get_decimal_mark(value_cells), columns or []).set_axis(index)
    if id_columns:
        table = _split_by_id(table, cells[id_columns], columns)
    return normalize_table(table, options.get("duplicates"), list(table) if columns else None, options.get("missing"))


def _split_by_id(table: pd.DataFrame, ids: pd.DataFrame, columns: Sequence[str] | None) -> pd.DataFrame:
    """`columns` may name the file's value columns, or the series that are made from them."""
    if columns is not None and set(columns) <= set(table):
        table, columns = table[list(columns)], None
    wide = pivot_to_wide(table, get_series_names(ids))
    logger.warning("made a column for each value of %s: %s", format_list(ids), format_list(wide, limit=3))
    if columns is not None:
        wide = wide[match_columns(wide.columns, columns)].dropna(how="all")
    return wide
