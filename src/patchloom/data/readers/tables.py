"""From a table with a row per instant to a recording."""

import re
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from patchloom.data.clock import Clock
from patchloom.data.readers.layout import NOT_AVAILABLE
from patchloom.data.readers.options import ReadOptions, as_list
from patchloom.data.readers.times import read_clock, time_columns
from patchloom.data.recording import Recording, Stream, as_samples
from patchloom.errors import MAX_CHANNELS, InputError, check_limit, listed
from patchloom.feedback import note

_STATED = ("named", "text", "units", "rate", "start", "only_name")  # what a file's settings say, in a table's attrs
_SPREADSHEET_ERRORS = ("#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!")
_PLAIN = str.maketrans("\xa0\uff08\uff09\uff3b\uff3d", " ()[]")  # a no-break space, and full-width brackets
_SENTINELS = (-9999.0, -999.0, -200.0)
_NOT_A_SENSOR = re.compile(
    r"|unnamed: \d+|id|.*[ _.-]id|index|idx|#|row|labels?|class|subject|person|participant|patient|user|group"
)
_ANOMALY = re.compile(r"(is[ _]?)?(anomaly|anomalous|outlier|attack|change[ _]?point)")
# Wider than what is read as one: such a column is refused by its first odd cell, not dropped as text.
_LIKE_A_NUMBER = "[-+(]?[0-9.,' \xa0\u202f]*[0-9][0-9.,]*([eE][-+]?[0-9]+)?[-)]?"
_COUNTER = re.compile(
    r"(sample|frame|packet|record|scan|line|seq|sequence|count|counter|step|n|no|nr|num|number)s?"
    r"([ _.#].*|count\w*|index|num\w*|no)?"
)


def is_table(data: Any) -> bool:
    return isinstance(data, pd.DataFrame | pd.Series) or hasattr(data, "to_pandas")


def tidy(data: Any, source: str) -> pd.DataFrame:
    """A pandas, polars or Arrow table with text for column names, time as a column, and no rows of padding."""
    table = pd.DataFrame(data if isinstance(data, pd.DataFrame | pd.Series) else data.to_pandas())
    stated = {
        key: value for key, value in getattr(data, "attrs", {}).items() if key in _STATED and value not in (None, {})
    }
    check_limit(f"columns in {source}", table.shape[1], MAX_CHANNELS, "a table has a row per instant: transpose it?")
    named = list(table.columns) != list(range(table.shape[1]))
    table = table.set_axis([str(name).translate(_PLAIN).strip() for name in table.columns], axis=1)
    index = table.index
    timed = isinstance(index, pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex)
    if (timed or any(index.names)) and not set(index.names) & set(table.columns):
        table = table.rename_axis(index.name or "time").reset_index() if timed else table.reset_index()
    table = table.reset_index(drop=True)
    for position in np.flatnonzero([isinstance(kind, pd.StringDtype) for kind in table.dtypes]):
        text = table.iloc[:, position].str.replace("\xa0", " ").str.strip()
        table.isetitem(position, text.mask(text == ""))
    if "" in table.columns:
        table = table.loc[:, (table.columns != "") | table.notna().any().to_numpy()]
    if repeated := [name or "nothing" for name, count in Counter(table.columns).items() if count > 1]:
        raise InputError(f"{source} has several columns named {listed(repeated)}; rename them")
    if not table.size:
        raise InputError(f"{source} holds no samples")
    table.attrs = {"named": named} | stated
    return table


def to_recording(
    table: pd.DataFrame, options: ReadOptions, source: str, reserved: Collection[str] = (), from_file: bool = False
) -> tuple[Recording, pd.DataFrame]:
    """The recording in a tidy table, and the `reserved` columns (a label, a group) in the recording's row order."""
    named = table.attrs["named"]
    times = time_columns(table.drop(columns=list(reserved)) if reserved else table, options, source)
    if (times and table[times[0]].hasnans) or (from_file and not times and table.iloc[-1].isna().all()):
        # With a clock an empty row says nothing; without one it is a missing sample, unless it trails the file.
        blank = table.isna().all(axis=1).to_numpy()
        blank = blank if times else np.logical_and.accumulate(blank[::-1])[::-1]
        table = table[~blank] if blank.any() else table
    if table.empty:
        raise InputError(f"{source} holds no samples")
    clock, rows, seconds, rate = read_clock(table, times, options, source)
    if (start := table.attrs.get("start")) and rate and not times:
        clock, seconds = Clock(origin=pd.Timestamp(start, unit="s")), np.arange(len(table)) / rate

    candidates = [name for name in table if name not in times and name not in reserved]
    chosen = choose_channels(table, candidates, options, source)
    if ignored := [name for name in options.choose(candidates, candidates, source) if name and name not in chosen]:
        note(f"{source}: {listed(ignored)} is not taken as a channel (text, a label, an id or a counter)")
    values = _stacked([_numbers(table[name], options, source) for name in chosen], from_file)[:, rows]
    mark_missing(values, list(chosen), options, source, from_file)
    if not named and times and not isinstance(options.channels, dict):  # positions count the channels alone
        chosen = {name: str(place) for place, name in enumerate(chosen)}
    if len(chosen) == 1 and (name := table.attrs.get("only_name")):
        chosen = dict.fromkeys(chosen, name)
    units = {new: unit for name, new in chosen.items() if (unit := table.attrs.get("units", {}).get(name))}
    stream = Stream(tuple(chosen.values()), as_samples(values, source), rate, seconds)
    named = named or isinstance(options.channels, dict)
    recording = Recording((stream,), clock, source, named, options.lasting(), units)
    return recording, table[list(reserved)].iloc[rows]


def _stacked(columns: list[np.ndarray], own: bool) -> np.ndarray:
    """`np.stack`, but with no copy of columns that are our `own` and are neighbouring rows of one array already."""
    base = columns[0].base
    if (
        own
        and isinstance(base, np.ndarray)
        and base.ndim == 2
        and base.flags.writeable
        and base.dtype == columns[0].dtype
    ):
        first = (columns[0].ctypes.data - base.ctypes.data) // base.strides[0]
        view = base[first : first + len(columns), : len(columns[0])]
        if [(row.ctypes.data, row.strides, len(row)) for row in view] == [
            (each.ctypes.data, each.strides, len(each)) for each in columns
        ]:
            return view
    return np.stack(columns)


def choose_channels(
    table: pd.DataFrame, candidates: list[str], options: ReadOptions, source: str, take_all: bool = False
) -> dict[str, str]:
    """The columns that are channels, each with its name as one."""
    sensors = (
        candidates
        if options.channels or take_all
        else [name for name in candidates if _is_sensor(name, table, options)]
    )
    chosen = options.choose(candidates, sensors, source)
    if not chosen:
        raise InputError(f"{source} has no column of numbers to use as a channel; it has {listed(table.columns)}")
    return chosen


def is_numeric(column: pd.Series, options: ReadOptions) -> bool:
    if column.dtype.kind in "biuf":
        return True
    cells = _cells(column.head(1000), options).dropna()
    return len(cells) > 0 and cells.str.fullmatch(_LIKE_A_NUMBER).mean() >= 0.5


def marks_anomalies(name: str, table: pd.DataFrame) -> bool:
    """A column such as "anomaly" that holds only 0 and 1 is the truth, not a sensor."""
    return bool(_ANOMALY.fullmatch(name.casefold())) and table[name].dropna().isin([0, 1]).all()


def is_identifier(name: str) -> bool:
    return bool(_NOT_A_SENSOR.fullmatch(name.casefold()) or re.fullmatch(r".*[a-z](Id|ID)", name))


def _is_sensor(name: str, table: pd.DataFrame, options: ReadOptions) -> bool:
    column = table[name]
    if is_identifier(name) or marks_anomalies(name, table):
        return False
    if column.dtype.kind not in "biuf":
        return is_numeric(column, options)
    may_count = _COUNTER.fullmatch(name.casefold()) or (name == table.columns[0] and column.dtype.kind in "iu")
    return not (
        may_count
        and len(table.columns) > 1
        and len(column) > 3
        and (column.head(10_000).diff() == 1).mean() > 0.7
        and column.dtype.kind != "b"
    )


def _cells(column: pd.Series, options: ReadOptions) -> pd.Series:
    text = column.astype("str").str.normalize("NFKC").str.strip().str.replace("−", "-")
    return text.mask(text.isin([*NOT_AVAILABLE, *_SPREADSHEET_ERRORS, *map(str, as_list(options.missing))]))


def parse_numbers(column: pd.Series, options: ReadOptions) -> tuple[np.ndarray, np.ndarray]:
    """A column's numbers, and where it holds something else than a number or a blank."""
    if column.dtype.kind in "biuf":
        kind = np.float32 if column.dtype == np.float32 else np.float64
        return column.to_numpy(kind, na_value=np.nan), np.zeros(len(column), bool)
    text = _cells(column, options).replace({"True": "1", "true": "1", "False": "0", "false": "0"})
    text = text.str.replace(r"^\((.+)\)$|^([\d.,' ]+)-$", r"-\1\2", regex=True)  # as accountants write negatives
    text = text.mask(text.str.fullmatch(r"-?\d{1,3}([ ']\d{3})+([.,]\d+)?"), text.str.replace(r"[ ']", "", regex=True))
    # A comma marks decimals or thousands only where some cell leaves no doubt.
    if text.str.fullmatch(r"-?(0|\d{4,}),\d+|-?\d+,(\d\d?|\d{4,})|-?\d{1,3}(\.\d{3})+,\d+").any():
        text = (
            text.str.replace(r"\.(\d{3})", r"\1", regex=True)
            .where(text.str.contains(","), text.mask(text.str.contains(r"\.\d{3}$"), "?"))
            .str.replace(",", ".")
        )
    elif text.str.fullmatch(r"-?\d{1,3}((,\d{3})+\.\d+|(,\d{3}){2,})").any():
        text = text.str.replace(r",(\d{3})", r"\1", regex=True)
    numbers = pd.to_numeric(text, errors="coerce")
    return numbers.to_numpy(np.float64, na_value=np.nan), (numbers.isna() & text.notna()).to_numpy()


def _numbers(column: pd.Series, options: ReadOptions, source: str) -> np.ndarray:
    numbers, bad = parse_numbers(column, options)
    if bad.any():
        row = column.index[bad.argmax()]
        raise InputError(
            f"{source}: {column.name} holds {column[row]!r} in row {row + 1:,}, which is not a plain number. If it "
            "means no reading, give it as missing; to leave the column out, give exclude"
        )
    return numbers


def mark_missing(values: np.ndarray, names: list[str], options: ReadOptions, source: str, from_file: bool) -> None:
    """Set to NaN, in place, the values named as missing, or else a file's conventional sentinels."""
    if options.missing is not None:
        marks = pd.to_numeric(pd.Series(as_list(options.missing), dtype=object), errors="coerce").dropna()
        values[np.isin(values, marks.to_numpy(values.dtype))] = np.nan
        return
    for name, channel in zip(names, values, strict=True) if from_file else ():
        for sentinel in _SENTINELS if np.fmin.reduce(channel, initial=0) <= max(_SENTINELS) else ():
            if (hits := channel == sentinel).any() and _lies_far_below(sentinel, channel[~hits & np.isfinite(channel)]):
                channel[hits] = np.nan
                note(f"{source}: {hits.sum():,} values of {sentinel:g} in {name} are taken as missing (see missing)")


def sentinels_below(usual: np.ndarray) -> list[float]:
    return [sentinel for sentinel in _SENTINELS if _lies_far_below(sentinel, usual)]


def _lies_far_below(sentinel: float, others: np.ndarray) -> bool:
    if not len(others):
        return True
    gap = others.min() - sentinel
    return bool(gap >= -sentinel / 2 and (others.min() >= 0 or gap > 5 * others.std()))
