"""Cells under their names, with what the file states about them. Every reader of tables gives this."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from patchloom.data.account import Account
from patchloom.data.recording import Recording
from patchloom.data.units import split_unit
from patchloom.errors import MAX_CHANNELS, InputError, check_limit

_PLAIN = str.maketrans("\xa0\uff08\uff09\uff3b\uff3d", " ()[]")  # a no-break space, and full-width brackets


@dataclass(frozen=True)
class Stated:
    """What a file says beside its cells. It beats any guess."""

    units: Mapping[str, str] = field(default_factory=dict)
    rate: float | None = None
    start: pd.Timestamp | None = None  # of the first row
    only_name: str | None = None  # of the one channel of a file with no header
    aside: Mapping[str, str] = field(default_factory=dict)  # columns that are no sensors, each with the reason
    text: bool = False  # the cells were delimited text
    datenums: bool = False  # the format counts its dates in MATLAB's days


@dataclass(frozen=True, eq=False)
class Table:
    cells: pd.DataFrame  # its names are distinct text, and its index counts the rows from 0
    source: str
    named: bool = True  # False where the names are only column numbers
    from_file: bool = False
    stated: Stated = field(default_factory=Stated)
    account: Account = field(default_factory=Account)  # what was left out on the way to these cells

    def __len__(self) -> int:
        return len(self.cells)

    @cached_property
    def names(self) -> list[str]:
        return self.cells.columns.tolist()

    @cached_property
    def kinds(self) -> dict[str, str]:
        """NumPy's letter for the type of each column."""
        return {name: dtype.kind for name, dtype in zip(self.names, self.cells.dtypes.tolist(), strict=True)}

    def unit(self, name: str) -> str | None:
        return self.stated.units.get(name) or split_unit(name)[1]

    def rows(self, rows: np.ndarray | slice) -> "Table":
        return replace(self, cells=self.cells.iloc[rows])


def is_table(data: Any) -> bool:
    convertible = hasattr(data, "to_pandas") and not isinstance(data, Recording)  # polars and Arrow
    return convertible or isinstance(data, pd.DataFrame | pd.Series | Table)


def as_table(
    data: Any, source: str, from_file: bool = False, stated: Stated | None = None, account: Account | None = None
) -> Table:
    """From a pandas, polars or Arrow table. An index of times becomes a column, and text loses its padding."""
    if isinstance(data, Table):
        return data
    cells = pd.DataFrame(data if isinstance(data, pd.DataFrame | pd.Series) else data.to_pandas())
    check_limit(f"columns in {source}", cells.shape[1], MAX_CHANNELS, "a table has a row per instant: transpose it?")
    if not cells.size:
        raise InputError(f"{source} holds no samples")
    given, index = cells.columns.tolist(), cells.index
    if (names := distinct_names(map(str, given))) != given:
        cells.columns = names
    timed = isinstance(index, pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex)
    if (timed or any(index.names)) and not set(index.names) & set(names):
        cells = cells.rename_axis(index.name or "time") if timed else cells
        cells = cells.reset_index(allow_duplicates=timed)
        cells.columns = distinct_names(map(str, cells.columns))
    cells.index = pd.RangeIndex(len(cells))
    for position, kind in enumerate(cells.dtypes.tolist()):
        if isinstance(kind, pd.StringDtype):
            text = cells.iloc[:, position].str.replace("\xa0", " ").str.strip()
            cells.isetitem(position, text.mask(blank) if (blank := text == "").any() else text)
    named = given != list(range(len(given)))
    return Table(cells, source, named, from_file, stated or Stated(), account or Account())


def distinct_names(names: Iterable[str]) -> list[str]:
    """A name that comes again is numbered, ahead of its unit.

    >>> distinct_names(["power (W)", "power (W)"])
    ['power (W)', 'power #2 (W)']
    """
    seen, result = Counter[str](), []
    for name in (normalize("NFC", name).translate(_PLAIN).strip() for name in names):
        base, unique = split_unit(name)[0], name
        while seen[unique]:
            seen[name] += 1
            unique = f"{base} #{seen[name]}{name[len(base) :]}".strip()
        seen[unique] += 1
        result.append(unique)
    return result
