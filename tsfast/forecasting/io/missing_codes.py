"""Find codes for a missing value, such as -9999, without mistaking an outlier for one.

A code must both have a conventional value and be isolated from the data of its column.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal

import numpy as np
import pandas as pd

from tsfast.forecasting.diagnostics import InputError, format_list, logger

_NINES = [float("9" * digits + tail) for digits in range(2, 11) for tail in ("", ".9", ".99", ".999")]
_INTEGER_LIMITS = [2**bits - offset for bits in (15, 16, 31, 32) for offset in (0, 1)]
_CODE_MAGNITUDES = np.array([*_NINES, *_INTEGER_LIMITS, 888, 999.25, 6999, 7777, 7999, 8888, 9998])
_SENSOR_CODE = -200
# netCDF and similar formats fill with 1e20, 9.97e36 or the largest float32.
_FILL_VALUES = (1e20, 3.5e38)


def _is_out_of_range(value: float, data: np.ndarray, spreads: float = 1) -> bool:
    """Whether `value` is outside the range of `data` by more than `spreads` times its 1% to 99% quantile range."""
    low, high = np.quantile(data, [0.01, 0.99])
    return bool(max(data.min() - value, value - data.max()) > spreads * (high - low))


def _is_isolated(value: float, data: np.ndarray) -> bool:
    """Far out of range, or well below a column that is otherwise never negative."""
    if _is_out_of_range(value, data):
        return True
    return bool(value < 0 <= data.min() and data.min() - value > min(50, 10 * np.median(np.diff(np.unique(data)))))


def _is_overrepresented(count: int, data: np.ndarray) -> bool:
    """Whether `count` is at least five times that of any non-zero value in `data`."""
    return count >= 5 * int(np.unique(data[data != 0], return_counts=True)[1].max(initial=1))


def _is_spike_below_zero(value: float, count: int, data: np.ndarray) -> bool:
    """Whether the only negative value is not the tail of the distribution: it is detached from it, or more frequent."""
    distinct, counts = np.unique(data, return_counts=True)
    if distinct[0] < 0:
        return False
    is_detached = distinct[0] - value > 2 * np.median(np.diff(distinct))
    return bool(is_detached or count > 2 * counts[distinct > 0][:5].max(initial=2))


def _find_candidates(values: np.ndarray) -> Iterator[tuple[float, bool]]:
    """Each likely code among a column's values, and whether it is certain."""
    is_huge = np.abs(values) >= _FILL_VALUES[0]
    if len(np.unique(values[is_huge])) > 3:  # the data itself has this magnitude
        return
    rounded = np.where(is_huge, 0, values).round(3)  # -999.9 may have passed through float32
    resembles_code = is_huge | np.isin(np.abs(rounded), _CODE_MAGNITUDES) | (values == _SENSOR_CODE)
    data = values[~resembles_code]
    for value, count in Counter(np.sort(values[resembles_code]).tolist()).items():
        if abs(value) >= _FILL_VALUES[0]:
            if abs(value) > 1e6 * np.abs(data).max(initial=0):
                yield value, abs(value) <= _FILL_VALUES[1]
        elif value > 0:  # prices are capped at 9999 too
            if len(data) and _is_out_of_range(value, data):
                yield value, False
        elif not len(data):
            yield value, value != _SENSOR_CODE
        elif _is_isolated(value, data):
            yield value, value != _SENSOR_CODE or count > 1
        elif value != _SENSOR_CODE and (_is_out_of_range(value, data, 0.25) or _is_overrepresented(count, data)):
            yield value, False

    # Any other round number, such as -1 or -9.99, is a candidate only as a recurring minimum.
    minimum = data.min(initial=0)
    count, larger = int((data == minimum).sum()), data[data > minimum]
    is_round = len(set(f"{-minimum:g}") - set("0.")) == 1
    is_candidate = minimum < 0 and is_round and count > 2 and len(np.unique(larger)) >= 10
    if is_candidate and (_is_isolated(minimum, larger) or _is_spike_below_zero(minimum, count, larger)):
        yield minimum, False


def _format_codes(codes: Iterable[float]) -> str:
    """Formatted for a command line: argparse would read -1e+30 as a flag."""
    texts = (f"{code:.10g}" for code in sorted(set(codes)))
    return " ".join(f"{Decimal(text):f}" if text.startswith("-") else text for text in texts)


def _report_ambiguous_codes(table: pd.DataFrame, candidates: dict[str, dict[float, bool]], is_resolved: bool) -> None:
    entries = [(name, code, is_certain) for name, codes in candidates.items() for code, is_certain in codes.items()]
    if not (ambiguous := [(name, code) for name, code, is_certain in entries if not is_certain]):
        return
    name, code = ambiguous[0]
    message = (
        f"column {name!r} holds {code:.10g} at {table[name].eq(code).idxmax()}, which may be a code for a missing value"
    )
    if is_resolved:
        logger.warning("%s; it is kept, since --missing does not name it", message)
        return
    as_codes = _format_codes(code for _, code in ambiguous)
    as_data = _format_codes(code for _, code, is_certain in entries if is_certain) or "none"
    raise InputError(f"{message}; pass --missing {as_codes} if so, or --missing {as_data} if it is data")


def mask_missing_codes(table: pd.DataFrame, missing: Sequence[float] | None) -> pd.DataFrame:
    """`table` with NaN for its codes: the certain ones, and those in `missing`.

    Without `missing`, an ambiguous value is an error. With an empty one, every number is data.
    """
    if missing is not None and not len(missing):
        return table
    values = table.to_numpy(np.float64)
    is_missing = np.zeros(values.shape, dtype=bool)
    for code in () if missing is None else missing:
        is_missing |= np.isclose(values, code, rtol=1e-7, atol=0)
    candidates = {}
    for name, column, is_column_missing in zip(table, values.T, is_missing.T, strict=True):
        candidates[name] = dict(_find_candidates(column[np.isfinite(column) & ~is_column_missing]))
        is_column_missing |= np.isin(column, [code for code, is_certain in candidates[name].items() if is_certain])
    _report_ambiguous_codes(table, candidates, is_resolved=missing is not None)
    if not is_missing.any():
        return table
    logger.warning(
        "read %s as missing, in %d of the cells of %s; --missing none keeps every number",
        _format_codes(values[is_missing]),
        is_missing.sum(),
        format_list(table.columns[is_missing.any(axis=0)]),
    )
    return table.mask(is_missing)
