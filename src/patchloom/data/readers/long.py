"""Long tables: a row for each reading, with the name of its variable."""

import re

import numpy as np
import pandas as pd

from patchloom.data.clock import nominal_rate
from patchloom.data.readers.options import ReadOptions, find_column, require_column
from patchloom.data.readers.tables import is_identifier, is_numeric, mark_missing, parse_numbers
from patchloom.data.readers.times import read_instants, time_columns
from patchloom.data.recording import Recording, Stream, as_floats
from patchloom.errors import MAX_CHANNELS, InputError, check_limit
from patchloom.feedback import note

_VARIABLE = re.compile(
    r"_?(variable|var|parameter|param|entity|tag|sensor|signal|channel|metric|item|key|point|topic|field|name|type|"
    r"measurement|series|unique)([ _]?(id|name|type))?"
)
_VALUE = re.compile(r"_?(value|val|state|reading|measurement|result|y)([ _]?num)?( *[(\[].*)?")


def long_columns(table: pd.DataFrame, options: ReadOptions, source: str) -> tuple[str, str] | None:
    """The columns of the variable and of the value, if this is a long table."""
    names = list(table)
    value = options.value and require_column("value", options.value, names, source)
    variable = options.variable and require_column("variable", options.variable, names, source)
    values = [value] if value else [name for name in names if _VALUE.fullmatch(name.casefold()) and name != variable]
    keys = [name for name in names if name not in values and _VARIABLE.fullmatch(name.casefold())]
    keys = [variable] if variable else [name for name in keys if value or not is_numeric(table[name], options)]
    if not values or not keys:
        if value or variable:
            raise InputError(f"{source}: give both variable and value, the columns of a long table")
        return None
    # Beside x and z, y is an axis; beside other measurements, a value is just one more channel.
    kinds = "fiu" if values[0].casefold() in ("y", "state") else "f"  # whole numbers beside a value are often flags
    others = [name for name in names if name not in (*values, *keys) and table[name].dtype.kind in kinds]
    if not (value or variable) and set(others) - set(time_columns(table, options, source)):
        return None
    return max(keys, key=lambda name: table[name].head(10_000).nunique()) if keys[1:] else keys[0], values[0]


def long_recording(
    table: pd.DataFrame, columns: tuple[str, str], options: ReadOptions, source: str
) -> tuple[Recording, np.ndarray]:
    """A stream for each variable, or for those that share their times; and the table's rows of the fastest."""
    variable, value = columns
    if not (times := time_columns(table, options, source)):
        raise InputError(f"{source} has a row for each reading of {variable}, but no time column; name it with time")
    used = np.flatnonzero(table[variable].notna())
    if not len(used):
        raise InputError(f"{source}: {variable} is empty, so the readings have no names")
    table = table.iloc[used] if len(used) < len(table) else table
    clock, seconds = read_instants(table, times, options, source)
    numbers, words = parse_numbers(table[value], options)
    if words.any() and (misspelled := table[value][words].astype("str").str.match(r"[-+(]?[.,]?\d")).any():
        row = misspelled.idxmax()
        raise InputError(
            f"{source}: {value} holds {table[value][row]!r} in row {row + 1:,}, which is not a plain number"
        )
    if words.any():
        note(f"{source}: {words.sum():,} readings such as {table[value].iloc[words.argmax()]!r} are taken as missing")
    numbers = np.array(as_floats(numbers, source))
    codes, keys = pd.factorize(table[variable])
    check_limit(f"variables in {source}", len(keys), MAX_CHANNELS, "is variable the right column?")
    order = np.lexsort((seconds, codes))
    order = order[(np.diff(codes[order], prepend=-1) != 0) | (np.diff(seconds[order], prepend=-np.inf) > 0)]
    if (repeats := len(codes) - len(order)) > len(codes) / 4:
        raise InputError(
            f"{source}: {repeats:,} of {len(codes):,} readings repeat a variable and a time. "
            "If they are of several machines or people, give group"
        )
    if repeats:
        note(f"{source}: {repeats:,} readings repeat a variable and a time; the first of each is kept")
    rows = dict(zip(map(str, keys), np.split(order, np.flatnonzero(np.diff(codes[order])) + 1), strict=True))
    usable = [name for name, own in rows.items() if not is_identifier(name) and not np.isnan(numbers[own]).all()]
    chosen = options.choose(list(rows), usable, source, required=False)

    clocks: dict[bytes, list[str]] = {}
    for name in chosen:
        clocks.setdefault(seconds[rows[name]].tobytes(), []).append(name)
    streams = []
    for names in clocks.values():
        values, own = np.stack([numbers[rows[name]] for name in names]), seconds[rows[names[0]]]
        mark_missing(values, names, options, source, from_file=True)
        streams.append(Stream(tuple(map(chosen.__getitem__, names)), values, nominal_rate(own), own))
    unit = find_column("unit", list(table)) or find_column("units", list(table))
    units = {
        new: str(text) for name, new in chosen.items() if unit and pd.notna(text := table[unit].iloc[rows[name][0]])
    }
    recording = Recording(tuple(streams), clock, source, True, options.lasting(), units)
    return recording, used[rows[list(clocks.values())[streams.index(recording.main)][0]]]
