"""Dates and times of day as seconds. A date counts from 1970, in UTC unless it says otherwise."""

import re
import warnings

import numpy as np
import pandas as pd

from sonorant.data.formats.tables.clocks import DAY, Times

_SPREADSHEET_1970 = 25569
_MONTH_NAME = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_YEAR_FIRST = re.compile(r"\d{4}([-/]\d\d?([-/]\d\d?|$)|\.\d\d?\.\d\d?|-?Q[1-4]$)")
_YEAR_LAST = re.compile(r"\d\d?([-/.])\d\d?\1(\d{4}|\d\d)\b(?!\.\d)")
_IN_WORDS = re.compile(rf"(\w+,? )?(\d\d?[- ])?{_MONTH_NAME}[- .]+\d", re.IGNORECASE)
_TIME_OF_DAY = re.compile(r"\d+:\d\d(:\d\d)?([.,]\d+)?( ?[ap]m)?$", re.IGNORECASE)


def is_date(cell: str) -> bool:
    return any(form.match(cell) for form in (_YEAR_FIRST, _YEAR_LAST, _IN_WORDS, _TIME_OF_DAY))


def seconds_of(moments: pd.Series) -> Times:
    """Of pandas' own dates, periods or durations."""
    if isinstance(moments.dtype, pd.PeriodDtype):
        moments = moments.dt.to_timestamp()
    if moments.dtype.kind == "M":
        moments = pd.to_datetime(moments, utc=True) - pd.Timestamp(0, tz="UTC")
    return moments.dt.total_seconds().to_numpy(float)


def parse_dates(cells: pd.Series) -> Times:
    """NaN where a cell is not a date. It raises if days cannot be told from months."""
    cells = cells.astype(str)
    first = next(filter(is_date, cells))
    if _TIME_OF_DAY.match(first):
        return _times_of_day(cells.str.replace(",", "."), first)
    if "Q" in first and cells.str.fullmatch(r"\d{4}-?Q[1-4]").all():
        return seconds_of(pd.Series(pd.PeriodIndex(cells, freq="Q")))
    if not (numeric := _YEAR_LAST.match(first)):
        return _parsed(cells, day_first=False)
    readings = [_parsed(cells, day_first) for day_first in (True, False)]
    if numeric[1] == "." or np.array_equal(readings[0], readings[1], equal_nan=True):
        return readings[0]
    day_first, month_first = map(_unevenness, readings)
    if day_first == month_first:
        raise ValueError(
            f"{first!r} may have its day or its month first; write dates as 2024-01-31"
        )
    return readings[0] if day_first < month_first else readings[1]


def of_numbers(values: np.ndarray, called_date: bool) -> Times | None:
    """Dates written as 20240131 or 202401, or as a spreadsheet's count of days, if these are."""
    low, high = values.min(), values.max()
    if called_date and low > _SPREADSHEET_1970 / 2 and high < 3 * _SPREADSHEET_1970:
        return (values - _SPREADSHEET_1970) * DAY
    for form, scale in (("%Y%m%d", 10_000), ("%Y%m", 100)):
        if low / scale >= 1800 and high / scale < 2200 and not (values % 1).any():
            moments = pd.to_datetime(
                pd.Series(values.astype(int).astype(str)), format=form, errors="coerce"
            )
            return seconds_of(moments) if moments.notna().all() else None
    return None


def _parsed(cells: pd.Series, day_first: bool) -> Times:
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        moments = pd.to_datetime(cells, dayfirst=day_first, utc=True, errors="coerce")
        # pandas takes one form from the first cell, but midnight or a fraction may be left out.
        if (rest := moments.isna() & (cells != "")).any():
            others = pd.to_datetime(
                cells[rest], format="mixed", dayfirst=day_first, utc=True, errors="coerce"
            )
            seconds = seconds_of(moments).copy()
            seconds[rest] = seconds_of(others)
            return seconds
    return seconds_of(moments)


def _unevenness(times: Times) -> tuple[int, int]:
    """The wrong reading runs backwards, or leaps at the end of each month or year."""
    steps = np.diff(times[np.isfinite(times)])
    usual = np.median(abs(steps)) if len(steps) else DAY
    return int((steps < 0).sum()), int((steps > 5 * usual).sum())


def _times_of_day(cells: pd.Series, first: str) -> Times:
    if first[-1].isalpha():
        return _parsed("1970-01-01 " + cells, day_first=False)
    if first.count(":") == 1:
        # Only minutes and seconds have a fraction.
        cells = "0:" + cells if "." in first.replace(",", ".") else cells + ":00"
    return seconds_of(pd.to_timedelta(cells, errors="coerce"))


def calendar_seconds(parts: dict[str, np.ndarray]) -> Times:
    """From columns named year, month, day, hour and so on."""
    units = {"day": DAY, "hour": 3600, "minute": 60, "second": 1}
    seconds = sum(parts[name] * unit for name, unit in units.items() if name in parts)
    if "year" not in parts:
        return np.asarray(seconds)
    month = parts.get("month", 3 * parts.get("quarter", np.ones(1)) - 2)
    months = np.nan_to_num(12 * (parts["year"] - 1970) + month - 1).astype("datetime64[M]")
    return months.astype("datetime64[s]").astype(float) + seconds - DAY * ("day" in parts)
