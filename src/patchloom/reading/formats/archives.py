"""The formats of the UEA and UCR archives: a case on each line of a `.ts` or `.tsv` file."""

import re
from pathlib import Path

import numpy as np

from patchloom.errors import InputError
from patchloom.reading.formats.text.delimited import decode


def is_archive(path: Path) -> bool:
    """A UCR table looks like any other, so it is known by the archive's naming."""
    return path.suffix.lower() == ".ts" or bool(re.search(r"_(train|test)\.tsv$", path.name, re.IGNORECASE))


def read_archive(path: Path) -> tuple[list[np.ndarray], list[str] | None]:
    """The (channels, time) cases, and their labels as written."""
    is_ts = path.suffix.lower() == ".ts"
    tags: dict[str, str] = {}
    cases, labels = list[np.ndarray](), list[str]()
    for number, line in enumerate(map(str.strip, decode(path).splitlines()), 1):
        if not line or line.startswith(("#", "%")):
            continue
        if line.startswith("@"):
            tag, value, *_ = [*line.lower().split(), ""]
            tags[tag] = value
            if tags.get("@timestamps") == "true":
                raise InputError(f"{path} has timestamps, which .ts files here may not; save the cases as tables")
            continue
        if is_ts:
            channels = [field.split(",") for field in line.replace("?", "nan").split(":")]
            if "true" in (tags.get("@classlabel"), tags.get("@targetlabel")):
                labels.append(line.rpartition(":")[2].strip())
                channels.pop()
        else:
            label, *values = line.split("\t")
            labels.append(label)
            channels = [values]
        try:
            case = _case(channels)
            if cases and len(case) != len(cases[0]):
                raise ValueError(f"it has {len(case)} channels, and the first case {len(cases[0])}")
        except ValueError as error:
            raise InputError(f"{path}, line {number}, is not a case: {error}") from error
        cases.append(case)
    if not cases:
        raise InputError(f"{path} holds no cases")
    return cases, labels or None


def _case(channels: list[list[str]]) -> np.ndarray:
    case = np.full((len(channels), max(map(len, channels), default=0)), np.nan)
    for row, values in zip(case, channels, strict=True):
        row[: len(values)] = np.array(values, np.float64)
    present = np.flatnonzero(~np.isnan(case).all(0))
    if not len(present):
        raise ValueError("it holds no values")
    return case[:, : present[-1] + 1]  # the archives pad short cases with NaN
