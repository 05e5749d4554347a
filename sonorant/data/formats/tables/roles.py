"""The role of each column of a table: feature, key, clock or label.

A name only suggests a role, and the values confirm it. Where the two leave a doubt that would
change the result, reading stops with the option that settles it.
"""

import shlex
import unicodedata
from collections.abc import Sequence
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from sonorant.data.dataset import LoadSettings
from sonorant.data.formats.tables import columns as names
from sonorant.data.formats.tables.clocks import Times, ticks_evenly
from sonorant.data.formats.tables.dates import calendar_seconds
from sonorant.data.formats.tables.table import Table

NONE = "none"
_LEAST_STRETCH = 5
_LEAST_ROWS_FOR_A_TREND = 30


class Column:
    """`numbers` has NaN for any cell that is not one, and seconds for a date."""

    def __init__(self, table: Table, name: str) -> None:
        self.table, self.name = table, name
        self.is_date = table.is_date(name)
        self.is_text = not self.is_date and table.is_text(name)
        self.numbers = table.seconds(name) if self.is_date else table.loose_numbers(name)
        whole = not (self.numbers[np.isfinite(self.numbers)] % 1).any()
        self.is_discrete = whole and not self.is_date
        self.is_numeric = not (self.is_text or self.is_date)

    @cached_property
    def codes(self) -> Int[np.ndarray, " rows"]:
        """A number for each distinct value, in order of appearance."""
        if np.isfinite(self.numbers).all() and abs(self.numbers).max() < 2**53:
            return pd.factorize(self.numbers)[0]
        codes, spellings = pd.factorize(self.table.cells[self.name], use_na_sentinel=False)
        plain = [unicodedata.normalize("NFC", str(spelling)) for spelling in spellings]
        return pd.factorize(np.array(plain, object))[0][codes]


class Split:
    """The rows of each sequence, for the `keys` that tell sequences apart."""

    def __init__(self, size: int, keys: Sequence[Column] = ()) -> None:
        self.keys, self.owners = list(keys), np.zeros(size, np.int64)
        for key in keys:
            self.owners = pd.factorize(self.owners * size + key.codes)[0]
        self.count = int(self.owners.max()) + 1
        self.order = np.argsort(self.owners, kind="stable")
        self._linked = np.diff(self.owners[self.order]) == 0

    def by(self, key: Column) -> "Split":
        return Split(len(self.owners), [*self.keys, key])

    @property
    def rows(self) -> list[Int[np.ndarray, " _rows"]]:
        return np.split(self.order, np.flatnonzero(~self._linked) + 1)

    @property
    def later_rows(self) -> Int[np.ndarray, " steps"]:
        """The row that each of the `steps` leads to."""
        return self.order[1:][self._linked]

    def steps(self, values: np.ndarray) -> np.ndarray:
        """From each row to the next of its sequence."""
        return np.diff(values[self.order])[self._linked]

    @property
    def is_contiguous(self) -> bool:
        return np.count_nonzero(np.diff(self.owners)) + 1 == self.count

    @property
    def is_of_single_rows(self) -> bool:
        return self.count > 0.8 * len(self.owners)


class Kind(IntEnum):
    """What a clock counts, most telling first."""

    TIME = 0
    EVEN_STEPS = 1
    FRAMES = 2
    ROWS = 3


class Clock(NamedTuple):
    """`times` are in seconds where the unit is known."""

    kind: Kind
    name: str
    times: Times
    is_date: bool = False


class Roles(NamedTuple):
    features: list[str]
    split: Split
    clock: Clock | None
    unused: list[str]


def assign_roles(table: Table, settings: LoadSettings) -> Roles:
    chosen = [table.find(name) for name in settings.columns or ()]
    given = _given_keys(table, settings)
    columns = {name: Column(table, name) for name in table.cells}
    inputs = [table.find(name) for name in settings.inputs]
    free = [c for name, c in columns.items() if name not in (*chosen, *inputs, *(given or ()))]
    lone = [column for column in free if column.is_numeric]
    if not chosen and len(lone) == 1 and not names.is_surely_time(lone[0].name):
        chosen, free = [lone[0].name], [column for column in free if column is not lone[0]]
    timers = _timers(table, settings, free)
    split = Split(len(table.cells), [columns[name] for name in given or ()])
    if given != []:
        split = _with_named_keys(split, free, timers, user_chose=bool(given))
        split = _with_keys_of_restarts(split, free, timers)
    free = [column for column in free if column not in split.keys]
    clocks = _clocks(split, [column for column in timers if column not in split.keys], settings)
    others = [column for column in free if column.name not in {clock.name for clock in clocks}]
    features = chosen or [c.name for c in others if _is_feature(c, split, table, bool(clocks))]
    advice = _Advice(table, features, split)
    if given != []:
        _check_keys(split, given or [], clocks, advice)
        _check_no_hidden_key(split, others, bool(settings.columns), clocks, advice)
    clock = None
    if settings.clock != NONE:
        clock = _settled_clock(split, clocks, advice)
        clock = clock or _modelled_clock(split, [columns[name] for name in chosen])
    if not clocks and not chosen and not settings.clock:
        _check_no_hidden_clock(split, [columns[name] for name in features], advice)
    if not features:
        raise ValueError(
            f"{table.path}: has only clocks, keys and labels; name the features (--columns)"
        )
    used = {*features, *inputs, *(given or ())}
    unused = [name for name in columns if name not in used]
    return Roles(features, split, clock, unused)


def measured_columns(table: Table) -> list[str]:
    """The columns of one recording's table that are neither clocks nor counters."""
    columns = [Column(table, name) for name in table.cells]
    split = Split(len(table.cells))
    return [c.name for c in columns if _kind_of_clock(c, split) in (None, Kind.EVEN_STEPS)]


def _given_keys(table: Table, settings: LoadSettings) -> list[str] | None:
    """None leaves the keys to be found, and an empty list says that there are none."""
    wanted = settings.keys
    if len(wanted) == 1 and not table.has(wanted[0]):
        wanted = tuple(name.strip() for name in wanted[0].split(","))
        if wanted == (NONE,):
            return []
    if settings.inherited:
        wanted = tuple(filter(table.has, wanted))
    return [table.find(name) for name in wanted] or None


def _timers(table: Table, settings: LoadSettings, free: list[Column]) -> list[Column]:
    """The columns that may be the clock, with the user's choice first."""
    named = settings.clock not in (None, NONE)
    if named and (table.has(settings.clock or "") or not settings.inherited):
        first = Column(table, table.find(settings.clock or ""))
        if first.is_text:
            raise ValueError(f"{table.path}: {first.name} holds neither numbers nor dates")
        return [first, *(c for c in free if c.name != first.name and not c.is_text)]
    return [column for column in free if not column.is_text]


def _kind_of_clock(column: Column, split: Split) -> Kind | None:
    name, steps = column.name, split.steps(column.numbers)
    steps = steps[np.isfinite(steps)]
    if column.is_date or (names.is_surely_time(name) and column.is_numeric):
        # The date of a session, or of a birth, is a label.
        return Kind.TIME if steps.any() or not len(steps) else None
    moving = steps[steps != 0]
    if not len(moving):
        return None
    if (
        names.may_number_rows(name)
        and column.is_discrete
        and (not name or _is_ordinal(column, moving))
    ):
        return Kind.ROWS
    if names.may_be_time(name) and _is_ordinal(column, moving):
        return Kind.TIME
    if names.may_number_frames(name) and column.is_discrete and _is_ordinal(column, moving):
        return Kind.FRAMES
    if _is_named_as_key(column):
        counts = (steps > 0).mean() > 0.5 and split.by(column).is_of_single_rows
        if counts:
            return Kind.FRAMES if names.may_name_repetitions(name) else Kind.ROWS
        return None
    return Kind.EVEN_STEPS if (steps > 0).mean() > 0.5 and ticks_evenly(steps) else None


def _is_ordinal(column: Column, moving: np.ndarray) -> bool:
    """Whether the values nearly always rise, or are even steps in any order."""
    if (moving > 0).mean() >= 0.9 or ticks_evenly(moving) or ticks_evenly(-moving):
        return True
    return len(moving) >= 8 and ticks_evenly(np.diff(np.sort(column.numbers)))


def _clocks(
    split: Split, timers: list[Column], settings: LoadSettings | None = None
) -> list[Clock]:
    """Every column that keeps time or count, best first, with any that several make together."""
    clocks = []
    for column in timers:
        if settings and names.column_key(column.name) == names.column_key(settings.clock or NONE):
            chosen = Clock(
                Kind.TIME, column.name, column.table.seconds(column.name), column.is_date
            )
            rest = _clocks(split, [other for other in timers if other is not column])
            return [chosen, *(clock._replace(kind=Kind.ROWS) for clock in rest)]
        if (kind := _kind_of_clock(column, split)) is not None:
            times = column.table.seconds(column.name) if kind < Kind.FRAMES else column.numbers
            clocks.append(Clock(kind, column.name, times, column.is_date))
    if together := _calendar_clock(timers):
        clocks.append(together)
    if any(clock.kind == Kind.TIME and not len(_stalls(split, clock)) for clock in clocks):
        # Beside a true clock, a sawtooth is a signal, such as a phase.
        clocks = [c for c in clocks if c.kind != Kind.EVEN_STEPS or not len(_stalls(split, c))]
    return sorted(clocks, key=lambda clock: clock.kind)


def _calendar_clock(timers: list[Column]) -> Clock | None:
    """A date with a time of day, or a year with a month, and so on."""
    dates = [column for column in timers if column.is_date][:2]
    parts = {names.column_key(c.name): c for c in timers if c.is_discrete}
    wanted = {"hour", "minute", "second"} if dates else names.CALENDAR
    parts = {name: column for name, column in parts.items() if name in wanted}
    if len(dates) + len(parts) < 2 or parts.keys() & {"year", "month"} == {"month"}:
        return None
    times = calendar_seconds({name: column.numbers for name, column in parts.items()})
    name = " with ".join(column.name for column in [*dates, *parts.values()])
    return Clock(Kind.TIME, name, times + sum(column.numbers for column in dates), True)


def _stalls(split: Split, clock: Clock) -> Int[np.ndarray, " stalls"]:
    """The rows at which the clock repeats or goes backwards."""
    return split.later_rows[split.steps(clock.times) <= 0]


def _fewest_stalls(split: Split, clocks: list[Clock]) -> Int[np.ndarray, " stalls"]:
    """Among the most telling kind of clock."""
    best = (clock for clock in clocks if clock.kind == clocks[0].kind)
    return min((_stalls(split, clock) for clock in best), key=len, default=np.zeros(0, int))


def _is_named_as_key(column: Column) -> bool:
    named = names.may_name_subjects(column.name) or names.may_name_repetitions(column.name)
    return named and column.is_discrete


def _with_named_keys(
    split: Split, free: list[Column], timers: list[Column], user_chose: bool
) -> Split:
    """Subjects are never spliced. Trials split a subject, unless they only number its rows."""

    def coarsest(column: Column) -> tuple[bool, int]:
        changes = int(np.count_nonzero(np.diff(column.codes)))
        return not names.may_name_subjects(column.name), changes

    for column in sorted(filter(_is_named_as_key, free), key=coarsest):
        finer = split.by(column)
        if finer.count == split.count or finer.is_of_single_rows:
            continue
        spliced = not split.is_contiguous and finer.is_contiguous
        needed = spliced or len(_fewest_stalls(split, _clocks(split, timers)))
        if needed or not user_chose or names.may_name_subjects(column.name):
            split = finer
    return split


def _with_keys_of_restarts(split: Split, free: list[Column], timers: list[Column]) -> Split:
    """Whatever its name, a column is a key if it explains why the clock does not rise."""
    clocks = _clocks(split, timers)
    stalls = _fewest_stalls(split, clocks)
    for column in free:
        if not len(stalls):
            break
        if not column.is_discrete or column in split.keys or column.name == clocks[0].name:
            continue
        finer = split.by(column)
        if finer.count == split.count or finer.is_of_single_rows:
            continue
        left = _fewest_stalls(finer, clocks)
        in_blocks = np.isin(split.later_rows[split.steps(column.codes) != 0], stalls).all()
        if (len(left) < len(stalls) and in_blocks and finer.is_contiguous) or (
            not len(left) and _takes_turns(split, finer, stalls)
        ):
            split, stalls = finer, left
    return split


def _takes_turns(split: Split, finer: Split, stalls: np.ndarray) -> bool:
    """Whether each moment has a row for most of the sequences, as in a table sorted by time."""
    moments = len(split.owners) - len(stalls)
    return (
        3 * len(stalls) > len(split.owners)
        and finer.count * moments < 2 * len(split.owners) * split.count
    )


def _is_feature(column: Column, split: Split, table: Table, timed: bool) -> bool:
    if not column.is_numeric or column.name in table.index_columns or _is_named_as_key(column):
        return False
    calendar = timed and names.column_key(column.name) in names.CALENDAR
    if column.is_discrete and (names.may_be_label(column.name) or calendar):
        return False
    # What is fixed within every sequence, such as a subject's age, describes no frame.
    steps = split.steps(column.numbers)
    fixed = len(steps) >= 4 * split.count and not steps.any()
    return not (fixed and np.ptp(column.numbers) > 0)


class _Advice(NamedTuple):
    """Errors that end with what to type."""

    table: Table
    features: list[str]
    split: Split

    def error(self, cause: str, *options: str) -> ValueError:
        return ValueError(f"{self.table.path}: {cause}; {', or '.join(options)}")

    def split_by(self, *keys: str) -> str:
        wanted = dict.fromkeys([*(key.name for key in self.split.keys), *keys])
        return f"split by it (--sequence-column {shlex.quote(','.join(wanted))})"

    def model(self, *more: str, without: str | None = None) -> str:
        wanted = [name for name in dict.fromkeys([*self.features, *more]) if name != without]
        shown = shlex.quote(",".join(wanted)) if 0 < len(wanted) <= 12 else "A,B"
        return f"name the features (--columns {shown})"


_ONE_SEQUENCE = f"take the table as one sequence (--sequence-column {NONE})"


def _check_keys(split: Split, given: list[str], clocks: list[Clock], advice: _Advice) -> None:
    table = advice.table
    for key in split.keys:
        cells = table.cells[key.name]
        if (blank := cells.isna() | (cells == "")).any():
            raise ValueError(f"{table.path}: line {blank.idxmax()} has no value for {key.name}")
        spellings: dict[str, str] = {}
        for row in np.unique(key.codes, return_index=True)[1] if key.is_text else ():
            spelling = cells.iloc[row]
            earlier = spellings.setdefault(names.spelling_key(spelling), spelling)
            if earlier != spelling:
                raise advice.error(
                    f"{key.name} is {spelling!r} at line {cells.index[row]}, but {earlier!r} above",
                    "spell it one way",
                    "if they differ, give them clearly different names",
                )
    found = [key.name for key in split.keys if key.name not in given]
    if not found or split.is_contiguous:
        return
    whole = Split(len(split.owners))
    in_turn = np.array_equal(split.owners, np.arange(len(split.owners)) % split.count)
    if not in_turn and not len(_fewest_stalls(whole, clocks)):
        raise advice.error(
            f"{found[-1]} is named like a key, but its values come and go like a label's",
            advice.split_by(),
            _ONE_SEQUENCE,
        )


def _check_no_hidden_key(
    split: Split, others: list[Column], user_chose: bool, clocks: list[Clock], advice: _Advice
) -> None:
    """A column that holds each value for one long stretch may name sequences."""
    timed = bool(clocks) and clocks[0].kind != Kind.ROWS
    in_order = not len(_fewest_stalls(split, clocks))
    settled = (timed and in_order) or (bool(split.keys) and split.is_contiguous)
    for column in others:
        modelled = not user_chose and column.name in advice.features
        labels = names.may_be_label(column.name) or names.column_key(column.name) in names.CALENDAR
        if not column.is_discrete or (labels and not modelled) or (settled and not modelled):
            continue
        changes = np.count_nonzero(split.steps(column.codes))
        if not changes or _LEAST_STRETCH * (changes + split.count) > len(split.owners):
            continue
        if split.by(column).count == changes + split.count:
            raise advice.error(
                f"{column.name} holds each of its values for one stretch of rows, like the name "
                "of a sequence",
                advice.split_by(column.name),
                advice.model(without=column.name) if modelled and settled else _ONE_SEQUENCE,
            )


def _settled_clock(split: Split, clocks: list[Clock], advice: _Advice) -> Clock | None:
    """The best clock that rises. Time that stalls means unsorted rows, or spliced sequences."""
    if not clocks:
        return None
    first, lines = clocks[0], advice.table.cells.index
    rising = next((clock for clock in clocks if not len(_stalls(split, clock))), None)
    # A coarse time may repeat beside a counter of frames, but it may not go backwards.
    coarse = not (split.steps(first.times) < 0).any()
    if rising and (rising.kind == first.kind or (coarse and rising.kind < Kind.ROWS)):
        if rising.kind == Kind.ROWS:
            return None
        if np.isnan(rising.times).any():
            line = lines[np.isnan(rising.times).argmax()]
            raise advice.error(
                f"line {line} has no value for {rising.name}",
                "give it one",
                f"ignore the clock (--clock {NONE})",
            )
        return rising
    clock = min((c for c in clocks if c.kind == first.kind), key=lambda c: len(_stalls(split, c)))
    steps = split.steps(clock.times)
    stall = np.argmax(steps <= 0)
    raise advice.error(
        f"{clock.name or 'the index'} {'repeats' if steps[stall] == 0 else 'goes backwards'} at "
        f"line {lines[split.later_rows[stall]]}",
        "sort the rows",
        "name the columns that tell sequences apart (--sequence-column)",
        f"take the rows as they stand (--clock {NONE})",
    )


def _modelled_clock(split: Split, chosen: list[Column]) -> Clock | None:
    """A time that the user models still times the frames, if it can."""
    named = [column for column in chosen if names.is_surely_time(column.name)]
    usable = (c for c in _clocks(split, named) if (split.steps(c.times) > 0).all())
    return next(usable, None)


def _check_no_hidden_clock(split: Split, features: list[Column], advice: _Advice) -> None:
    for column in features if len(features) > 1 else ():
        steps = split.steps(column.numbers)
        if len(steps) >= _LEAST_ROWS_FOR_A_TREND and (steps > 0).all():
            low, usual, high = np.quantile(steps, [0.25, 0.5, 0.75])
            if high - low < usual / 2:
                raise advice.error(
                    f"{column.name} rises steadily, like a clock",
                    f"say that it is one (--clock {shlex.quote(column.name)})",
                    advice.model(),
                )
