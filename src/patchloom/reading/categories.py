"""A column of words as channels: one for each word, which is 1 in the rows that have it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from patchloom.data.labels import one_spelling, spelled_as
from patchloom.errors import check_limit, listed
from patchloom.feedback import note
from patchloom.reading.numbers import is_numeric
from patchloom.reading.options import ReadOptions, find_column, matching
from patchloom.reading.table import Table

_MOST_WORDS = 64


def with_categories(table: Table, options: ReadOptions) -> tuple[Table, ReadOptions]:
    """The options come back with the words that were found. An empty cell has none of the words."""
    if not options.categories:
        return table, options
    cells, found = table.cells, dict[str, Sequence[str]]()
    for pattern, words in options.categories.items():
        for name in filter(None, [find_column(pattern, table.names)]) if words else matching(pattern, table.names):
            column = cells[name]
            if not words and (column.dtype.kind != "O" or column.isna().all() or is_numeric(column, options)):
                continue
            column = column.astype(object).where(column.isna(), column.astype("str"))
            column = spelled_as(column, words) if words else one_spelling(column)
            base, known = (pattern, words) if words else (name, sorted(column.dropna().unique()))
            check_limit(f"words in {name}", len(known), _MOST_WORDS, "join the rare ones into one")
            if (new := column.notna() & ~column.isin(known)).any():
                note(f"{table.source}: {name} is {listed(column[new].unique())}, which it never was in training")
            marks = {channel_of(base, word): np.where(new, np.nan, column == word) for word in known}
            cells, found[base] = pd.concat([cells.drop(columns=name), pd.DataFrame(marks, cells.index)], axis=1), known
    learned = {name: words for name, words in options.categories.items() if words} | found
    channels = options.channels
    if isinstance(channels, list | tuple):
        channels = [f"{name}=*" if name in learned else name for name in channels]
    return replace(table, cells=cells), replace(options, categories=learned or None, channels=channels)


def channel_of(column: str, word: str) -> str:
    return f"{column}={word}"


def all_words(found: Sequence[Mapping[str, Sequence[str]]]) -> dict[str, list[str]]:
    """The words of several files together."""
    names = dict.fromkeys(name for each in found for name in each)
    return {name: sorted({word for each in found for word in each.get(name, ())}) for name in names}
