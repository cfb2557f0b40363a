"""One recording from several: the sensors of one machine side by side, or the parts of one log end to end."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, takewhile
from pathlib import Path

import numpy as np
import pandas as pd

from patchloom.data.account import Account
from patchloom.data.clock import from_timestamps, nominal_rate
from patchloom.data.recording import Recording, Track
from patchloom.errors import InputError
from patchloom.reading.options import ReadOptions


def join_files(parts: list[Recording], files: list[Path], options: ReadOptions, source: str) -> Recording:
    """Join files end to end if they continue one log, else side by side with channels prefixed by the file names."""
    joined = _end_to_end(parts, source) or side_by_side(parts, [f"{name}." for name in _differing_parts(files)], source)
    return with_chosen(joined, options)


def with_chosen(recording: Recording, options: ReadOptions) -> Recording:
    chosen, tracks = options.choose(recording.channels, recording.channels, recording.source), []
    for track in recording.tracks:
        if rows := [row for row, name in enumerate(track.names) if name in chosen]:
            names = tuple(chosen[track.names[row]] for row in rows)
            tracks.append(replace(track, names=names, values=track.values[rows]))
    units = {new: unit for name, new in chosen.items() if (unit := recording.stated_units.get(name))}
    account = recording.account.with_fates(options.left_out(set(recording.channels) - set(chosen)))
    return replace(recording, tracks=tuple(tracks), stated_units=units, read_options=options.lasting(), account=account)


def side_by_side(recordings: Sequence[Recording], prefixes: Sequence[str], source: str) -> Recording:
    """One recording with the tracks of all, aligned by their start times."""
    dated = [recording.clock.origin is not None for recording in recordings]
    if any(dated) != all(dated):
        raise InputError(f"only some of the files of {source} have dates, so they cannot be aligned")
    clock = min((part.clock for part in recordings), key=lambda clock: clock.origin or 0)
    tracks, units, account = [], dict[str, str](), Account()
    for recording, prefix in zip(recordings, prefixes, strict=True):
        delay = 0.0 if clock.origin is None else clock.seconds(recording.clock.origin)
        units |= {prefix + name: unit for name, unit in recording.stated_units.items()}
        columns = tuple(fate._replace(name=prefix + fate.name) for fate in recording.account.columns)
        account += replace(recording.account, columns=columns)
        for track in recording.tracks:
            seconds = track.seconds(np.arange(len(track))) + delay if delay else track.times
            tracks.append(replace(track, names=tuple(prefix + name for name in track.names), times=seconds))
    return Recording(tuple(tracks), clock, source, stated_units=units, account=account)


def _end_to_end(parts: list[Recording], source: str) -> Recording | None:
    """The parts as one log; None unless they have the same channels and their times do not overlap."""
    first = parts[0]
    if any(len(part.tracks) > 1 or part.main.times is None or part.units != first.units for part in parts):
        return None
    if len({part.clock.origin is None for part in parts}) > 1:
        return None
    parts = sorted(parts, key=lambda part: part.clock.origin or part.main.seconds(np.array(0)))
    clock = replace(parts[0].clock, calendar=None, setbacks=())
    seconds = [part.main.seconds(np.arange(len(part))) for part in parts]
    if clock.origin is not None:
        calendars = any(part.clock.calendar for part in parts)
        lead, setbacks = 0.0, list[tuple[float, float]]()
        for index, part in enumerate(parts):  # each part inherits the clock setbacks of those before it
            if calendars:
                shifted = clock.seconds_of(part.clock.stamps(seconds[index]))
            else:
                shifted = seconds[index] + clock.seconds(part.clock.origin)
            offset = shifted[0] - seconds[index][0] + lead
            setbacks += [(offset + start, lead + more) for start, more in part.clock.setbacks]
            seconds[index], lead = shifted + lead, setbacks[-1][1] if setbacks else 0.0
        clock = replace(clock, setbacks=tuple(setbacks))
    if any(later[0] < earlier[-1] for earlier, later in pairwise(seconds)):
        return None
    times = np.concatenate(seconds)
    kept = np.diff(times, prepend=-np.inf) > 0  # one export may end on the row that the next begins with
    values = np.concatenate([np.stack([part[name] for name in first.channels]) for part in parts], 1)
    values, times = (values, times) if kept.all() else (values[:, kept], times[kept])
    if clock.origin is not None and calendars:
        clock, times = from_timestamps(pd.DatetimeIndex(clock.stamps(times)), clock.name)
    track = Track(first.main.names, values, 1 / clock.calendar_step if clock.calendar else nominal_rate(times), times)
    account = sum((part.account for part in parts), Account())
    account = account.skipping((~kept).sum(), "two files both hold them", source)
    return replace(first, tracks=(track,), clock=clock, source=source, account=account.summed())


def _shared(lists: list[list[str]]) -> int:
    """How many words all the lists start with."""
    return sum(1 for _ in takewhile(lambda words: len(set(words)) == 1, zip(*lists, strict=False)))


def _differing_parts(files: list[Path]) -> list[str]:
    words = [re.split(r"[\W_]+", str(file.with_suffix(""))) for file in files]
    head = _shared(words)
    tail = _shared([name[head:][::-1] for name in words])
    return ["_".join(name[head : len(name) - tail]) or file.stem for name, file in zip(words, files, strict=True)]
