"""Encode tables as CSV."""

import pandas as pd


def _escape_formula(name: str) -> str:
    """A spreadsheet would run a cell that starts with one of these as a formula."""
    return "'" + name if name.lstrip().startswith(("=", "+", "-", "@")) else name


def encode_csv(table: pd.DataFrame) -> bytes:
    """UTF-8, without the index. Series names are escaped in the header and in categorical columns."""
    table = table.rename(columns=_escape_formula)
    for position, dtype in enumerate(table.dtypes):
        if isinstance(dtype, pd.CategoricalDtype):
            table.isetitem(position, table.iloc[:, position].map(_escape_formula))
    text = table.to_csv(index=False, lineterminator="\n")
    # Excel takes a file without a byte-order mark to be in the legacy encoding.
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")


def encode_forecast_csv(forecast: pd.DataFrame) -> bytes:
    """The time index becomes the first column."""
    return encode_csv(forecast.reset_index(names=str(forecast.index.name or "time"), allow_duplicates=True))
