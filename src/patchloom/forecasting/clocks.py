"""Putting a series on its target's own calendar, so that the coming rows are those that it would really have."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from patchloom.data.clock import Clock, from_timestamps, nominal_rate
from patchloom.data.grid import GAP_STEPS, on_grid, same_rate
from patchloom.data.holding import held, readings
from patchloom.data.lengths import SECONDS, describe_rate
from patchloom.data.opening import Opening
from patchloom.data.recording import Recording, Track
from patchloom.data.schema import Schema
from patchloom.feedback import few_notes, note
from patchloom.forecasting.covariates.roles import ChannelRoles

_DAY = SECONDS["d"]
_ROUND_STEPS = np.array([1, 5, 10, 30, 60, 300, 600, 900, 1800, 3600, _DAY])  # seconds
_MOST_STATES = 2**16  # samples that a log of changes is spread over, about


def on_own_clock(recordings: Sequence[Recording], schema: Schema, roles: ChannelRoles) -> list[Recording]:
    """The `schema` of a fitted model says what the training series were like. Otherwise each speaks for itself."""
    fitted = bool(schema.mean)
    with few_notes():
        series = [_at_targets(each, schema, roles) if roles.past or roles.known else each for each in recordings]
        if schema.on_change if fitted else 2 * sum(map(_is_log_of_changes, series[:20])) > len(series[:20]):
            rate = schema.rate if fitted else min(map(_rate_of_changes, series))
            return [each if each.on_change or each.main.times is None else _states(each, rate) for each in series]
        if schema.opening is None and len({each.rate for each in series}) == 1 and not any(map(_has_gaps, series)):
            return series
        rate = schema.rate if fitted else _usual_rate(series)
        series = [_in_opening_hours(_at_rate(each, rate), schema.opening) for each in series]
        return series if roles.past or roles.known else _with_zeros(series)


def _has_gaps(recording: Recording) -> bool:
    times, rate = recording.main.times, recording.rate
    if times is None or rate is None:
        return False
    uneven_days = rate * _DAY < 1.1 and recording.clock.origin is not None and recording.clock.calendar is None
    return uneven_days or abs((times[-1] - times[0]) * rate - len(times) + 1) > GAP_STEPS - 1


def _at_targets(recording: Recording, schema: Schema, roles: ChannelRoles) -> Recording:
    """If the targets are read less often than a covariate: their rows, each with the covariates' latest readings."""
    names, homes = schema.match(recording), {name: track for track in recording.tracks for name in track.names}
    targets = [names[place] for place in roles.targets]
    times = np.unique(np.concatenate([readings(homes[name], name)[0] for name in targets]))
    if not recording.rate or len(times) < 4:
        return recording
    intervals = np.diff(times) * recording.rate
    is_slower = (
        np.quantile(intervals, 0.05) > GAP_STEPS and np.mean(np.abs(intervals / np.median(intervals) - 1) < 0.1) > 0.8
    )
    if not is_slower:
        return recording
    rows = []
    for name in names:
        when, values = readings(homes[name], name)
        period = 0.5 / recording.rate if name in targets or len(when) < 2 else GAP_STEPS * np.median(np.diff(when))
        rows.append(held(when, values, times, period, recording.rate))
    clock = recording.clock
    if clock.origin is not None:
        clock, times = from_timestamps(pd.DatetimeIndex(clock.stamps(times)), clock.name)
    rate = 1 / clock.calendar_step if clock.calendar else nominal_rate(times)
    return replace(recording, tracks=(Track(tuple(names), np.stack(rows), rate, times),), clock=clock)


def _is_log_of_changes(recording: Recording) -> bool:
    """Whether a row is written only when the value changes, so that silence means that it stayed as it was."""
    track = recording.main
    if recording.on_change or track.times is None or len(track) < 12 or not track.irregular:
        return recording.on_change
    if re.search(r"change", recording.clock.name or "", re.IGNORECASE):
        return True
    values, intervals = track.values[0], np.diff(track.times)
    by_chance = np.square(np.unique(values, return_counts=True)[1]).sum() / len(values) - 1
    repeats = (track.values[:, 1:] == track.values[:, :-1]).all(0).sum()
    has_rhythm = np.mean(np.abs(intervals / np.median(intervals) - 1) < 0.1) > 0.6 or not (intervals % _DAY).any()
    if by_chance > 10 * (1 + repeats) and not has_rhythm:  # a value never comes twice in a row, though it easily could
        return True
    # Or it falls silent again and again at one value, as a heater does at 0 W. An outage comes at any value.
    silent = intervals > 5 * np.quantile(intervals, 0.25)
    rests = pd.Series(values[:-1][silent]).value_counts()
    if silent.sum() < 5 or not len(rests) or rests.iloc[0] < 0.8 * silent.sum():
        return False
    return bool(silent[values[:-1] == rests.index[0]].mean() > 0.8)


def _rate_of_changes(recording: Recording) -> float:
    if recording.on_change or (times := recording.main.times) is None or len(times) < 2:
        return recording.rate or 1.0
    # A state must last a few samples, unless it is logged at a steady interval while it changes.
    intervals = np.diff(times)
    brief = np.quantile(intervals, 0.25)
    brief = 1.02 * brief if np.mean(np.abs(intervals / brief - 1) < 0.05) > 0.6 else brief / 2
    step = max(brief, np.ptp(times) / _MOST_STATES)
    return 1 / (step if step < 1 else _ROUND_STEPS[step >= _ROUND_STEPS][-1])


def _states(recording: Recording, rate: float | None) -> Recording:
    assert rate is not None
    note(f"{recording.source} logs changes, so each value is held until the next, at {describe_rate(rate)}")
    tracks = recording.tracks
    if len(recording.channels) > 1:  # an empty cell beside another channel's change is no change
        pairs = ((name, *readings(track, name)) for track in tracks for name in track.names)
        tracks = tuple(Track((name,), values[None], rate, times) for name, times, values in pairs if len(times))
    clock = recording.clock
    if clock.calendar is not None:
        rate = recording.rate or rate
    signal = on_grid(replace(recording, tracks=tracks), rate, _MOST_STATES, "state")
    names = tuple(name for track in tracks for name in track.names)
    return replace(recording, tracks=(Track(names, signal.values, rate, signal.times),), on_change=True)


def _finest_rate(recording: Recording) -> float | None:
    """The rate of the clock whose ticks a sparse series has rows at: days, for an item that sells now and then."""
    track = recording.main
    if track.times is None or recording.clock.origin is None or not track.irregular:
        return recording.rate
    intervals = np.diff(track.times)
    if np.mean(intervals[1:] == intervals[:-1]) > 0.8:  # its rate changed, or it has few gaps
        return recording.rate
    if intervals.min() > 0.9 * _DAY:
        days = np.round(intervals / _DAY).astype(np.int64)
        return 1 / (np.gcd.reduce(days) * _DAY if days.min() < 28 else round(days.min() / 30.4) * 365.25 / 12 * _DAY)
    steps = intervals / intervals.min()
    return 1 / intervals.min() if np.allclose(steps, steps.round()) and np.mean(steps < 1.5) > 0.05 else recording.rate


def _usual_rate(series: Sequence[Recording]) -> float | None:
    """That of most rows."""
    rows: dict[float | None, int] = {}
    for each in series:
        rate = _finest_rate(each) if _has_gaps(each) else each.rate
        rows[rate] = rows.get(rate, 0) + len(each)
    return max(rows, key=rows.__getitem__)


def _at_rate(recording: Recording, rate: float | None) -> Recording:
    """A series with few rows seems slow, but is at the `rate` with gaps if its uneven times all lie on that clock."""
    track, clock = recording.main, recording.clock
    if not rate or track.times is None or len(recording.tracks) > 1 or same_rate(track.rate or 0, rate):
        return recording
    if len(track) > 4 and not track.irregular:
        return recording
    times = track.times
    if clock.origin is not None and rate * _DAY < 1.1:
        clock, times = from_timestamps(pd.DatetimeIndex(clock.stamps(times)), clock.name, 1 / rate / _DAY)
    steps = (times - times[0]) * rate
    if not np.allclose(steps, steps.round(), rtol=0, atol=0.01):
        return recording
    return replace(recording, tracks=(replace(track, rate=rate, times=times),), clock=clock)


def _in_opening_hours(recording: Recording, usual: Opening | None) -> Recording:
    """Its own hours if it shows them, or else the `usual` ones if it keeps to those."""
    clock, rate = recording.clock, recording.rate
    if clock.origin is None or not rate or isinstance(clock.calendar, Opening) or not (usual or _has_gaps(recording)):
        return recording
    if rate > 1.01 or clock.zone or clock.setbacks or any(track.times is None for track in recording.tracks):
        return recording
    stamps = pd.DatetimeIndex(clock.stamps(recording.main.seconds(np.arange(len(recording)))))
    opening = Opening.of(stamps, 1 / rate) if _has_gaps(recording) else None
    if opening is None and usual is not None and same_rate(rate, 1 / usual.step):
        opening = usual if usual.rows(stamps)[1].mean() > 0.98 else None
    if opening is None:
        return recording
    is_open = opening.rows(stamps)[1]
    if not is_open.all():
        note(f"{recording.source}: {(~is_open).sum():,} rows lie outside its usual hours, and are left out")
    own, tracks = Clock(clock.name, stamps[is_open.argmax()], calendar=opening, calendar_step=opening.step), []
    first = opening.rows(stamps[is_open])[0][0]
    for track in recording.tracks:
        rows, is_open = opening.rows(pd.DatetimeIndex(clock.stamps(track.seconds(np.arange(len(track))))))
        # Of a covariate's readings while it was closed, the latest counts from the next opening.
        kept = np.flatnonzero(is_open | (track is not recording.main))
        kept = kept[np.diff(rows[kept], append=np.inf) > 0]
        times = (rows[kept] - first) * opening.step
        own_rate = 1 / opening.step if track is recording.main else nominal_rate(times)
        tracks.append(Track(track.names, track.values[:, kept], own_rate, times))
    return replace(recording, tracks=tuple(tracks), clock=own)


def _with_zeros(series: list[Recording]) -> list[Recording]:
    """Sales are often listed only for the days that had some. Such a series goes on to the end of the table."""
    if not any(sparse := [_lacks_zeros(each) for each in series]):
        return series
    lasts = {(each.clock, float(each.main.times[-1])) for each in series if each.main.times is not None}
    ends, filled = [clock.stamps(np.array([last]))[0] for clock, last in lasts if clock.origin], list(series)
    for place in np.flatnonzero(sparse):
        each = series[place]
        track, rate = each.main, each.rate or 1.0
        rows = np.round(track.seconds(np.arange(len(track))) * rate).astype(np.int64)
        # Rows of one table end together. Separate files need not.
        end = round(each.clock.seconds(max(ends)) * rate) if each.series is not None else 0
        values = np.zeros((len(track.names), max(rows[-1], end) + 1))
        values[:, rows] = track.values
        note(f"{each.source} has small counts, none of them 0, and no row for many dates; those count as 0")
        filled[place] = replace(each, tracks=(replace(track, values=values, times=np.arange(values.shape[1]) / rate),))
    return filled


def _lacks_zeros(recording: Recording) -> bool:
    track, rate = recording.main, recording.rate
    if track.times is None or not rate or rate * _DAY > 1.1 or len(recording.tracks) > 1 or not recording.clock.origin:
        return False
    if np.ptp(track.times) * rate + 1 < 1.1 * len(track):
        return False
    counts = track.values[0]
    return bool((counts % 1 == 0).all() and 1 <= counts.min() <= 3 and np.median(counts) <= 10)
