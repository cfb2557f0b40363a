"""A detector's score against known faults."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from patchloom.data.labels import label_key
from patchloom.data.lengths import SECONDS
from patchloom.detection.events import CALM_STEPS
from patchloom.errors import InputError, listed
from patchloom.reading.labelled.dataset import Dataset
from patchloom.scoring.evaluation import Evaluation

if TYPE_CHECKING:
    from patchloom.detection.detector import AnomalyDetector

_NORMAL = ("0", "false", "no", "normal", "ok", "good", "healthy", "nominal", "baseline")


def runs(flags: np.ndarray, bridge: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The starts and ends of the runs of True. Those less than `bridge` apart are one."""
    start, end = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).T
    joined = np.flatnonzero(start[1:] - end[:-1] < bridge)
    return np.delete(start, joined + 1), np.delete(end, joined)


def faulty(data: Dataset, normal: Sequence[Any] | None = None) -> np.ndarray:
    """For each case, whether its label is other than normal. A case with no label is normal."""
    labels = data.segments["label"]
    keys = labels.dropna().map(label_key).str.casefold() if labels.notna().any() else pd.Series(dtype="str")
    known = keys.isin(_NORMAL if normal is None else [label_key(label).casefold() for label in normal])
    if len(keys) and not known.any() and (normal is not None or keys.nunique() > 1) and not _leaves_time_free(data):
        raise InputError(
            f"none of the labels {listed(labels.dropna().unique())} means normal running; name it with normal"
        )
    return (~known).reindex(labels.index, fill_value=False).to_numpy(bool)


def _leaves_time_free(data: Dataset) -> bool:
    return bool((data.segments["end"] - data.segments["start"]).sum() < sum(map(len, data.recordings)))


def truths(data: Dataset, normal: Sequence[Any] | None = None) -> list[np.ndarray]:
    """For each row of each recording, whether it lies in a fault."""
    truth = [np.zeros(len(recording), bool) for recording in data.recordings]
    for recording, start, end in data.segments.loc[faulty(data, normal), ["recording", "start", "end"]].to_numpy():
        truth[recording][start : max(end, start + 1)] = True
    return truth


def normal_starts(data: Dataset, normal: Sequence[Any] | None = None) -> list[int]:
    """For each recording, the rows before its first fault."""
    lengths = [int(truth.argmax()) if truth.any() else len(truth) for truth in truths(data, normal)]
    if not any(lengths):
        raise InputError("no recording starts with normal running; name the label that means it with normal")
    return lengths


def evaluate_detector(
    model: "AnomalyDetector", data: Dataset, normal: Sequence[Any] | None = None, starts: Sequence[int] | None = None
) -> Evaluation:
    """Sample by sample, from the rows `starts` on. One hit never counts for a whole event, save in `events_caught`."""
    tallies, timelines, trained_on, unseen = [], [], 0, 0
    groups = data.segments.drop_duplicates("recording").set_index("recording")["group"]
    for index, (recording, truth) in enumerate(zip(data.recordings, truths(data, normal), strict=True)):
        scores, step, seen = model.sample_scores(recording)
        recording = recording.with_rate(model.rate_)
        # A fault during which the logger gave nothing is missed.
        rows = np.flatnonzero(
            (~np.isnan(scores) | truth) & (np.arange(len(scores)) >= (starts[index] if starts else 0))
        )
        unseen += np.isnan(scores[rows]).sum()
        seconds, rate = recording.main.seconds(rows), recording.rate or 1.0
        # An alarm is known once the last sample of its step is in.
        known = seconds[np.searchsorted(step[rows], step[rows], "right") - 1]
        bridge = CALM_STEPS * round(model.stride_ * rate / (model.rate_ or rate))
        for name, alarm in (("model", scores[rows] > model.threshold_), ("baseline", np.ones(len(rows), bool))):
            tally = _tally(truth[rows], alarm, seconds, known if name == "model" else seconds, bridge)
            tallies.append(
                {"who": name, "group": groups.get(index), "normal_time": (~truth[rows]).sum() / rate, **tally}
            )
        if len(rows):  # the highest of each stretch, so that no alarm is lost from the picture
            firsts = np.arange(0, len(rows), 1 + len(rows) // 2000)
            peaks = {
                "score": np.fmax.reduceat(scores[rows], firsts),
                "fault": np.maximum.reduceat(truth[rows], firsts),
            }
            timelines.append(pd.DataFrame({"path": recording.source, "seconds": seconds[firsts], **peaks}))
        trained_on += seen and starts is None

    table = pd.DataFrame(tallies)
    own, timed = table[table["who"] == "model"], model.rate_ is not None
    count = int(own[["hit", "missed", "false", "calm"]].to_numpy().sum())
    if not count:
        raise InputError("the data holds no values to score")
    baseline = _scores(table[table["who"] == "baseline"], timed) | ({"false_alarms_a_day": np.nan} if timed else {})
    result = Evaluation(_scores(own, timed), "always alarm", baseline, count, "samples")
    result.details = pd.concat(timelines, ignore_index=True).assign(threshold=model.threshold_)
    if own["group"].notna().any():
        by_group = {group: _scores(rows, timed) for group, rows in own.groupby("group")}
        result.per_group = pd.DataFrame.from_dict(by_group, orient="index").rename_axis("group")
    if faults := own["events"].sum():
        unit = "seconds" if timed else "samples"
        result.notes.append(
            f"delay is the median over the {sum(map(len, own['delays'])):,} of {faults:,} faults caught, "
            f"in {unit}; below 0 it is lead time"
        )
    else:
        result.notes.append("no fault is labelled in this data, so only false alarms are scored")
    if unseen:
        result.notes.append(f"{unseen:,} samples of labelled faults have no data, and count as missed")
    if trained_on:
        result.notes.append(
            f"{trained_on:,} of these {len(data.recordings):,} recordings were trained on, so this score flatters"
        )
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
