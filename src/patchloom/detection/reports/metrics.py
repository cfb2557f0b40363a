"""A detector's score against known faults."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from patchloom.data.lengths import SECONDS
from patchloom.detection.events import CALM_STEPS
from patchloom.detection.faults import machines_in, truths
from patchloom.detection.predictor import DetectorPredictor
from patchloom.detection.reports.timeline import pictures
from patchloom.errors import InputError
from patchloom.members.names import TRANSFORMER
from patchloom.reading.labelled.dataset import Dataset
from patchloom.scoring.evaluation import Evaluation, trained_on_note

_BASELINE, _ALWAYS = "Hotelling's T²", "always alarm"


def runs(flags: np.ndarray, bridge: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The starts and ends of the runs of True. Those less than `bridge` apart are one."""
    start, end = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).T
    joined = np.flatnonzero(start[1:] - end[:-1] < bridge)
    return np.delete(start, joined + 1), np.delete(end, joined)


def score_alarms(
    model: DetectorPredictor, data: Dataset, normal: Sequence[Any] | None = None, starts: Sequence[int] | None = None
) -> Evaluation:
    """Scores sample by sample, from the rows `starts` on. Only `events_caught` counts one hit for a whole fault."""
    layout, threshold = model.state.layout, model.state.threshold
    columns = {f"{name} alone": "shape" if name == TRANSFORMER else name for name in model.state.members}
    tallies, timelines, trained_on, unseen = [], [], 0, 0
    for index, (recording, truth) in enumerate(zip(machines_in(data), truths(data, normal), strict=True)):
        if starts and starts[index] >= len(recording):
            continue
        scored = model.sample_scores(recording)
        scores, step, recording = scored.of("score"), scored.step, recording.with_rate(layout.schema.rate)
        # A fault during which the logger gave nothing is missed.
        tested = np.arange(len(scores)) >= (starts[index] if starts else 0)
        rows = np.flatnonzero((~np.isnan(scores) | truth) & tested)
        unseen += np.isnan(scores[rows]).sum()
        seconds, rate = recording.main.seconds(rows), recording.rate or 1.0
        # An alarm is known once the last sample of its step is in.
        known = seconds[np.searchsorted(step[rows], step[rows], "right") - 1]
        per_step = round(layout.architecture.stride * rate / (layout.schema.rate or rate))
        alarms = {
            "model": scores > threshold,
            _BASELINE: model.baseline_alarms(scored.signal),
            _ALWAYS: np.ones_like(truth),
        }
        alarms |= {title: scored.of(column) > threshold for title, column in columns.items() if len(columns) > 1}
        # Between snapshots, time passes that has no samples.
        normal_time = (~truth[rows]).sum() / per_step * (layout.step_seconds or np.nan)
        for name, alarm in alarms.items():
            if alarm is not None:
                when = seconds if name in (_BASELINE, _ALWAYS) else known
                tally = _tally(truth[rows], alarm[rows], seconds, when, CALM_STEPS * per_step)
                about = {"who": name, "group": recording.series, "path": recording.source, "normal_time": normal_time}
                tallies.append(tally | about)
        if len(rows):  # the highest of each stretch, so that no alarm is lost from the picture
            firsts = np.arange(0, len(rows), 1 + len(rows) // 2000)
            firsts = np.flatnonzero(np.diff(step[rows], prepend=-1)) if layout.snapshots else firsts
            peaks = {"score": np.fmax.reduceat(scores[rows], firsts), "fault": np.maximum.reduceat(truth[rows], firsts)}
            times = {"seconds": seconds[firsts], "time": seconds[firsts]}
            times |= {"time": recording.clock.stamps(seconds[firsts])} if recording.clock.origin is not None else {}
            timelines.append(pd.DataFrame({"path": recording.source, **times, **peaks}))
        trained_on += starts is None and model.count_seen([scored.signal])

    table, timed = pd.DataFrame(tallies), layout.step_seconds is not None
    if not len(table) or not (
        count := int(table.query("who == 'model'")[["hit", "missed", "false", "calm"]].sum().sum())
    ):
        raise InputError("the data holds no values to score")
    ours, others = (
        table[table["who"] == "model"],
        {who: _scores(rows, timed) for who, rows in table.groupby("who", sort=False)},
    )
    others[_ALWAYS] |= {"false_alarms_a_day": np.nan} if timed else {}
    baseline = _BASELINE if (table["who"] == _BASELINE).sum() == len(ours) else _ALWAYS
    result = Evaluation(others.pop("model"), baseline, others.pop(baseline), count, "samples", others=others)
    result.details = pd.concat(timelines, ignore_index=True).assign(threshold=threshold)
    result.pictures = pictures(result.details, layout.snapshots)
    if ours["group"].notna().any():
        by_group = {group: _scores(rows, timed) for group, rows in ours.groupby("group")}
        result.per_group = pd.DataFrame.from_dict(by_group, orient="index").rename_axis("group")
    a_burst_each = layout.snapshots and len(result.details) == len(ours)
    if 1 < len(ours) != ours["group"].nunique() and not a_burst_each:
        by_file = {path: _scores(rows, timed) for path, rows in ours.groupby("path", sort=False)}
        result.per_file = pd.DataFrame.from_dict(by_file, orient="index").rename_axis("path").dropna(axis=1, how="all")
    if faults := ours["events"].sum():
        unit = "seconds" if layout.schema.rate else "samples"
        caught = f"{sum(map(len, ours['delays'])):,} of {faults:,} faults caught"
        result.notes.append(f"delay is the median over the {caught}, in {unit}; below 0 it is lead time")
    else:
        result.notes.append("no fault is labelled in this data, so only false alarms are scored")
    if unseen:
        result.notes.append(f"{unseen:,} samples of labelled faults have no data, and count as missed")
    result.notes += trained_on_note(trained_on, len(data.recordings))
    return result


def _tally(truth: np.ndarray, alarm: np.ndarray, seconds: np.ndarray, known: np.ndarray, bridge: int) -> dict[str, Any]:
    (fault_start, fault_end), (start, end) = runs(truth), runs(alarm, bridge)
    alarmed, faulted = (np.concatenate([[0], flags.cumsum()]) for flags in (alarm, truth))
    caught = fault_start[alarmed[fault_end] > alarmed[fault_start]]
    # From the start of the alarm that caught each fault, but no earlier than the end of the fault before.
    before = np.concatenate([[0], fault_end])[np.searchsorted(fault_start, caught)]
    raised = np.maximum(start[np.searchsorted(end, caught, "right")], before)
    return {
        "hit": (truth & alarm).sum(),
        "missed": (truth & ~alarm).sum(),
        "false": (~truth & alarm).sum(),
        "calm": (~truth & ~alarm).sum(),
        "events": len(fault_start),
        "lengths": fault_end - fault_start,
        "false_events": (faulted[end] == faulted[start]).sum(),
        "delays": known[raised] - seconds[caught],
    }


def _scores(tallies: pd.DataFrame, timed: bool) -> dict[str, float]:
    def ratio(part: float, whole: float) -> float:
        return float(part / whole) if whole else np.nan

    total, delays = tallies.sum(numeric_only=True), np.concatenate(tallies["delays"].tolist())
    hit, missed, false = total["hit"], total["missed"], total["false"]
    scores = {
        "f1": ratio(2 * hit, 2 * hit + missed + false) if hit + missed else np.nan,
        "false_alarm_share": ratio(false, false + total["calm"]),
        "missed_alarm_share": ratio(missed, hit + missed),
        "events_caught": ratio(len(delays), total["events"]),
        "caught_by_chance": _caught_by_chance(np.concatenate(tallies["lengths"].tolist()), total),
        "delay": float(np.median(delays)) if len(delays) else np.nan,
    }
    per_day = ratio(total["false_events"] * SECONDS["day"], total["normal_time"])
    return scores | ({"false_alarms_a_day": per_day} if timed else {})


def _caught_by_chance(lengths: np.ndarray, total: pd.Series) -> float:
    """The share of faults of these lengths that would hold an alarm if alarms came as they do in normal running."""
    if not len(lengths) or not (normal := total["false"] + total["calm"]):
        return np.nan
    return float(np.mean(1 - total["calm"] / normal * np.exp(-total["false_events"] * lengths / normal)))
