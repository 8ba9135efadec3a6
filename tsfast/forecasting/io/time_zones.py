"""The local time zone of a table, in which its opening hours stay the same across a clock change."""

import zoneinfo
from contextlib import suppress
from datetime import timezone

import pandas as pd

from tsfast.forecasting.io.file_format import FileFormat


def find_time_zone(utc_timestamps: pd.Series, utc_offsets: pd.Series) -> str:
    """The fixed offset if there is one, else the first IANA zone with the given offset on every day, else UTC."""
    if utc_offsets.nunique() == 1:
        return str(timezone(utc_offsets.iloc[0]))
    is_sampled = ~pd.concat([utc_timestamps.dt.normalize(), utc_offsets], axis=1).duplicated()
    samples = list(zip(utc_timestamps[is_sampled].array.to_pydatetime(), utc_offsets[is_sampled], strict=True))
    for name in sorted(zoneinfo.available_timezones()):
        zone = zoneinfo.ZoneInfo(name)
        if all(timestamp.astimezone(zone).utcoffset() == offset for timestamp, offset in samples):
            return name
    return "UTC"


def is_time_zone(name: str) -> bool:
    with suppress(KeyError, ValueError, OSError):
        return pd.Timestamp(0, tz=name).tz is not None
    return False


def get_local_time_zone(table: pd.DataFrame | pd.Series, index: pd.Index) -> str | None:
    """The zone of the file that `table` was read from, or else of `index`. None unless `index` has a zone."""
    if getattr(index, "tz", None) is None:
        return None
    file_format = FileFormat.from_table(table) or FileFormat()
    name = file_format.given.get("time_zone") or file_format.detected.get("time_zone") or str(index.tz)
    return name if is_time_zone(name) else str(timezone(index[-1].utcoffset()))  # dateutil's zones have no name
