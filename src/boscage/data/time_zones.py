"""Identify the time zone of a datetime column, and convert timestamps to its local time.

A zone is identified by its IANA key, such as "America/New_York", or by a fixed offset, such as "+05:30". None is UTC.
"""

import bisect
import datetime as dt
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
from numpy.typing import NDArray

from boscage.data.values import ColumnValues, FactorizedValues

# The timestamps at which UTC offsets are looked up: weekly from 1900 to 2100. Outside, the nearest offset applies.
_SAMPLED_TIMESTAMPS = range(-2_208_988_800, 4_102_444_800, 7 * 86_400)
_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)


class OffsetTable(NamedTuple):
    """The UTC offsets of a zone, in seconds. `offsets[i]` applies from `starts[i]` on, and `starts[0]` is -inf."""

    starts: NDArray[np.float64]
    offsets: NDArray[np.float64]


def find_time_zone(native_column: Any, values: ColumnValues) -> str | None:
    """Return the zone of a datetime column of a `FrameAdapter`, or None if its `values` have no common zone."""
    if isinstance(values, FactorizedValues):
        zones = [getattr(value, "tzinfo", None) for value in values.unique_values if value is not None]
    else:
        dtype = native_column.dtype if hasattr(native_column, "dtype") else native_column.type
        dtype = getattr(dtype, "pyarrow_dtype", dtype)
        zones = [getattr(dtype, "time_zone" if hasattr(dtype, "time_zone") else "tz", None)]
    names = set(map(_get_zone_name, {id(zone): zone for zone in zones}.values()))  # dateutil's zones are unhashable
    name = names.pop() if len(names) == 1 else None
    return None if name in ("UTC", "+00:00") else name


def to_local_time(timestamps: NDArray[np.float64], time_zone: str | None) -> NDArray[np.float64]:
    """Add the UTC offset that `time_zone` has at each of `timestamps`, which are seconds since 1970."""
    if time_zone is None:
        return timestamps
    starts, offsets = load_offset_table(time_zone)
    return timestamps + offsets[starts.searchsorted(timestamps, "right") - 1]


@lru_cache(maxsize=64)
def load_offset_table(time_zone: str) -> OffsetTable:
    """Return the offsets of `time_zone`. Raises ValueError if the time zone database does not define it."""
    zone = _parse_zone(time_zone)

    def get_offset(timestamp: int) -> float:
        return (
            (_EPOCH + dt.timedelta(seconds=timestamp)).astimezone(zone).utcoffset() or dt.timedelta()
        ).total_seconds()

    def find_transition(start: int, stop: int) -> int:
        offset = get_offset(start)
        return start + bisect.bisect_left(range(start, stop), True, key=lambda time: get_offset(time) != offset)

    samples = [(timestamp, get_offset(timestamp)) for timestamp in _SAMPLED_TIMESTAMPS]
    transitions = [(-np.inf, samples[0][1])]
    for (start, start_offset), (stop, stop_offset) in pairwise(samples):
        if start_offset != stop_offset:
            transitions.append((find_transition(start, stop), stop_offset))
    return OffsetTable(*np.array(transitions).T.copy())


def _get_zone_name(zone: Any) -> str | None:
    """Return the identifier of a `tzinfo` of the standard library, pytz or dateutil, or None if it has none."""
    if zone is None or isinstance(zone, str):
        return zone
    _, separator, dateutil_key = getattr(zone, "_filename", "").rpartition("zoneinfo/")
    if key := getattr(zone, "key", None) or getattr(zone, "zone", None) or (separator and dateutil_key):
        return key
    offset = zone.utcoffset(None)  # None unless the offset is fixed
    return None if offset is None else dt.time(tzinfo=dt.timezone(offset)).isoformat().removeprefix("00:00:00")


def _parse_zone(time_zone: str) -> dt.tzinfo | None:
    if time_zone.startswith(("+", "-")):
        return dt.datetime.strptime(time_zone, "%z").tzinfo
    try:
        return ZoneInfo(time_zone)
    except (ZoneInfoNotFoundError, OSError):
        raise ValueError(
            f"The time zone {time_zone!r} is not in this system's time zone database. Install or upgrade tzdata."
        ) from None
