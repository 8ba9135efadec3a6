"""The options of `read_series`, and the record of them that a table and a run carry."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Self, TypedDict

import pandas as pd

_ATTRS_KEY = "tsfast_file_format"


class ReadOptions(TypedDict, total=False):
    """An option that is absent or None is detected from the file."""

    time_column: str | None  # the column of dates or numeric times
    id_column: str | Sequence[str] | None  # the columns that name each row's series; [] for none
    missing: Sequence[float] | None  # codes for a missing value; [] if every number is data
    dayfirst: bool | None  # whether 01/02/2024 is in February
    date_format: str | None  # a `strptime` format
    time_zone: str | None  # the IANA time zone of the opening hours, for timestamps with a UTC offset
    decimal: str | None  # "." or ","
    separator: str | None  # the character between fields
    encoding: str | None  # required for anything but UTF-8, UTF-16 and cp1252
    duplicates: str | None  # merge rows with one timestamp by their "first", "last" or "mean" value


@dataclass(frozen=True)
class FileFormat:
    """How a file was read: the options that the caller gave, and the values that were detected for the others."""

    given: ReadOptions = field(default_factory=ReadOptions)
    detected: ReadOptions = field(default_factory=ReadOptions)

    def __post_init__(self) -> None:
        if unknown := {*self.given.keys(), *self.detected.keys()} - ReadOptions.__optional_keys__:
            raise TypeError(f"unknown reading options: {', '.join(sorted(unknown))}")

    @classmethod
    def from_table(cls, table: pd.DataFrame | pd.Series) -> Self | None:
        """The format of the file that `read_series` read `table` from, or None for any other table."""
        return cls(**table.attrs[_ATTRS_KEY]) if _ATTRS_KEY in table.attrs else None

    def attach_to(self, table: pd.DataFrame) -> None:
        table.attrs[_ATTRS_KEY] = asdict(self)  # plain data, because `to_parquet` writes `attrs` as JSON
