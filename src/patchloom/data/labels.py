"""Labels and groups, however they are spelled, and the segments that they cover."""

import re
from collections.abc import Iterable
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from patchloom.errors import InputError, listed
from patchloom.feedback import note

# Between two digits a separator tells 1-11 from 11-1, and at either end it may be a sign.
_SEPARATOR = re.compile(r"(?<=[^\W\d_])[\s_-]+(?=[^\W_])|(?<=\d)[\s_-]+(?=[^\W\d_])")


def label_key(label: Any) -> str:
    """Text that is the same for 1, 1.0 and "1", however a file or an array spelled a label or a group."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", str(label).strip())


def spelling_key(label: Any) -> str:
    """The same for any letter case, spacing or full stop. A single letter keeps its case, as codes A and a differ.

    >>> spelling_key("Inner Race") == spelling_key("inner_race"), spelling_key("A") == spelling_key("a")
    (True, False)
    """
    key = re.sub(r"(?<=[^\W\d_])\.$", "", normalize("NFKC", label_key(label)))
    return key if len(key) == 1 else _SEPARATOR.sub("", " ".join(key.casefold().split()))


def one_spelling(column: pd.Series) -> pd.Series:
    """Labels or groups, each in the spelling that it has most often."""
    if column.dtype.kind != "O":
        return column
    spellings: dict[str, list[Any]] = {}
    for value in column.value_counts().index:
        spellings.setdefault(spelling_key(value), []).append(value)
    joined = {other: usual for usual, *others in spellings.values() for other in others}
    if not joined:
        return column
    note_joined(joined)
    return column.astype(object).replace(joined)


def note_joined(joined: dict[Any, Any]) -> None:
    note("these spellings are joined: " + listed((f"{other!r} as {usual!r}" for other, usual in joined.items()), 6))


def spelled_as(column: pd.Series, known: Iterable[Any]) -> pd.Series:
    """Labels in the spelling of those that are `known`, where they differ in nothing else."""
    exact, alike = set(map(label_key, known)), {spelling_key(label): label for label in known}
    keys = {label: spelling_key(label) for label in column.unique() if label_key(label) not in exact}
    changed = {label: alike[key] for label, key in keys.items() if key in alike}
    return column.astype(object).replace(changed) if changed else column


def typed(column: pd.Series) -> pd.Series:
    """Whole numbers where all are spelled as such; otherwise exactly as written, so "007" stays "007"."""
    if column.dtype.kind != "O" or column.isna().any():
        return column
    keys = {value: label_key(value) for value in column.unique()}
    whole = all(key.lstrip("-").isdecimal() and len(key) < 19 and str(int(key)) == key for key in keys.values())
    # An accent may be spelled as a character of its own, which must not make another class.
    composed = {value: normalize("NFC", value) if isinstance(value, str) else value for value in keys}
    return column.map(keys).astype(np.int64) if whole else column.map(composed)


def label_runs(labels: pd.Series) -> pd.DataFrame:
    """From a label for each row to a table of `start`, `end` and `label`."""
    start = np.flatnonzero(np.diff(pd.factorize(labels)[0], prepend=-2))
    end = np.append(start[1:], len(labels))
    return pd.DataFrame({"start": start, "end": end, "label": labels.iloc[start].to_numpy()})


def one_per_case(name: str, values: Any, count: int) -> np.ndarray:
    if values is None:
        return np.full(count, None)
    array = np.asarray(values)
    if array.shape not in ((count,), (count, 1)):
        raise InputError(f"there are {count:,} cases, so {name} must have shape ({count},), got {array.shape}")
    return array.reshape(count)


def subtract(segments: pd.DataFrame, removed: pd.DataFrame, margins: np.ndarray | int) -> pd.DataFrame:
    """What is left of segments outside `removed` and a margin of rows around each. A segment may be cut in parts."""
    # Recordings are laid far apart on one axis, so that a single sorted search serves them all.
    far = 2**42
    low = removed["recording"].to_numpy(np.int64) * far + removed["start"].to_numpy() - margins
    high = removed["recording"].to_numpy(np.int64) * far + removed["end"].to_numpy() + margins
    order = np.argsort(low)
    free_start = np.concatenate([[-far], np.maximum.accumulate(high[order])])
    free_end = np.concatenate([low[order], [2**63 - 1]])
    free_start, free_end = free_start[free_start < free_end], free_end[free_start < free_end]

    base = segments["recording"].to_numpy(np.int64) * far
    start, end = base + segments["start"].to_numpy(), base + segments["end"].to_numpy()
    first = np.searchsorted(free_end, start, side="right")
    counts = (np.searchsorted(free_start, np.maximum(end, start + 1)) - first).clip(min=0)
    rows = np.repeat(np.arange(len(segments)), counts)
    free = first[rows] + np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
    start, end = np.maximum(start[rows], free_start[free]), np.minimum(end[rows], free_end[free])
    return segments.iloc[rows].assign(start=start - base[rows], end=end - base[rows])
