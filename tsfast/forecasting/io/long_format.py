"""Long-format tables, in which id columns say which series each row belongs to."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tsfast.forecasting.diagnostics import InputError, format_list
from tsfast.forecasting.io.table_layout import MAX_COLUMNS, TIME_NAME

_ID_NAME = re.compile(
    r"(.*[\W_])?id|(series|store|shop|item|sku|product|dept|station|site|sensor|device|meter|ticker|symbol|customer"
    r"|client|region|zone|country|city|location)[\W_]?(id|no|nbr|number|code|name)?",
    re.IGNORECASE,
)
# Columns with these names label periods of one series.
_LABEL_NAME = re.compile(
    r"season|quarter|holiday|event|status|flag|quality|note|comment|source|phase|split|tz", re.IGNORECASE
)
_MIN_KEY_GROWTH = 1.25  # the least factor by which an id column multiplies the number of distinct keys
_MAX_CELLS_PER_ROW = 10


def _factorize_categories(cells: pd.DataFrame, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Integer codes for each of the columns `names` that has at least two values, which recur."""
    categories = {name: pd.factorize(cells[name])[0] for name in names}
    return {name: codes for name, codes in categories.items() if 1 <= codes.max() < len(cells) // 2}


def _select_key_columns(time_codes: np.ndarray, categories: dict[str, np.ndarray]) -> list[str]:
    """Greedily add columns to the time until the key stops growing. Columns that are named as ids have priority."""
    key_columns, keys = [], time_codes
    while categories:
        joint_keys = {name: pd.factorize(keys * len(keys) + codes)[0] for name, codes in categories.items()}
        candidates = [name for name in joint_keys if joint_keys[name].max() + 1 >= _MIN_KEY_GROWTH * (keys.max() + 1)]
        if not candidates:
            break
        key_columns.append(max(candidates, key=lambda name: (bool(_ID_NAME.fullmatch(name)), joint_keys[name].max())))
        keys = joint_keys[key_columns[-1]]
    return [name for name in categories if name in key_columns]


def find_id_columns(
    cells: pd.DataFrame, column_types: pd.Series, index: pd.Index, requested: Sequence[str]
) -> list[str]:
    """The columns that name each row's series, if any. Where the rows could also be one series, that is an error."""
    integer_columns = [
        name for name in cells if column_types[name] == "number" and cells[name].head(1000).str.isdigit().all()
    ]
    candidates = [
        name for name in cells if column_types[name] == "text" or (name in integer_columns and _ID_NAME.fullmatch(name))
    ]
    categories, time_codes = _factorize_categories(cells, candidates), pd.factorize(index)[0]
    if ids := _select_key_columns(time_codes, categories):
        return ids
    for name in candidates if requested and requested[0] not in cells else []:
        if any(f"{requested[0]} ".startswith(f"{value} ") for value in cells[name].unique()):
            return [name]  # `requested` names a series by its id

    for name, codes in categories.items():
        is_contiguous = np.count_nonzero(np.diff(codes)) == codes.max() and np.bincount(codes).min() > 1
        is_label = TIME_NAME.search(name) or _LABEL_NAME.search(name) or cells[name].eq("").any()
        if _ID_NAME.fullmatch(name) or (is_contiguous and not is_label):
            values = cells[name].unique()
            raise InputError(
                f"column {name!r} seems to name several series ({format_list(values, limit=3)}) that cover different "
                f"times; pick one with --columns {values[0]!r}, or pass --id-column none if "
                "the rows are all one series"
            )
    if index.has_duplicates:
        for name, codes in _factorize_categories(cells, integer_columns).items():
            key_count = len(np.unique(time_codes * len(time_codes) + codes))
            if len(cells) == key_count > 0.9 * (time_codes.max() + 1) * (codes.max() + 1):
                raise InputError(
                    f"timestamps repeat, once for each value of column {name!r}; if that names the series, pass "
                    f"--id-column {name!r}, and if it is part of the time, join it to the time column"
                )
    return []


def get_series_names(ids: pd.DataFrame) -> pd.Series:
    """The name of each row's series: its ids, joined by spaces."""
    first, *others = (column.str.strip() for _, column in ids.items())
    if first.eq("").any():
        raise InputError(f"row {first.eq('').idxmax()}, column {first.name!r}: the id is missing")
    return first.str.cat(others, sep=" ") if others else first


def pivot_to_wide(table: pd.DataFrame, names: pd.Series) -> pd.DataFrame:
    """A column for each id, or with several columns of values, one for each pair, named as in "north load"."""
    unique_names = names.unique()
    column_count = len(unique_names) * table.shape[1]
    if column_count > MAX_COLUMNS or len(unique_names) * table.index.nunique() > _MAX_CELLS_PER_ROW * len(table):
        raise InputError(
            f"the {len(unique_names)} ids in {names.name!r} are too many, or share too few timestamps, for one table; "
            "keep fewer of them in the file"
        )
    ids = names.to_numpy()
    # Duplicate timestamps within a series stay separate rows, which `normalize_table` merges or rejects.
    occurrence = table.groupby([table.index, ids]).cumcount().to_numpy()
    wide = table.set_axis(pd.MultiIndex.from_arrays([table.index, occurrence, ids])).unstack().droplevel(1)
    pairs = [(value, name) for name in unique_names for value in table]
    return wide[pairs].set_axis([name if table.shape[1] == 1 else f"{name} {value}" for value, name in pairs], axis=1)
