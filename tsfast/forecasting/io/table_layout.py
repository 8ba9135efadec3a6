"""Find the table in a text file: its separator, its header, and the rows that hold data."""

import io
import re
from pathlib import Path

import charset_normalizer
import numpy as np
import pandas as pd

from tsfast.forecasting.diagnostics import InputError, format_list, logger
from tsfast.forecasting.io.dates import resembles_date
from tsfast.forecasting.io.numerals import BLANK, MAX_VALUE_LENGTH, is_number

TIME_NAME = re.compile(
    r"(^|[\W_])(date(time)?|datum|fecha|time(stamp)?|zeit|year|month|week|day|period|step|epoch|ds|ts|t)($|[\W_])",
    re.IGNORECASE,
)
# In order of priority. The comma is low because it also occurs inside numbers and dates.
_SEPARATORS = "\t;|, "
_SAMPLE_ROWS = 40
_JSON = re.compile(r'\s*(\{\s*"|\[\s*[\[{"\d-])')
_MAX_BYTES = 2 * 10**9
MAX_COLUMNS = 20_000
_MAX_HEADER_ROWS = 1000


def read_text(path: Path, encoding: str | None) -> str:
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"larger than {_MAX_BYTES // 10**9} GB; keep fewer rows or columns")
    content = path.read_bytes()
    if encoding is None:
        match = charset_normalizer.from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0).best()
        if match is None:
            raise InputError("not text in UTF-8, UTF-16 or cp1252; save it as CSV, or name its --encoding")
        if match.encoding == "cp1252" and not content.isascii():
            logger.warning(
                "%s is not UTF-8 and was read as cp1252; if its names look garbled, name its --encoding", path
            )
        return str(match)
    try:
        return content.decode(encoding).removeprefix("\ufeff")
    except (LookupError, UnicodeError) as error:
        raise InputError(f"--encoding {encoding}: {error}") from None


def _count_columns(text: str, separator: str) -> int:
    """The field count of the widest row. Every row is padded to it, so it determines the memory use."""
    if '"' in text:
        padding = "" if separator == " " else " *+"
        text = re.sub(f'(?<![^{re.escape(separator)}\\n]){padding}(?:"[^"]*+")++', "x", text)
    if separator == " ":
        text = re.sub("  +", " ", text)
    widths = [line.count(separator) + 1 for line in text.split("\n")]
    width = max(widths)
    description = f"row {widths.index(width) + 1} has {width:,} fields"
    if width > MAX_COLUMNS:
        raise InputError(f"{description}, and the limit is {MAX_COLUMNS:,}; give each time step a row of its own")
    if width > 1000 and len(widths) < 10:
        raise InputError(f"{description} in a table of under 10 rows; give each time step a row of its own")
    if width * len(widths) > 10 * sum(widths) + 10**6:
        raise InputError(f"{description}, far more than the others; quote values that hold the separator")
    return width


def split_cells(text: str, separator: str | None) -> tuple[pd.DataFrame, str]:
    """The non-empty rows as text, indexed by the row numbers that a spreadsheet shows, and the separator."""
    if "\0" in text:
        raise InputError("not a text table; save it as CSV, or name its --encoding")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    lines = [line for line in text.split("\n") if line.strip()]
    if not lines:
        raise InputError("the file is empty")
    if _JSON.match(text) and lines[-1].rstrip().endswith(("]", "}")):
        raise InputError("this is JSON, not a table; save it as CSV")
    if len(lines) == 1:
        raise InputError("found one line and no rows under it; give each time step a row of its own")
    if separator is None:
        sample = [re.sub(r'"[^"]*"', "", line) for line in lines[:: len(lines) // _SAMPLE_ROWS + 1]]
        separator = next(
            (candidate for candidate in _SEPARATORS if 2 * sum(candidate in line for line in sample) > len(sample)), ","
        )
    elif len(separator := separator.replace(r"\t", "\t")) != 1:
        raise InputError(f"--separator must be one character, not {separator!r}")
    try:
        cells = pd.read_csv(
            io.BytesIO(text.encode()),
            sep=separator,
            names=range(_count_columns(text, separator)),
            index_col=False,
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        raise InputError(f"not a table; look for an unclosed quotation mark ({str(error).strip()})") from None
    cells.index += 1
    return cells[(cells.to_numpy() != "").any(axis=1)], separator


def _infer_cell_type(cell: str) -> str:
    if len(cell) > MAX_VALUE_LENGTH:
        return "text"
    if BLANK.fullmatch(cell.strip()):
        return "blank"
    if is_number(cell):
        return "number"
    return "date" if resembles_date(cell) else "text"


def infer_column_types(cells: pd.DataFrame) -> pd.Series:
    """The most frequent cell type of each column (number, date, text or blank), in a sample of the second half."""
    sample = cells.iloc[len(cells) // 2 :: len(cells) // (2 * _SAMPLE_ROWS) + 1].map(_infer_cell_type)
    return sample.apply(lambda cell_types: next(iter(cell_types[cell_types != "blank"].mode()), "blank"))


def _find_header(preamble: pd.DataFrame, has_data: pd.Series, separator: str) -> pd.Series:
    """Among titles, sentences, group names and units, the header is the row that names the most data columns."""

    def count_extra_names(row: int) -> int:
        return int((preamble.loc[row, ~has_data] != "").sum())

    def rank_row(row: int) -> tuple[int, ...]:
        names = preamble.loc[row, has_data]
        cell_types = names.map(_infer_cell_type)
        # Between spaces no field can be empty, so a row with extra fields is a sentence.
        is_sentence = separator == " " and count_extra_names(row) > 0
        name_count, text_count = (cell_types != "blank").sum(), (cell_types == "text").sum()
        has_time_name = any(map(TIME_NAME.search, names))
        return not is_sentence, name_count, text_count, has_time_name, -count_extra_names(row), names.nunique(), row

    row = max(preamble.index, key=rank_row)
    if separator == " " and count_extra_names(row):
        raise InputError(
            f"row {row} has more words than the table has columns ({has_data.sum()}), so it is not a header; "
            "add a row with one name per column, and quote names that contain spaces"
        )
    return preamble.loc[row]


def _join_stacked_header(preamble: pd.DataFrame) -> pd.Series | None:
    """pandas and yfinance write a row for each level of the names, then one that names only the time."""
    preamble = preamble.loc[:, (preamble != "").any()]
    is_filled = (preamble != "").to_numpy()
    if len(preamble) < 3 or not is_filled[-3:-1].all() or is_filled[-1, 1:].any():
        return None
    levels = preamble[is_filled.all(axis=1)].iloc[:, 1:]
    varying_levels = levels[levels.nunique(axis=1) > 1]
    names = (levels[:1] if varying_levels.empty else varying_levels).agg(" ".join)
    return pd.Series([preamble.iat[-1, 0], *names], preamble.columns, name=preamble.index[-1])


def _has_row_names(body: pd.DataFrame, names: list[str]) -> bool:
    """R numbers the rows in a first column that the header leaves out, so the time is one column after its name."""
    if body.shape[1] <= len(names) or not (body[0].str.isdigit().all() and body[0].is_unique):
        return False
    time = body[1 + next((position for position, name in enumerate(names) if TIME_NAME.search(name)), 0)]
    steps = pd.to_numeric(time, errors="coerce").diff().iloc[1:]
    return _infer_cell_type(time.iloc[0]) == "date" or (steps.nunique() == 1 and steps.min() > 0)


def _apply_header(body: pd.DataFrame, header: pd.Series) -> pd.DataFrame:
    names = header.reindex(body.columns, fill_value="").str.strip()
    is_filled = body.to_numpy() != ""
    width = max(position for position, name in enumerate(names) if name) + 1
    if is_filled[:, width:].any() and _has_row_names(body, list(names[:width])):
        names, width = names.shift(1, fill_value=""), width + 1
    if (is_too_long := is_filled[:, width:].any(axis=1)).any():
        row = is_too_long.argmax()
        field_count = np.flatnonzero(is_filled[row])[-1] + 1
        raise InputError(
            f"row {body.index[row]} has {field_count} fields but the header in row {header.name} names {width}, so "
            "the columns cannot be matched; name every column, and quote values that hold the separator"
        )
    return body.set_axis(list(names), axis=1).loc[:, is_filled.any(axis=0) | (names != "").to_numpy()]


def find_table(cells: pd.DataFrame, separator: str) -> pd.DataFrame:
    """The data rows under their column names, which are empty where the file gives none."""
    column_types = infer_column_types(cells)
    numeric_columns = column_types.index[column_types == "number"]
    key_column = next(iter([*column_types.index[column_types == "date"], *numeric_columns]), None)
    if key_column is None:
        raise InputError("found no rows of dates or numbers; if there are some, name the --separator")

    def has_key(row: int) -> bool:
        return _infer_cell_type(cells.at[row, key_column]) in ("date", "number")

    def get_value_types(row: int) -> set[str]:
        return set(cells.loc[row, numeric_columns].map(_infer_cell_type)) - {"blank"}

    def is_data_row(row: int) -> bool:
        return has_key(row) and (numeric_columns.empty or get_value_types(row) & {"number", "text"} == {"number"})

    top_rows = cells.index[:_MAX_HEADER_ROWS]
    first_row = next(filter(is_data_row, top_rows), None) or next(filter(has_key, top_rows), None)
    if first_row is None:
        raise InputError(f"found no dates or numbers in the first {_MAX_HEADER_ROWS:,} rows; remove what is above them")
    last_row = next(filter(has_key, cells.index[::-1]))
    data = cells.loc[first_row:last_row]
    for row in data.index[~data[key_column].str.contains(r"\d")][:_MAX_HEADER_ROWS]:
        if get_value_types(row) == {"text"} and (cells.loc[row] != "").sum() > 1:
            raise InputError(f"row {row} is the header of a second table; keep one table in each file")

    preamble = cells.loc[[row for row in top_rows[top_rows < first_row] if not has_key(row)]]
    header = _join_stacked_header(preamble)
    if header is None and not preamble.empty:
        header = _find_header(preamble, pd.Series((data.to_numpy() != "").any(axis=0), data.columns), separator)
    header_row = 0 if header is None else header.name
    unit_rows = [row for row in preamble.index if row > header_row and "number" not in get_value_types(row)]
    if skipped_rows := unit_rows + list(cells.index[cells.index > last_row]):
        texts = (" ".join(filter(None, cells.loc[row]))[:40] for row in skipped_rows)
        logger.warning("skipped rows without a timestamp: %s", format_list(texts, limit=3))
    body = cells.loc[header_row + 1 : last_row].drop(index=unit_rows)
    return body.set_axis([""] * body.shape[1], axis=1) if header is None else _apply_header(body, header)
